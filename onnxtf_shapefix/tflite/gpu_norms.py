"""Keep normalisations, and the residual stream that they read, within float16's range.

A square overflows from 256 on, and loses its digits under 0.008. So each row is scaled before it is squared:

    before   x * RSQRT(MEAN(x * x) + epsilon)
    after    y * RSQRT(MEAN(y * y) + epsilon / s^2),  where  y = x / s  and  s = max(|x|, sqrt(epsilon))

A normalisation gives the same result for k * x as for x, if epsilon is scaled along. So where x itself is too large,
it is computed k times smaller, from the first tensors on that are small enough. k is a power of two, which is exact.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .builder import GraphEditor
from .graph import LiteOp, Operator, Type, operators_named

_SMALLEST_NORMAL = 2.0**-14  # of float16. GPUs may take anything smaller for zero
# A stream is scaled to stay under this. That leaves room for other inputs, and keeps 1 / s a normal number.
_LARGEST_STREAM = 8192.0
_SMALLEST_SCALE = 2.0**-8  # with less, the ordinary values of the stream would underflow
_ROOTS = operators_named("SQRT RSQRT")
_SUMS = operators_named("ADD SUB CONCATENATION")
# Scaling the first operand scales the result.
_LINEAR = operators_named("RESHAPE TRANSPOSE SLICE STRIDED_SLICE GATHER MEAN SUM NEG RELU DIV FULLY_CONNECTED")
_PRODUCTS = operators_named("MUL BATCH_MATMUL")


@dataclass(frozen=True)
class _Norm:
    """root(factor * reduction(square) + epsilon)"""

    root: LiteOp
    reduction: LiteOp
    square: LiteOp
    factor: float
    epsilon: float


def rescale_norms(editor: GraphEditor, peaks: Mapping[int, float]) -> float:
    """Rewrite the graph's normalisations. Returns k, which is 1 unless a stream had to be scaled."""
    producers = editor.graph.producers()
    roots = [operator for operator in editor.graph.operators if operator.kind in _ROOTS]
    norms = {root.outputs[0]: norm for root in roots if (norm := _match(editor, producers, root))}
    sizes = [peaks.get(index, 0) for norm in norms.values() for index in norm.square.inputs]
    largest = max(filter(math.isfinite, [_LARGEST_STREAM, *sizes]))
    scale = 2.0 ** -math.ceil(math.log2(largest / _LARGEST_STREAM))
    rewriter = _Rewriter(editor, peaks, scale if scale >= _SMALLEST_SCALE else 1.0)
    for operator in editor.take_operators():
        if norm := norms.get(operator.outputs[0]):
            rewriter.normalise(norm)
        else:
            rewriter.keep(operator)
    editor.drop_unused_operators()
    return rewriter.scale


def _match(editor: GraphEditor, producers: Mapping[int, LiteOp], root: LiteOp) -> _Norm | None:
    def producer(index: int) -> LiteOp | None:
        operator = producers.get(index)
        if operator and operator.kind == Operator.RESHAPE:
            return producer(operator.inputs[0])
        return None if operator is None or operator.has_activation else operator

    def without_number(operator: LiteOp | None, kind: int, neutral: float) -> tuple[LiteOp | None, float]:
        if operator and operator.kind == kind:
            for one, other in (operator.inputs, reversed(operator.inputs)):
                if (number := _number(editor, other)) is not None:
                    return producer(one), number
        return operator, neutral

    if editor.type(root.outputs[0]) != Type.FLOAT32:
        return None
    product, epsilon = without_number(producer(root.inputs[0]), Operator.ADD, 0.0)
    reduction, factor = without_number(product, Operator.MUL, 1.0)
    if not reduction or reduction.kind not in (Operator.MEAN, Operator.SUM) or epsilon < 0 or factor <= 0:
        return None
    square = producer(reduction.inputs[0])
    if not square or not editor.is_constant(reduction.inputs[1]) or 0 in editor.shape(reduction.inputs[0]):
        return None
    is_square = (
        square.kind in (Operator.SQUARE, Operator.SQUARED_DIFFERENCE)
        or (square.kind == Operator.MUL and len(set(square.inputs)) == 1)
        or (square.kind == Operator.POW and _number(editor, square.inputs[1]) == 2)
    )
    return _Norm(root, reduction, square, factor, epsilon) if is_square else None


def _number(editor: GraphEditor, index: int) -> float | None:
    tensor = editor.graph.tensors[index]
    is_number = tensor.type == Type.FLOAT32 and tensor.size == 1 and editor.is_constant(index)
    return float(editor.lite.contents(tensor, np.float32)[0]) if is_number else None


class _Rewriter:
    def __init__(self, editor: GraphEditor, peaks: Mapping[int, float], scale: float) -> None:
        self.editor, self.peaks, self.scale = editor, peaks, scale
        self.producers = editor.graph.producers()
        self._scaled: dict[int, int] = {}  # from x to k * x
        self._parts: dict[int, tuple[_Norm, int, int]] = {}  # by a norm's result: the norm, y, and the root for y

    def keep(self, operator: LiteOp) -> None:
        """Keep an operator. If it divides x by its norm, it divides y by that of y."""
        for position, index in enumerate(operator.inputs):
            if index in self._parts and self._applies(operator, position, self._parts[index][0]):
                _, y, root = self._parts[index]
                shape = self.editor.shape(operator.inputs[1 - position])
                operator.inputs = [self.editor.reshape(y, shape), self.editor.reshape(root, self.editor.shape(index))]
                break
        self.editor.keep(operator)

    def _applies(self, operator: LiteOp, position: int, norm: _Norm) -> bool:
        is_inverse = norm.root.kind == Operator.RSQRT
        if not (operator.kind == Operator.MUL if is_inverse else operator.kind == Operator.DIV and position == 1):
            return False
        other = self._before_reshapes(operator.inputs[1 - position])
        if norm.square.kind != Operator.SQUARED_DIFFERENCE:
            return other == self._before_reshapes(norm.square.inputs[0])
        difference = self.producers.get(other)
        return difference is not None and (difference.kind, difference.inputs) == (Operator.SUB, norm.square.inputs)

    def _before_reshapes(self, index: int) -> int:
        operator = self.producers.get(index)
        return self._before_reshapes(operator.inputs[0]) if operator and operator.kind == Operator.RESHAPE else index

    def normalise(self, norm: _Norm) -> None:
        editor, apply, [result] = self.editor, self.editor.elementwise, norm.root.outputs
        operands = norm.square.inputs[: 2 if norm.square.kind == Operator.SQUARED_DIFFERENCE else 1]
        is_large = any(map(self._is_large, operands))
        scale = self.scale if is_large else 1.0
        x, *mean = map(self.scaled, operands) if is_large else operands
        if mean:
            x = editor.op(Operator.SUB, [x, *mean], editor.like(norm.square.outputs[0]))
        x, epsilon = editor.reshape(x, editor.shape(norm.reduction.inputs[0])), norm.epsilon * scale**2
        given_axes = editor.lite.contents(editor.graph.tensors[norm.reduction.inputs[1]], np.int32)
        axes = (given_axes % len(editor.shape(x))).tolist()
        floor = self._constant(least := max(math.sqrt(epsilon), _SMALLEST_NORMAL))
        size = apply(Operator.MAXIMUM, editor.reduce(Operator.REDUCE_MAX, apply(Operator.ABS, x), axes, True), floor)
        y = apply(Operator.DIV, x, size)
        total = self._times(editor.reduce(norm.reduction.kind, apply(Operator.MUL, y, y), axes, True), norm.factor)
        if epsilon:
            ratio = editor.op(Operator.DIV, [floor, size], editor.like(size))
            total = apply(Operator.ADD, total, self._times(apply(Operator.MUL, ratio, ratio), epsilon / least**2))
        root = apply(norm.root.kind, total)
        self._parts[result] = norm, y, root
        # The root for x itself, in case anything else reads it.
        undo = Operator.DIV if norm.root.kind == Operator.RSQRT else Operator.MUL
        restored = apply(undo, root, self._times(size, 1 / scale))
        editor.op(Operator.RESHAPE, [restored, editor.constant(editor.shape(result))], result)

    def scaled(self, index: int) -> int:
        """Compute k times a tensor, without the tensor itself if that is large."""
        if index not in self._scaled:
            operator = self.producers.get(index)
            positions = self._operands_to_scale(operator) if operator and self._is_large(index) else []
            if operator and positions:
                inputs = [self.scaled(i) if place in positions else i for place, i in enumerate(operator.inputs)]
                smaller = copy.copy(operator)
                smaller.inputs, smaller.outputs = inputs, [self.editor.like(index)]
                self.editor.keep(smaller)
                self._scaled[index] = smaller.outputs[0]
            elif self.editor.is_constant(index):
                tensor = self.editor.graph.tensors[index]
                values = self.editor.lite.contents(tensor, np.float32).reshape(tensor.dims)
                self._scaled[index] = self._constant(values * self.scale)
            else:
                self._scaled[index] = self._times(index, self.scale)
        return self._scaled[index]

    def _operands_to_scale(self, operator: LiteOp) -> list[int]:
        inputs = operator.inputs
        if operator.has_activation:
            return []
        if operator.kind in _SUMS:
            return list(range(len(inputs)))
        if operator.kind in _PRODUCTS:
            return [int(self.peaks.get(inputs[1], 0) > self.peaks.get(inputs[0], 0))]
        if operator.kind == Operator.FULLY_CONNECTED and len(inputs) > 2 and inputs[2] >= 0:
            return [0, 2]
        is_lookup = operator.kind == Operator.GATHER and self.editor.is_constant(inputs[0])  # no second table
        return [0] if operator.kind in _LINEAR and not is_lookup else []

    def _is_large(self, index: int) -> bool:
        return self.scale < 1 and self.peaks.get(index, 0) > _LARGEST_STREAM

    def _constant(self, values: float | np.ndarray) -> int:
        return self.editor.constant(values, np.float32)

    def _times(self, index: int, factor: float) -> int:
        if math.isclose(factor, 1):
            return index
        return self.editor.elementwise(Operator.MUL, index, self._constant(factor))
