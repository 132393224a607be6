"""TopK and Unique. Among equal values, the earlier position comes first."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..handlers import lower_with_handler
from ..op import Op, UnsupportedError, lowers
from ..scope import LazyTensor
from ..target import Target

_MOST_COLUMNS = 256  # each is a sort of its own


def _mirrored(x: tf.Tensor) -> tf.Tensor:
    """Reverses the order of the values, and undoes itself. The lowest integer has no negative."""
    return -1 - x if x.dtype.is_integer else -x


def ascending(target: Target, vector: tf.Tensor) -> tf.Tensor:
    """The positions that sort a vector."""
    return portable.top_k(target, _mirrored(vector), sizes.dims_of(vector)[0])[1]


@lowers("TopK")
def top_k(op: Op) -> Any:
    axis, rank, largest = op.axis(-1), op.rank(), op.attr("largest", 1)
    order = [*range(axis), rank - 1, *range(axis + 1, rank - 1), axis] if axis != rank - 1 else range(rank)
    x = op.scope.tensor(op.value().transposed(order))
    values, indices = portable.top_k(op.target, x if largest else _mirrored(x), op.ints(1)[0])
    return [
        LazyTensor(values if largest else _mirrored(values)).transposed(order),
        LazyTensor(indices).transposed(order),
    ]


@lowers("Unique")
def unique(op: Op) -> Any:
    """Sort, and find where each run of equal values, or of equal slices, starts."""

    def at(values: tf.Tensor, positions: tf.Tensor, axis: int = 0) -> tf.Tensor:
        return portable.gather(op.target, values, positions, axis)

    x, axis = (tf.reshape(op.input(), [-1]), 0) if op.attr("axis") is None else (op.input(), op.axis())
    x = portable.cast(x, tf.int32) if x.dtype == tf.bool else x
    dims = sizes.dims_of(x)
    count, width = dims.pop(axis), sizes.product(dims)
    if not isinstance(width, int) or width > _MOST_COLUMNS:
        if op.attr("sorted", 1) and not x.shape.is_fully_defined():  # onnx2tf's handler would leave them unsorted
            raise UnsupportedError(f"only slices of a fixed size, of up to {_MOST_COLUMNS} values, can be sorted")
        return lower_with_handler(op)
    columns = _columns(op.target, x, axis, width)
    order = steps = tf.range(count)
    for column in reversed(columns):  # each sort is stable
        order = at(order, ascending(op.target, at(column, order)))
    is_start, before = tf.equal(steps, 0), at(order, tf.maximum(steps - 1, 0))
    for column in columns:
        is_start |= tf.not_equal(at(column, order), at(column, before))
    starts = tf.reshape(portable.true_positions(is_start), [-1])
    ends = portable.slice_axis(op.target, tf.concat([starts, sizes.vector([count])], 0), 0, 1, sizes.dims_of(starts)[0])
    runs = portable.cumulative_sum(op.target, tf.cast(is_start, tf.int32), 0) - 1
    firsts, inverse, counts = at(order, starts), at(runs, ascending(op.target, order)), ends - starts
    if not op.attr("sorted", 1):
        by_first = ascending(op.target, firsts)
        firsts, counts = at(firsts, by_first), at(counts, by_first)
        inverse = at(ascending(op.target, by_first), inverse)
    return [at(x, firsts, axis), firsts, inverse, counts]


def _columns(target: Target, x: tf.Tensor, axis: int, width: int) -> list[tf.Tensor]:
    """For each place within a slice, the vector of what the slices have there."""
    if x.shape.rank == 1:
        return [x]
    rows = portable.transpose(target, x, [axis, *(other for other in range(x.shape.rank) if other != axis)])
    rows = portable.reshape(rows, [sizes.dims_of(rows)[0], width])
    return [tf.reshape(portable.slice_axis(target, rows, 1, index, 1), [-1]) for index in range(width)]
