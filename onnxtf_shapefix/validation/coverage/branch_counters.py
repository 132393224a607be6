"""See which cases an input reaches, with a copy of the model that counts them.

before   y = If(c) { k = NonZero(x) ... }
after    y, inner = If(c) { k = NonZero(x) ...  [Size(k) > 0, Size(k) == 0] }    counts = [c, not c, *inner]
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, onnx_type, subgraphs
from ...runtime.runner import Tensors
from ..probes.plan import CoverageGoal
from ..reference.instruments import PREFIX
from ..reference.oracle import Oracle
from .branch_points import BranchPoint

_COUNTS = f"{PREFIX}_counts"
_FLOAT = onnx_type(np.float32)


class BranchCounters:
    """It is loaded when it is first asked."""

    def __init__(self, oracle: Oracle, decisions: Sequence[BranchPoint]) -> None:
        self._decisions = {decision.node.name: decision for decision in decisions}
        self._places = {case: place for place, case in enumerate(case for d in decisions for case in d.cases)}
        self._oracle = oracle.variant(oracle.rounding, self._instrument)

    def reached(self, feed: Tensors) -> list[CoverageGoal]:
        """Raises WorkerError if the model refuses this input."""
        counts = self._oracle.run(feed, "repaired")[_COUNTS]
        return [case for case, place in self._places.items() if counts[place] > 0]

    def close(self) -> None:
        self._oracle.close()

    def _instrument(self, model: Model) -> None:
        self._add_counts(model, model.graph, gs.Variable(_COUNTS))

    def _add_counts(
        self, model: Model, graph: gs.Graph, result: gs.Variable, always: Sequence[CoverageGoal] = ()
    ) -> None:
        """The graph gains a last output, which has a count for every case of the model."""
        builder = Builder(model, PREFIX)
        parts = [builder.tensor(self._marks(always))]
        for node in graph.nodes:
            decision = self._decisions.get(node.name)
            cases = decision.cases if decision else ()
            for case in cases if node.op != "Loop" else ():
                parts.append(builder.op("Mul", _count(builder, self._watched(node), case), self._marks([case])))
            if subgraphs(node):
                parts.append(self._from_subgraphs(builder, node, cases if node.op == "Loop" else ()))
        builder.op("Sum", *parts, out=result)
        result.dtype, result.shape = np.dtype(np.float32), [len(self._places)]
        graph.nodes, graph.outputs = [*graph.nodes, *builder.nodes], [*graph.outputs, result]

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
        name = self._decisions[node.name].watched.name
        return next(tensor for tensor in (*node.outputs, *node.inputs, *behind) if tensor.name == name)

    def _marks(self, cases: Sequence[CoverageGoal]) -> np.ndarray:
        marks = np.zeros(len(self._places), np.float32)
        marks[[self._places[case] for case in cases]] = 1
        return marks


def _count(builder: Builder, watched: gs.Tensor, case: CoverageGoal) -> gs.Tensor:
    op = builder.op
    holds = op("Greater", op("Size", watched), 0) if case.kind == "size" else watched
    holds = op("Not", holds) if case.outcome in ("else", "false", "empty") else holds
    flat = op("Reshape", op("Cast", holds, to=_FLOAT), [-1])
    return op("ReduceSum", op("Concat", flat, np.zeros(1, np.float32), axis=0), keepdims=0)
