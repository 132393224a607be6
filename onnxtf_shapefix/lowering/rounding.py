"""Round to a float type of fewer bits, in arithmetic: runtimes lack these types, or optimise such casts away."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import tensorflow as tf

from . import portable
from .target import Target

_FLOAT32 = np.finfo(np.float32)


def round_to(target: Target, x: tf.Tensor, dtype: np.dtype, saturate: bool = True) -> tf.Tensor:
    """Round to the nearest value of `dtype`, and ties to even. The result stays in x's type.

    Past the type's range, 16-bit floats overflow. Narrower ones stop at their largest value if they `saturate`.
    """
    limits = ml_dtypes.finfo(dtype)
    largest = float(limits.max)
    lowest_exponent = max(limits.minexp, _FLOAT32.minexp + limits.nmant)  # runtimes flush subnormal floats to 0
    steps = np.ldexp(1.0, np.arange(lowest_exponent, limits.maxexp) - limits.nmant).astype(x.dtype.as_numpy_dtype)
    with np.errstate(over="ignore"):
        overflowed = float(np.array(np.inf).astype(dtype))  # NaN, in a type that has no infinity

    def rounded(values: tf.Tensor) -> tf.Tensor:
        # The logarithm can miss an exponent only beside a power of two, to which either step rounds.
        size = tf.minimum(tf.maximum(tf.abs(values), 2.0**lowest_exponent), largest)
        exponent = tf.cast(tf.math.log(size) * (1 / math.log(2)) - lowest_exponent, tf.int32)
        step = portable.gather(target, tf.constant(steps), tf.maximum(tf.minimum(exponent, len(steps) - 1), 0), 0)
        nearest = tf.round(values / step) * step
        beyond = tf.constant(largest if saturate and dtype.itemsize == 1 else overflowed, values.dtype)
        return tf.where(nearest > largest, beyond, tf.where(nearest < -largest, -beyond, nearest))

    return portable.elementwise(target, rounded, x)
