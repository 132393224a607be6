"""Quantised operators. Products are taken in float32, which holds their operands exactly."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from ...ir.model import is_float
from ...ir.packed import PackedConstant, PackedWeight
from ...quantise.model_weights import packed_weight
from .. import exact, portable
from ..op import Op, lowers
from ..rounding import round_to
from ..scope import LazyTensor
from .linear import multiply


def _parameter(op: Op, index: int) -> tf.Tensor:
    """A scale or zero point, shaped to broadcast against the data."""
    if not op.has(index):
        return tf.zeros([])
    x, rank = tf.cast(op.input(index), tf.float32), op.rank(index)
    if rank == 0 or x.shape.num_elements() == 1:
        return tf.reshape(x, [])
    axis = op.axis(1)
    if block := op.attr("block_size"):
        return portable.gather(op.target, x, tf.range(op.dims()[axis]) // block, axis)
    return tf.reshape(x, [-1, *[1] * (op.rank() - axis - 1)])


@lowers("QuantizeLinear")
def quantize(op: Op) -> Any:
    dtype = np.dtype(op.result.dtype)
    steps = portable.elementwise(op.target, tf.realdiv, tf.cast(op.input(), tf.float32), _parameter(op, 1))
    if is_float(dtype):  # its zero point must be 0
        return round_to(op.target, steps, dtype, bool(op.attr("saturate", 1)))
    limits = ml_dtypes.iinfo(dtype)
    shifted = portable.elementwise(op.target, tf.add, tf.round(steps), _parameter(op, 2))
    return portable.clamp(shifted, int(limits.min), int(limits.max))


def _packed(op: Op) -> PackedWeight | None:
    """The result as a weight, if it is a large constant matrix in blocks."""
    codes, scales = (op.context.info(index).constant for index in (0, 1))
    zero_points = op.context.info(2).constant if op.has(2) else None
    if codes is None or scales is None or (op.has(2) and zero_points is None) or is_float(codes.dtype):
        return None
    return packed_weight(op.node, codes, scales, zero_points)


@lowers("DequantizeLinear")
def dequantize(op: Op) -> Any:
    if weight := _packed(op):
        return LazyTensor(PackedConstant(op.node.outputs[0].name, weight, op.node.outputs[0].outputs))
    centred = portable.elementwise(op.target, tf.subtract, tf.cast(op.input(), tf.float32), _parameter(op, 2))
    return portable.elementwise(op.target, tf.multiply, centred, _parameter(op, 1))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(op: Op) -> Any:
    x, flat = op.input(), tf.reshape(op.input(), [-1])
    low, high = tf.minimum(tf.reduce_min(flat), 0), tf.maximum(tf.reduce_max(flat), 0)
    scale = tf.where(high > low, exact.quotient(high - low, 255.0), 1.0)
    zero = tf.round(portable.clamp(-low / scale, 0, 255))
    return [portable.clamp(tf.round(x / scale) + zero, 0, 255), scale, zero]


def centred(op: Op, index: int, trailing: int) -> tf.Tensor:
    """An integer operand less its zero point, which has `trailing` axes after it if it is a vector."""
    x = tf.cast(op.input(index), tf.float32)
    if not op.has(index + 2):
        return x
    zero = tf.cast(op.input(index + 2), tf.float32)
    return x - (tf.reshape(zero, [-1, *[1] * trailing]) if op.rank(index + 2) == 1 else zero)


@lowers("MatMulInteger")
def matmul_integer(op: Op) -> Any:
    return multiply(op, centred(op, 0, min(op.rank() - 1, 1)), LazyTensor(centred(op, 1, 0)))
