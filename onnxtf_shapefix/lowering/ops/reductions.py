"""Operators with an axis, which onnx2tf moves to where it believes the channels are."""

from __future__ import annotations

import functools
import math
from typing import Any

import tensorflow as tf

from ...analysis.shapes import expr as ex
from ...analysis.shapes.rules.reductions import reduced_axes
from ...ir.capabilities import Can
from ...ir.operators import Trait, names_with
from .. import exact, integers, portable, sizes
from ..op import Op, lowers
from ..scope import LazyTensor
from ..target import Target


def _log_sum_exp(target: Target, x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    peak = tf.maximum(portable.reduce(target, tf.reduce_max, x, axes), x.dtype.min)
    shifted = portable.elementwise(target, tf.subtract, x, peak)
    return tf.math.log(portable.reduce(target, tf.reduce_sum, tf.exp(shifted), axes)) + peak


def _neutral(kind: str, dtype: tf.DType) -> Any:
    """An element that changes nothing in this reduction."""
    if dtype == tf.bool:
        return kind == "Min"
    lowest, highest = (-math.inf, math.inf) if dtype.is_floating else (dtype.min, dtype.max)
    return {"Max": lowest, "LogSumExp": lowest, "Min": highest, "Prod": 1}.get(kind, 0)


def _division(op: Op, dtype: tf.DType) -> Any:
    if not dtype.is_floating:
        return functools.partial(integers.truncated_quotient, op.target)
    return exact.quotient if exact.is_needed(op) else tf.realdiv


def _reduced(op: Op, x: tf.Tensor, axes: list[int], count: sizes.Size) -> tf.Tensor:
    kind, target = op.node.op.removeprefix("Reduce"), op.target
    if kind in ("LogSumExp", "LogSum", "L2") and not x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
    may_be_empty = not op.context.facts.at_least(ex.product(op.context.shape()[a] for a in reduced_axes(op.context)), 1)
    if may_be_empty and not target.can(Can.EMPTY_TENSORS):  # they would leave the result unwritten
        x = portable.pad(target, x, [(0, int(a in axes)) for a in range(x.shape.rank)], _neutral(kind, x.dtype), True)
    if x.dtype == tf.bool:
        return portable.reduce(target, tf.reduce_any if kind == "Max" else tf.reduce_all, x, axes)
    if kind == "LogSumExp":
        return _log_sum_exp(target, x, axes)
    if kind in ("Max", "Min", "Prod"):
        function = {"Max": tf.reduce_max, "Min": tf.reduce_min, "Prod": tf.reduce_prod}[kind]
        return portable.reduce(target, function, x, axes)
    if kind == "Mean" and x.dtype.is_floating and not may_be_empty and not exact.is_needed(op):
        return portable.reduce(target, tf.reduce_mean, x, axes)
    terms = integers.magnitude(x) if kind == "L1" else x * x if kind in ("L2", "SumSquare") else x
    summed = portable.reduce(target, tf.reduce_sum, terms, axes)
    if kind == "Mean":  # of nothing it is 0, as in onnxruntime
        return portable.elementwise(target, _division(op, x.dtype), summed, tf.cast(sizes.maximum(count, 1), x.dtype))
    return tf.sqrt(summed) if kind == "L2" else tf.math.log(summed) if kind == "LogSum" else summed


@lowers(*names_with(Trait.REDUCES))
def reduction(op: Op) -> Any:
    axes, dims, value = reduced_axes(op.context), op.dims(), op.value()
    # A pending transpose stays pending: reduce the axes where they now are.
    order = value.order if value.array is None else None
    x = value.source if order else op.input()
    kept = _reduced(op, x, [order[axis] for axis in axes] if order else axes, sizes.product([dims[a] for a in axes]))
    if op.attr("keepdims", 1):
        return LazyTensor(kept, order)
    remaining = [axis for axis in range(len(dims)) if axis not in axes]
    physical = sorted(remaining, key=lambda axis: order[axis] if order else axis)
    result = portable.reshape(kept, [dims[axis] for axis in physical])
    return LazyTensor(result).transposed([physical.index(axis) for axis in remaining])


@lowers("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(op: Op) -> Any:
    value = op.value()
    order = value.order if value.array is None else None
    x, axes = value.source if order else op.input(), [order[axis] if order else axis for axis in range(2, op.rank())]
    if op.node.op == "GlobalLpPool":
        power = op.attr("p", 2)
        return LazyTensor(portable.reduce(op.target, tf.reduce_sum, tf.abs(x) ** power, axes) ** (1 / power), order)
    function = tf.reduce_max if op.node.op == "GlobalMaxPool" else tf.reduce_mean
    return LazyTensor(portable.reduce(op.target, function, x, axes), order)


def _arg_extreme(op: Op, axis: int, largest: bool, last: bool = False) -> tf.Tensor:
    length = op.dims()[axis]

    def find(x: tf.Tensor, at: int) -> tf.Tensor:
        x = portable.slice_axis(op.target, x, at, length - 1, length, -1) if last else x
        search = tf.argmax if largest else tf.argmin
        if x.dtype == tf.int64:  # LiteRT has no ArgMax for these, so find the first that equals the extreme
            extreme = (tf.reduce_max if largest else tf.reduce_min)(x, at, keepdims=True)
            x, search = tf.cast(tf.equal(x, extreme), tf.int32), tf.argmax
        index = tf.expand_dims(search(x, at, tf.int32), at)
        return length - 1 - index if last else index

    found = portable.along(op.target, portable.pad_empty_axes(op.target, op.input()), axis, find)
    return portable.unpad(op.target, found, [1 if at == axis else dim for at, dim in enumerate(op.dims())])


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
    return portable.cumulative_sum(op.target, op.input(), axis, exclusive, reverse)


@lowers("LpNormalization")
def lp_normalization(op: Op) -> Any:
    x, euclidean = op.input(), op.attr("p", 2) == 2
    norm = portable.reduce(op.target, tf.reduce_sum, x * x if euclidean else tf.abs(x), [op.axis(-1)])
    norm = tf.sqrt(norm) if euclidean else norm
    return portable.elementwise(op.target, tf.realdiv, x, portable.select(op.target, norm > 0, norm, math.inf))
