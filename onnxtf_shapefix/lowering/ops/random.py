"""Random operators, all made from the two generators that every runtime has: uniform and standard normal."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from .. import portable, sizes
from ..op import Op, lowers

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def _draw(op: Op, generator: Callable[..., tf.Tensor], shape: tf.Tensor) -> tf.Tensor:
    """A seed is left out where the runtime would start again from it, and so repeat one draw on every call."""
    is_seeded = op.attr("seed") is not None and op.target.can(Can.SEEDED_STREAMS)
    seed = 1 + zlib.crc32(np.float32(op.attr("seed")).tobytes()) if is_seeded else 0
    return generator(shape=shape, dtype=tf.float32, seed=seed)


def _uniform(op: Op, shape: tf.Tensor) -> tf.Tensor:
    """In [0, 1). TF.js rounds a double, which may give 1."""
    return tf.minimum(_draw(op, tf.raw_ops.RandomUniform, shape), _BELOW_ONE)


def _result_shape(op: Op) -> tf.Tensor:
    dims = op.result_dims()
    return tf.shape(op.input()) if dims is None else sizes.vector(dims)


def _stretched(x: tf.Tensor, scale: float, shift: float) -> tf.Tensor:
    x = x if scale == 1 else x * scale
    return x if shift == 0 else x + shift


@lowers("RandomNormal", "RandomNormalLike")
def normal(op: Op) -> Any:
    noise = _draw(op, tf.raw_ops.RandomStandardNormal, _result_shape(op))
    return _stretched(noise, op.attr("scale", 1.0), op.attr("mean", 0.0))


@lowers("RandomUniform", "RandomUniformLike")
def uniform(op: Op) -> Any:
    low, high = op.attr("low", 0.0), op.attr("high", 1.0)
    return _stretched(_uniform(op, _result_shape(op)), high - low, low)


@lowers("Bernoulli")
def bernoulli(op: Op) -> Any:
    return portable.elementwise(op.target, tf.less, _uniform(op, _result_shape(op)), tf.cast(op.input(), tf.float32))


@lowers("Multinomial")
def multinomial(op: Op) -> Any:
    """Each sample is the number of classes whose running total of probability a uniform draw has passed."""
    (batch, classes), samples = op.dims(), op.attr("sample_size", 1)
    probabilities = tf.nn.softmax(tf.cast(op.input(), tf.float32))
    totals = portable.reshape(tf.cumsum(probabilities, 1), [batch, 1, classes])
    draws = _uniform(op, sizes.vector([batch, samples, 1])) * portable.slice_axis(op.target, totals, 2, classes - 1, 1)
    return tf.reduce_sum(tf.cast(totals <= draws, tf.int32), 2)
