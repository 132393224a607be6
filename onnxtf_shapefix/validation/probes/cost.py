"""Estimate what a probe costs, from the symbolic shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...ir.model import subgraphs

Shape = tuple[ex.Dim, ...] | None
_MOST_TRIPS = 10_000  # a larger limit stands for a while loop


class CostModel:
    def __init__(self, analysis: Analysis) -> None:
        graph = analysis.model.graph
        self._results = Counter[Shape]()
        self._count(analysis, graph, 1)
        self._ends = [analysis.info(tensor).shape for tensor in (*graph.inputs, *graph.outputs)]

    def _count(self, analysis: Analysis, graph: gs.Graph, times: int) -> None:
        for node in graph.nodes:
            for info in map(analysis.info, node.outputs):
                if info.constant is None:
                    self._results[info.shape] += times
            trips = analysis.info(node.inputs[0]).constant if node.op == "Loop" and node.inputs[0].name else None
            repeats = int(trips.item()) if trips is not None and trips.item() <= _MOST_TRIPS else 1
            for inner in subgraphs(node):
                self._count(analysis, inner, times * repeats)

    def peak_bytes(self, sizes: Mapping[str, int]) -> int:
        """A rough peak: copies of the inputs and outputs, and a few of the largest intermediate tensors at once."""
        ends = sum(_elements(shape, sizes) for shape in self._ends)
        return 4 * (3 * ends + 6 * max((_elements(shape, sizes) for shape in self._results), default=0))

    def values_computed(self, sizes: Mapping[str, int]) -> int:
        """The number of elements in all of the nodes' results, which the time of a run roughly follows."""
        return sum(count * _elements(shape, sizes) for shape, count in self._results.items())


def _elements(shape: Shape, sizes: Mapping[str, int]) -> int:
    try:
        count = ex.substitute(ex.product(shape or ()), sizes)
    except ZeroDivisionError:
        return 0
    return count if isinstance(count, int) else 0
