"""Bitwise operators. Where a runtime has no kernels for them, they are spelled out in arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from .. import integers, portable, sizes
from ..handlers import lower_with_handler
from ..op import Op, lowers


@lowers("BitwiseNot")
def bitwise_not(op: Op) -> Any:
    return portable.wrap(-1 - op.input(), op.result.dtype)


@lowers("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(op: Op) -> Any:
    if op.target.can(Can.BITWISE):
        kernel = {"And": tf.bitwise.bitwise_and, "Or": tf.bitwise.bitwise_or, "Xor": tf.bitwise.bitwise_xor}
        return portable.elementwise(op.target, kernel[op.node.op.removeprefix("Bitwise")], *op.inputs())
    dims, dtype = sizes.broadcast_dims(*map(sizes.dims_of, op.inputs())), op.context.info().dtype
    a, b = (tf.reshape(portable.broadcast_to(op.target, x, dims), [-1]) for x in op.inputs())
    both = integers.common_bits(a, b, 8 * (dtype.itemsize if dtype and dtype.kind == "u" else a.dtype.size))
    if op.node.op == "BitwiseAnd":
        return portable.reshape(both, dims)
    either = a - both + b
    return portable.reshape(either if op.node.op == "BitwiseOr" else either - both, dims)


@lowers("BitShift")
def shift(op: Op) -> Any:
    if op.target.can(Can.BITWISE):
        return lower_with_handler(op)
    x, places = op.inputs()
    width = 8 * x.dtype.size
    powers = np.array([1 << place for place in range(width)], f"uint{width}").astype(op.dtype)
    factors = portable.gather(op.target, tf.constant(powers), tf.minimum(portable.cast(places, tf.int32), width - 1), 0)
    if op.attr("direction") == "LEFT":
        return portable.wrap(portable.elementwise(op.target, tf.multiply, x, factors), op.result.dtype)
    return portable.elementwise(op.target, lambda a, b: integers.floor_quotient(op.target, a, b), x, factors)
