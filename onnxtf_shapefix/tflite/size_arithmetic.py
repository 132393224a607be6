"""Integer arithmetic from the few kernels that LiteRT runs while it allocates tensors.

Those can multiply, count, and look up. So for lengths, which are never negative:

    a + b            Shape(Range(-a, b))
    max(a - b, 0)    Shape(Range(0, a)[b:])
    a // b           Shape(Range(0, a)[b - 1 :: b])
    a - b            Concatenation(Range(-b, a), [a])[a]

Any other number is held as the difference of two lengths.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .graph import Operator, Type, record


class Difference(NamedTuple):
    """`plus - minus`. Each is a scalar tensor that holds a length."""

    plus: int
    minus: int

    def negated(self) -> Difference:
        return Difference(self.minus, self.plus)


class SizeArithmetic:
    def __init__(self, editor: GraphEditor) -> None:
        self.editor = editor
        self._vectors: dict[int, int] = {}  # for a scalar, the same as a vector of one

    def integer(self, values: int | list[int]) -> int:
        return self.editor.constant(values, streamed=True)

    def numbers(self, index: int) -> list[int] | None:
        """Return the elements of a constant that holds sizes."""
        editor = self.editor
        if editor.type(index) != Type.INT32 or len(editor.shape(index)) > 1 or not editor.is_constant(index):
            return None
        return list(np.ravel(editor.lite.contents(editor.graph.tensors[index], np.int32)).tolist())

    def length(self, index: int) -> Difference:
        return Difference(index, self.integer(0))

    def number(self, value: int) -> Difference:
        return Difference(self.integer(max(value, 0)), self.integer(max(-value, 0)))

    def is_length(self, value: Difference) -> bool:
        return self.numbers(value.minus) == [0]

    def add(self, a: Difference, b: Difference) -> Difference:
        return Difference(self._sum(a.plus, b.plus), self._sum(a.minus, b.minus))

    def subtract(self, a: Difference, b: Difference) -> Difference:
        return self.add(a, b.negated())

    def multiply(self, a: Difference, b: Difference) -> Difference:
        by_plus = Difference(self._product(a.plus, b.plus), self._product(a.minus, b.plus))
        return self.add(by_plus, Difference(self._product(a.minus, b.minus), self._product(a.plus, b.minus)))

    def maximum(self, a: Difference, b: Difference) -> Difference:
        if self.is_length(a):
            a, b = b, a
        return self.add(b, self._excess(a, b))

    def minimum(self, a: Difference, b: Difference) -> Difference:
        if self.is_length(a) and self.is_length(b):
            return self.length(self._slice_length(a.plus, self.integer(0), b.plus, self.integer(1)))
        return self.subtract(a, self._excess(a, b))

    def floor_divide(self, a: Difference, divisor: int) -> Difference:
        """Divide by a positive length: (p - m) // d is (p + (d - 1) * m) // d - m."""
        one_less = self.value(self.subtract(self.length(divisor), self.number(1)))
        raised = self._sum(a.plus, self._product(one_less, a.minus))
        return Difference(self._slice_length(raised, one_less, raised, divisor), a.minus)

    def value(self, number: Difference) -> int:
        """Return a scalar tensor that holds it."""
        plus, minus = map(self.numbers, number)
        if minus == [0]:
            return number.plus
        if plus and minus:
            return self.integer(plus[0] - minus[0])
        counted = self._range(self._product(number.minus, self.integer(-1)), number.plus)
        table = self.join([counted, self.vector(number.plus)], self.editor.tensor([-1], Type.INT32))
        return self.editor.op(Operator.GATHER, [table, number.plus], self._scalar())

    def vector(self, scalar: int) -> int:
        """Return a scalar as a vector of one."""
        if scalar not in self._vectors:
            if numbers := self.numbers(scalar):
                self._vectors[scalar] = self.integer(numbers)
            else:
                result = self.editor.tensor([1], Type.INT32)
                self._vectors[scalar] = self.editor.op(Operator.RESHAPE, [scalar, self.integer([1])], result)
        return self._vectors[scalar]

    def join(self, vectors: list[int], result: int) -> int:
        return self.editor.op(Operator.CONCATENATION, vectors, result, schema.ConcatenationOptionsT())

    def _excess(self, a: Difference, b: Difference) -> Difference:
        """Return max(a - b, 0)."""
        plus, minus = self.subtract(a, b)
        return self.length(self._slice_length(plus, minus, plus, self.integer(1)))

    def _sum(self, a: int, b: int) -> int:
        first, second = self.numbers(a), self.numbers(b)
        if [0] in (first, second):
            return b if first == [0] else a
        if first and second:
            return self.integer(first[0] + second[0])
        return self._count(self._range(self._product(a, self.integer(-1)), b))

    def _product(self, a: int, b: int) -> int:
        first, second = self.numbers(a), self.numbers(b)
        if [0] in (first, second):
            return self.integer(0)
        if first and second:
            return self.integer(first[0] * second[0])
        if [1] in (first, second):
            return b if first == [1] else a
        return self.editor.op(Operator.MUL, [a, b], self._scalar())

    def _slice_length(self, length: int, start: int, stop: int, step: int) -> int:
        operands = [self._range(self.integer(0), length), *map(self.vector, (start, stop, step))]
        result = self.editor.tensor([-1], Type.INT32)
        return self._count(
            self.editor.op(Operator.STRIDED_SLICE, operands, result, record(schema.StridedSliceOptionsT))
        )

    def _range(self, start: int, stop: int) -> int:
        return self.editor.op(Operator.RANGE, [start, stop, self.integer(1)], self.editor.tensor([-1], Type.INT32))

    def _count(self, vector: int) -> int:
        shape = self.editor.shape_of(vector)
        scalar = self.editor.op(Operator.GATHER, [shape, self.integer(0)], self._scalar())
        self._vectors[scalar] = shape
        return scalar

    def _scalar(self) -> int:
        return self.editor.tensor([], Type.INT32)
