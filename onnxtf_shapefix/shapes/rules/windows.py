"""Convolutions, pooling and Resize."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from .. import expr as ex
from ..context import Result, Site, rule, static
from ..expr import Dim

_EXACT_DENOMINATOR = 1 << 10


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    outputs: Dim

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _per_axis(site: Site) -> list[tuple[Dim, int, int, int, int, int]]:
    sizes = site.shape()[2:]
    ones, pads = [1] * len(sizes), site.attr("pads") or [0] * 2 * len(sizes)
    kernels = site.attr("kernel_shape") or static(site.shape(1)[2:])
    strides, dilations = site.attr("strides") or ones, site.attr("dilations") or ones
    return list(zip(sizes, kernels, strides, dilations, pads[: len(sizes)], pads[len(sizes) :], strict=True))


def _share(total: Dim, mode: str) -> tuple[Dim, Dim]:
    half = total // 2
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def sliding_windows(site: Site) -> list[Window]:
    mode, windows = site.attr("auto_pad", "NOTSET"), []
    for size, kernel, stride, dilation, *pads in _per_axis(site):
        reach = (kernel - 1) * dilation + 1
        before: Dim = pads[0]
        after: Dim = pads[1]
        if mode.startswith("SAME"):
            outputs = ex.ceil_div(size, stride)
            before, after = _share(site.facts.maximum((outputs - 1) * stride + reach - size, 0), mode)
        elif site.attr("ceil_mode"):
            # A last window that would start in the padding is dropped.
            fitting = ex.ceil_div(size + before + after - reach, stride) + 1
            outputs = site.facts.minimum(fitting, ex.ceil_div(size + before, stride))
        else:
            outputs = (size + before + after - reach) // stride + 1
        site.facts.require_at_least(outputs, 1)
        windows.append(Window(kernel, stride, dilation, before, after, outputs))
    return windows


def transposed_windows(site: Site) -> list[Window]:
    """`before` and `after` are what is cut from the full result; a negative one adds zeros."""
    mode, windows, axes = site.attr("auto_pad", "NOTSET"), [], _per_axis(site)
    extras, wanted = site.attr("output_padding") or [0] * len(axes), (site.attr("output_shape") or [])[-len(axes) :]
    for index, (size, kernel, stride, dilation, *pads) in enumerate(axes):
        full = (size - 1) * stride + (kernel - 1) * dilation + 1
        before: Dim = pads[0]
        outputs = full + extras[index] - sum(pads)
        if wanted or mode.startswith("SAME"):
            outputs = wanted[index] if wanted else size * stride
            before, _ = _share(site.facts.maximum(full + extras[index] - outputs, 0), mode)
        site.facts.require_at_least(outputs, 1)
        windows.append(Window(kernel, stride, dilation, before, full - before - outputs, outputs))
    return windows


@rule("Conv", "ConvInteger")
def conv(site: Site) -> Result:
    site.facts.unify(site.shape()[1], site.shape(1)[1] * site.attr("group", 1))
    return site.shape()[0], site.shape(1)[0], *(window.outputs for window in sliding_windows(site))


@rule("ConvTranspose")
def conv_transpose(site: Site) -> Result:
    site.facts.unify(site.shape()[1], site.shape(1)[0])
    channels = site.shape(1)[1] * site.attr("group", 1)
    return site.shape()[0], channels, *(window.outputs for window in transposed_windows(site))


@rule("MaxPool", "AveragePool", "LpPool")
def pool(site: Site) -> Result:
    return *site.shape()[:2], *(window.outputs for window in sliding_windows(site))


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(site: Site) -> Result:
    return *site.shape()[:2], *[1] * (len(site.shape()) - 2)


@rule("Resize")
def resize(site: Site) -> Result:
    shape = list(site.shape())
    axes = [axis % len(shape) for axis in site.attr("axes") or range(len(shape))]
    scales = site.info(2).constant if site.has(2) else None
    sizes: list[Dim] = [site.unknown() for _ in axes]
    if site.has(3) and site.info(3).shape != (0,):
        if site.attr("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = site.sizes(3)
    elif scales is not None and site.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        for index, axis in enumerate(axes):
            scale = Fraction(float(scales[index]))
            if isinstance(dim := shape[axis], int):
                sizes[index] = int(scales.dtype.type(dim) * scales[index])
            elif scale.denominator <= _EXACT_DENOMINATOR:
                sizes[index] = dim * scale.numerator // scale.denominator
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return tuple(shape)
