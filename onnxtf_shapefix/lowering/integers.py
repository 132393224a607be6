"""Integer arithmetic that is exact over the whole width, from the kernels that every runtime has."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ..ir.capabilities import Can
from . import portable
from .target import Target

_BITS_OF_AN_ESTIMATE = 22
_EXPONENT_BITS = 6  # a higher power of anything but -1, 0 and 1 overflows


def negated(x: tf.Tensor) -> tf.Tensor:
    """TF.js's wasm Neg rounds an integer to float32."""
    return 0 - x if x.dtype.is_integer else -x


def sign(x: tf.Tensor) -> tf.Tensor:
    """TF.js's wasm Sign takes a small float for 0, and LiteRT has none for integers."""
    if x.dtype.is_integer:
        return tf.maximum(tf.minimum(x, 1), -1)
    return tf.cast(x > 0, x.dtype) - tf.cast(x < 0, x.dtype)


def magnitude(x: tf.Tensor) -> tf.Tensor:
    return tf.maximum(x, negated(x)) if x.dtype.is_integer else tf.abs(x)


def floor_quotient(target: Target, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Every runtime has an exact remainder. So without an exact division: estimate in floats, and divide the rest."""
    if target.can(Can.INT64_DIVISION if a.dtype == tf.int64 else Can.INT32_DIVISION):
        return a // b
    rest, divisor, parts = a - tf.math.floormod(a, b), tf.cast(b, tf.float32), []
    for _ in range(math.ceil(8 * a.dtype.size / _BITS_OF_AN_ESTIMATE)):
        parts.append(tf.cast(tf.round(tf.cast(rest, tf.float32) / divisor), a.dtype))
        rest -= parts[-1] * b
    return portable.total(parts)


def truncated_quotient(target: Target, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return floor_quotient(target, magnitude(a), magnitude(b)) * (sign(a) * sign(b))


def bit(x: tf.Tensor, value: Any) -> tf.Tensor:
    """Whether a number that is not negative has the bit of this value, which is below the highest."""
    return tf.math.floormod(x, value * 2) >= value


def power(base: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """By repeated squaring. A negative exponent leaves 0 of anything but -1 and 1."""
    size, result, square = magnitude(exponent), tf.ones([], base.dtype), base
    for place in range(_EXPONENT_BITS):
        result *= 1 + (square - 1) * tf.cast(bit(size, 1 << place), base.dtype)
        square *= square
    vanishes = ((exponent < 0) & (magnitude(base) > 1)) | ((exponent > 0) & tf.equal(base, 0))
    return result * tf.cast(~vanishes, base.dtype)


def common_bits(a: tf.Tensor, b: tf.Tensor, width: int) -> tf.Tensor:
    """The bitwise and of two vectors, of which only the low `width` bits can be set unless that is all of them."""
    places = min(width, 8 * a.dtype.size - 1)
    values = np.array([1 << place for place in range(places)], a.dtype.as_numpy_dtype)

    def bits(x: tf.Tensor) -> tf.Tensor:
        column = tf.expand_dims(x - tf.cast(x < 0, x.dtype) * x.dtype.min, 1)  # without its sign bit
        lower = tf.cast(bit(column, values[:-1]), x.dtype)
        return tf.concat([lower, tf.cast(column >= values[-1], x.dtype)], 1)

    return tf.reduce_sum(bits(a) * bits(b) * values, 1) + tf.cast((a < 0) & (b < 0), a.dtype) * a.dtype.min
