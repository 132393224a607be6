"""TopK and Unique. Among equal values, the earlier position comes first."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..handlers import lower_with_handler
from ..op import Op, lowers
from ..scope import Value
from ..target import Target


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
    return [Value(values if largest else _mirrored(values)).transposed(order), Value(indices).transposed(order)]


@lowers("Unique")
def unique(op: Op) -> Any:
    """Sort, and find where each run of equal values starts. Unique slices are left to onnx2tf's handler."""
    if op.attr("axis") is not None and op.rank() > 1:
        return lower_with_handler(op)

    def at(vector: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        return portable.gather(op.target, vector, positions, 0)

    flat = tf.reshape(op.input(), [-1])
    flat = portable.cast(flat, tf.int32) if flat.dtype == tf.bool else flat
    [count], order = sizes.dims_of(flat), ascending(op.target, flat)
    steps, in_order = tf.range(count), at(flat, order)
    is_start = tf.equal(steps, 0) | tf.not_equal(in_order, at(in_order, tf.maximum(steps - 1, 0)))
    starts = tf.reshape(portable.true_positions(is_start), [-1])
    ends = portable.cut(op.target, tf.concat([starts, sizes.vector([count])], 0), 0, 1, sizes.dims_of(starts)[0])
    runs = portable.cumulative_sum(op.target, tf.cast(is_start, tf.int32), 0) - 1
    firsts, inverse, counts = at(order, starts), at(runs, ascending(op.target, order)), ends - starts
    if not op.attr("sorted", 1):
        by_first = ascending(op.target, firsts)
        firsts, counts = at(firsts, by_first), at(counts, by_first)
        inverse = at(ascending(op.target, by_first), inverse)
    return [at(flat, firsts), firsts, inverse, counts]
