"""Convolutions and pooling. onnx2tf's handlers do the work, on channels-last operands that are padded already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from ...ir.model import producer
from ...ir.signature import to_channels_last
from ...shapes import expr as ex
from ...shapes.context import UnknownError
from ...shapes.rules.windows import Window, sliding_windows, transposed_windows
from .. import portable, sizes
from ..handlers import call_handler
from ..op import Op, UnsupportedError, lowers
from ..scope import Value, inverse
from ..sizes import Size, dims_of
from .quantisation import centred

_FLAT = Window(1, 1, 1, 0, 0, 1)


def _image(op: Op, value: Value) -> tf.Tensor:
    """Channels last, and at least two spatial axes: the runtimes have no one-dimensional kernels."""
    if op.rank() > 5:
        raise UnsupportedError("TensorFlow has no kernels for more than three spatial axes")
    x = op.scope.tensor(value.transposed(to_channels_last(op.rank())))
    return tf.expand_dims(x, 1) if op.rank() == 3 else x


def _result(op: Op, x: tf.Tensor) -> Value:
    return Value(tf.squeeze(x, 1) if op.rank() == 3 else x, inverse(to_channels_last(op.rank())))


def _lifted(windows: list[Window]) -> list[Window]:
    """The added axis takes the same stride, which depthwise kernels insist on."""
    return [Window(1, windows[0].stride, 1, 0, 0, 1), *windows] if len(windows) == 1 else windows


def _size(op: Op, dim: ex.Dim) -> Size:
    if not ex.is_known(dim):
        raise UnknownError
    return op.scope.dim(dim)


def _is_same_padding(op: Op, windows: list[Window]) -> bool:
    """Whether TensorFlow's own SAME padding is this padding, at every size."""
    if op.attr("auto_pad") == "SAME_UPPER" and all(w.dilation == 1 for w in windows):
        return True
    return all(
        (w.stride == 1 or w.kernel == 1) and (w.before, w.after) == ((w.reach - 1) // 2, w.reach // 2) for w in windows
    )


def _padded(op: Op, x: tf.Tensor, amounts: Sequence[tuple[Size, Size]], value: Any = 0) -> tf.Tensor:
    return portable.pad(op.target, x, [(0, 0), *amounts, (0, 0)], value)


def _pads(op: Op, windows: list[Window]) -> list[tuple[Size, Size]]:
    return [(_size(op, w.before), _size(op, w.after)) for w in windows]


def _kernel(op: Op, value: Value, windows: list[Window], dilate: bool) -> tf.Tensor:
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
    windows, integer = _lifted(sliding_windows(op.context)), op.node.op == "ConvInteger"
    data, weights = (
        (Value(centred(op, 0, 0)), Value(centred(op, 1, op.rank() - 1))) if integer else (op.value(), op.value(1))
    )
    x, same = _image(op, data), _is_same_padding(op, windows)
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
    operands = [x if same else _padded(op, x, _pads(op, windows)), _kernel(op, weights, windows, dilate)]
    if op.has(2) and not integer:
        operands.append(op.scope.tensor(op.value(2), inline=True))
    return _result(op, call_handler(op, "Conv", operands, attrs)[0])


@lowers("ConvTranspose")
def conv_transpose(op: Op) -> Any:
    """onnx2tf's handler needs a static output shape."""
    windows = transposed_windows(op.context)
    windows, x = [_FLAT] * (len(windows) == 1) + windows, _image(op, op.value())
    kernel, groups, (batch, *spatial, _) = _kernel(op, op.value(1), windows, True), op.attr("group", 1), dims_of(x)
    full = [(size - 1) * w.stride + w.reach for size, w in zip(spatial, windows, strict=True)]
    shape, strides = sizes.vector([batch, *full, kernel.shape[-2]]), [1, *(w.stride for w in windows), 1]
    function = tf.nn.conv2d_transpose if len(windows) == 2 else tf.nn.conv3d_transpose
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True) if groups > 1 else [(x, kernel)]
    x = portable.concat(
        op.target, [function(part, taps, shape, strides, "VALID") for part, taps in pairs], len(windows) + 1
    )
    x = _padded(op, x, [(0, sizes.maximum(-after, 0)) for _, after in _pads(op, windows)])
    for axis, ((before, after), size) in enumerate(zip(_pads(op, windows), full, strict=True), 1):
        if not (sizes.equals(before, 0) and isinstance(after, int) and after <= 0):
            x = portable.cut(op.target, x, axis, before, size - before - after)
    return _result(op, x + op.input(2) if op.has(2) else x)


def _pool(op: Op, kind: str, x: tf.Tensor, windows: list[Window], same: bool = False) -> tf.Tensor:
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
        taps = [portable.cut(op.target, x, axis, tap * w.dilation, count, w.stride) for tap in range(w.kernel)]
        x = portable.total(taps) / w.kernel if kind == "AveragePool" else taps[0]
        for tap in taps[1:] if kind == "MaxPool" else ():
            x = portable.elementwise(op.target, tf.maximum, x, tap)
    return x


def _never_the_maximum(op: Op, x: tf.Tensor) -> Any:
    """Zeros are the fastest padding, and the lowest float would ruin the range that a quantiser measures."""
    if producer(op.node.inputs[0], "Relu", "Sigmoid", "HardSigmoid", "Abs"):
        return 0
    return tf.reduce_min(x) if op.target.is_quantised else x.dtype.min


@lowers("MaxPool", "AveragePool", "LpPool")
def pool(op: Op) -> Any:
    if op.wants(1) and op.node.outputs[1].outputs + [
        t for t in op.scope.analysis.model.graph.outputs if t is op.node.outputs[1]
    ]:
        raise UnsupportedError("its indices output has no portable form")
    windows, x = sliding_windows(op.context), _image(op, op.value())
    windows, x = [_FLAT] * (len(windows) == 1) + windows, x if x.dtype.is_floating else tf.cast(x, tf.float32)
    pads, spatial = _pads(op, windows), dims_of(x)[1:-1]
    extra: list[tuple[Size, Size]] = [(0, 0)] * len(windows)
    if op.attr("ceil_mode"):  # the last window may hang over the end
        needed = [(_size(op, w.outputs) - 1) * w.stride + w.reach for w in windows]
        extra = [(0, sizes.maximum(n - s - a - b, 0)) for n, s, (a, b) in zip(needed, spatial, pads, strict=True)]

    def surrounded(x: tf.Tensor, value: Any) -> tf.Tensor:
        return _padded(op, x, [(a, b + more) for (a, b), (_, more) in zip(pads, extra, strict=True)], value)

    if op.node.op == "MaxPool":
        same = (
            len(windows) == 2
            and all(w.dilation == 1 for w in windows)
            and _is_same_padding(op, windows)
            and not op.attr("ceil_mode")
        )
        x = _pool(op, "MaxPool", x if same else surrounded(x, _never_the_maximum(op, x)), windows, same)
    elif op.node.op == "LpPool":
        power, area = op.attr("p", 2), sizes.product([w.kernel for w in windows])
        x = (_pool(op, "AveragePool", surrounded(tf.abs(x) ** power, 0), windows) * area) ** (1 / power)
    else:
        x, ones = (
            _pool(op, "AveragePool", surrounded(x, 0), windows),
            tf.fill(sizes.vector([1, *spatial, 1]), tf.ones([], x.dtype)),
        )
        counted = (
            _padded(op, _padded(op, ones, pads, 1), extra) if op.attr("count_include_pad") else surrounded(ones, 0)
        )
        uncounted = extra if op.attr("count_include_pad") else [*pads, *extra]
        if not all(sizes.equals(amount, 0) for pair in uncounted for amount in pair):
            x = portable.elementwise(op.target, tf.realdiv, x, _pool(op, "AveragePool", counted, windows))
    for axis, window in enumerate(windows, 1):
        if op.attr("ceil_mode"):  # and a window that starts in the padding is dropped
            x = portable.cut(op.target, x, axis, 0, _size(op, window.outputs))
    return _result(op, x)
