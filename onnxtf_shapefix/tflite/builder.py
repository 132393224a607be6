"""Append operators to one subgraph of a .tflite model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .flatbuffer import LiteModel, Operator, declared_shape

Type = schema.TensorType
_TYPES = {"float32": Type.FLOAT32, "int32": Type.INT32}


class GraphEditor:
    """Tensors are given by their indices. A shape has -1 for a dynamic dim."""

    def __init__(self, lite: LiteModel, graph: Any) -> None:
        self.lite, self.graph = lite, graph
        self._constants: dict[tuple[str, tuple[int, ...], bytes], int] = {}

    def take_operators(self) -> list[Any]:
        """Empties the graph, for the caller to fill again in order."""
        operators, self.graph.operators = self.graph.operators, []
        return list(operators)

    def shape(self, index: int) -> list[int]:
        return declared_shape(self.graph.tensors[index])

    def tensor(self, shape: Sequence[int], type: int = Type.FLOAT32, buffer: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.type, tensor.buffer = f"added_{len(self.graph.tensors)}".encode(), type, buffer
        tensor.shape, tensor.hasRank = [1 if dim < 0 else dim for dim in shape], True
        tensor.shapeSignature = list(shape) if -1 in shape else None
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, values: Any, dtype: Any = np.int32) -> int:
        array = np.asarray(values, dtype)
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            buffers = self.lite.model.buffers
            buffers.append(schema.BufferT())
            buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
            self._constants[key] = self.tensor(array.shape, _TYPES[array.dtype.name], len(buffers) - 1)
        return self._constants[key]

    def op(self, kind: int, inputs: Sequence[int], result: int, options: Any = None, version: int = 1) -> int:
        operator = schema.OperatorT()
        operator.opcodeIndex, operator.inputs, operator.outputs = self.lite.opcode(kind, version), [*inputs], [result]
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.graph.operators.append(operator)
        return result

    def reshape(self, index: int, shape: Sequence[int]) -> int:
        """At most one dim may be dynamic."""
        if self.shape(index) == list(shape):
            return index
        result = self.tensor(shape, self.graph.tensors[index].type)
        return self.op(Operator.RESHAPE, [index, self.constant(shape)], result)

    def unflatten(self, rows: int, like: int, rank: int, result: int) -> int:
        """Give a matrix the first `rank` dims of another tensor in place of its first."""
        leading, columns = self.shape(like)[:rank], self.shape(rows)[-1]
        if leading.count(-1) <= 1:
            return self.op(Operator.RESHAPE, [rows, self.constant([*leading, columns])], result)
        sizing = options_of(schema.ShapeOptionsT, outType=Type.INT32)
        dims = self.op(Operator.SHAPE, [like], self.tensor([len(self.shape(like))], Type.INT32), sizing)
        if rank < len(self.shape(like)):
            span = [self.constant([0]), self.constant([rank])]
            dims = self.op(Operator.SLICE, [dims, *span], self.tensor([rank], Type.INT32))
        joined = self.tensor([rank + 1], Type.INT32)
        self.op(Operator.CONCATENATION, [dims, self.constant([columns])], joined, schema.ConcatenationOptionsT())
        return self.op(Operator.RESHAPE, [rows, joined], result)

    def reduce(self, kind: int, index: int, axes: Sequence[int], keep: bool) -> int:
        shape = [1 if axis in axes else dim for axis, dim in enumerate(self.shape(index)) if keep or axis not in axes]
        options = options_of(schema.ReducerOptionsT, keepDims=keep)
        return self.op(kind, [index, self.constant(axes)], self.tensor(shape), options)


def options_of(kind: type, **fields: Any) -> Any:
    options = kind()
    vars(options).update(fields)
    return options
