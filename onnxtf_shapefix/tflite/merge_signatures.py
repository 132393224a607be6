"""Gather separately converted signatures in one file, in which equal constants are one buffer."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..ir.packed import PackedWeight
from ..ir.weights import release_pages
from .flatbuffer import LiteModel

_SUBGRAPH_FIELDS = ("thenSubgraphIndex", "elseSubgraphIndex", "condSubgraphIndex", "bodySubgraphIndex")
_SAMPLED = 16


class Merger:
    def __init__(self) -> None:
        self.lite: LiteModel | None = None
        self._buffers: dict[Hashable, list[tuple[Any, int]]] = {}

    def add(self, part: LiteModel, key: str, inputs: list[str], outputs: list[str]) -> LiteModel:
        """Add a converted signature, which is changed in doing so, and return the merged model so far."""
        if self.lite is None:
            self.lite = part.copy()
            self.lite.model.subgraphs, self.lite.model.signatureDefs = [], []
        lite, first = self.lite, len(self.lite.model.subgraphs)
        moved = {0: 0}
        for graph in part.model.subgraphs:
            for tensor in graph.tensors:
                if tensor.buffer not in moved:
                    moved[tensor.buffer] = self._buffer(lite, part, tensor.buffer) if part.is_constant(tensor) else 0
                tensor.buffer = moved[tensor.buffer]
                tensor.name = None  # TensorFlow's long names would be a large part of a small file
            for operator in graph.operators:
                version = part.model.operatorCodes[operator.opcodeIndex].version
                operator.opcodeIndex = lite.opcode(part.kind(operator), version)
                for name in _SUBGRAPH_FIELDS:
                    if hasattr(operator.builtinOptions, name):
                        setattr(operator.builtinOptions, name, getattr(operator.builtinOptions, name) + first)
            lite.model.subgraphs.append(graph)
        lite.model.subgraphs[first].name = key
        lite.set_signature(inputs, outputs, key, first)
        release_pages()
        return lite

    def _buffer(self, lite: LiteModel, part: LiteModel, index: int) -> int:
        values = part.streamed[index][1]() if index in part.streamed else part.model.buffers[index].data
        alike = self._buffers.setdefault(_summary(values), [])
        if found := next((buffer for other, buffer in alike if _are_equal(values, other)), None):
            return found
        if index in part.streamed:
            lite.add_buffer(*part.streamed[index])
        else:
            lite.model.buffers.append(part.model.buffers[index])
        alike.append((values, len(lite.model.buffers) - 1))
        return alike[-1][1]


def _summary(values: Any) -> Hashable:
    array = values.scales if isinstance(values, PackedWeight) else values
    sample = array.flat[:: max(array.size // _SAMPLED, 1)]
    return type(values) is PackedWeight, values.shape, values.dtype.name, sample.tobytes()


def _are_equal(a: Any, b: Any) -> bool:
    if not isinstance(a, PackedWeight):
        return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
    same_layout = (a.bits, a.block, a.is_transposed) == (b.bits, b.block, b.is_transposed)
    parts = ((a.scales, b.scales), (a.zero_points, b.zero_points), (a.read_codes(), b.read_codes()))
    return same_layout and all(np.array_equal(*pair) for pair in parts)
