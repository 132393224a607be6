"""Make a graph fail where 32-bit integers do not hold what the model computes in 64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from . import portable
from .narrowing import INT32_LIMIT
from .op import Op
from .scope import LazyTensor, Scope
from .target import Target

# An overflow is off by a multiple of 2**32, and a sum in float32 by far less than this.
_LEAST_OVERFLOW = 2.0**16
_RULE = "integers fit 32 bits"


def checked(op: Op, lower: Callable[[Op], Any], result: LazyTensor) -> LazyTensor:
    """Lower the node once more, on floats, and fail where the two results are far apart."""
    x = portable.cast(op.scope.tensor(result), tf.int32)
    estimate = _in_floats(op, lower)

    def is_wrong(integers: tf.Tensor, floats: tf.Tensor) -> tf.Tensor:
        error = tf.abs(floats - tf.cast(integers, tf.float32))
        wrong = (error > _LEAST_OVERFLOW) | (tf.abs(floats) > INT32_LIMIT)
        if op.node.op in ("Cast", "CastLike"):  # T5 casts log(0), in a branch of a Where that is not taken
            wrong &= error < tf.float32.max
        return wrong | (integers < 0) if op.result.dtype and op.result.dtype.kind == "u" else wrong

    faults = portable.elementwise(op.target, is_wrong, x, estimate)
    return LazyTensor(x + portable.zero_unless_any(op.target, faults, _RULE))


def _in_floats(op: Op, lower: Callable[[Op], Any]) -> tf.Tensor:
    floats = Scope(op.scope.analysis, op.target, op.scope)
    for tensor in filter(lambda operand: operand.name, op.node.inputs):
        floats.values[tensor.name] = LazyTensor(tf.cast(op.scope.tensor(op.scope.value(tensor)), tf.float32))
    again = Op(op.node, floats)
    if op.node.op in ("Cast", "CastLike"):
        return again.input()
    if op.node.op == "BitShift":
        return portable.elementwise(op.target, lambda x, places: x * 2.0**places, *again.inputs())
    estimate = lower(again)
    return floats.tensor(estimate) if isinstance(estimate, LazyTensor) else estimate


def narrowed_to_int32(target: Target, x: tf.Tensor) -> tf.Tensor:
    """Cast an int64 output, and fail if it does not fit."""
    narrow = tf.cast(x, tf.int32)
    faults = portable.elementwise(target, lambda y: (y < tf.int32.min) | (y > tf.int32.max), x)
    return narrow + portable.zero_unless_any(target, faults, _RULE)
