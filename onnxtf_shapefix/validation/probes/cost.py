"""Estimate what a probe costs, from the symbolic shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...ir.model import all_nodes

Shape = tuple[ex.Dim, ...] | None


class CostModel:
    def __init__(self, analysis: Analysis) -> None:
        graph = analysis.model.graph
        results = (analysis.info(tensor) for node in all_nodes(graph) for tensor in node.outputs)
        self._results = Counter(info.shape for info in results if info.constant is None)
        self._ends = [analysis.info(tensor).shape for tensor in (*graph.inputs, *graph.outputs)]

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
