"""Append tensors and operators to one subgraph of a .tflite model."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Subgraph, Tensor, record
from .graph import Type as Type


class GraphEditor:
    """Tensors are given by their indices. A shape has -1 for a dynamic dim."""

    def __init__(self, lite: LiteModel, graph: Subgraph, prefix: str = "added") -> None:
        self.lite = lite
        self.graph = graph
        self._prefix = prefix  # starts the names of new tensors
        self._constants: dict[tuple[str, tuple[int, ...], bytes], int] = {}

    def take_operators(self) -> list[LiteOp]:
        """Empty the graph, for the caller to fill again in order with `keep` and `op`."""
        operators = self.graph.operators
        self.graph.operators = []
        return operators

    def keep(self, operator: LiteOp) -> None:
        self.graph.operators.append(operator)

    def keep_with_shape(self, operator: LiteOp, shape: list[int]) -> None:
        """Keep an operator whose result now has this shape, and reshape that to the one it had."""
        [result] = operator.outputs
        self.keep(operator)
        if shape != self.shape(result):
            operator.outputs = [self.tensor(shape, self.type(result))]
            self.op(Operator.RESHAPE, [*operator.outputs, self.constant(self.shape(result))], result)

    def drop_unused_operators(self) -> None:
        needed, kept = set(self.graph.outputs), []
        for operator in reversed(self.take_operators()):
            if needed.intersection(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.graph.operators = kept[::-1]

    def integers(self, index: int) -> list[int]:
        """The elements of an int32 constant."""
        return list(map(int, self.lite.contents(self.graph.tensors[index], np.int32)))

    def shape(self, index: int) -> list[int]:
        return self.graph.tensors[index].dims

    def type(self, index: int) -> int:
        return self.graph.tensors[index].type

    def is_constant(self, index: int) -> bool:
        return self.lite.is_constant(self.graph.tensors[index])

    def tensor(self, shape: Sequence[int], type: int = Type.FLOAT32, buffer: int = 0) -> int:
        name = f"{self._prefix}_{len(self.graph.tensors)}".encode()
        tensor = record(Tensor, name=name, type=type, buffer=buffer, hasRank=True)
        tensor.shape = [1 if dim < 0 else dim for dim in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        return self.graph.add(tensor)

    def like(self, index: int) -> int:
        """Add a tensor of the same shape and type as another."""
        return self.tensor(self.shape(index), self.type(index))

    def constant(self, values: Any, dtype: Any = np.int32, streamed: bool = False) -> int:
        """Add a constant, unless this editor has added it already. A `streamed` one is stored after the graph."""
        array = np.asarray(values, dtype)
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            buffer = self.lite.add_array(array) if streamed else self.lite.add_inline(array)
            self._constants[key] = self.tensor(array.shape, getattr(Type, array.dtype.name.upper()), buffer)
        return self._constants[key]

    def op(self, kind: int, inputs: Sequence[int], result: int, options: Any = None, version: int = 1) -> int:
        operator = record(LiteOp, inputs=list(inputs), outputs=[result])
        self.lite.set_kind(operator, kind, version)
        operator.set_options(options)
        self.keep(operator)
        return result

    def elementwise(self, kind: int, *inputs: int) -> int:
        """Append an operator whose result has the shape and the type of its first operand."""
        return self.op(kind, inputs, self.like(inputs[0]))

    def copy(self, index: int, kind: int = Operator.CAST) -> int:
        """Append a Cast, a Bitcast, a Tile or a Pack that changes no value."""
        tensor = copy.copy(self.graph.tensors[index])
        tensor.buffer = 0
        result = self.graph.add(tensor)
        if kind == Operator.PACK:
            tensor.shape = [1]
            tensor.shapeSignature = None
            return self.op(kind, [index], result, record(schema.PackOptionsT, valuesCount=1))
        if kind == Operator.TILE:
            ones = np.ones(len(tensor.dims), np.int32)
            repeats = record(Tensor, name=f"once_{result}", type=Type.INT32, shape=[ones.size])
            repeats.buffer = self.lite.add_array(ones)
            return self.op(kind, [index, self.graph.add(repeats)], result)
        return self.op(kind, [index], result)

    def reshape(self, index: int, shape: Sequence[int]) -> int:
        """Reshape to a shape with at most one dynamic dim."""
        if self.shape(index) == list(shape):
            return index
        result = self.tensor(shape, self.type(index))
        return self.op(Operator.RESHAPE, [index, self.constant(shape)], result)

    def reshape_or_view(self, index: int, shape: Sequence[int]) -> int:
        """Reshape a tensor. A constant gets no operator, but another tensor with the same buffer."""
        if self.is_constant(index):
            return self.tensor(shape, self.type(index), self.graph.tensors[index].buffer)
        return self.reshape(index, shape)

    def slice(self, index: int, start: Sequence[int], shape: Sequence[int]) -> int:
        if self.shape(index) == list(shape):
            return index
        result = self.tensor(shape, self.type(index))
        return self.op(Operator.SLICE, [index, self.constant(start), self.constant(shape)], result)

    def join(self, *vectors: int) -> int:
        """Concatenate tensors of one axis."""
        result = self.tensor([sum(self.shape(index)[0] for index in vectors)], self.type(vectors[0]))
        return self.op(Operator.CONCATENATION, vectors, result, schema.ConcatenationOptionsT())

    def shape_of(self, index: int) -> int:
        result = self.tensor([len(self.shape(index))], Type.INT32)
        return self.op(Operator.SHAPE, [index], result, record(schema.ShapeOptionsT, outType=Type.INT32))

    def count(self, index: int, each: int) -> int:
        """Return how many runs of `each` elements a tensor holds, or -1 if that is dynamic."""
        shape = self.shape(index)
        return -1 if -1 in shape else math.prod(shape) // each

    def unflatten(self, rows: int, like: int, rank: int, result: int, columns: int | None = None) -> int:
        """Reshape a matrix to the first `rank` dims of another tensor, and `columns`, which default to its own."""
        leading = self.shape(like)[:rank]
        columns = columns or self.shape(rows)[-1]
        if leading.count(-1) <= 1:
            return self.op(Operator.RESHAPE, [rows, self.constant([*leading, columns])], result)
        dims = self.shape_of(like)
        if rank < len(self.shape(like)):
            first = self.constant(range(rank))  # unlike a Slice, a Gather is computed while tensors are allocated
            dims = self.op(Operator.GATHER, [dims, first], self.tensor([rank], Type.INT32), schema.GatherOptionsT())
        return self.op(Operator.RESHAPE, [rows, self.join(dims, self.constant([columns]))], result)

    def reduce(self, kind: int, index: int, axes: Sequence[int], keep: bool) -> int:
        shape = [1 if axis in axes else dim for axis, dim in enumerate(self.shape(index)) if keep or axis not in axes]
        options = record(schema.ReducerOptionsT, keepDims=keep)
        return self.op(kind, [index, self.constant(axes)], self.tensor(shape), options)

    def add_after(self, operator: LiteOp, term: int, partial_sum: int) -> None:
        """Make a kept matmul or convolution write to `partial_sum`, and add `term` before its fused activation."""
        [result], options = operator.outputs, operator.builtinOptions
        adding = record(schema.AddOptionsT, fusedActivationFunction=options.fusedActivationFunction)
        options.fusedActivationFunction = schema.ActivationFunctionType.NONE
        operator.outputs = [partial_sum]
        self.op(Operator.ADD, [partial_sum, term], result, adding)


def editors(lite: LiteModel) -> Iterator[GraphEditor]:
    """Yield an editor for each subgraph."""
    return (GraphEditor(lite, graph) for graph in lite.subgraphs)
