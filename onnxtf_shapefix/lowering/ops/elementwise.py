"""Broadcasting operators. onnx2tf's helpers for these transpose an operand when shapes look swapped."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from ...ir.model import is_float
from .. import portable
from ..handlers import call_handler, lower_with_handler
from ..op import Op, UnsupportedError, lowers

_PLAIN: dict[str, Callable[..., tf.Tensor]] = {
    "Add": tf.add, "Sum": tf.add, "Sub": tf.subtract, "Mul": tf.multiply, "Min": tf.minimum, "Max": tf.maximum,
    "And": tf.logical_and, "Or": tf.logical_or, "Xor": lambda a, b: (a | b) & ~(a & b), "Equal": tf.equal,
    "Less": tf.less, "LessOrEqual": tf.less_equal, "Greater": tf.greater, "GreaterOrEqual": tf.greater_equal,
}  # fmt: skip
_MASK = -1e4


def _fold(op: Op, function: Callable[..., tf.Tensor]) -> tf.Tensor:
    return functools.reduce(lambda a, b: portable.elementwise(op.target, function, a, b), op.inputs())


@lowers(*_PLAIN)
def plain(op: Op) -> Any:
    return portable.wrap(_fold(op, _PLAIN[op.node.op]), op.result.dtype)


@lowers("Mean")
def mean(op: Op) -> Any:
    return _fold(op, tf.add) / len(op.node.inputs)


def _integer(op: Op, function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """LiteRT divides only 32-bit integers; a larger one raises an error there."""
    if op.target.can(Can.WIDEST_INTEGER_KERNELS):
        return _fold(op, function)
    return _fold(op, lambda a, b: portable.cast(function(_narrowed(a), _narrowed(b)), a.dtype))


def _narrowed(x: tf.Tensor) -> tf.Tensor:
    narrow = portable.cast(x, tf.int32)
    return x if narrow is x else narrow + portable.zero_unless_any(tf.not_equal(tf.cast(narrow, x.dtype), x))


def sign(x: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.minimum(x, 1), -1) if x.dtype.is_integer else tf.sign(x)


def magnitude(x: tf.Tensor) -> tf.Tensor:
    return tf.maximum(x, -x) if x.dtype.is_integer else tf.abs(x)


@lowers("Abs", "Sign", "Relu")
def signed(op: Op) -> Any:
    """onnx2tf's handlers are right, but LiteRT has these kernels only for floats."""
    if op.input().dtype.is_floating:
        return lower_with_handler(op)
    return {"Abs": magnitude, "Sign": sign, "Relu": lambda x: tf.maximum(x, 0)}[op.node.op](op.input())


def truncated_quotient(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return magnitude(a) // magnitude(b) * (sign(a) * sign(b))


@lowers("Div")
def divide(op: Op) -> Any:
    return _fold(op, tf.realdiv) if op.input().dtype.is_floating else _integer(op, truncated_quotient)


@lowers("Mod")
def modulo(op: Op) -> Any:
    if op.attr("fmod"):
        return _fold(op, lambda a, b: tf.math.floormod(magnitude(a), magnitude(b)) * sign(a))
    return _fold(op, tf.math.floormod)


@lowers("Pow")
def power(op: Op) -> Any:
    base, exponent = op.input(), op.context.info(1).constant
    if exponent is not None and exponent.size == 1 and exponent.ndim <= op.rank():
        # Products are exact and fast, and right for a negative base on every backend.
        if (whole := float(exponent.item())) in (1, 2, 3, 4):
            return functools.reduce(tf.multiply, [base] * int(whole))
        if whole == 0.5 and base.dtype.is_floating:
            return tf.sqrt(base)
    if base.dtype.is_floating:
        return portable.elementwise(op.target, tf.pow, base, portable.cast(op.input(1), base.dtype))
    wide = tf.float64 if op.target.can(Can.FLOAT64) else tf.float32
    result = portable.elementwise(op.target, tf.pow, tf.cast(base, wide), tf.cast(op.input(1), wide))
    return result if op.input(1).dtype.is_floating else tf.round(result)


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


@lowers("Softsign")
def softsign(op: Op) -> Any:
    """TF.js lacks the kernel that onnx2tf's handler calls."""
    return op.input() / (1 + tf.abs(op.input()))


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
    if is_float(source) and op.target.working_dtype(source) == op.dtype and op.layout is None:
        return op.value()  # a float16 weight stays a weight
    return portable.wrap(portable.cast(op.input(), op.dtype), dtype)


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


_WITHOUT_LITERT_KERNEL: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "Asin": lambda x: tf.atan2(x, tf.sqrt(1 - x * x)),
    "Acos": lambda x: tf.atan2(tf.sqrt(1 - x * x), x),
    "Atan": lambda x: tf.atan2(x, x * 0 + 1),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Sinh": lambda x: tf.tanh(x) * (tf.exp(x) + tf.exp(-x)) / 2,
    "Cosh": lambda x: (tf.exp(x) + tf.exp(-x)) / 2,
    "Asinh": lambda x: tf.sign(x) * tf.math.log(tf.abs(x) + tf.sqrt(x * x + 1)),
    "Acosh": lambda x: tf.math.log(x + tf.sqrt(x * x - 1)),
    "Atanh": lambda x: tf.math.log((1 + x) / (1 - x)) / 2,
}


@lowers(*_WITHOUT_LITERT_KERNEL)
def inverse_or_hyperbolic(op: Op) -> Any:
    """onnx2tf's handlers are right, but would need Flex."""
    pseudo = op.node.op.lower() in op.target.handler_options.get("replace_to_pseudo_operators", ())
    return (
        _WITHOUT_LITERT_KERNEL[op.node.op](op.input())
        if not op.target.can(Can.INVERSE_AND_HYPERBOLIC) and not pseudo
        else lower_with_handler(op)
    )


@lowers("Erf")
def erf(op: Op) -> Any:
    if "erf" in op.target.handler_options.get("replace_to_pseudo_operators", ()):
        return call_handler(op, "Erf", [op.input()], {})
    return portable.erf(op.target, op.input())


@lowers("Gelu")
def gelu(op: Op) -> Any:
    if "gelu" in op.target.handler_options.get("replace_to_pseudo_operators", ()):
        return call_handler(op, "Gelu", [op.input()], dict(op.node.attrs))
    return portable.gelu(op.target, op.input(), op.attr("approximate") == "tanh")
