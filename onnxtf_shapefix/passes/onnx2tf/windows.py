"""Pooling and Resize as a Gather along each axis, and every convolution as a plain Conv.

    before   MaxPool(x)                                 Resize(x)
    after    ReduceMax(Gather(x, windows)), by axis     Gather(x, left) * w + Gather(x, right) * (1 - w), by axis

    before   ConvTranspose(x, w)
    after    Conv(x with zeros between its elements, w mirrored)

onnx2tf's handlers for them want static sizes, and guess where the channels are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...analysis.shapes.rules.windows import Window, sliding_windows, transposed_windows
from ...ir.builder import INT64, Size, Value
from ..rules import RewriteContext, Rules
from .indexing import clamped, gather_or_fill
from .refusal import refusal

RULES = Rules("windows")


def _extent(ctx: RewriteContext, window: Window, dim: Size) -> tuple[Size, Size, Size]:
    """Return the padding before and after an axis, and the number of windows on it."""
    before, after, stride = window.before, window.after, window.stride
    if (mode := ctx.attr("auto_pad", "NOTSET")).startswith("SAME"):
        count = (dim + (stride - 1)) // stride
        total = window.reach - 1 if stride == 1 else ctx.maximum((count - 1) * stride + window.reach - dim, 0)
        ahead = (total + int(mode == "SAME_LOWER")) // 2
        return ahead, total - ahead, count
    assert isinstance(before, int) and isinstance(after, int)
    room = dim + (before + after - window.reach)
    if ctx.attr("ceil_mode"):  # a last window that would start in the padding is dropped
        return before, after, ctx.minimum((room + (2 * stride - 1)) // stride, (dim + (before + stride - 1)) // stride)
    return before, after, (room + stride) // stride


@RULES.on("MaxPool", "AveragePool")
def pool(ctx: RewriteContext) -> Any:
    if any(tensor.name for tensor in ctx.node.outputs[1:]):
        raise refusal(ctx.node, "the indices of its maxima would be counted with the channels last")
    x, rank = ctx.input(), ctx.rank()
    for axis, window in enumerate(sliding_windows(ctx.known), 2):
        if (window.kernel, window.stride, window.before, window.after) == (1, 1, 0, 0):
            continue
        dim = ctx.dim(axis)
        before, after, count = _extent(ctx, window, dim)
        count = ctx.maximum(count, 1) if window.overhang else count  # onnxruntime takes a window that is too long
        taps = np.arange(window.kernel, dtype=np.int64)[:, None] * window.dilation
        sources = ctx.positions(count) * window.stride - before + taps
        if ctx.node.op == "MaxPool":
            lowest = np.array((np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min, x.dtype)
            x = ctx.reduce("ReduceMax", gather_or_fill(ctx, x, rank, axis, sources, dim, lowest), [axis], keep=False)
            continue
        counted = sources < dim + after if ctx.attr("count_include_pad") else (sources >= 0) & (sources < dim)
        counts = ctx.reduce("ReduceSum", ctx.cast(counted, x.dtype), [0], keep=False)
        spread = gather_or_fill(ctx, x, rank, axis, sources, dim, np.zeros([], x.dtype))
        x = ctx.reduce("ReduceSum", spread, [axis], keep=False) / ctx.unsqueeze(counts, *range(1, rank - axis))
    return x


@RULES.on("Col2Im", "DeformConv", "GlobalLpPool", "GridSample", "LpPool", "LRN", "MaxRoiPool", "MaxUnpool", "RoiAlign")
def channels_last_only(ctx: RewriteContext) -> Any:
    raise refusal(ctx.node, "its handler takes the channels to be last, and no rewrite of it is known")


@RULES.on("Conv")
def convolution(ctx: RewriteContext) -> Any:
    """Make the padding explicit. A grouped 1-D Conv becomes 2-D, for which TensorFlow has a depthwise kernel."""
    if ctx.attr("auto_pad", "NOTSET") != "NOTSET":
        extents = [_extent(ctx, w, ctx.dim(axis)) for axis, w in enumerate(sliding_windows(ctx.known), 2)]
        before, after, _ = zip(*extents, strict=True)
        if all(isinstance(amount, int) for amount in (*before, *after)):
            return ctx.again(*ctx.inputs(), auto_pad="NOTSET", pads=[*before, *after])
        padded = ctx.call("Pad", ctx.input(), ctx.vector([0, 0, *before, 0, 0, *after]))
        return ctx.again(padded, *ctx.inputs()[1:], auto_pad="NOTSET")
    if ctx.rank() != 3 or ctx.attr("group", 1) == 1:
        return None
    [window], (x, weights, *bias) = sliding_windows(ctx.known), ctx.inputs()
    [flat] = ctx.again(
        ctx.unsqueeze(x, 2), ctx.unsqueeze(weights, 2), *bias, kernel_shape=[1, window.kernel],
        strides=[window.stride] * 2, dilations=[1, window.dilation], pads=[0, window.before, 0, window.after],
    )  # fmt: skip
    return ctx.call("Gather", flat, 0, axis=2)  # LiteRT's converter rejects a Squeeze after the channels move


@RULES.on("ConvTranspose")
def transposed_convolution(ctx: RewriteContext) -> Any:
    x, weights, groups = ctx.input(), ctx.constant(1), ctx.attr("group", 1)
    if weights is None:
        return None
    windows = transposed_windows(ctx.known)
    for axis, window in enumerate(windows, 2):
        if not isinstance(window.before, int) or not isinstance(window.after, int):
            raise refusal(ctx.node, "its padding is known only at run time")
        dim, margin = ctx.dim(axis), window.reach - 1
        length = (dim - 1) * window.stride + (1 + 2 * margin - window.before - window.after)
        places = ctx.positions(length) - (margin - window.before)
        sources = ctx.where(ctx.combine("Equal", places % window.stride, 0), places // window.stride, -1)
        x = gather_or_fill(ctx, x, ctx.rank(), axis, sources, dim, np.zeros([], x.dtype))
    inputs, outputs, *kernel = weights.shape
    swapped = weights.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    mirrored = np.flip(swapped.reshape(groups * outputs, inputs // groups, *kernel), range(2, weights.ndim))
    dilations = [window.dilation for window in windows]
    return ctx.call("Conv", x, mirrored.copy(), *ctx.inputs()[2:], group=groups, dilations=dilations)


@RULES.on("Resize")
def resize(ctx: RewriteContext) -> Any:
    transform, mode = ctx.attr("coordinate_transformation_mode", "half_pixel"), ctx.attr("mode", "nearest")
    if transform == "tf_crop_and_resize" or ctx.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise refusal(ctx.node, "it crops, or keeps the aspect ratio")
    if ctx.attr("antialias") and mode != "nearest":
        raise refusal(ctx.node, "it antialiases")
    x, rank, result = ctx.input(), ctx.rank(), ctx.analysis.info(ctx.node.outputs[0]).shape
    by_sizes, scales = ctx.has(3) and ctx.known.info(3).shape != (0,), ctx.constant(2)
    for position, axis in enumerate(axis % rank for axis in ctx.attr("axes") or range(rank)):
        old = ctx.dim(axis)
        if by_sizes:
            if result and ctx.known.facts.same(result[axis], ctx.known.shape()[axis]):
                continue
            new = ctx.element(3, position)
            scale = _as_float(ctx, new) / _as_float(ctx, old)
        elif scales is None or scales[position] != 1:
            scale = ctx.call("Gather", ctx.input(2), position)
            new = ctx.cast(scale * _as_float(ctx, old), INT64)
        else:
            continue
        x = _sampled(ctx, x, axis, old, _coordinates(ctx, transform, old, new, scale))
    return ctx.cast(x, ctx.input().dtype)


def _as_float(ctx: RewriteContext, size: Size) -> Value:
    return ctx.call("Identity", ctx.cast(size, np.float32))


def _coordinates(ctx: RewriteContext, transform: str, old: Size, new: Size, scale: Value) -> Value:
    """Compute where each new element lies on the old axis."""
    places = _as_float(ctx, ctx.positions(new))
    if transform == "align_corners":
        return places * _as_float(ctx, old - 1) / _as_float(ctx, ctx.maximum(new - 1, 1))
    if transform == "asymmetric":
        return places / scale
    if transform == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    centres = (places + 0.5) / scale - 0.5
    if transform == "pytorch_half_pixel":
        return centres * _as_float(ctx, ctx.minimum(new - 1, 1))
    if transform == "half_pixel_symmetric":
        return centres + (_as_float(ctx, old) - _as_float(ctx, new) / scale) / 2
    return centres


def _sampled(ctx: RewriteContext, x: Value, axis: int, dim: Size, coordinates: Value) -> Value:
    def at(places: Value) -> Value:
        return ctx.call("Gather", x, clamped(ctx, ctx.cast(places, INT64), dim), axis=axis)

    if (mode := ctx.attr("mode", "nearest")) == "nearest":
        rounding, shift = {
            "floor": ("Floor", 0), "ceil": ("Ceil", 0),
            "round_prefer_floor": ("Ceil", -0.5), "round_prefer_ceil": ("Floor", 0.5),
        }[ctx.attr("nearest_mode", "round_prefer_floor")]  # fmt: skip
        return at(ctx.call(rounding, coordinates + shift))
    left = ctx.call("Floor", coordinates)
    fraction = coordinates - left
    weights = {0: 1 - fraction, 1: fraction} if mode == "linear" else _cubic_weights(ctx, fraction)
    if ctx.attr("exclude_outside"):
        inside = {offset: (left + offset >= 0) & (left + offset < _as_float(ctx, dim)) for offset in weights}
        weights = {offset: ctx.where(inside[offset], weight, 0) for offset, weight in weights.items()}
        total = ctx.call("Sum", *weights.values())
        weights = {offset: weight / total for offset, weight in weights.items()}
    trailing = range(1, ctx.rank() - axis)
    terms = [ctx.cast(at(left + k), np.float32) * ctx.unsqueeze(weight, *trailing) for k, weight in weights.items()]
    return ctx.call("Sum", *terms)


def _cubic_weights(ctx: RewriteContext, fraction: Value) -> dict[int, Value]:
    a = ctx.attr("cubic_coeff_a", -0.75)

    def near(distance: Value) -> Value:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return (((distance - 5) * distance + 8) * distance - 4) * a

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}
