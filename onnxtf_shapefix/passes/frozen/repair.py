"""The steps of a repair: find what is frozen, follow it, decide, rebuild, and prove that it is free.

    x[1, 13, 32] -> Reshape([1, 13, 4, 8]) -> ... -> Add(mask[13, 13])
becomes
    x[1, seq, 32] -> Reshape([1, seq, 4, 8]) -> ... -> Add(Where(column <= row, 0, -inf))
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...errors import BadInputError, ConversionError
from ...ir.editing import unknown_name
from ...ir.model import Model, all_graphs
from ...results import Change, FrozenNode
from ...shapes import expr as ex
from ...shapes.analysis import Analysis, analyse
from ..fixing import declare_outputs
from .deciding import Choices, decide
from .detection import is_width, pinned_dims, sample_sizes
from .equations import Equations
from .lifting import Tracer
from .rebuilding import Rebuilder, UnrepairableError
from .scalars import find_suspects


@dataclass
class Repair:
    traced: dict[str, int] = field(default_factory=dict)
    repaired: list[FrozenNode] = field(default_factory=list)
    undecided: list[FrozenNode] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def changes(self) -> list[Change]:
        return [Change("frozen sizes", node.node, f"{node.frozen} became {node.readings[0]}") for node in self.repaired]

    def require_settled(self) -> None:
        if self.undecided:
            lines = [f"the graph does not say what these numbers mean at other sizes (traced: {_listed(self.traced)}):"]
            for node in self.undecided:
                lines.append(f"  {node.op} node {node.node!r} has {node.frozen}. Pick one:")
                lines += [
                    f"    --reading {shlex.quote(f'{node.node}={n}')}    {text}"
                    for n, text in enumerate(node.readings, 1)
                ]
            raise ConversionError("\n".join(lines))
        if self.problem:
            raise ConversionError(self.problem)


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def repair_frozen(
    model: Model, freed: Mapping[tuple[str, int], str], traced: Mapping[str, int], readings: Mapping[str, int]
) -> tuple[Analysis, Repair]:
    """Repair the model in place. What stands in the way is in the result, not raised, so that `inspect` can show it."""
    declared = {tensor.name: list(tensor.shape or ()) for tensor in model.graph.inputs}
    repair, choices = Repair(_free_axes(model, freed)), Choices(readings)
    analysis = analyse(model)
    for name in traced.keys() - analysis.dims.places.keys():
        raise unknown_name("dynamic dim", name, analysis.dims.places)
    repair.traced |= traced
    for name, (size, node) in pinned_dims(analysis, repair.traced).items():
        if size is None:
            repair.problem = (
                f"node {node!r} freezes {name}, at a size that the graph does not tell. Give it: --traced {name}=SIZE"
            )
        elif is_width(analysis, name, node):
            _declare(model, analysis, name, size)
            repair.notes.append(f"{name} is declared dynamic, but the weights of {node} fix it at {size}")
        else:
            repair.traced[name] = size
    analysis = analyse(model) if repair.notes else analysis
    if repair.traced and not repair.problem and not (analysis.contradictions and not freed):
        try:
            _rebuild(model, analysis, repair, choices)
        except UnrepairableError as error:
            repair.problem = _cannot_free(repair, str(error))
        analysis = analyse(model)
        _check_freed(analysis, repair)
        declare_outputs(analysis)
        for name, places in analysis.dims.places.items():  # axes that followed were traced too
            for tensor, axis in places:
                if isinstance(size := declared[tensor][axis], int):
                    repair.traced[name] = size
    for name in readings.keys() - set(choices.asked):
        raise unknown_name("undecided node", name, choices.asked)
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


def _rebuild(model: Model, analysis: Analysis, repair: Repair, choices: Choices) -> None:
    for name, size in repair.traced.items():
        is_batch = "batch" in name.lower() or all(axis == 0 for _, axis in analysis.dims.places[name])
        if size == 0 or (size == 1 and not is_batch):
            raise UnrepairableError(f"at {name} = {size} masks and positions leave no trace in the graph")
    equations = Equations(sample_sizes(analysis, repair.traced), repair.traced)
    tracer = Tracer(model, analysis.dims, equations)
    tracer.trace()
    decide(tracer, choices)
    for tensor in model.graph.inputs:
        for axis, dim in enumerate(tracer.analysis.info(tensor).shape or ()):
            if (
                isinstance(tensor.shape[axis], int)
                and isinstance(followed := equations.resolve(dim), ex.Expr)
                and ex.is_known(followed)
            ):
                tensor.shape[axis] = str(followed)
                repair.notes.append(f"axis {axis} of {tensor.name} follows: it is {followed}")
    rebuilder, suspects = Rebuilder(tracer, choices), list(find_suspects(tracer))
    try:
        for operand in tracer.operands:
            rebuilder.operand(operand)
        for carrier in tracer.carriers:
            rebuilder.carrier(carrier)
        for suspect in suspects:
            rebuilder.suspect(suspect)
    finally:
        rebuilder.finish()
        model.graph.cleanup()
        repair.repaired, repair.undecided = rebuilder.repaired, choices.undecided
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
        f"the model is frozen at {_listed(repair.traced)} and cannot be freed: {reason}. "
        "Export it again with dynamic axes, or convert it at that size (-ois INPUT:SIZES, and no --dynamic)."
    )
