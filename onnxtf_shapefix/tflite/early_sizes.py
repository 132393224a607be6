"""Let LiteRT work out shapes when the inputs are resized, and not only as it runs.

    before   Pack(batch, Add(past, seq), 64)
    after    Concatenation([batch], Shape(Range(-1 * past, seq)), [64])

A few kernels compute their result while tensors are allocated, if their operands are known by then. Pack and Add do
not, and the first shape that waits puts off all that follow. CompiledModel then makes output buffers of a stale size.
"""

from __future__ import annotations

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import Op, Operator, Type, operators_named, record

_PICK_FROM_THE_FIRST = operators_named("GATHER RESHAPE STRIDED_SLICE")
_COMPUTED_EARLY = _PICK_FROM_THE_FIRST | operators_named("CONCATENATION MUL")
# Shape(Range(-a, b)) allocates a + b elements, so constant terms are capped.
_LARGEST_TERM = 1 << 16


def compute_sizes_early(lite: LiteModel) -> None:
    """Rewrite the main graph only: what a branch or a loop gives is sized late in any case."""
    _SizeRewriter(lite).run()


class _SizeRewriter(GraphEditor):
    def __init__(self, lite: LiteModel) -> None:
        super().__init__(lite, lite.main, "size")
        self.early = {index for index in range(len(self.graph.tensors)) if self._numbers(index) is not None}
        self.lengths = set(filter(self._is_small_length, self.early))  # early, and never negative
        self.vectors: dict[int, int] = {}  # for a scalar, the same as a vector of one
        self.packed: dict[int, list[int]] = {}  # for an early vector, its scalars

    def run(self) -> None:
        for operator in self.take_operators():
            if operator.kind == Operator.SLICE and self._takes_a_prefix(*operator.inputs):
                self._take_prefix(operator)
            elif len(operator.outputs) == 1 and self._holds_sizes(operator.outputs[0]):
                self._compute(operator)
            else:
                self.keep(operator)

    def _compute(self, operator: Op) -> None:
        kind, operands, [result] = operator.kind, operator.inputs, operator.outputs
        is_scalar_sum = kind == Operator.ADD and not self.shape(result) and _has_no_activation(operator)
        if kind == Operator.PACK and self.early.issuperset(operands):
            self.op(
                Operator.CONCATENATION, list(map(self._as_vector, operands)), result, schema.ConcatenationOptionsT()
            )
            self.packed[result] = operands
        elif is_scalar_sum and self.lengths.issuperset(operands):
            self._add_via_range(operands, result)
        else:
            self.keep(operator)
            if kind != Operator.SHAPE and not (kind in _COMPUTED_EARLY and self.early.issuperset(operands)):
                return
        self.early.add(result)
        sources = operands[:1] if kind in _PICK_FROM_THE_FIRST else operands
        if kind == Operator.SHAPE or self.lengths.issuperset(sources):
            self.lengths.add(result)

    def _holds_sizes(self, index: int) -> bool:
        return self.type(index) == Type.INT32 and len(self.shape(index)) <= 1

    def _numbers(self, index: int) -> list[int] | None:
        if not (self._holds_sizes(index) and self.is_constant(index)):
            return None
        return np.ravel(self.lite.contents(self.graph.tensors[index], np.int32)).tolist()

    def _is_small_length(self, constant: int) -> bool:
        return all(0 <= number <= _LARGEST_TERM for number in self._numbers(constant) or [-1])

    def _takes_a_prefix(self, source: int, begin: int, size: int) -> bool:
        return -1 in self.shape(source) and size in self.packed and set(self._numbers(begin) or ()) == {0}

    def _take_prefix(self, operator: Op) -> None:
        """Replace a Slice, which is sized late whenever its input has a dynamic dim, with a StridedSlice."""
        sizes = self.packed[operator.inputs[2]]
        whole_axes = sum(1 << axis for axis, index in enumerate(sizes) if self._numbers(index) == [-1])
        operands = [*operator.inputs, self._integer([1] * len(sizes))]
        options = record(schema.StridedSliceOptionsT, endMask=whole_axes)
        self.op(Operator.STRIDED_SLICE, operands, operator.outputs[0], options)

    def _add_via_range(self, terms: list[int], result: int) -> None:
        first, second = terms
        start = self.op(Operator.MUL, [first, self._integer(-1)], self.tensor([], Type.INT32))
        steps = self.op(Operator.RANGE, [start, second, self._integer(1)], self.tensor([-1], Type.INT32))
        self.vectors[result] = self.shape_of(steps)
        self.op(Operator.GATHER, [self.vectors[result], self._integer(0)], result)

    def _as_vector(self, scalar: int) -> int:
        if scalar not in self.vectors:
            if self.is_constant(scalar):
                self.vectors[scalar] = self.tensor([1], Type.INT32, self.graph.tensors[scalar].buffer)
            else:
                operands = [scalar, self._integer([1])]
                self.vectors[scalar] = self.op(Operator.RESHAPE, operands, self.tensor([1], Type.INT32))
        return self.vectors[scalar]

    def _integer(self, values: int | list[int]) -> int:
        return self.constant(values, streamed=True)


def _has_no_activation(operator: Op) -> bool:
    options = operator.builtinOptions
    return options is None or bool(options.fusedActivationFunction == schema.ActivationFunctionType.NONE)
