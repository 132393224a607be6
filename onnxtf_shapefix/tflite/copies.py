"""Keep XNNPACK from leaving out a copy, as it does before LiteRT 2.4.

    before   Concatenation(cache, new)                  Concatenation(a, b)           Reshape(x)
    after    Concatenation(cache, Same(new))            Same(Concatenation(a, b))     Same(Reshape(Same(x)))

When its workspace grows, XNNPACK sets each copy up again with stale addresses in LiteRT's arena. If the two ends then
seem to be one place, it drops the copy until the sizes change. That happens after an empty call, where a part's new
offset is the old distance between two tensors, and where the workspace is given the arena's old place.
Same(x) is Maximum(x, x). It is no copy to XNNPACK, and keeps the end of one in the workspace.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from .builder import GraphEditor, Type
from .flatbuffer import DELEGATED, LiteModel, Operator


def isolate_copies(lite: LiteModel) -> None:
    for graph in lite.model.subgraphs:
        _Isolator(lite, graph).run()


class _Isolator:
    def __init__(self, lite: LiteModel, graph: Any) -> None:
        self.lite, self.graph, self.editor = lite, graph, GraphEditor(lite, graph)
        self.makers, self.readers = lite.makers(graph), defaultdict[int, set[int]](set)
        for operator in graph.operators:
            for index in operator.inputs:
                self.readers[index].add(lite.kind(operator))

    def run(self) -> None:
        for operator in self.editor.take_operators():
            kind = self.lite.kind(operator)
            if kind == Operator.CONCATENATION and self._varies(operator.outputs[0]):
                self._join(operator)
            elif kind == Operator.RESHAPE and self._varies(operator.inputs[0]):
                self._reshape(operator)
            else:
                self.graph.operators.append(operator)

    def _reshape(self, operator: Any) -> None:
        source, shape = operator.inputs
        is_delegated = self.lite.is_constant(self.graph.tensors[shape])
        if is_delegated and not (self.makers.get(source) in DELEGATED and self._stays_inside(source)):
            operator.inputs = [self._same(source), shape]
        self._append(operator, then_same=is_delegated and not self._stays_inside(operator.outputs[0]))

    def _join(self, operator: Any) -> None:
        first, *others = operator.inputs
        is_cache = len(others) == 1 and first in self.graph.inputs  # too large for another pass over it
        if is_cache and self.makers.get(others[0]) != Operator.MAXIMUM:
            operator.inputs = [first, self._same(others[0])]
        elif not is_cache:
            at_the_start = min(self.graph.inputs, default=None)  # of the arena
            operator.inputs = [self._same(index) if index == at_the_start else index for index in operator.inputs]
        self._append(operator, then_same=not is_cache and self.readers[operator.outputs[0]] != {Operator.MAXIMUM})

    def _append(self, operator: Any, then_same: bool) -> None:
        self.graph.operators.append(operator)
        if then_same:
            result = int(operator.outputs[0])
            operator.outputs = [inner := self.editor.tensor(self.editor.shape(result))]
            self.editor.op(Operator.MAXIMUM, [inner, inner], result)

    def _same(self, index: int) -> int:
        return self.editor.op(Operator.MAXIMUM, [index, index], self.editor.tensor(self.editor.shape(index)))

    def _stays_inside(self, index: int) -> bool:
        """Whether XNNPACK alone is likely to read it."""
        return index not in self.graph.outputs and self.readers[index] <= {*DELEGATED, Operator.RESHAPE}

    def _varies(self, index: int) -> bool:
        return bool(self.graph.tensors[index].type == Type.FLOAT32) and -1 in self.editor.shape(index)
