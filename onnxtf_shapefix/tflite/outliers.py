"""Transform the input of a matmul whose weight is about to become integers. quantise/outliers.py has the arithmetic.

before      FULLY_CONNECTED(x, w)
smoothed    FULLY_CONNECTED(MUL(x, multipliers), w')
rotated     FULLY_CONNECTED(RESHAPE(FULLY_CONNECTED(RESHAPE(MUL(x, multipliers)), hadamard)), w')
split       ADD(FULLY_CONNECTED(MUL(x, mask), w), FULLY_CONNECTED(GATHER(x, channels), those columns of w))
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..quantise.outliers import InputTransform, hadamard
from ..quantise.selection import KernelWeight
from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Subgraph, Type, record


@dataclass(frozen=True)
class TransformedWeight:
    transform: InputTransform
    split_columns: np.ndarray | None

    @classmethod
    def of(cls, weight: KernelWeight, transform: InputTransform) -> TransformedWeight:
        if transform.changes_weight:
            return cls(transform, None)
        return cls(transform, np.asarray(weight.values).reshape(weight.rows, -1).take(transform.split_channels, 1))


def transform_inputs(lite: LiteModel, weights: Mapping[int, TransformedWeight]) -> set[int]:
    """Rewrite each matmul with one of these buffers. Return the new buffers that must stay float32."""
    buffers = _Buffers(lite)
    for graph in lite.subgraphs:
        _InputRewriter(lite, graph, buffers).rewrite(weights)
    return buffers.exact


class _Buffers:
    """The new constants, which every subgraph shares."""

    def __init__(self, lite: LiteModel) -> None:
        self.lite = lite
        self.exact: set[int] = set()
        self._by_array: dict[int, int] = {}

    def add(self, array: np.ndarray, is_exact: bool) -> int:
        if id(array) not in self._by_array:
            self._by_array[id(array)] = self.lite.add_array(array)
        if is_exact:
            self.exact.add(self._by_array[id(array)])
        return self._by_array[id(array)]


class _InputRewriter(GraphEditor):
    def __init__(self, lite: LiteModel, graph: Subgraph, buffers: _Buffers) -> None:
        super().__init__(lite, graph, "outliers")
        self.buffers = buffers
        # Each by the input and its transform, since several matmuls may share both.
        self._transformed: dict[tuple[int, InputTransform], int] = {}
        self._split_off: dict[tuple[int, InputTransform], int] = {}

    def rewrite(self, weights: Mapping[int, TransformedWeight]) -> None:
        for operator in self.take_operators():
            is_matmul = operator.kind == Operator.FULLY_CONNECTED
            if is_matmul and (weight := weights.get(self.graph.tensors[operator.inputs[1]].buffer)):
                self._multiply(operator, weight)
            else:
                self.keep(operator)

    def _multiply(self, operator: LiteOp, weight: TransformedWeight) -> None:
        source, channels = operator.inputs[0], len(weight.transform.multipliers)
        if self.shape(source)[-1:] != [channels] and not operator.builtinOptions.keepNumDims:  # the kernel flattens it
            source = self.reshape(source, [self.count(source, channels), channels])
        key = source, weight.transform
        if key not in self._transformed:
            self._transformed[key] = self._transform(*key)
        operator.inputs[0] = self._transformed[key]
        self.keep(operator)
        if weight.split_columns is None:
            return
        if key not in self._split_off:
            self._split_off[key] = self._gather(source, weight.transform.split_channels)
        [result] = operator.outputs
        options = copy.copy(operator.builtinOptions)
        options.fusedActivationFunction = schema.ActivationFunctionType.NONE
        operands = [self._split_off[key], self._shared(weight.split_columns, is_exact=False), -1]
        term = self.op(Operator.FULLY_CONNECTED, operands, self.like(result), options, version=6)
        self.add_after(operator, term, self.like(result))

    def _transform(self, source: int, transform: InputTransform) -> int:
        operands = [source, self._shared(transform.multipliers)]
        scaled = self.op(Operator.MUL, operands, self.like(source), schema.MulOptionsT())
        if not (block := transform.hadamard_block):
            return scaled
        rank, channels = len(self.shape(source)), len(transform.multipliers)
        blocks = self.reshape(scaled, [self.count(source, block), block])
        operands = [blocks, self._shared(hadamard(block)), -1]
        rotated = self.op(Operator.FULLY_CONNECTED, operands, self.like(blocks), schema.FullyConnectedOptionsT(), 6)
        return self.unflatten(rotated, source, rank - 1, self.like(source), channels)

    def _gather(self, source: int, channels: np.ndarray) -> int:
        *leading, _ = self.shape(source)
        options = record(schema.GatherOptionsT, axis=len(leading))
        return self.op(
            Operator.GATHER, [source, self.constant(channels)], self.tensor([*leading, len(channels)]), options
        )

    def _shared(self, array: np.ndarray, is_exact: bool = True) -> int:
        return self.tensor(array.shape, Type.FLOAT32, self.buffers.add(array, is_exact))
