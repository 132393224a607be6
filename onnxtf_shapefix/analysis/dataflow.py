"""Where the values of a tensor go and where they come from, across subgraphs. Each walk is linear in the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.model import all_nodes, is_float, operand, subgraphs
from ..ir.operators import Trait, has, operator_of
from .shapes import expr as ex
from .shapes.analysis import Analysis

# Whether a walk goes through this operand of this node.
Passes = Callable[[gs.Node, int], bool]
READS_SHAPE = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
ORDERS = {"ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression"}
ROUNDS = {"Floor", "Ceil", "Round", "Sign", "Mod"}
_JUMPS = {*ORDERS, *ROUNDS, "Unique", "NonZero", "ThresholdedRelu", "Shrink"}
_MOST_TRIPS = 1000
# Every runtime gives the same bits for these.
_EXACT = {
    "Abs", "Neg", "Relu", "Clip", "Max", "Min", "Where", "Concat", "Split", "Gather", "GatherElements", "GatherND",
    "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK", "Compress", "Trilu", "If", "Loop", "Scan",
    "ConstantOfShape", "Range", "OneHot", "Floor", "Ceil", "Round", "Sign", "Dropout",
}  # fmt: skip
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Sum", "ReduceSum", "CumSum"}


def carries_values(node: gs.Node, index: int) -> bool:
    if node.op in READS_SHAPE or node.op == "ConstantOfShape":
        return False
    return index == 0 or not has(node, Trait.REARRANGES)


def is_exact(node: gs.Node) -> bool:
    return node.op in _EXACT or has(node, Trait.REARRANGES)


def keeps_values(node: gs.Node, index: int) -> bool:
    """Whether the result holds this operand's values, but for their signs."""
    if node.op == "Where":
        return index > 0
    return is_exact(node) and node.op not in ROUNDS and (index == 0 or node.op in ("Concat", "Max", "Min"))


def is_data(node: gs.Node, index: int) -> bool:
    operator = operator_of(node)
    return index < operator.data_operands and index not in operator.roles


class Flow:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph = analysis, analysis.model.graph
        self.nodes = list(all_nodes(self.graph))
        # Values also cross the borders of subgraphs, where no node reads them.
        self._onward: dict[str, list[gs.Tensor]] = defaultdict(list)
        self._back: dict[str, list[gs.Tensor]] = defaultdict(list)
        for source, target in (link for node in self.nodes for link in _links(node)):
            self._onward[source.name].append(target)
            self._back[target.name].append(source)

    def downstream(self, sources: Iterable[gs.Tensor], passes: Passes = carries_values) -> dict[str, gs.Tensor]:
        """The sources, and all that they reach."""

        def following(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
            yield from self._onward.get(tensor.name, ())
            yield from (result for node, index in readers(tensor) if passes(node, index) for result in node.outputs)

        return _closure(sources, following)

    def upstream(self, targets: Iterable[gs.Tensor], passes: Passes = carries_values) -> dict[str, gs.Tensor]:
        """The targets, and all that reaches them, nearest first."""

        def preceding(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
            yield from self._back.get(tensor.name, ())
            yield from (t for node in tensor.inputs for index, t in enumerate(node.inputs) if passes(node, index))

        return _closure(targets, preceding)

    def uses(self, source: gs.Tensor, passes: Passes = keeps_values) -> list[tuple[gs.Node, int]]:
        return [use for tensor in self.downstream([source], passes).values() for use in readers(tensor)]

    def is_real(self, tensor: gs.Tensor) -> bool:
        return is_float(self.analysis.info(tensor).dtype)

    def has_known_shape(self, tensor: gs.Tensor) -> bool:
        shape = self.analysis.info(tensor).shape
        return shape is not None and all(map(ex.is_known, shape))

    @cached_property
    def measured(self) -> dict[str, gs.Tensor]:
        """What depends on real numbers that vary, as opposed to masks, counts and sizes."""
        looked_up = [
            node.outputs[0]
            for node in self.nodes
            if node.op == "Gather" and self.analysis.info(node.inputs[0]).constant is not None
            if self.analysis.info(node.outputs[0]).value is None
        ]
        drawn = [node.outputs[0] for node in self.nodes if has(node, Trait.RANDOM)]
        return self.downstream([*filter(self.is_real, [*self.graph.inputs, *looked_up]), *drawn])

    @cached_property
    def inexact(self) -> dict[str, gs.Tensor]:
        """The floats whose last bits may differ between runtimes. Arithmetic on whole numbers must not."""

        def rounds(node: gs.Node) -> bool:
            return not is_exact(node) and (node.op not in _ARITHMETIC or node.outputs[0].name in self.measured)

        made = [t for node in self.nodes if node.outputs and rounds(node) for t in node.outputs if self.is_real(t)]
        varying = [tensor for tensor in made if self.analysis.info(tensor).constant is None]
        return self.downstream(varying, lambda node, index: self.is_real(node.inputs[index]))

    @cached_property
    def sets_sizes(self) -> dict[str, gs.Tensor]:
        """What decides, without limit, how large a tensor is or how long a loop runs."""
        sizes, conditions = list[gs.Tensor | None](), list[gs.Tensor]()
        for node in self.nodes:
            if node.op in ("Range", "Resize"):
                sizes += node.inputs[node.op == "Resize" :]
            elif node.op == "Loop":
                sizes.append(operand(node, 0))
                is_limited = node.inputs[0].name and _is_modest(self.analysis.info(node.inputs[0]).constant)
                conditions += [] if is_limited else node.attrs["body"].outputs[:1]
            elif (index := 1 if node.op == "OneHot" else operator_of(node).size_operand) is not None:
                sizes.append(operand(node, index))

        def is_unbounded(node: gs.Node, index: int) -> bool:
            return carries_values(node, index) and not (has(node, Trait.COMPARES) or node.op in {*ORDERS, "NonZero"})

        return self.upstream([size for size in sizes if size is not None], is_unbounded) | self.upstream(conditions)

    @cached_property
    def grows_with_values(self) -> bool:
        """As in speech synthesis, where predicted durations set the length of the sound."""
        return any(name in self.measured for name in self.sets_sizes)

    @cached_property
    def inputs_at_jumps(self) -> set[str]:
        """The real inputs whose own values are rounded, compared or ranked, so that their last bit may matter."""

        def jumps(node: gs.Node) -> bool:
            if node.op == "Cast":
                return not self.is_real(node.outputs[0])
            return node.op in _JUMPS or has(node, Trait.COMPARES)

        reals = filter(self.is_real, self.graph.inputs)
        return {tensor.name for tensor in reals if any(jumps(node) for node, _ in self.uses(tensor))}


def _is_modest(trips: np.ndarray | None) -> bool:
    """Exporters give a while loop the largest integer for a limit."""
    return trips is not None and bool((trips <= _MOST_TRIPS).all())


def readers(tensor: gs.Tensor) -> list[tuple[gs.Node, int]]:
    nodes = {id(node): node for node in tensor.outputs}.values()
    return [(node, index) for node in nodes for index, other in enumerate(node.inputs) if other is tensor]


def _links(node: gs.Node) -> Iterator[tuple[gs.Tensor, gs.Tensor]]:
    for graph in subgraphs(node):
        yield from zip(graph.outputs[node.op == "Loop" :], node.outputs, strict=False)
        yield from zip(node.inputs[node.op == "Loop" :], graph.inputs[node.op == "Loop" :], strict=False)
        yield from zip(graph.outputs, graph.inputs[node.op == "Loop" :], strict=False)


def _closure(start: Iterable[gs.Tensor], step: Callable[[gs.Tensor], Iterator[gs.Tensor]]) -> dict[str, gs.Tensor]:
    found = {tensor.name: tensor for tensor in start if tensor.name}
    queue = list(found.values())
    for tensor in queue:
        for other in step(tensor):
            if other.name and other.name not in found:
                found[other.name] = other
                queue.append(other)
    return found
