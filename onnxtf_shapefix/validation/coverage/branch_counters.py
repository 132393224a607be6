"""See which goals an input reaches, with a copy of the model that counts them.

before   y = If(c) { k = NonZero(x) ... }
after    y, inner = If(c) { k = NonZero(x) ...  [Size(k) > 0, Size(k) == 0] }    counts = [c, not c, *inner]
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, all_nodes, onnx_type, subgraphs
from ...runtime.runner import Tensors
from ..probes.plan import CoverageGoal
from ..reference.instruments import PREFIX
from ..reference.oracle import Oracle
from .branch_points import BranchPoint

_COUNTS = f"{PREFIX}_counts"
_FLOAT = onnx_type(np.float32)


class BranchCounters:
    """It is loaded when it is first asked."""

    def __init__(self, oracle: Oracle, points: Sequence[BranchPoint]) -> None:
        self._points = {point.node.name: point for point in points}
        self._places = {goal: place for place, goal in enumerate(goal for point in points for goal in point.cases)}
        self._oracle = oracle.variant(oracle.rounding, self._instrument)

    def reached(self, feed: Tensors) -> list[CoverageGoal]:
        """Raises WorkerError if the model refuses this input."""
        counts = self._oracle.run(feed, "repaired")[_COUNTS]
        return [goal for goal, place in self._places.items() if counts[place] > 0]

    def close(self) -> None:
        self._oracle.close()

    def _instrument(self, model: Model) -> None:
        self._add_counts(model, model.graph, gs.Variable(_COUNTS))

    def _add_counts(
        self, model: Model, graph: gs.Graph, result: gs.Variable, always: Sequence[CoverageGoal] = ()
    ) -> None:
        """The graph gains a last output, which has a count for every goal of the model."""
        builder = Builder(model, PREFIX)
        parts = [builder.tensor(self._marks(always))]
        for node in graph.nodes:
            point = self._points.get(node.name)
            goals = point.cases if point else ()
            if goals and node.op == "TopK":
                parts.append(self._count_experts(builder, node.outputs[1], goals))
            elif node.op != "Loop":
                counts = ((_count(builder, self._watched(node), goal), self._marks([goal])) for goal in goals)
                parts += [builder.op("Mul", count, marks) for count, marks in counts]
            inner = (other for body in subgraphs(node) for other in all_nodes(body))
            if (goals and node.op == "Loop") or any(other.name in self._points for other in inner):
                parts.append(self._from_subgraphs(builder, node, goals if node.op == "Loop" else ()))
        builder.op("Sum", *parts, out=result)
        result.dtype, result.shape = np.dtype(np.float32), [len(self._places)]
        graph.nodes, graph.outputs = [*graph.nodes, *builder.nodes], [*graph.outputs, result]

    def _count_experts(self, builder: Builder, indices: gs.Tensor, goals: Sequence[CoverageGoal]) -> gs.Tensor:
        """Count the tokens that chose each expert. A router's goals are adjacent, in the order of its indices."""
        is_chosen = builder.op("Equal", builder.op("Reshape", indices, [-1, 1]), np.arange(len(goals)))
        counts = builder.op("ReduceSum", builder.op("Cast", is_chosen, to=_FLOAT), [0], keepdims=0)
        first = self._places[goals[0]]
        return builder.op("Pad", counts, [first, len(self._places) - first - len(goals)])

    def _from_subgraphs(self, builder: Builder, node: gs.Node, always: Sequence[CoverageGoal]) -> gs.Tensor:
        model = builder.model
        for inner in subgraphs(node):
            self._add_counts(model, inner, model.variable(_COUNTS + "_inner"), always)
        node.outputs.append(counts := model.variable(_COUNTS + "_outer"))
        for name in {"scan_output_axes", "scan_output_directions"} & node.attrs.keys():
            node.attrs[name] = [*node.attrs[name], 0]
        # A loop gives a row for each turn, and perhaps none.
        rows = builder.op(
            "Concat", builder.op("Reshape", counts, [-1, len(self._places)]), self._marks([])[None], axis=0
        )
        return builder.op("ReduceSum", rows, [0], keepdims=0)

    def _watched(self, node: gs.Node) -> gs.Tensor:
        """In this copy: the node's result, an operand, or what an operand was cast from."""
        behind = [source for operand in node.inputs for maker in operand.inputs for source in maker.inputs]
        name = self._points[node.name].watched.name
        return next(tensor for tensor in (*node.outputs, *node.inputs, *behind) if tensor.name == name)

    def _marks(self, goals: Sequence[CoverageGoal]) -> np.ndarray:
        marks = np.zeros(len(self._places), np.float32)
        marks[[self._places[goal] for goal in goals]] = 1
        return marks


def _count(builder: Builder, watched: gs.Tensor, goal: CoverageGoal) -> gs.Tensor:
    op = builder.op
    holds = op("Greater", op("Size", watched), 0) if goal.kind == "size" else watched
    holds = op("Not", holds) if goal.outcome in ("else", "false", "empty") else holds
    flat = op("Reshape", op("Cast", holds, to=_FLOAT), [-1])
    return op("ReduceSum", op("Concat", flat, np.zeros(1, np.float32), axis=0), keepdims=0)
