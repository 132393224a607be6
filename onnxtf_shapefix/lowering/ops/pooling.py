"""Pooling, on channels-last operands that are padded already.

A last window may hang over the end, by an amount that depends on the size. The input is padded for the worst case,
which is static, and a window too many is dropped afterwards.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.rules.windows import Window, sliding_windows
from ...ir.capabilities import Can
from ...ir.model import producer
from .. import portable, sizes
from ..handlers import call_handler
from ..op import Op, lowers
from ..sizes import dims_of
from .windows import FLAT, as_image, from_image, is_same_padding, padded, pads_of

# Before this opset, onnxruntime counts the overhang of a window that is longer than its input as padding.
_OVERHANG_IS_LEFT_OUT = 19


@lowers("MaxPool", "AveragePool", "LpPool")
def pool(op: Op) -> Any:
    context = op.run_time_context()
    windows, x = sliding_windows(context), as_image(op, op.value())
    lifted = [FLAT] * (len(windows) == 1) + windows
    function = {"MaxPool": _largest, "AveragePool": _average, "LpPool": _norm}[op.node.op]
    pooled = function(op, x if x.dtype.is_floating else tf.cast(x, tf.float32), lifted)
    for axis in range(-1, -len(windows) - 1, -1):
        pooled = _drop_extra_window(op, context, x, pooled, axis, windows[axis])
    return [from_image(op, pooled), _positions_of_maxima(op, windows) if op.wants(1) else None]


def _positions_of_maxima(op: Op, windows: list[Window]) -> tf.Tensor:
    """Find each window's first maximum, as a flat index into the input. The last axis is searched first."""
    best, (batch, channels, *spatial) = op.input(), op.dims()
    numbers = tf.range(sizes.product([batch, channels, *spatial]))
    if op.attr("storage_order"):  # column-major
        reversed_axes = [0, 1, *range(op.rank() - 1, 1, -1)]
        found = portable.transpose(
            op.target, portable.reshape(numbers, [batch, channels, *spatial[::-1]]), reversed_axes
        )
    else:
        found = portable.reshape(numbers, [batch, channels, *spatial])
    for axis, (w, length) in reversed(list(enumerate(zip(windows, spatial, strict=True), 2))):
        starts = tf.range(op.scope.dim(w.outputs)) * w.stride - op.scope.dim(w.before)
        # A tap in the padding reads the window's first element instead, which wins no comparison with itself.
        first = tf.minimum(tf.maximum(starts, starts % w.dilation), length - 1)
        values, positions = best, found
        best, found = (portable.gather(op.target, x, first, axis) for x in (values, positions))
        for tap in range(1, w.kernel):
            at = starts + tap * w.dilation
            at = tf.where((at >= 0) & (at < length), at, first)
            value, position = (portable.gather(op.target, x, at, axis) for x in (values, positions))
            found = portable.select(
                op.target, portable.elementwise(op.target, tf.greater, value, best), position, found
            )
            best = portable.elementwise(op.target, tf.maximum, value, best)
    return found


def _largest(op: Op, x: tf.Tensor, windows: list[Window]) -> tf.Tensor:
    plain = len(windows) == 2 and all(w.dilation == 1 and not w.overhang for w in windows)
    if _pools_pairs(windows) or (plain and is_same_padding(op, windows)):
        return _slide(op, "MaxPool", x, windows, same=True)
    return _slide(op, "MaxPool", _pad_for_windows(op, x, windows, _never_the_maximum(op, x)), windows)


def _never_the_maximum(op: Op, x: tf.Tensor) -> Any:
    """Zeros are the fastest padding, and the lowest float would ruin the range that a quantiser measures."""
    if producer(op.node.inputs[0], "Relu", "Sigmoid", "HardSigmoid", "Abs"):
        return 0
    return tf.reduce_min(x) if op.target.is_quantised else x.dtype.min


def _average(op: Op, x: tf.Tensor, windows: list[Window]) -> tf.Tensor:
    counts_pads = op.attr("count_include_pad")
    counts_overhang = counts_pads and not op.attr("ceil_mode") and op.context.opset < _OVERHANG_IS_LEFT_OUT
    if _pools_pairs(windows) and not counts_overhang:
        return tf.nn.avg_pool(x, [w.kernel for w in windows], [w.stride for w in windows], "SAME")
    means = _slide(op, "AveragePool", _pad_for_windows(op, x, windows, 0), windows)
    overhangs = any(w.overhang for w in windows)
    has_pads = any(w.before != 0 or w.after != 0 for w in windows)
    if not ((overhangs and not counts_overhang) or (has_pads and not counts_pads)):
        return means
    ones = tf.fill(sizes.vector([1, *dims_of(x)[1:-1], 1]), tf.ones([], x.dtype))
    if counts_pads:
        counted = padded(op, padded(op, ones, pads_of(op, windows), 1), [(0, w.overhang) for w in windows])
    else:
        counted = _pad_for_windows(op, ones, windows, 0)
    return portable.elementwise(op.target, tf.realdiv, means, _slide(op, "AveragePool", counted, windows))


def _norm(op: Op, x: tf.Tensor, windows: list[Window]) -> tf.Tensor:
    power, area = op.attr("p", 2), sizes.product([w.kernel for w in windows])
    means = _slide(op, "AveragePool", _pad_for_windows(op, tf.abs(x) ** power, windows, 0), windows)
    return (means * area) ** (1 / power)


def _pools_pairs(windows: list[Window]) -> bool:
    """The commonest pooling, by pairs, overhangs just as TensorFlow's SAME padding does, which costs nothing."""
    pairs = [w for w in windows if w.kernel > 1]
    unpadded = all(w.before == 0 and w.after == 0 and w.overhang == w.kernel - 1 for w in windows)
    return len(windows) == 2 and unpadded and bool(pairs) and all(w.reach == w.stride == 2 for w in pairs)


def _pad_for_windows(op: Op, x: tf.Tensor, windows: list[Window], value: Any) -> tf.Tensor:
    pads = zip(pads_of(op, windows), windows, strict=True)
    return padded(op, x, [(before, after + w.overhang) for (before, after), w in pads], value)


def _slide(op: Op, kind: str, x: tf.Tensor, windows: list[Window], same: bool = False) -> tf.Tensor:
    if all(w.dilation == 1 for w in windows) and (len(windows) == 2 or op.target.can(Can.VOLUME_POOLING)):
        kernel, strides = [w.kernel for w in windows], [w.stride for w in windows]
        if not x.shape[1:].is_fully_defined():  # the handlers of onnx2tf 1.29 crash on these
            function = tf.nn.max_pool if kind == "MaxPool" else tf.nn.avg_pool
            return function(x, kernel, strides, "SAME" if same else "VALID")
        attrs = {"kernel_shape": kernel, "strides": strides, "auto_pad": "SAME_UPPER" if same else "VALID"}
        return call_handler(op, kind, [x], attrs)[0]
    # No kernel dilates, and LiteRT has none for volumes: pool one axis at a time.
    for axis, w in enumerate(windows, 1):
        count = (dims_of(x)[axis] - w.reach) // w.stride + 1
        taps = [portable.slice_axis(op.target, x, axis, tap * w.dilation, count, w.stride) for tap in range(w.kernel)]
        x = portable.total(taps) / w.kernel if kind == "AveragePool" else taps[0]
        for tap in taps[1:] if kind == "MaxPool" else ():
            x = portable.elementwise(op.target, tf.maximum, x, tap)
    return x


def _drop_extra_window(
    op: Op, context: NodeContext, x: tf.Tensor, pooled: tf.Tensor, axis: int, w: Window
) -> tf.Tensor:
    """`axis` counts the spatial axes from the end."""
    made = (context.shape()[axis] + w.before + w.after + w.overhang - w.reach) // w.stride + 1
    if not (w.overhang or op.attr("ceil_mode")) or context.facts.same(made, w.outputs):
        return pooled
    axis += x.shape.rank - 1
    if op.target.can(Can.LATE_SIZES) or op.attr("ceil_mode") or isinstance(w.outputs, int):
        return portable.slice_axis(op.target, pooled, axis, 0, op.scope.dim(w.outputs))
    # LiteRT cannot divide while it sizes the outputs, but it can count: the first window, and the ends of the others.
    second_end = w.stride + w.reach - 1 - w.before - w.after
    ends = tf.concat([[0], tf.range(tf.shape(x)[axis])[second_end :: w.stride]], 0)
    return tf.gather(pooled, tf.range(tf.shape(ends)[0]), axis=axis)
