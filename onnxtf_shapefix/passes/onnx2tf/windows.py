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
from .indexing import clamped, gather_or_fill
from .rule import INT64, Rules, Site, Size, Term

RULES = Rules("windows")


def _extent(site: Site, window: Window, dim: Size) -> tuple[Size, Size, Size]:
    """The padding before and after an axis, and the number of windows on it."""
    before, after, stride = window.before, window.after, window.stride
    if (mode := site.attr("auto_pad", "NOTSET")).startswith("SAME"):
        count = (dim + (stride - 1)) // stride
        total = window.reach - 1 if stride == 1 else site.maximum((count - 1) * stride + window.reach - dim, 0)
        ahead = (total + int(mode == "SAME_LOWER")) // 2
        return ahead, total - ahead, count
    assert isinstance(before, int) and isinstance(after, int)
    room = dim + (before + after - window.reach)
    if site.attr("ceil_mode"):  # a last window that would start in the padding is dropped
        return before, after, site.minimum((room + (2 * stride - 1)) // stride, (dim + (before + stride - 1)) // stride)
    return before, after, (room + stride) // stride


@RULES.on("MaxPool", "AveragePool")
def pool(site: Site) -> Any:
    if any(tensor.name for tensor in site.node.outputs[1:]):
        raise site.refusal("the indices of its maxima would be counted with the channels last")
    x, rank = site.input(), site.rank()
    for axis, window in enumerate(sliding_windows(site.context), 2):
        if (window.kernel, window.stride, window.before, window.after) == (1, 1, 0, 0):
            continue
        dim = site.dim(axis)
        before, after, count = _extent(site, window, dim)
        count = site.maximum(count, 1) if window.overhang else count  # onnxruntime takes a window that is too long
        taps = np.arange(window.kernel, dtype=np.int64)[:, None] * window.dilation
        sources = site.positions(count) * window.stride - before + taps
        if site.node.op == "MaxPool":
            lowest = np.array((np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min, x.dtype)
            x = site.reduce("ReduceMax", gather_or_fill(site, x, rank, axis, sources, dim, lowest), [axis], keep=False)
            continue
        counted = sources < dim + after if site.attr("count_include_pad") else (sources >= 0) & (sources < dim)
        counts = site.reduce("ReduceSum", site.cast(counted, x.dtype), [0], keep=False)
        spread = gather_or_fill(site, x, rank, axis, sources, dim, np.zeros([], x.dtype))
        x = site.reduce("ReduceSum", spread, [axis], keep=False) / site.unsqueeze(counts, *range(1, rank - axis))
    return x


@RULES.on("Col2Im", "DeformConv", "GlobalLpPool", "GridSample", "LpPool", "LRN", "MaxRoiPool", "MaxUnpool", "RoiAlign")
def channels_last_only(site: Site) -> Any:
    raise site.refusal("its handler takes the channels to be last, and no rewrite of it is known")


@RULES.on("Conv")
def convolution(site: Site) -> Any:
    """With explicit padding. A grouped one over one axis gets a second, where TensorFlow has a depthwise kernel."""
    if site.attr("auto_pad", "NOTSET") != "NOTSET":
        extents = [_extent(site, w, site.dim(axis)) for axis, w in enumerate(sliding_windows(site.context), 2)]
        before, after, _ = zip(*extents, strict=True)
        if all(isinstance(amount, int) for amount in (*before, *after)):
            return site.again(*site.inputs(), auto_pad="NOTSET", pads=[*before, *after])
        padded = site.op("Pad", site.input(), site.vector([0, 0, *before, 0, 0, *after]))
        return site.again(padded, *site.inputs()[1:], auto_pad="NOTSET")
    if site.rank() != 3 or site.attr("group", 1) == 1:
        return None
    [window], (x, weights, *bias) = sliding_windows(site.context), site.inputs()
    [flat] = site.again(
        site.unsqueeze(x, 2), site.unsqueeze(weights, 2), *bias, kernel_shape=[1, window.kernel],
        strides=[window.stride] * 2, dilations=[1, window.dilation], pads=[0, window.before, 0, window.after],
    )  # fmt: skip
    return site.op("Gather", flat, 0, axis=2)  # LiteRT's converter rejects a Squeeze after the channels move


@RULES.on("ConvTranspose")
def transposed_convolution(site: Site) -> Any:
    x, weights, groups = site.input(), site.constant(1), site.attr("group", 1)
    if weights is None:
        return None
    windows = transposed_windows(site.context)
    for axis, window in enumerate(windows, 2):
        if not isinstance(window.before, int) or not isinstance(window.after, int):
            raise site.refusal("its padding is known only at run time")
        dim, margin = site.dim(axis), window.reach - 1
        length = (dim - 1) * window.stride + (1 + 2 * margin - window.before - window.after)
        places = site.positions(length) - (margin - window.before)
        sources = site.where(site.combine("Equal", places % window.stride, 0), places // window.stride, -1)
        x = gather_or_fill(site, x, site.rank(), axis, sources, dim, np.zeros([], x.dtype))
    inputs, outputs, *kernel = weights.shape
    swapped = weights.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    mirrored = np.flip(swapped.reshape(groups * outputs, inputs // groups, *kernel), range(2, weights.ndim))
    dilations = [window.dilation for window in windows]
    return site.op("Conv", x, mirrored.copy(), *site.inputs()[2:], group=groups, dilations=dilations)


@RULES.on("Resize")
def resize(site: Site) -> Any:
    transform, mode = site.attr("coordinate_transformation_mode", "half_pixel"), site.attr("mode", "nearest")
    if transform == "tf_crop_and_resize" or site.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise site.refusal("it crops, or keeps the aspect ratio")
    if site.attr("antialias") and mode != "nearest":
        raise site.refusal("it antialiases")
    x, rank, result = site.input(), site.rank(), site.analysis.info(site.node.outputs[0]).shape
    by_sizes, scales = site.has(3) and site.context.info(3).shape != (0,), site.constant(2)
    for position, axis in enumerate(axis % rank for axis in site.attr("axes") or range(rank)):
        old = site.dim(axis)
        if by_sizes:
            if result and site.context.facts.same(result[axis], site.context.shape()[axis]):
                continue
            new = site.element(3, position)
            scale = _real(site, new) / _real(site, old)
        elif scales is None or scales[position] != 1:
            scale = site.op("Gather", site.input(2), position)
            new = site.cast(scale * _real(site, old), INT64)
        else:
            continue
        x = _sampled(site, x, axis, old, _coordinates(site, transform, old, new, scale))
    return site.cast(x, site.input().dtype)


def _real(site: Site, size: Size) -> Term:
    return site.op("Identity", site.cast(size, np.float32))


def _coordinates(site: Site, transform: str, old: Size, new: Size, scale: Term) -> Term:
    """Where each new element lies on the old axis."""
    places = _real(site, site.positions(new))
    if transform == "align_corners":
        return places * _real(site, old - 1) / _real(site, site.maximum(new - 1, 1))
    if transform == "asymmetric":
        return places / scale
    if transform == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    centres = (places + 0.5) / scale - 0.5
    if transform == "pytorch_half_pixel":
        return centres * _real(site, site.minimum(new - 1, 1))
    if transform == "half_pixel_symmetric":
        return centres + (_real(site, old) - _real(site, new) / scale) / 2
    return centres


def _sampled(site: Site, x: Term, axis: int, dim: Size, coordinates: Term) -> Term:
    def at(places: Term) -> Term:
        return site.op("Gather", x, clamped(site, site.cast(places, INT64), dim), axis=axis)

    if (mode := site.attr("mode", "nearest")) == "nearest":
        rounding, shift = {
            "floor": ("Floor", 0), "ceil": ("Ceil", 0),
            "round_prefer_floor": ("Ceil", -0.5), "round_prefer_ceil": ("Floor", 0.5),
        }[site.attr("nearest_mode", "round_prefer_floor")]  # fmt: skip
        return at(site.op(rounding, coordinates + shift))
    left = site.op("Floor", coordinates)
    fraction = coordinates - left
    weights = {0: 1 - fraction, 1: fraction} if mode == "linear" else _cubic_weights(site, fraction)
    if site.attr("exclude_outside"):
        inside = {offset: (left + offset >= 0) & (left + offset < _real(site, dim)) for offset in weights}
        weights = {offset: site.where(inside[offset], weight, 0) for offset, weight in weights.items()}
        total = site.op("Sum", *weights.values())
        weights = {offset: weight / total for offset, weight in weights.items()}
    trailing = range(1, site.rank() - axis)
    terms = [site.cast(at(left + k), np.float32) * site.unsqueeze(weight, *trailing) for k, weight in weights.items()]
    return site.op("Sum", *terms)


def _cubic_weights(site: Site, fraction: Term) -> dict[int, Term]:
    a = site.attr("cubic_coeff_a", -0.75)

    def near(distance: Term) -> Term:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1

    def far(distance: Term) -> Term:
        return (((distance - 5) * distance + 8) * distance - 4) * a

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}
