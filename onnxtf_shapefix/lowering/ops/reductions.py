"""Operators with an axis, which onnx2tf moves to where it believes the channels are."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from ...ir.capabilities import Can
from ...ir.operators import Trait, names_with
from ...shapes import expr as ex
from ...shapes.rules.reductions import reduced_axes
from .. import portable, sizes
from ..op import Op, lowers
from ..scope import Value
from ..target import Target
from .elementwise import magnitude, truncated_quotient


def _log_sum_exp(target: Target, x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    peak = tf.maximum(portable.reduce(target, tf.reduce_max, x, axes), x.dtype.min)
    shifted = portable.elementwise(target, tf.subtract, x, peak)
    return tf.math.log(portable.reduce(target, tf.reduce_sum, tf.exp(shifted), axes)) + peak


def _reduced(op: Op, x: tf.Tensor, axes: list[int], count: sizes.Size) -> tf.Tensor:
    kind, target = op.node.op.removeprefix("Reduce"), op.target
    if not target.can(Can.EMPTY_REDUCTIONS) and not op.context.facts.at_least(
        ex.product(op.context.shape()[a] for a in reduced_axes(op.context)), 1
    ):
        # Over an empty axis the other runtimes leave the result unwritten, so add an element that changes nothing.
        lowest, highest = (
            (-math.inf, math.inf)
            if x.dtype.is_floating
            else (False, True)
            if x.dtype == tf.bool
            else (x.dtype.min, x.dtype.max)
        )
        neutral = {"Max": lowest, "LogSumExp": -math.inf, "Min": highest, "Prod": 1}.get(kind, 0)
        x = portable.cast(x, tf.float32) if kind == "LogSumExp" else x
        x = portable.pad(target, x, [(0, int(axis in axes)) for axis in range(x.shape.rank)], neutral, True)
        if kind == "Mean" and x.dtype.is_floating:
            return portable.reduce(target, tf.reduce_sum, x, axes) / tf.cast(count, x.dtype)
    if x.dtype == tf.bool:
        return portable.reduce(target, tf.reduce_any if kind == "Max" else tf.reduce_all, x, axes)
    if kind in ("LogSumExp", "LogSum", "L2") and not x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
    if kind == "LogSumExp":
        return _log_sum_exp(target, x, axes)
    if kind in ("Max", "Min", "Prod") or (kind == "Mean" and x.dtype.is_floating):
        function = {"Max": tf.reduce_max, "Min": tf.reduce_min, "Prod": tf.reduce_prod, "Mean": tf.reduce_mean}[kind]
        return portable.reduce(target, function, x, axes)
    terms = magnitude(x) if kind == "L1" else x * x if kind in ("L2", "SumSquare") else x
    summed = portable.reduce(target, tf.reduce_sum, terms, axes)
    if kind == "Mean":
        return truncated_quotient(portable.cast(summed, tf.int32), tf.convert_to_tensor(count))
    return tf.sqrt(summed) if kind == "L2" else tf.math.log(summed) if kind == "LogSum" else summed


@lowers(*names_with(Trait.REDUCES))
def reduction(op: Op) -> Any:
    axes, dims, value = reduced_axes(op.context), op.dims(), op.value()
    # A pending transpose stays pending: reduce the axes where they now are.
    order = value.order if value.array is None else None
    x = value.source if order else op.input()
    kept = _reduced(op, x, [order[axis] for axis in axes] if order else axes, sizes.product([dims[a] for a in axes]))
    if op.attr("keepdims", 1):
        return Value(kept, order)
    remaining = [axis for axis in range(len(dims)) if axis not in axes]
    physical = sorted(remaining, key=lambda axis: order[axis] if order else axis)
    result = portable.reshape(kept, [dims[axis] for axis in physical])
    return Value(result).transposed([physical.index(axis) for axis in remaining])


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(op: Op) -> Any:
    value = op.value()
    order = value.order if value.array is None else None
    x, axes = value.source if order else op.input(), [order[axis] if order else axis for axis in range(2, op.rank())]
    if op.node.op == "GlobalLpPool":
        power = op.attr("p", 2)
        return Value(portable.reduce(op.target, tf.reduce_sum, tf.abs(x) ** power, axes) ** (1 / power), order)
    function = tf.reduce_max if op.node.op == "GlobalMaxPool" else tf.reduce_mean
    return Value(portable.reduce(op.target, function, x, axes), order)


def _arg_extreme(op: Op, axis: int, largest: bool, last: bool = False) -> tf.Tensor:
    length = op.dims()[axis]

    def find(x: tf.Tensor, at: int) -> tf.Tensor:
        x = portable.cut(op.target, x, at, length - 1, length, -1) if last else x
        x = tf.cast(x, tf.int32) if x.dtype == tf.int64 and not op.target.can(Can.WIDEST_INTEGER_KERNELS) else x
        index = tf.expand_dims((tf.argmax if largest else tf.argmin)(x, at, tf.int32), at)
        return length - 1 - index if last else index

    return portable.along(op.target, op.input(), axis, find)


@lowers("ArgMax", "ArgMin")
def arg_extreme(op: Op) -> Any:
    index = _arg_extreme(op, op.axis(), op.node.op == "ArgMax", op.attr("select_last_index", 0))
    return index if op.attr("keepdims", 1) else tf.squeeze(index, op.axis())


@lowers("Hardmax")
def hardmax(op: Op) -> Any:
    axis = op.axis(-1)
    positions = portable.positions(op.dims()[axis], axis, op.rank())
    return portable.elementwise(op.target, tf.equal, _arg_extreme(op, axis, True), positions)


@lowers("Softmax")
def softmax(op: Op) -> Any:
    return portable.softmax(op.target, op.input(), -1 if op.attr("axis", -1) == -1 else op.axis())


@lowers("LogSoftmax")
def log_softmax(op: Op) -> Any:
    axes, x = [op.axis(-1)], op.input()
    shifted = portable.elementwise(op.target, tf.subtract, x, portable.reduce(op.target, tf.reduce_max, x, axes))
    return portable.elementwise(op.target, tf.subtract, shifted, _log_sum_exp(op.target, shifted, axes))


@lowers("CumSum")
def cumulative_sum(op: Op) -> Any:
    axis = op.context.static_ints(1)[0] % op.rank()
    exclusive, reverse = bool(op.attr("exclusive")), bool(op.attr("reverse"))
    return portable.along(op.target, op.input(), axis, lambda x, at: tf.cumsum(x, at, exclusive, reverse))


@lowers("LpNormalization")
def lp_normalization(op: Op) -> Any:
    x, euclidean = op.input(), op.attr("p", 2) == 2
    norm = portable.reduce(op.target, tf.reduce_sum, x * x if euclidean else tf.abs(x), [op.axis(-1)])
    norm = tf.sqrt(norm) if euclidean else norm
    return portable.elementwise(op.target, tf.realdiv, x, portable.select(op.target, norm > 0, norm, math.inf))
