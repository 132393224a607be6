"""Slices and gathers."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import UnknownError
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.rules.indexing import slice_cuts
from ...ir.capabilities import Can
from ...ir.limits import WEIGHT_BYTES
from ...ir.model import is_float
from .. import portable, sizes
from ..op import Op, lowers
from ..scope import LazyTensor
from ..sizes import Size, dims_of


@lowers("Slice")
def slice_(op: Op) -> Any:
    x = op.input()
    try:
        cuts = slice_cuts(op.context)
    except UnknownError:
        cuts = None
    if cuts is not None and all(op.scope.knows(cut.start, cut.length) for cut in cuts):
        for cut in cuts:
            if (cut.start, cut.length, cut.step) != (0, op.context.shape()[cut.axis], 1):
                step = max(-(2**30), min(cut.step, 2**30))
                x = portable.slice_axis(op.target, x, cut.axis, op.scope.dim(cut.start), op.scope.dim(cut.length), step)
        return x
    starts, ends, dims = op.ints(1), op.ints(2), op.dims()
    steps = op.context.static_ints(4) if op.has(4) else [1] * len(starts)
    for axis, start, end, step in zip(
        op.context.axes(3, len(dims)) or range(len(starts)), starts, ends, steps, strict=True
    ):
        low, high = (0, dims[axis]) if step > 0 else (-1, dims[axis] - 1)
        start, end = _clamp(start, dims[axis], 0, high), _clamp(end, dims[axis], low, high)
        distance = sizes.maximum(end - start if step > 0 else start - end, 0)
        x = portable.slice_axis(
            op.target, x, axis, start, distance if abs(step) == 1 else (distance + abs(step) - 1) // abs(step), step
        )
    return x


def _clamp(bound: Size, dim: Size, low: Size, high: Size) -> Size:
    wrapped = (bound + dim if bound < 0 else bound) if isinstance(bound, int) else _from_start(bound, dim)
    return sizes.minimum(sizes.maximum(wrapped, low), high)


def _from_start(indices: tf.Tensor, dim: Size) -> tf.Tensor:
    return indices + tf.minimum(tf.maximum(-indices, 0), 1) * dim


def narrowed(indices: tf.Tensor) -> tf.Tensor:
    """Cast indices to int32, without letting a huge one wrap round into range."""
    return indices if indices.dtype == tf.int32 else tf.cast(portable.clamp(indices, -(2**30), 2**30), tf.int32)


def _is_in_range(op: Op, dim: Dim) -> bool:
    """Whether the indices are proved to lie within this dim, or are sizes, which the guard checks."""
    extremes, facts = op.context.info(1).extremes(), op.context.facts
    if extremes is None:
        return False
    return all(map(ex.is_known, extremes)) or (
        facts.at_least(dim, -extremes[0]) and facts.at_least(dim, extremes[1] + 1)
    )


def _indices(op: Op) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Return the second operand as int32 positions from the start, and which are out of range, if any can be."""
    indices, extremes = op.input(1), op.context.info(1).extremes()
    dim, shape = tf.convert_to_tensor(op.dims()[op.axis()]), op.context.info().shape
    indices = portable.cast(indices, tf.int32) if extremes else narrowed(indices)
    if not extremes or not op.context.facts.at_least(extremes[0]):
        indices = portable.elementwise(op.target, _from_start, indices, dim)
    if shape is not None and _is_in_range(op, shape[op.axis()]):
        return indices, None
    return indices, portable.elementwise(op.target, lambda i, n: (i < 0) | (i >= n), indices, dim)


def _checked(op: Op, indices: tf.Tensor, outside: tf.Tensor | None) -> tf.Tensor:
    return indices if outside is None else indices + portable.zero_unless_any(op.target, outside)


@lowers("Gather")
def gather(op: Op) -> Any:
    """LiteRT's kernel checks the indices. TensorFlow's does on the CPU alone, and not under XLA."""
    indices, outside = _indices(op)
    if outside is None or (op.target.can(Can.CHECKED_GATHER) and not op.target.can(Can.ASSERT)):
        return _look_up(op, indices)
    floats = (*op.node.outputs, *op.scope.analysis.model.graph.outputs)
    if op.target.can(Can.ASSERT) and all(is_float(op.scope.analysis.info(tensor).dtype) for tensor in floats):
        return _look_up(op, indices) + _zero_or_nan(outside, op.dtype)
    return _look_up(op, _checked(op, indices, outside))


def _zero_or_nan(outside: tf.Tensor, dtype: np.dtype) -> tf.Tensor:
    """Assert that no index is outside. XLA drops assertions, and gets NaN instead.

    XLA can fail only as it compiles, so `checked_zero` would have it compile the model again for every text.
    """
    is_fine = ~tf.reduce_any(outside)
    with tf.control_dependencies([portable.assertion(is_fine, "each index is in range")]):
        return tf.where(is_fine, dtype.type(0), dtype.type(np.nan))


def _look_up(op: Op, indices: tf.Tensor) -> Any:
    axis, table = op.axis(), op.value()
    is_large_matrix = table.array is not None and table.array.ndim == 2 and table.array.nbytes >= WEIGHT_BYTES
    is_tied = is_large_matrix and axis == 0 and any(node.op == "Transpose" for node in op.node.inputs[0].outputs)
    if is_tied and not op.target.can(Can.FAST_TRANSPOSED_MATMUL):
        # TF.js multiplies fast only by [width, vocabulary], so that is the one copy stored.
        columns = portable.gather(op.target, op.scope.tensor(table.transposed((1, 0))), indices, 1)
        return LazyTensor(columns).transposed([*range(1, op.rank(1) + 1), 0])
    return portable.gather(op.target, op.input(), indices, axis)


def flat_positions(op: Op) -> tf.Tensor:
    """Where each index of a GatherElements or ScatterElements points in the flattened data."""
    dims, axis, index_dims = op.dims(), op.axis(), op.dims(1)
    flat = _checked(op, *_indices(op)) * sizes.product(dims[axis + 1 :])
    for other, length in enumerate(index_dims):
        if other != axis:
            offsets = portable.positions(length, other, len(dims)) * sizes.product(dims[other + 1 :])
            flat = portable.elementwise(op.target, tf.add, flat, offsets)
    return tf.reshape(flat, [-1])


@lowers("GatherElements")
def gather_elements(op: Op) -> Any:
    return portable.reshape(portable.gather(op.target, tf.reshape(op.input(), [-1]), flat_positions(op), 0), op.dims(1))


def addressed_rows(op: Op, batch: int) -> tuple[tf.Tensor, tf.Tensor, list[Size]]:
    """For GatherND and ScatterND: the data as a matrix, the row that each index picks, and a row's dims."""
    dims, index_dims = op.dims(), op.dims(1)
    if not isinstance(depth := index_dims[-1], int):
        raise UnknownError
    indexed, inner = dims[batch : batch + depth], dims[batch + depth :]
    count = sizes.product(index_dims[:-1])
    indices = portable.reshape(_indices_nd(op, indexed), [count, depth])
    rows = tf.reduce_sum(indices * sizes.vector([sizes.product(indexed[i + 1 :]) for i in range(depth)]), axis=1)
    if batch:
        rows += tf.range(count) // sizes.maximum(sizes.product(index_dims[batch:-1]), 1) * sizes.product(indexed)
    return portable.reshape(op.input(), [sizes.product(dims[: batch + depth]), sizes.product(inner)]), rows, inner


def _indices_nd(op: Op, dims: list[Size]) -> tf.Tensor:
    limits = sizes.vector(dims)
    indices = _from_start(portable.reshape(narrowed(op.input(1)), [-1, len(dims)]), limits)
    return indices + portable.zero_unless_any(op.target, (indices < 0) | (indices >= limits))


@lowers("GatherND")
def gather_nd(op: Op) -> Any:
    matrix, rows, inner = addressed_rows(op, op.attr("batch_dims", 0))
    return portable.reshape(portable.gather(op.target, matrix, rows, 0), [*op.dims(1)[:-1], *inner])


@lowers("OneHot")
def one_hot(op: Op) -> Any:
    rank = op.rank() + 1
    axis, depth = op.attr("axis", -1) % rank, portable.cast(tf.reshape(op.input(1), []), tf.int32)
    indices = tf.expand_dims(_from_start(narrowed(op.input()), depth), axis)
    hot = portable.elementwise(op.target, tf.equal, indices, portable.positions(depth, axis, rank))
    return portable.select(op.target, hot, tf.gather(op.input(2), 1), tf.gather(op.input(2), 0))


@lowers("NonZero")
def non_zero(op: Op) -> Any:
    return LazyTensor(portable.true_positions(op.input() if op.rank() else tf.reshape(op.input(), [1])), (1, 0))


@lowers("Compress")
def compress(op: Op) -> Any:
    x, axis = (tf.reshape(op.input(), [-1]), 0) if op.attr("axis") is None else (op.input(), op.axis())
    condition, (given,), length = op.input(1), op.dims(1), dims_of(x)[axis]
    if op.attr("axis") is None or op.context.shape(1)[0] != op.context.shape()[axis]:  # a surplus is ignored
        condition = portable.slice_axis(op.target, condition, 0, 0, sizes.minimum(given, length))
    return portable.gather(op.target, x, tf.reshape(portable.true_positions(condition), [-1]), axis)


@lowers("ReverseSequence")
def reverse_sequence(op: Op) -> Any:
    order = [1, 0, *range(2, op.rank())] if op.attr("time_axis", 0) else range(op.rank())
    x = op.scope.tensor(op.value().transposed(order))
    return LazyTensor(reverse_in_time(x, checked_up_to(op, op.input(1), dims_of(x)[0]))).transposed(order)


def checked_up_to(op: Op, numbers: tf.Tensor, most: Size) -> tf.Tensor:
    """Cast lengths or indices to int32. The run fails unless each is from 0 to `most`."""
    numbers = narrowed(numbers)
    return _checked(op, numbers, (numbers < 0) | (numbers > most))


def reverse_in_time(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Reverse the first `lengths[b]` steps of each column of a [time, batch, ...] tensor."""
    steps, batch, *inner = dims_of(x)
    time = portable.positions(steps, 0, 2)
    sources = tf.where(time < lengths, lengths - 1 - time, time) * batch + tf.range(batch)
    return portable.reshape(
        tf.gather(portable.reshape(x, [steps * batch, sizes.product(inner)]), sources), [steps, batch, *inner]
    )
