"""Convolutions. onnx2tf's handlers do the work, on channels-last operands that are padded already."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...analysis.shapes.rules.windows import Window, sliding_windows, transposed_windows
from ...ir.capabilities import Can
from ...ir.signature import to_channels_last
from .. import portable, sizes
from ..handlers import call_handler
from ..op import Op, lowers
from ..scope import LazyTensor, inverse
from ..sizes import Size, dims_of
from ..target import Target
from .quantisation import centred

FLAT = Window(1, 1, 1, 0, 0, 1)
_MOST_SKIPPED = 4


def _without_empty_batches(op: Op) -> Target:
    """No runtime's windows take an empty batch: even TensorFlow, with oneDNN, gives back the input's shape."""
    return replace(op.target, capabilities=op.target.capabilities & ~Can.EMPTY_TENSORS)


def as_image(op: Op, value: LazyTensor) -> tf.Tensor:
    """Channels last, and at least two spatial axes: the runtimes have no one-dimensional kernels."""
    x = op.scope.tensor(value.transposed(to_channels_last(op.rank())))
    x = portable.pad_empty_axes(_without_empty_batches(op), x, [0])
    return tf.expand_dims(x, 1) if op.rank() == 3 else x


def from_image(op: Op, x: tf.Tensor) -> LazyTensor:
    x = portable.unpad(_without_empty_batches(op), x, op.dims()[:1]) if op.target.sees_empty_tensors else x
    return LazyTensor(tf.squeeze(x, 1) if op.rank() == 3 else x, inverse(to_channels_last(op.rank())))


def _lifted(windows: list[Window]) -> list[Window]:
    """The added axis takes the same stride, which depthwise kernels insist on."""
    return [Window(1, windows[0].stride, 1, 0, 0, 1), *windows] if len(windows) == 1 else windows


def is_same_padding(op: Op, windows: list[Window]) -> bool:
    """Whether TensorFlow's own SAME padding is this padding, at every size."""
    if op.attr("auto_pad") == "SAME_UPPER" and all(w.dilation == 1 for w in windows):
        return True
    return all(
        (w.stride == 1 or w.kernel == 1) and (w.before, w.after) == ((w.reach - 1) // 2, w.reach // 2) for w in windows
    )


def padded(op: Op, x: tf.Tensor, amounts: Sequence[tuple[Size, Size]], value: Any = 0) -> tf.Tensor:
    return portable.pad(op.target, x, [(0, 0), *amounts, (0, 0)], value)


def pads_of(op: Op, windows: list[Window]) -> list[tuple[Size, Size]]:
    return [(op.scope.dim(w.before), op.scope.dim(w.after)) for w in windows]


def _kernel(op: Op, value: LazyTensor, windows: list[Window], dilate: bool) -> tf.Tensor:
    """Spatial axes first. With `dilate`, zeros are put between the taps."""
    order = (*range(2, op.rank()), 1, 0)
    kernel = op.scope.tensor(value.transposed(order), inline=op.target.can(Can.PACK_WEIGHTS))
    kernel = tf.expand_dims(kernel, 0) if op.rank() == 3 else kernel
    for axis, window in enumerate(windows):
        if dilate and window.dilation > 1:
            taps = np.arange(window.reach)
            kept = (taps % window.dilation == 0).reshape(-1, *[1] * (len(windows) - axis + 1))
            kernel = tf.gather(kernel, (taps // window.dilation).astype(np.int32), axis=axis) * kept.astype(np.float32)
    return kernel


@lowers("Conv", "ConvInteger")
def conv(op: Op) -> Any:
    windows, integer = _lifted(sliding_windows(op.run_time_context())), op.node.op == "ConvInteger"
    data, weights = (
        (LazyTensor(centred(op, 0, 0)), LazyTensor(centred(op, 1, op.rank() - 1)))
        if integer
        else (op.value(), op.value(1))
    )
    x, wanted = as_image(op, data), windows
    windows = _runnable(op, wanted)
    same = windows is wanted and is_same_padding(op, windows)
    # TensorFlow cannot stride and dilate at once, and dilates by reshaping, which needs static sizes elsewhere.
    dilate = any(w.stride > 1 for w in windows) or not (
        op.target.can(Can.DYNAMIC_DILATION) or x.shape.is_fully_defined()
    )
    attrs = {
        "auto_pad": "SAME_UPPER" if same else "VALID",
        "kernel_shape": [w.reach if dilate else w.kernel for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [1 if dilate else w.dilation for w in windows],
        "group": op.attr("group", 1),
    }
    x = x if same else padded(op, x, pads_of(op, wanted))
    if windows[-1].after != wanted[-1].after:  # as padding, a column that reads nothing else crashes oneDNN on AVX2
        x = tf.concat([x, *[x[:, :, :1]] * windows[-1].stride], 2)
    operands = [x, _kernel(op, weights, windows, dilate)]
    if op.has(2) and not integer:
        operands.append(op.scope.tensor(op.value(2), inline=True))
    [y] = call_handler(op, "Conv", operands, attrs)
    for axis, (ran, window) in enumerate(zip(windows, wanted, strict=True), 1):
        if ran != window:
            y = portable.slice_axis(op.target, y, axis, 0, op.scope.dim(window.outputs), window.stride // ran.stride)
    return from_image(op, y)


def _runnable(op: Op, windows: list[Window]) -> list[Window]:
    """Unequal strides trouble a kernel with one input channel. These windows give more outputs, to choose from."""
    strides = [w.stride for w in windows]
    if op.dims(1)[1] != 1 or len(set(strides)) == 1 or len(windows) != 2:
        return windows
    common = math.gcd(*strides)
    if op.attr("group", 1) > 1 and max(strides) <= _MOST_SKIPPED * common:  # or each channel would be a node of its own
        return [replace(w, stride=common) for w in windows]
    height, width = windows
    is_wide = isinstance(width.outputs, int) and width.outputs > 1
    if height.stride > 1 or is_wide or op.target.can(Can.ONE_COLUMN_CONVOLUTIONS):
        return windows
    return [height, replace(width, after=width.after + width.stride)]


@lowers("ConvTranspose")
def conv_transpose(op: Op) -> Any:
    """onnx2tf's handler needs a static output shape."""
    windows = transposed_windows(op.run_time_context())
    windows, x = [FLAT] * (len(windows) == 1) + windows, as_image(op, op.value())
    kernel, groups = _kernel(op, op.value(1), windows, True), op.attr("group", 1)
    if groups > 1 and groups == kernel.shape[-1] and len(windows) == 2:
        x = _depthwise_transposed(op, x, kernel, windows)
    else:
        x = _grouped_transposed(op, x, kernel, windows, groups)
    return from_image(op, x + op.input(2) if op.has(2) else x)


def _grouped_transposed(op: Op, x: tf.Tensor, kernel: tf.Tensor, windows: list[Window], groups: int) -> tf.Tensor:
    """No kernel takes groups, so each has a convolution of its own."""
    batch, *spatial, _ = dims_of(x)
    full = [(size - 1) * w.stride + w.reach for size, w in zip(spatial, windows, strict=True)]
    shape, strides = sizes.vector([batch, *full, kernel.shape[-2]]), [1, *(w.stride for w in windows), 1]
    function = tf.nn.conv2d_transpose if len(windows) == 2 else tf.nn.conv3d_transpose
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True) if groups > 1 else [(x, kernel)]
    parts = [function(part, taps, shape, strides, "VALID") for part, taps in pairs]
    x = portable.concat(parts, len(windows) + 1)
    x = padded(op, x, [(0, sizes.maximum(-after, 0)) for _, after in pads_of(op, windows)])
    for axis, ((before, after), size) in enumerate(zip(pads_of(op, windows), full, strict=True), 1):
        if not (sizes.equals(before, 0) and isinstance(after, int) and after <= 0):
            x = portable.slice_axis(op.target, x, axis, before, size - before - after)
    return x


def _depthwise_transposed(op: Op, x: tf.Tensor, kernel: tf.Tensor, windows: list[Window]) -> tf.Tensor:
    """One convolution for all the channels: the flipped kernel slides over the input, spread out with zeros."""
    for axis, w in enumerate(windows, 1):
        if w is FLAT:
            continue
        size = dims_of(x)[axis]
        places = tf.range(op.scope.dim(w.outputs + w.reach - 1)) + op.scope.dim(w.before - w.reach + 1)
        is_sample = (places >= 0) & (places < size * w.stride) & tf.equal(places % w.stride, 0)
        with_zero = padded(op, x, [(0, int(other is w)) for other in windows])
        x = portable.gather(op.target, with_zero, tf.where(is_sample, places // w.stride, size), axis)
        kernel = tf.gather(kernel, np.arange(w.reach, dtype=np.int32)[::-1], axis=axis - 1)
    return tf.nn.depthwise_conv2d(x, tf.transpose(kernel, [0, 1, 3, 2]), [1, 1, 1, 1], "VALID")
