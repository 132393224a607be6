"""Free a frozen model: detect frozen dims, propagate them, resolve ambiguities, rebuild, and check that they are free.

    x[1, 13, 32] -> Reshape([1, 13, 4, 8]) -> ... -> Add(mask[13, 13])
becomes
    x[1, seq, 32] -> Reshape([1, seq, 4, 8]) -> ... -> Add(Where(column <= row, 0, -inf))
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis, analyse
from ...errors import BadInputError, ConversionError
from ...ir.interface_edits import unknown_name
from ...ir.model import Model, all_graphs
from ...results import Assumption, Change, FrozenNode
from ..shape_fix import declare_outputs
from .ambiguities import Ambiguity, Resolver, Selection, UnrepairableError
from .apply_sizes import rebuild
from .assumptions import FEED_ADVICE, list_assumptions, list_evidence, listed, reading_flag
from .detection import is_feature_dim, pinned_dims, sample_sizes
from .equations import Equations
from .graph_edits import Editor
from .resolve_sizes import SizeResolver
from .size_propagation import SizePropagator


@dataclass
class Repair:
    traced: dict[str, int] = field(default_factory=dict)
    repaired: list[FrozenNode] = field(default_factory=list)
    ambiguities: list[Ambiguity] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str = ""
    confirmed: list[dict[str, int]] = field(default_factory=list)  # other sizes, where it gives the expected outputs
    advice: str = f"Or {FEED_ADVICE}."  # for when an ambiguity is undecided
    static_dims: set[str] = field(default_factory=set)  # the traced dims that the file does not declare dynamic
    only_shape_operands: bool = True  # nothing was rewritten but operands of Reshape, Split and Slice
    is_contradicted: bool = False  # no candidate gives the expected outputs
    evidence: dict[str, str] = field(default_factory=dict)  # by dim: what shows that the repair is right
    limits: dict[str, int] = field(default_factory=dict)  # by dim: the largest size that its evidence covers
    unverified: str = ""  # which evidence is missing, and how to get it

    @property
    def dims_needing_evidence(self) -> list[str]:
        return [name for name in self.traced if name in self.static_dims or not self.only_shape_operands]

    @property
    def changes(self) -> list[Change]:
        return [Change("frozen sizes", node.node, f"{node.frozen} became {node.readings[0]}") for node in self.repaired]

    @property
    def undecided(self) -> list[FrozenNode]:
        return [FrozenNode(a.key, a.op, a.frozen, list(a.candidates)) for a in self.ambiguities if a.is_undecided]

    @property
    def assumptions(self) -> list[Assumption]:
        if not self.traced or self.problem:
            return []
        if self.evidence and set(self.dims_needing_evidence) == set(self.traced):
            return list_evidence(self.ambiguities, self.evidence, self.limits)
        return list_assumptions(self.traced, self.ambiguities, self.confirmed)

    def reopen(self, keys: Container[str]) -> None:
        self.ambiguities = [replace(a, assumed=None, chosen_by=None) if a.key in keys else a for a in self.ambiguities]

    def require_settled(self) -> None:
        if undecided := self.undecided:
            lines = [f"the graph does not say what these numbers mean at other sizes (traced: {listed(self.traced)}):"]
            for node in undecided:
                lines.append(f"  {node.op} node {node.node!r} has {node.frozen}. Pick one:")
                lines += [f"    {reading_flag(node.node, n)}    {text}" for n, text in enumerate(node.readings, 1)]
            if len(undecided) > 1:
                lines.append("A * in a node's name stands for any text, so one flag can serve every layer.")
            raise ConversionError("\n".join([*lines, self.advice]))
        if self.problem:
            raise ConversionError(self.problem)


def repair_frozen(
    model: Model,
    freed: Mapping[tuple[str, int], str],
    traced: Mapping[str, int],
    readings: Mapping[str, int],
    selection: Selection | None = None,
) -> tuple[Analysis, Repair]:
    """Repair the model in place. What stands in the way is in the result, not raised, so that `inspect` can show it."""
    declared = {tensor.name: list(tensor.shape or ()) for tensor in model.graph.inputs}
    repair = Repair(_free_axes(model, freed))
    repair.static_dims = set(repair.traced)
    resolver = Resolver(readings, selection)
    analysis = analyse(model)
    for name in traced.keys() - analysis.dims.places.keys():
        raise unknown_name("dynamic dim", name, analysis.dims.places)
    repair.traced |= traced
    for name, (size, node) in pinned_dims(analysis, repair.traced).items():
        if size is None:
            repair.problem = (
                f"node {node!r} freezes {name}, at a size that the graph does not tell. Give it: --traced {name}=SIZE"
            )
        elif is_feature_dim(analysis, name, node):
            _declare(model, analysis, name, size)
            repair.notes.append(f"{name} is declared dynamic, but the weights of {node} fix it at {size}")
        else:
            repair.traced[name] = size
    analysis = analyse(model) if repair.notes else analysis
    if repair.traced and not repair.problem and not (analysis.contradictions and not freed):
        try:
            _rebuild(model, analysis, repair, resolver)
        except UnrepairableError as error:
            repair.problem = _cannot_free(repair, str(error))
        analysis = analyse(model)
        _check_freed(analysis, repair)
        declare_outputs(analysis)
        for name, places in analysis.dims.places.items():  # axes that followed were traced too
            for tensor, axis in places:
                if isinstance(size := declared[tensor][axis], int):
                    repair.traced[name] = size
    repair.ambiguities = resolver.ambiguities
    for name in resolver.unused_flags if not repair.problem else ():
        raise unknown_name("undecided node", name, (ambiguity.key for ambiguity in resolver.ambiguities))
    return analysis, repair


def _free_axes(model: Model, freed: Mapping[tuple[str, int], str]) -> dict[str, int]:
    traced: dict[str, int] = {}
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    for (name, axis), dim in freed.items():
        old = inputs[name].shape[axis]
        if isinstance(old, int) and traced.setdefault(dim, old) != old:
            raise BadInputError(
                f"--dynamic calls axes of sizes {traced[dim]} and {old} both {dim!r}. Give them different names."
            )
        for tensor in inputs.values():
            shared = [isinstance(old, str) and size == old for size in tensor.shape or ()]
            tensor.shape = tensor.shape and [
                dim if shared[a] or (tensor.name, a) == (name, axis) else size for a, size in enumerate(tensor.shape)
            ]
    return traced


def _declare(model: Model, analysis: Analysis, name: str, size: int) -> None:
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    for tensor, axis in analysis.dims.places[name]:
        inputs[tensor].shape[axis] = size


def _rebuild(model: Model, analysis: Analysis, repair: Repair, resolver: Resolver) -> None:
    for name, size in repair.traced.items():
        is_batch = "batch" in name.lower() or all(axis == 0 for _, axis in analysis.dims.places[name])
        if size == 0 or (size == 1 and not is_batch):
            raise UnrepairableError(f"at {name} = {size} masks and positions leave no trace in the graph")
    equations = Equations(sample_sizes(analysis, repair.traced), repair.traced)
    propagator = SizePropagator(model, analysis.dims, equations)
    propagator.trace()
    SizeResolver(propagator, resolver).decide()
    for tensor in model.graph.inputs:
        for axis, dim in enumerate(propagator.analysis.info(tensor).shape or ()):
            if (
                isinstance(tensor.shape[axis], int)
                and isinstance(followed := equations.resolve(dim), ex.Expr)
                and ex.is_known(followed)
            ):
                tensor.shape[axis] = str(followed)
                repair.notes.append(f"axis {axis} of {tensor.name} follows: it is {followed}")
    editor = Editor(model)
    try:
        rebuild(propagator, resolver, editor)
    finally:
        editor.finish()
        model.graph.cleanup()
        repair.repaired = editor.repaired
        repair.only_shape_operands = editor.only_shape_operands
    for graph in list(all_graphs(model.graph))[1:]:  # their declared sizes are the traced ones
        for tensor in (*graph.inputs, *graph.outputs):
            tensor.shape = tensor.shape and [dim if dim == 1 else None for dim in tensor.shape]


def _check_freed(analysis: Analysis, repair: Repair) -> None:
    stuck = [f"node {node!r} still needs {name} = {size}" for name, (size, node) in pinned_dims(analysis).items()]
    if reasons := [*analysis.contradictions, *stuck]:
        repair.problem = repair.problem or _cannot_free(repair, reasons[0])
    analysis.contradictions.clear()  # they are the repair's, not the file's


def _cannot_free(repair: Repair, reason: str) -> str:
    return (
        f"the model is frozen at {listed(repair.traced)} and cannot be freed: {reason}. "
        "Export it again with dynamic axes, or convert it at that size (-ois INPUT:SIZES, and no --dynamic)."
    )
