"""Normalisations, from their definitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..op import Op, lowers


def _standardised(op: Op, x: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    mean = portable.reduce(op.target, tf.reduce_mean, x, axes)
    centred = portable.elementwise(op.target, tf.subtract, x, mean)
    scale = tf.math.rsqrt(
        portable.reduce(op.target, tf.reduce_mean, centred * centred, axes) + op.attr("epsilon", 1e-5)
    )
    return portable.elementwise(op.target, tf.multiply, centred, scale), mean, scale


def _affine(op: Op, x: tf.Tensor, scale: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    x = portable.elementwise(op.target, tf.multiply, x, scale)
    return x if bias is None else portable.elementwise(op.target, tf.add, x, bias)


def _per_channel(op: Op, x: tf.Tensor, rank: int) -> tf.Tensor:
    trailing = rank - 1 - (op.layout[1] if op.layout else 1)
    return tf.reshape(x, [-1, *[1] * trailing]) if trailing else x


@lowers("LayerNormalization")
def layer_norm(op: Op) -> Any:
    x, mean, scale = _standardised(op, op.input(), range(op.axis(-1), op.rank()))
    return [_affine(op, x, op.input(1), op.input(2) if op.has(2) else None), mean, scale]


@lowers("RMSNormalization")
def rms_norm(op: Op) -> Any:
    x = op.input()
    power = portable.reduce(op.target, tf.reduce_mean, x * x, range(op.axis(-1), op.rank()))
    return _affine(op, _affine(op, x, tf.math.rsqrt(power + op.attr("epsilon", 1e-5)), None), op.input(1), None)


@lowers("BatchNormalization")
def batch_norm(op: Op) -> Any:
    gain, bias, mean, variance = (op.scope.tensor(op.value(index), inline=True) for index in range(1, 5))
    scale = gain * tf.math.rsqrt(variance + op.attr("epsilon", 1e-5))
    return _affine(op, op.input(), _per_channel(op, scale, op.rank()), _per_channel(op, bias - mean * scale, op.rank()))


@lowers("InstanceNormalization", "GroupNormalization")
def group_norm(op: Op) -> Any:
    batch, channels, *spatial = dims = op.dims()
    groups, area = op.attr("num_groups", channels), sizes.product(spatial)
    x, _, _ = _standardised(op, portable.reshape(op.input(), [batch, groups, channels // groups * area]), [2])
    if op.context.opset >= 21:  # before, scale and bias had one value for each group
        x = portable.reshape(x, [batch, channels, area])
    return portable.reshape(_affine(op, x, _per_channel(op, op.input(1), 3), _per_channel(op, op.input(2), 3)), dims)


@lowers("MeanVarianceNormalization")
def mean_variance_norm(op: Op) -> Any:
    x, axes = op.input(), [axis % op.rank() for axis in op.attr("axes", [0, 2, 3])]
    centred = portable.elementwise(op.target, tf.subtract, x, portable.reduce(op.target, tf.reduce_mean, x, axes))
    deviation = tf.sqrt(portable.reduce(op.target, tf.reduce_mean, centred * centred, axes))
    return portable.elementwise(op.target, tf.realdiv, centred, deviation + 1e-9)


@lowers("LRN")
def local_response_norm(op: Op) -> Any:
    x, size, channels = op.input(), op.attr("size"), op.dims()[1]
    amounts = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (op.rank() - 2)]
    squares = portable.pad(op.target, x * x, amounts)
    energy = portable.total([portable.slice_axis(op.target, squares, 1, offset, channels) for offset in range(size)])
    return x / (op.attr("bias", 1.0) + op.attr("alpha", 1e-4) / size * energy) ** op.attr("beta", 0.75)
