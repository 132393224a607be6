"""Let LiteRT work out shapes when the inputs are resized, and not only as it runs.

    before   Pack(batch, Add(past, seq), 64)
    after    Concatenation([batch], Shape(Range(-1 * past, seq)), [64])

A few kernels compute their result while tensors are allocated, if their operands are known by then. Pack and Add do
not, and the first shape that waits puts off all that follow. CompiledModel then makes output buffers of a stale size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .flatbuffer import LiteModel, Operator, declared_shape

_PICK_FROM_THE_FIRST = {Operator.GATHER, Operator.RESHAPE, Operator.STRIDED_SLICE}
_COMPUTED_EARLY = {Operator.CONCATENATION, Operator.MUL, *_PICK_FROM_THE_FIRST}
# A sum is counted out in memory, so a constant term must be small.
_LARGEST_TERM = 1 << 16


def compute_sizes_early(lite: LiteModel) -> None:
    """Branches and loops are left alone: what they give is sized late in any case."""
    _Rewriter(lite, lite.model.subgraphs[0]).run()


class _Rewriter:
    def __init__(self, lite: LiteModel, graph: Any) -> None:
        self.lite, self.graph = lite, graph
        self.early = {i for i, tensor in enumerate(graph.tensors) if _holds_sizes(tensor) and lite.is_constant(tensor)}
        self.lengths = set(filter(self._is_small_length, self.early))  # early, and never negative
        self.vectors: dict[int, int] = {}  # for a scalar, the same as a vector of one
        self.packed: dict[int, list[int]] = {}  # for an early vector, its scalars
        self.constants: dict[str, int] = {}

    def run(self) -> None:
        operators, self.graph.operators = self.graph.operators, []
        for operator in operators:
            kind = self.lite.kind(operator)
            if kind == Operator.SLICE and self._takes_a_prefix(*operator.inputs):
                self._take_prefix(operator.inputs, int(operator.outputs[0]))
            elif len(operator.outputs) == 1 and _holds_sizes(self.graph.tensors[operator.outputs[0]]):
                self._compute(operator, kind, operator.inputs, int(operator.outputs[0]))
            else:
                self.graph.operators.append(operator)

    def _compute(self, operator: Any, kind: int, operands: list[int], result: int) -> None:
        is_scalar = not declared_shape(self.graph.tensors[result])
        if kind == Operator.PACK and self.early.issuperset(operands):
            self._append(Operator.CONCATENATION, [self._as_vector(index) for index in operands], result)
            self.packed[result] = operands
        elif kind == Operator.ADD and is_scalar and self.lengths.issuperset(operands) and _is_plain(operator):
            self._count_out(operands, result)
        else:
            self.graph.operators.append(operator)
            if kind != Operator.SHAPE and not (kind in _COMPUTED_EARLY and self.early.issuperset(operands)):
                return
        self.early.add(result)
        sources = operands[:1] if kind in _PICK_FROM_THE_FIRST else operands
        if kind == Operator.SHAPE or self.lengths.issuperset(sources):
            self.lengths.add(result)

    def _numbers(self, index: int) -> list[int] | None:
        tensor = self.graph.tensors[index]
        is_known = _holds_sizes(tensor) and self.lite.is_constant(tensor)
        return np.ravel(self.lite.contents(tensor, np.int32)).tolist() if is_known else None

    def _is_small_length(self, constant: int) -> bool:
        return all(0 <= number <= _LARGEST_TERM for number in self._numbers(constant) or [-1])

    def _takes_a_prefix(self, source: int, begin: int, size: int) -> bool:
        if -1 not in declared_shape(self.graph.tensors[source]) or size not in self.packed:
            return False
        return set(self._numbers(begin) or ()) == {0}

    def _take_prefix(self, operands: list[int], result: int) -> None:
        """Slice is sized late whenever its input has a dynamic dim. StridedSlice is not."""
        sizes = self.packed[operands[2]]
        options = schema.StridedSliceOptionsT()
        options.endMask = sum(1 << axis for axis, index in enumerate(sizes) if self._numbers(index) == [-1])
        self._append(Operator.STRIDED_SLICE, [*operands, self._constant([1] * len(sizes))], result)
        operator = self.graph.operators[-1]
        operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.StridedSliceOptions, options

    def _count_out(self, terms: list[int], result: int) -> None:
        first, second = terms
        start = self._append(Operator.MUL, [first, self._constant(-1)], self._tensor([]))
        steps = self._append(Operator.RANGE, [start, second, self._constant(1)], self._tensor([1]))
        self.graph.tensors[steps].shapeSignature = [-1]
        self.vectors[result] = self._append(Operator.SHAPE, [steps], self._tensor([1]))
        self._append(Operator.GATHER, [self.vectors[result], self._constant(0)], result)

    def _as_vector(self, scalar: int) -> int:
        if scalar not in self.vectors:
            source = self.graph.tensors[scalar]
            if self.lite.is_constant(source):
                self.vectors[scalar] = self._tensor([1], source.buffer)
            else:
                self.vectors[scalar] = self._append(Operator.RESHAPE, [scalar, self._constant([1])], self._tensor([1]))
        return self.vectors[scalar]

    def _append(self, kind: int, operands: list[int], result: int) -> int:
        self.lite.append_operator(self.graph, kind, operands[0], result)
        operator = self.graph.operators[-1]
        operator.inputs = operands
        if kind == Operator.CONCATENATION:
            operator.builtinOptionsType = schema.BuiltinOptions.ConcatenationOptions
            operator.builtinOptions = schema.ConcatenationOptionsT()
        elif kind == Operator.SHAPE:
            operator.builtinOptionsType = schema.BuiltinOptions.ShapeOptions
            operator.builtinOptions = schema.ShapeOptionsT()
            operator.builtinOptions.outType = schema.TensorType.INT32
        return result

    def _constant(self, values: int | list[int]) -> int:
        if (key := str(values)) not in self.constants:
            array = np.array(values, np.int32)
            buffer = self.lite.add_buffer(array.nbytes, lambda: array.reshape(-1))
            self.constants[key] = self._tensor(list(array.shape), buffer)
        return self.constants[key]

    def _tensor(self, shape: list[int], buffer: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.type, tensor.shape, tensor.buffer = schema.TensorType.INT32, shape, buffer
        tensor.name, tensor.hasRank = f"size_{len(self.graph.tensors)}", True
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1


def _holds_sizes(tensor: Any) -> bool:
    return bool(tensor.type == schema.TensorType.INT32 and len(declared_shape(tensor)) <= 1)


def _is_plain(addition: Any) -> bool:
    options = addition.builtinOptions
    return options is None or bool(options.fusedActivationFunction == schema.ActivationFunctionType.NONE)
