"""Broadcasting operators. onnx2tf's helpers for these transpose an operand when shapes look swapped."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from ...ir.model import is_float, producer
from .. import exact, integers, portable
from ..handlers import lower_with_handler
from ..narrowing import must_cast_exactly
from ..op import Op, UnsupportedError, lowers
from ..rounding import round_to

_PLAIN: dict[str, Callable[..., tf.Tensor]] = {
    "Add": tf.add, "Sum": tf.add, "Sub": tf.subtract, "Mul": tf.multiply, "Min": tf.minimum, "Max": tf.maximum,
    "And": tf.logical_and, "Or": tf.logical_or, "Xor": lambda a, b: (a | b) & ~(a & b), "Equal": tf.equal,
    "Less": tf.less, "LessOrEqual": tf.less_equal, "Greater": tf.greater, "GreaterOrEqual": tf.greater_equal,
}  # fmt: skip
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MASK = -1e4


def _fold(op: Op, function: Callable[..., tf.Tensor]) -> tf.Tensor:
    return functools.reduce(lambda a, b: portable.elementwise(op.target, function, a, b), op.inputs())


def _arithmetic(op: Op, function: Callable[..., tf.Tensor]) -> tf.Tensor:
    """Apply an operator. Before a Floor or the like, keep optimisers from rewriting a division or merging constants."""
    constants = [op.context.info(index).constant is not None for index in range(len(op.node.inputs))]
    may_be_rewritten = op.node.op == "Div" or (
        any(constants) and any(producer(tensor, *_ARITHMETIC) for tensor in op.node.inputs)
    )
    if not (may_be_rewritten and is_float(op.result.dtype) and exact.is_needed(op)):
        return _fold(op, function)
    if constants[0]:
        return _fold(op, lambda a, b: function(exact.opaque(a, b), b))
    return _fold(op, lambda a, b: function(a, exact.opaque(b, a)))


@lowers(*_PLAIN)
def plain(op: Op) -> Any:
    apply = _arithmetic if op.node.op in _ARITHMETIC else _fold
    return portable.wrap(apply(op, _PLAIN[op.node.op]), op.result.dtype)


@lowers("Mean")
def mean(op: Op) -> Any:
    return _fold(op, tf.add) * (1 / len(op.node.inputs))


@lowers("Abs", "Neg", "Relu")
def signed(op: Op) -> Any:
    """onnx2tf's handlers are right, but the runtimes have these kernels only for floats."""
    if op.input().dtype.is_floating:
        return lower_with_handler(op)
    function = {"Abs": integers.magnitude, "Neg": integers.negated, "Relu": lambda x: tf.maximum(x, 0)}[op.node.op]
    return portable.wrap(portable.elementwise(op.target, function, op.input()), op.result.dtype)


@lowers("Sign")
def sign(op: Op) -> Any:
    return portable.elementwise(op.target, integers.sign, op.input())


@lowers("Not")
def logical_not(op: Op) -> Any:
    """LiteRT's converter turns "not less" into "greater or equal", which differs on NaN."""
    comparison = producer(op.node.inputs[0], *_ORDERS)
    if comparison and is_float(op.scope.analysis.info(comparison.inputs[0]).dtype):
        return portable.elementwise(op.target, lambda x: tf.equal(tf.cast(x, tf.int32), 0), op.input())
    return lower_with_handler(op)


@lowers("Div")
def divide(op: Op) -> Any:
    if op.input().dtype.is_floating:
        return _arithmetic(op, tf.realdiv)
    return _fold(op, functools.partial(integers.truncated_quotient, op.target))


@lowers("Reciprocal")
def reciprocal(op: Op) -> Any:
    """TensorFlow's own kernel is a bit off."""
    if not exact.is_needed(op):
        return lower_with_handler(op)
    return portable.elementwise(op.target, lambda x: exact.opaque(1.0, x) / x, op.input())


@lowers("Mod")
def modulo(op: Op) -> Any:
    if op.attr("fmod"):
        return _fold(op, lambda a, b: tf.math.floormod(integers.magnitude(a), integers.magnitude(b)) * integers.sign(a))
    return _fold(op, tf.math.floormod)


@lowers("Pow")
def power(op: Op) -> Any:
    base, exponent = op.input(), op.context.info(1).constant
    if exponent is not None and exponent.size == 1 and exponent.ndim <= op.rank():
        # Products are exact and fast, and right for a negative base on every backend.
        if (number := float(exponent.item())) in (1, 2, 3, 4):
            return functools.reduce(tf.multiply, [base] * int(number))
        if number == 0.5 and base.dtype.is_floating:
            return exact.square_root(op.target, base) if exact.is_needed(op) else tf.sqrt(base)
        if number == -0.5 and base.dtype.is_floating:  # XNNPACK's reciprocal root of 0 is NaN
            return portable.elementwise(op.target, lambda x: tf.where(tf.equal(x, 0), math.inf, tf.math.rsqrt(x)), base)
    if base.dtype.is_floating:
        return portable.elementwise(op.target, tf.pow, base, portable.cast(op.input(1), base.dtype))
    if not op.input(1).dtype.is_floating:
        return portable.elementwise(op.target, integers.power, base, op.input(1))
    wide = tf.float64 if op.target.can(Can.FLOAT64) else tf.float32
    return portable.elementwise(op.target, tf.pow, tf.cast(base, wide), tf.cast(op.input(1), wide))


@lowers("Where")
def where(op: Op) -> Any:
    condition, chosen, otherwise = op.inputs()
    for position in (1, 2) if not op.target.can(Can.FAST_SELECT) and op.context.info().shape != op.result.shape else ():
        fill = op.context.info(position).constant
        if (
            fill is not None
            and fill.shape == ()
            and fill.dtype.kind == "f"
            and fill <= _MASK
            and op.rank(3 - position) <= 4
        ):
            # A mask shared by all heads: XNNPACK has no Select, but clamps between two small tensors quickly.
            masked, scores = (condition, otherwise) if position == 1 else (~condition, chosen)
            low, high = (portable.select(op.target, masked, op.input(position), end) for end in (-math.inf, math.inf))
            return portable.elementwise(op.target, lambda x, a, b: tf.maximum(tf.minimum(x, b), a), scores, low, high)
    return portable.select(op.target, condition, chosen, otherwise)


@lowers("PRelu")
def prelu(op: Op) -> Any:
    return _fold(op, lambda x, slope: tf.maximum(x, 0) + tf.minimum(x, 0) * slope)


@lowers("Shrink")
def shrink(op: Op) -> Any:
    x, limit = op.input() if op.input().dtype.is_floating else tf.cast(op.input(), tf.float32), op.attr("lambd", 0.5)
    return portable.select(op.target, tf.abs(x) > limit, x - tf.sign(x) * op.attr("bias", 0.0), 0.0)


@lowers("Clip")
def clip(op: Op) -> Any:
    x = op.input()
    for index, limit in ((1, tf.maximum), (2, tf.minimum)):
        if op.has(index):
            x = portable.elementwise(op.target, limit, x, portable.reshape(op.input(index), []))
    return x


@lowers("Cast", "CastLike")
def cast(op: Op) -> Any:
    source, dtype = op.context.info().dtype, op.result.dtype
    if dtype is not None and op.node.outputs[0].name in op.scope.precautions.rounded_casts:
        x = op.input() if op.input().dtype.is_floating else portable.cast(op.input(), op.dtype)
        return round_to(op.target, x, dtype, bool(op.attr("saturate", 1)))
    if is_float(source) and op.target.working_dtype(source) == op.dtype and op.layout is None:
        return op.value()  # a float16 weight stays a weight
    if not op.target.can(Can.FLOAT64) and must_cast_exactly(op.scope.analysis, op.node):
        x = portable.cast(op.input(), op.dtype)
        zero = portable.zero_unless_any(op.target, tf.abs(x) >= 2.0**24, "float32 holds these integers")
        return x + tf.cast(zero, x.dtype)
    result = portable.wrap(portable.cast(op.input(), op.dtype), dtype)
    if (
        source == np.bool_
        and result.dtype.is_integer
        and any(node.op in _ORDERS for node in op.node.outputs[0].outputs)
    ):
        return tf.minimum(result, 1)  # LiteRT's converter crashes on `Cast(boolean) < 0`
    return result


@lowers("Identity")
def identity(op: Op) -> Any:
    return op.value()


@lowers("Dropout")
def dropout(op: Op) -> Any:
    if op.has(2) and (op.context.info(2).constant is None or op.context.info(2).constant):
        raise UnsupportedError("in training mode it is random")
    return [op.value(), tf.fill(tf.shape(op.input()), True) if op.wants(1) else None]


@lowers("IsNaN")
def is_nan(op: Op) -> Any:
    return tf.math.is_nan(op.input())


@lowers("IsInf")
def is_inf(op: Op) -> Any:
    largest = np.finfo(op.input().dtype.as_numpy_dtype).max
    high, low = (largest if op.attr(name, 1) else math.inf for name in ("detect_positive", "detect_negative"))
    return portable.elementwise(op.target, lambda x: (x > high) | (x < -low), op.input())
