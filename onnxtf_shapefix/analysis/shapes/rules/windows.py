"""Convolutions, pooling and Resize."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .. import expr as ex
from ..context import NodeContext, Result, positive_axis, require, rule, static, with_length
from ..expr import Dim
from ..info import Shape

_EXACT_DENOMINATOR = 1 << 10
_POOLS = ("MaxPool", "AveragePool", "LpPool")


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    outputs: Dim
    overhang: int = 0  # the most by which the last window can pass the end of the padding

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _per_axis(context: NodeContext) -> list[tuple[Dim, int, int, int, int, int]]:
    sizes = context.shape(min_rank=3)[2:]
    ones, pads = [1] * len(sizes), context.attr("pads") or [0] * 2 * len(sizes)
    kernels = context.attr("kernel_shape") or static(context.shape(1)[2:])
    strides, dilations = context.attr("strides") or ones, context.attr("dilations") or ones
    for name, values in {"its kernel": kernels, "strides": strides, "dilations": dilations}.items():
        require(min(with_length(values, len(sizes), name)) > 0, f"{name} has an element that is not positive")
    with_length(pads, 2 * len(sizes), "pads")
    return list(zip(sizes, kernels, strides, dilations, pads[: len(sizes)], pads[len(sizes) :], strict=True))


def _split_padding(total: Dim, mode: str) -> tuple[Dim, Dim]:
    half = total // 2
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def _steps(context: NodeContext, size: Dim, offset: int, stride: int) -> Dim:
    """(size + offset) // stride. A lower limit on the size moves outwards, so that stacked poolings stay readable."""
    if clamped := ex.as_clamped(size):
        formula, least = clamped
        return context.facts.maximum((formula + offset) // stride, (least + offset) // stride)
    return (size + offset) // stride


def _pooled(context: NodeContext, size: Dim, slack: int, stride: int) -> Dim:
    """onnxruntime's division rounds towards zero, so a window that is too long by less than a stride is still taken."""
    context.facts.require_at_least(size + slack + stride, 1)
    formula, least = ex.as_clamped(size) or (size, 1)
    return context.facts.maximum((formula + slack) // stride, max((least + slack) // stride, 0)) + 1


def sliding_windows(context: NodeContext) -> list[Window]:
    mode, facts, windows = context.attr("auto_pad", "NOTSET"), context.facts, []
    pools = context.node.op in _POOLS
    for size, kernel, stride, dilation, *pads in _per_axis(context):
        reach = (kernel - 1) * dilation + 1
        before: Dim = pads[0]
        after: Dim = pads[1]
        slack, may_overhang = sum(pads) - reach, False
        if pools:
            facts.require_at_least(size, 1)
        if mode.startswith("SAME"):
            outputs = _steps(context, size, stride - 1, stride)
            before, after = _split_padding(facts.maximum((outputs - 1) * stride + reach - size, 0), mode)
        elif context.attr("ceil_mode"):
            # A last window that would start in the padding is dropped.
            fitting = ex.ceil_div(size + slack, stride) + 1
            outputs, may_overhang = facts.minimum(fitting, ex.ceil_div(size + before, stride)), True
        elif pools:
            outputs = _pooled(context, size, slack, stride)
            may_overhang = not facts.at_least(size + slack)
        else:
            outputs = _steps(context, size, slack + stride, stride)
        facts.require_at_least(outputs, 1)
        overhang = (outputs - 1) * stride - size - slack if may_overhang else 0
        most = max(overhang, 0) if isinstance(overhang, int) else stride - 1
        windows.append(Window(kernel, stride, dilation, before, after, outputs, most))
    return windows


def transposed_windows(context: NodeContext) -> list[Window]:
    """`before` and `after` are what is cut from the full result; a negative one adds zeros."""
    mode, windows, axes = context.attr("auto_pad", "NOTSET"), [], _per_axis(context)
    extras, wanted = (
        context.attr("output_padding") or [0] * len(axes),
        (context.attr("output_shape") or [])[-len(axes) :],
    )
    for index, (size, kernel, stride, dilation, *pads) in enumerate(axes):
        full = (size - 1) * stride + (kernel - 1) * dilation + 1
        before: Dim = pads[0]
        outputs = full + extras[index] - sum(pads)
        if wanted or mode.startswith("SAME"):
            outputs = wanted[index] if wanted else size * stride
            before, _ = _split_padding(context.facts.maximum(full + extras[index] - outputs, 0), mode)
        context.facts.require_at_least(outputs, 1)
        windows.append(Window(kernel, stride, dilation, before, full - before - outputs, outputs))
    return windows


@rule("Conv", "ConvInteger")
def conv(context: NodeContext) -> Result:
    context.facts.unify(context.shape(min_rank=3)[1], context.shape(1, min_rank=3)[1] * context.attr("group", 1))
    return context.shape()[0], context.shape(1)[0], *(window.outputs for window in sliding_windows(context))


@rule("ConvTranspose")
def conv_transpose(context: NodeContext) -> Result:
    context.facts.unify(context.shape(min_rank=3)[1], context.shape(1, min_rank=3)[0])
    channels = context.shape(1)[1] * context.attr("group", 1)
    return context.shape()[0], channels, *(window.outputs for window in transposed_windows(context))


@rule(*_POOLS)
def pool(context: NodeContext) -> Result:
    return *context.shape()[:2], *(window.outputs for window in sliding_windows(context))


@rule("MaxUnpool")
def unpooled_shape(context: NodeContext) -> Shape:
    if context.has(2):
        return tuple(with_length(context.sizes(2), len(context.shape()), "its output shape"))
    return *context.shape()[:2], *(window.outputs for window in transposed_windows(context))


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(context: NodeContext) -> Result:
    return *context.shape()[:2], *[1] * (len(context.shape()) - 2)


@rule("Resize")
def resize(context: NodeContext) -> Result:
    shape = list(context.shape())
    axes = [positive_axis(axis, len(shape)) for axis in context.attr("axes") or range(len(shape))]
    scales = context.info(2).constant if context.has(2) else None
    sizes: list[Dim] = [context.unknown() for _ in axes]
    if context.has(3) and context.info(3).shape != (0,):
        if context.attr("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = list(with_length(context.sizes(3), len(axes), "its sizes operand"))
    elif scales is not None and context.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        require(scales.shape == (len(axes),) and np.isfinite(scales).all(), "it has not one finite scale for each axis")
        for index, axis in enumerate(axes):
            scale = Fraction(float(scales[index]))
            if isinstance(dim := shape[axis], int):
                sizes[index] = int(scales.dtype.type(dim) * scales[index])
            elif scale.denominator <= _EXACT_DENOMINATOR:
                sizes[index] = dim * scale.numerator // scale.denominator
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return tuple(shape)
