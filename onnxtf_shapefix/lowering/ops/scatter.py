"""Scatters, as updates to the rows of a matrix. Of updates to one place the last stands, as in onnxruntime."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...analysis.shapes.rules.windows import unpooled_shape
from ...ir.capabilities import Can
from .. import portable, sizes
from ..op import Op, UnsupportedError, lowers
from ..sizes import Size, dims_of
from ..target import Target
from .indexing import addressed_rows, checked_up_to, flat_positions
from .sort import ascending

_MOST_COMPARISONS = 1 << 20
_BY_SEGMENT = {
    "min": tf.math.unsorted_segment_min,
    "max": tf.math.unsorted_segment_max,
    "mul": tf.math.unsorted_segment_prod,
}


def _summed(target: Target, rows: tf.Tensor, values: tf.Tensor, height: Size) -> tf.Tensor:
    """A spare row takes one more update, as TF.js cannot scatter none."""
    padded = portable.pad(target, values, [(0, 1), *[(0, 0)] * (values.shape.rank - 1)], may_be_empty=True)
    places = tf.reshape(tf.concat([rows, sizes.vector([height])], 0), [-1, 1])
    result = tf.scatter_nd(places, padded, sizes.vector([height + 1, *dims_of(values)[1:]]))
    return portable.slice_axis(target, result, 0, 0, height)


def _last_writers(target: Target, rows: tf.Tensor, height: Size) -> tf.Tensor:
    """For each row, `height` plus the number of the last update to it; or the row's own number if there is none."""
    own, count = tf.range(height), dims_of(rows)[0]
    is_small = isinstance(height, int) and isinstance(count, int) and 0 < height * count <= _MOST_COMPARISONS
    if is_small and not target.can(Can.RUN_TIME_SIZES):  # a segment reduction has such a size
        writes = tf.cast(tf.equal(tf.reshape(rows, [1, 1, count]), tf.reshape(own, [1, height, 1])), tf.int32)
        numbers = tf.reshape(tf.range(height, height + count), [1, 1, count])
        return tf.maximum(tf.reshape(tf.reduce_max(writes * numbers, 2, keepdims=True), [height]), own)
    if target.can(Can.SEGMENT_REDUCTIONS):
        return tf.math.unsorted_segment_max(tf.range(height + count), tf.concat([own, rows], 0), height)
    order = ascending(target, rows)
    in_order = portable.gather(target, rows, order, 0)
    is_last = tf.not_equal(in_order, portable.slice_axis(target, tf.concat([in_order, [-1]], 0), 0, 1, count))
    return tf.maximum(own, _summed(target, in_order, tf.cast(is_last, tf.int32) * (order + height), height))


def _replaced(target: Target, matrix: tf.Tensor, rows: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    if target.can(Can.SCATTER_UPDATE) and not target.sees_empty_tensors:
        return tf.tensor_scatter_nd_update(matrix, tf.reshape(rows, [-1, 1]), updates)
    sources = _last_writers(target, rows, dims_of(matrix)[0])
    return portable.gather(target, portable.concat([matrix, updates], 0), sources, 0)


def _extremes(target: Target, matrix: tf.Tensor, rows: tf.Tensor, updates: tf.Tensor, largest: bool) -> tf.Tensor:
    """Single elements are written in such an order that the best comes last."""
    width, values, flat = dims_of(matrix)[1], tf.reshape(updates, [-1]), tf.reshape(matrix, [-1])
    places = tf.reshape(tf.expand_dims(rows, 1) * width + tf.range(width), [-1])
    order = ascending(target, values) if largest else portable.top_k(target, values, dims_of(values)[0])[1]
    best = _replaced(target, flat, *(portable.gather(target, x, order, 0) for x in (places, values)))
    return (tf.maximum if largest else tf.minimum)(flat, best)


def _by_segment(matrix: tf.Tensor, rows: tf.Tensor, updates: tf.Tensor, reduction: str) -> tf.Tensor:
    height = dims_of(matrix)[0]
    result = _BY_SEGMENT[reduction](tf.concat([matrix, updates], 0), tf.concat([tf.range(height), rows], 0), height)
    if reduction == "mul" or not matrix.dtype.is_floating:
        return result
    # The kernels start from the last finite float, which hides an infinity that nothing replaced.
    return tf.where(tf.equal(result, matrix.dtype.min if reduction == "max" else matrix.dtype.max), matrix, result)


def _scatter(op: Op, matrix: tf.Tensor, rows: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    reduction, height = op.attr("reduction", "none"), dims_of(matrix)[0]
    if reduction == "none":
        result = _replaced(op.target, matrix, rows, updates)
    elif matrix.dtype == tf.bool:
        raise UnsupportedError("booleans cannot be scattered with a reduction")
    elif reduction == "add":
        result = matrix + _summed(op.target, rows, updates, height)
    elif op.target.can(Can.SEGMENT_REDUCTIONS):
        result = _by_segment(matrix, rows, updates, reduction)
    else:
        result = _extremes(op.target, matrix, rows, updates, reduction == "max")
    return portable.reshape(result if reduction == "none" else portable.wrap(result, op.result.dtype), op.dims())


@lowers("ScatterND")
def scatter_nd(op: Op) -> Any:
    matrix, rows, inner = addressed_rows(op, 0)
    return _scatter(op, matrix, rows, portable.reshape(op.input(2), [dims_of(rows)[0], sizes.product(inner)]))


@lowers("ScatterElements")
def scatter_elements(op: Op) -> Any:
    return _scatter(op, tf.reshape(op.input(), [-1, 1]), flat_positions(op), tf.reshape(op.input(2), [-1, 1]))


@lowers("MaxUnpool")
def max_unpool(op: Op) -> Any:
    """Write each value to its flat index in a result of zeros. As in onnxruntime, that counts in the result's shape."""
    dims = op.ints(2) if op.has(2) else [op.scope.dim(dim) for dim in unpooled_shape(op.run_time_context())]
    zeros = tf.fill(sizes.vector([sizes.product(dims), 1]), tf.zeros([], op.dtype))
    rows = checked_up_to(op, tf.reshape(op.input(1), [-1]), sizes.product(dims) - 1)
    return portable.reshape(_replaced(op.target, zeros, rows, tf.reshape(op.input(), [-1, 1])), dims)


@lowers("Col2Im")
def columns_to_image(op: Op) -> Any:
    """Overlap and add: each element of each block is summed into its place in the padded image."""
    (batch, rows, blocks), image, block = op.dims(), op.ints(1), op.ints(2)
    rank, area = len(image), sizes.product(block)
    strides, dilations = (op.attr(name, [1] * rank) for name in ("strides", "dilations"))
    pads = op.attr("pads", [0] * 2 * rank)
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(image)]
    places = tf.zeros([1, 1], tf.int32)  # [element, block]
    for size, extent, stride, dilation in zip(padded, block, strides, dilations, strict=True):
        count, (high, wide) = (size - dilation * (extent - 1) - 1) // stride + 1, dims_of(places)
        along = portable.positions(extent, 1, 4) * dilation + portable.positions(count, 3, 4) * stride
        places = portable.reshape(places, [high, 1, wide, 1]) * size + along
        places = portable.reshape(places, [high * extent, wide * count])
    channels = rows // area
    values = portable.transpose(op.target, portable.reshape(op.input(), [batch * channels, area * blocks]), [1, 0])
    summed = _summed(op.target, portable.reshape(places, [area * blocks]), values, sizes.product(padded))
    result = portable.reshape(portable.transpose(op.target, summed, [1, 0]), [batch * channels, *padded])
    for axis, size in enumerate(image):
        result = portable.slice_axis(op.target, result, axis + 1, pads[axis], size) if any(pads[axis::rank]) else result
    return portable.reshape(result, [batch, channels, *image])


@lowers("TensorScatter")
def write_to_cache(op: Op) -> Any:
    """Each row of the batch is written from its own position along one axis."""
    dims, axis = op.dims(), op.axis(-2)
    batch, between, length, written = dims[0], sizes.product(dims[1:axis]), dims[axis], op.dims(1)[axis]
    starts = portable.cast(op.input(2), tf.int32) if op.has(2) else tf.fill(sizes.vector([batch]), 0)
    places = tf.reshape(starts, [-1, 1, 1]) + portable.positions(written, 2, 3)
    if op.attr("mode", "linear") == "circular":
        places %= length
    else:
        places += portable.zero_unless_any(op.target, (places < 0) | (places >= length))
    rows = tf.reshape(portable.reshape(tf.range(batch * between), [batch, between, 1]) * length + places, [-1])
    width = sizes.product(dims[axis + 1 :])
    matrix = portable.reshape(op.input(), [batch * between * length, width])
    return _scatter(op, matrix, rows, portable.reshape(op.input(1), [batch * between * written, width]))
