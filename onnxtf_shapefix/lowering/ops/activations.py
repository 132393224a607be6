"""Functions of one float, where a kernel is missing, or a handler's formula overflows or cancels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...ir.capabilities import Can
from ...ir.model import producer
from .. import exact, portable
from ..handlers import call_handler, lower_with_handler
from ..op import Op, lowers

# erf(x) = tanh(x * p(x * x)) within a relative 1e-7: a minimax fit up to 4, where both are 1 in float32.
_ERF_SERIES = (1.12837927, 0.102769056, -1.91830619e-4, -6.19784804e-4, 8.76373773e-5, -5.66848311e-6, 1.4185262e-7)
_ERF_SATURATES, _MISH_SATURATES, _SIGMOID_SATURATES = 4.0, 20.0, 104.0
_NEAR_ZERO = 0.1
# After these, LiteRT's converter still finds its GELU in the formula. It merges a scaling into the formula's own.
_BEFORE_GELU_KERNEL = ("Add", "Conv", "Gemm", "MatMul", "BatchNormalization", "InstanceNormalization")


def _asks_for_pseudo(op: Op) -> bool:
    return op.node.op.lower() in op.target.handler_options.get("replace_to_pseudo_operators", ())


def _clamped(x: tf.Tensor, limit: float) -> tf.Tensor:
    return portable.clamp(x, -limit, limit)


def _odd_series(x: tf.Tensor, coefficients: Sequence[float]) -> tf.Tensor:
    """c0 * x + c1 * x**3 + ..."""
    square = x * x
    return x * functools.reduce(lambda higher, coefficient: square * higher + coefficient, reversed(coefficients))


def _erf(op: Op, x: tf.Tensor) -> tf.Tensor:
    return tf.math.erf(x) if op.target.can(Can.ERF) else tf.tanh(_odd_series(_clamped(x, _ERF_SATURATES), _ERF_SERIES))


@lowers("Erf")
def erf(op: Op) -> Any:
    return call_handler(op, "Erf", [op.input()], {}) if _asks_for_pseudo(op) else _erf(op, op.input())


@lowers("Gelu")
def gelu(op: Op) -> Any:
    x, source, approximate = op.input(), op.node.inputs[0], op.attr("approximate") == "tanh"
    if _asks_for_pseudo(op):
        return call_handler(op, "Gelu", [x], dict(op.node.attrs))
    # The exact formula has an Erfc, so it must be recognised; it is not if another node shares a part of it.
    is_recognised = len(source.outputs) == 1 and (not source.inputs or producer(source, *_BEFORE_GELU_KERNEL))
    if op.target.can(Can.GELU) and (approximate or is_recognised):
        return tf.nn.gelu(x, approximate)
    if approximate:
        return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + _erf(op, x * math.sqrt(0.5)))


@lowers("Softplus")
def softplus(op: Op) -> Any:
    return lower_with_handler(op) if op.target.can(Can.SOFTPLUS) else stable_softplus(op.input())


def stable_softplus(x: tf.Tensor) -> tf.Tensor:
    """Avoid log(1 + exp(x)), which LiteRT's converter writes: it is infinite from 89, and 0 below -17."""
    small = tf.exp(-tf.abs(x))
    # Two partial sums of its series enclose log(1 + small), and are closer than float32 can add to 1.
    below = small * (1 - 0.5 * small)
    above = below + small * small * small * (1 / 3)
    return tf.maximum(x, 0) + portable.clamp(tf.math.log(1 + small), below, above)


@lowers("Mish")
def mish(op: Op) -> Any:
    """tanh(log(1 + e)) is e * (e + 2) / (e * (e + 2) + 2)."""
    grown = tf.exp(tf.minimum(op.input(), _MISH_SATURATES))
    numerator = grown * (grown + 2)
    return op.input() * (numerator / (numerator + 2))


@lowers("Elu")
def elu(op: Op) -> Any:
    """With an alpha, onnx2tf's handler multiplies exp(x) by 0 for a positive x, which is NaN from 89."""
    x, alpha = op.input(), op.attr("alpha", 1.0)
    return lower_with_handler(op) if alpha == 1 else tf.maximum(x, 0) + alpha * tf.nn.elu(tf.minimum(x, 0))


@lowers("Sigmoid")
def sigmoid(op: Op) -> Any:
    """XNNPACK's is NaN for a huge operand, such as a mask. The gate of x * sigmoid(x) has none, and must be fast."""
    source = op.node.inputs[0]
    is_gate = any(node.op == "Mul" and any(t is source for t in node.inputs) for node in op.node.outputs[0].outputs)
    if op.target.can(Can.SATURATING_SIGMOID) or op.target.is_quantised or is_gate:
        return lower_with_handler(op)
    return tf.sigmoid(_clamped(op.input(), _SIGMOID_SATURATES))


@lowers("Sqrt")
def square_root(op: Op) -> Any:
    """On some processors XNNPACK's root of infinity is NaN, as is the reciprocal root of 0 that replaces a Div."""
    x = op.input()
    if exact.is_needed(op):
        return exact.square_root(op.target, x)
    if op.target.can(Can.ROOTS_AT_THE_ENDS) or op.target.is_quantised or _is_in_a_normalisation(op):
        return lower_with_handler(op)
    return tf.sqrt(tf.minimum(x, x.dtype.max)) + tf.nn.relu(x - x.dtype.max)


def _is_in_a_normalisation(op: Op) -> bool:
    """Whether a positive constant was added to the operand. It is then not 0, and infinite only after an overflow."""
    added = producer(op.node.inputs[0], "Add")
    terms = (op.scope.analysis.info(tensor).constant for tensor in added.inputs) if added else ()
    return any(values is not None and (values > 0).all() for values in terms)


@lowers("Sin")
def sine(op: Op) -> Any:
    """TF.js's wasm Sin is exact to about 2e-7 absolutely, which is too little for sin(x) / x."""
    if op.target.can(Can.SMALL_SINES):
        return lower_with_handler(op)
    return portable.elementwise(op.target, _precise_sine, op.input())


def _precise_sine(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _NEAR_ZERO, _odd_series(x, (1, -1 / 6, 1 / 120)), tf.sin(x))


@lowers("Softsign")
def softsign(op: Op) -> Any:
    """TF.js lacks the kernel that onnx2tf's handler calls."""
    return op.input() / (1 + tf.abs(op.input()))


def _asinh(x: tf.Tensor) -> tf.Tensor:
    """The larger of |x| and 1 is taken out of the root, so that no square overflows."""
    large, small = tf.maximum(tf.abs(x), 1), tf.minimum(tf.abs(x), 1)
    far = tf.math.log(large) + tf.math.log(small + tf.sqrt(small * small + (1 / large) * (1 / large)))
    return tf.where(small < _NEAR_ZERO, _odd_series(x, (1, -1 / 6, 3 / 40)), tf.sign(x) * far)


def _atanh(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _NEAR_ZERO, _odd_series(x, (1, 1 / 3, 1 / 5)), tf.math.log((1 + x) / (1 - x)) / 2)


def _cosh(x: tf.Tensor) -> tf.Tensor:
    half = tf.exp(tf.abs(x) - math.log(2))
    return half + 0.25 / half


_WITHOUT_LITERT_KERNEL: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Atan": lambda x: tf.atan2(x, exact.opaque(1.0, x)),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
    "Sinh": lambda x: tf.tanh(x) * _cosh(x),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda x: tf.math.log(x) + tf.math.log(1 + tf.sqrt((x - 1) / x * (1 + 1 / x))),
    "Atanh": _atanh,
}


@lowers(*_WITHOUT_LITERT_KERNEL)
def inverse_or_hyperbolic(op: Op) -> Any:
    """onnx2tf's handlers are right, but would need Flex."""
    if op.target.can(Can.INVERSE_AND_HYPERBOLIC) or _asks_for_pseudo(op):
        return lower_with_handler(op)
    return portable.elementwise(op.target, _WITHOUT_LITERT_KERNEL[op.node.op], op.input())
