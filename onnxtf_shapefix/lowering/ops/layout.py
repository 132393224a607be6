"""Operators that rearrange elements. Their sizes come from the shape analysis wherever it knows them."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import UnknownError
from ...analysis.shapes.rules.layout import permutation
from ...ir.capabilities import Can
from ...ir.model import is_float, producer
from .. import portable, sizes
from ..op import Op, lowers
from ..scope import LazyTensor
from ..sizes import Size, vector


@lowers("Shape")
def shape(op: Op) -> Any:
    if op.context.info().shape is None and not op.node.attrs:
        return tf.shape(op.input())
    return vector(op.dims()[op.attr("start", 0) : op.attr("end")])


@lowers("Size")
def size(op: Op) -> Any:
    return tf.reduce_prod(tf.shape(op.input()))


def _known_reshape(op: Op) -> tf.Tensor | None:
    shape = op.result.shape
    if shape is None or not op.scope.knows(*shape):
        return None
    return tf.reshape(op.input(), portable.constant_target(shape) or op.scope.vector(shape))


def _may_copy_another_dim(op: Op) -> bool:
    """A length that depends on the data is often 0, and a 0 in the target stands for the input's dim at that place."""
    if op.attr("allowzero"):
        return False
    source = op.context.info().shape or ()
    return any(
        not ex.is_known(dim) and not op.context.facts.at_least(dim, 1) and source[axis : axis + 1] != (dim,)
        for axis, dim in enumerate(op.context.info(1).elements() or ())
    )


@lowers("Reshape")
def reshape(op: Op) -> Any:
    if (earlier := _before_reshapes(op)) is not None:
        return earlier
    if not _may_copy_another_dim(op) and (result := _known_reshape(op)) is not None:
        return result
    if op.attr("allowzero") or op.context.info().shape is None:
        return tf.reshape(op.input(), portable.cast(op.input(1), tf.int32))
    target = op.ints(1)
    for axis, own in enumerate(op.dims()[: len(target)]):  # a 0 copies the input's dim
        wanted = target[axis]
        target[axis] = (wanted or own) if isinstance(wanted, int) else tf.where(tf.equal(wanted, 0), own, wanted)
    return tf.reshape(op.input(), vector(target))


def _before_reshapes(op: Op) -> LazyTensor | None:
    """What an earlier Reshape was given, if this one only undoes it. The transposes around the two can then cancel.

    LiteRT's converter tries to cancel them too, and crashes where two dims are dynamic.
    """
    analysis, tensor, shape = op.scope.analysis, op.node.inputs[0], op.result.shape
    while (node := producer(tensor, "Reshape", "Cast")) and shape is not None and all(map(ex.is_known, shape)):
        info = analysis.info(tensor := node.inputs[0])
        if node.op == "Cast" and not (is_float(info.dtype) and op.target.working_dtype(info.dtype) == op.dtype):
            break
        if info.shape == shape and tensor.name in op.scope.values:
            return op.scope.value(tensor)
    return None


@lowers("Flatten")
def flatten(op: Op) -> Any:
    dims, axis = op.dims(), op.attr("axis", 1)
    value = op.value()
    if value.order and value.order[0] == 0 and axis == 1 and sum(not sizes.equals(d, 1) for d in dims[1:]) <= 1:
        return portable.reshape(value.source, [dims[0], sizes.product(dims[1:])])  # pooled channels need no transpose
    return portable.reshape(op.input(), [sizes.product(dims[:axis]), sizes.product(dims[axis:])])


@lowers("Squeeze")
def squeeze(op: Op) -> Any:
    if (result := _known_reshape(op)) is not None:
        return result
    return tf.squeeze(op.input(), op.context.static_ints(1) if op.has(1) else None)


@lowers("Unsqueeze")
def unsqueeze(op: Op) -> Any:
    if (result := _known_reshape(op)) is not None:
        return result
    x, axes = op.input(), op.context.static_ints(1)
    for axis in sorted(axes if min(axes, default=0) >= 0 else [axis % (op.rank() + len(axes)) for axis in axes]):
        x = tf.expand_dims(x, axis)
    return x


@lowers("Transpose")
def transpose(op: Op) -> Any:
    return op.value().transposed(op.attr("perm") or [] if op.context.info().shape is None else permutation(op.context))


@lowers("Expand")
def expand(op: Op) -> Any:
    own, dims = op.dims(), op.result_dims()
    dims = sizes.broadcast_dims(own, op.ints(1)) if dims is None else dims
    return portable.broadcast_to(op.target, op.input(), dims, own)


@lowers("Tile")
def tile(op: Op) -> Any:
    tiled = portable.tile(op.target, op.input(), op.ints(1))
    # LiteRT's converter drops a Tile straight before a binary operator, taking it for a broadcast.
    return (
        tiled
        if op.target.can(Can.KEEP_TILES)
        else tf.reshape(tiled, vector([a * b for a, b in zip(op.dims(), op.ints(1), strict=True)]))
    )


@lowers("Concat")
def concat(op: Op) -> Any:
    indices = [i for i in range(len(op.node.inputs)) if op.context.info(i).shape != (0,)] or [0]
    axis = op.attr("axis")
    if op.result.shape is not None:
        axis = op.layout[axis] if op.layout else axis % len(op.result.shape)
    return portable.concat([op.input(index) for index in indices], axis)


@lowers("Split")
def split(op: Op) -> Any:
    x, axis, count = op.input(), op.axis(), len(op.node.outputs)
    if op.has(1):
        lengths = op.ints(1)
    else:
        whole = op.dims()[op.attr("axis", 0)]
        chunk = (whole + count - 1) // count
        lengths = [*[chunk] * (count - 1), whole - chunk * (count - 1)]
    if sizes.is_static(*lengths) and min(lengths) > 0 and x.dtype.is_floating and op.rank() <= op.target.max_rank():
        return list(tf.split(x, lengths, axis))
    starts = [portable.total([0, *lengths[:index]]) for index in range(count)]
    return [
        portable.slice_axis(op.target, x, axis, start, length) for start, length in zip(starts, lengths, strict=True)
    ]


@lowers("Pad")
def pad(op: Op) -> Any:
    x, dims, pads, mode = op.input(), op.dims(), op.ints(1), op.attr("mode", "constant")
    axes = op.context.axes(3, len(dims)) or range(len(dims))
    amounts: list[tuple[Size, Size]] = [(0, 0)] * len(dims)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        amounts[axis] = sizes.maximum(before, 0), sizes.maximum(after, 0)
        if not sizes.is_static(before, after) or min(before, after) < 0:
            dims[axis] = dims[axis] + sizes.minimum(before, 0) + sizes.minimum(after, 0)
            x = portable.slice_axis(op.target, x, axis, sizes.maximum(-before, 0), dims[axis])
    if mode == "constant":
        constant = op.context.info(2).constant if op.has(2) else np.zeros((), x.dtype.as_numpy_dtype)
        return portable.pad(op.target, x, amounts, tf.reshape(op.input(2), []) if constant is None else constant.item())
    for axis, (before, after) in enumerate(amounts):
        if not (sizes.equals(before, 0) and sizes.equals(after, 0)):
            x = portable.gather(op.target, x, _padded_positions(mode, dims[axis], before, after), axis)
    return x


def _padded_positions(mode: str, length: Size, before: Size, after: Size) -> tf.Tensor:
    positions = tf.range(length + before + after) - before
    if mode == "edge":
        return tf.maximum(tf.minimum(positions, length - 1), 0)
    if mode == "wrap":
        return positions % length
    period = sizes.maximum(2 * length - 2, 1)
    return tf.minimum(positions % period, period - positions % period)


@lowers("ConstantOfShape")
def constant_of_shape(op: Op) -> Any:
    fill = op.attr("value").values.reshape(()) if op.attr("value") else 0
    return tf.fill(vector(op.ints(0)), np.asarray(fill).astype(op.dtype))


@lowers("Range")
def range_(op: Op) -> Any:
    start, limit, step = (portable.reshape(x, []) for x in op.inputs())
    if dims := op.result_dims():
        count = dims[0]
    else:
        count = tf.maximum(
            tf.cast(tf.math.ceil(tf.cast(limit - start, tf.float32) / tf.cast(step, tf.float32)), tf.int32), 0
        )
    steps = portable.cast(tf.range(count), start.dtype)
    steps = steps if op.context.info(2).constant == 1 else steps * step
    return steps if op.context.info(0).constant == 0 else steps + start


@lowers("Trilu")
def trilu(op: Op) -> Any:
    x, (rows, columns) = op.input(), op.dims()[-2:]
    offsets = portable.positions(columns, 1, 2) - portable.positions(rows, 0, 2)
    [diagonal] = op.ints(1) if op.has(1) else [0]
    kept = offsets >= diagonal if op.attr("upper", 1) else offsets <= diagonal
    return portable.select(op.target, kept, x, tf.zeros([], x.dtype))


@lowers("EyeLike")
def eye_like(op: Op) -> Any:
    rows, columns = op.dims()
    return tf.equal(portable.positions(columns, 1, 2) - portable.positions(rows, 0, 2), op.attr("k", 0))


@lowers("DepthToSpace", "SpaceToDepth")
def move_depth(op: Op) -> Any:
    if op.rank() != 4:
        raise UnknownError
    (batch, channels, height, width), block = op.dims(), op.attr("blocksize")
    if op.node.op == "SpaceToDepth":
        blocks, order = [batch, channels, height // block, block, width // block, block], [0, 3, 5, 1, 2, 4]
        result = [batch, channels * block**2, height // block, width // block]
    else:
        depth, result = channels // block**2, [batch, channels // block**2, height * block, width * block]
        if op.attr("mode", "DCR") == "DCR":
            blocks, order = [batch, block, block, depth, height, width], [0, 3, 4, 1, 5, 2]
        else:
            blocks, order = [batch, depth, block, block, height, width], [0, 1, 4, 2, 5, 3]
    return portable.reshape(portable.transpose(op.target, portable.reshape(op.input(), blocks), order), result)
