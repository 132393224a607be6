"""Slices, gathers and scatters."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .. import expr as ex
from ..context import NodeContext, Result, UnknownError, require, rule, static, with_dim, with_length
from ..expr import Dim
from ..info import Info, of_elements

# Exporters write "to the end" as the largest int32 or int64.
ENDLESS = 2**31 - 1


@dataclass(frozen=True)
class SlicedAxis:
    """One axis of a Slice, clamped: it takes `length` elements from `start`, `step` apart."""

    axis: int
    start: Dim
    length: Dim
    step: int


def slice_cuts(context: NodeContext) -> list[SlicedAxis]:
    shape, starts, ends = context.shape(), context.ints(1), context.ints(2)
    axes = context.axes(3, len(shape)) if context.has(3) else range(len(starts))
    steps = context.static_ints(4) if context.has(4) else [1] * len(starts)
    require(
        len(axes or []) == len(starts) == len(ends) == len(steps), "its starts, ends, axes and steps differ in number"
    )
    require(len(starts) <= len(shape), "it slices more axes than there are")
    cuts = []
    for axis, start, end, step in zip(axes or [], starts, ends, steps, strict=True):
        require(step != 0, "a step is 0")
        dim = shape[axis]
        if step > 0:
            start, end = _clamp(context, start, dim, 0, dim), _clamp(context, end, dim, 0, dim)
        else:
            # onnxruntime reads the largest integer as "to the end" in either direction.
            end = -1 if isinstance(end, int) and end >= ENDLESS else _clamp(context, end, dim, -1, dim - 1)
            start = dim - 1 if start == -1 else _clamp(context, start, dim, 0, dim - 1)
        distance = context.facts.maximum((end - start) * (1 if step > 0 else -1), 0)
        cuts.append(SlicedAxis(axis, start, ex.ceil_div(distance, min(abs(step), ENDLESS)), step))
    return cuts


def _clamp(context: NodeContext, bound: Dim, dim: Dim, low: Dim, high: Dim) -> Dim:
    facts = context.facts
    if isinstance(bound, int) and abs(bound) >= ENDLESS:
        return high if bound > 0 else facts.minimum(low, high)
    if facts.at_least(bound):
        return facts.minimum(bound, high)
    # x[-n:] is the whole of x when n is 0, so the sign is part of the expression unless it is proved.
    if facts.at_least(-bound) and low == 0 and high == dim:
        return facts.maximum(bound + dim, 0) * facts.minimum(-bound, 1)
    negative = facts.minimum(facts.maximum(-bound, 0), 1)
    return facts.minimum(facts.maximum(bound + dim * negative, low), high)


@rule("Slice")
def slice_(context: NodeContext) -> Result:
    shape = list(context.shape())
    try:
        cuts = slice_cuts(context)
    except UnknownError:
        axes = context.axes(3, len(shape)) if context.has(3) and context.info(3).constant is not None else None
        return tuple(context.unknown() if axes is None or axis in axes else dim for axis, dim in enumerate(shape))
    for cut in cuts:
        shape[cut.axis] = cut.length

    def take(values: np.ndarray) -> np.ndarray:
        for cut in cuts:
            start, length = static([cut.start, cut.length])
            values = values.take(start + min(cut.step, ENDLESS) * np.arange(length), cut.axis)
        return values

    result = context.rearranged(shape, take)
    return result if result.value is not None else replace(result, span=_sliced_range(context, cuts))


def _sliced_range(context: NodeContext, cuts: list[SlicedAxis]) -> tuple[Dim, Dim] | None:
    """The span of a slice of a position buffer, 0, 1, 2, ..."""
    constant = context.info().constant
    cuts = [cut for cut in cuts if cut.length != context.shape()[cut.axis]]
    if constant is None or constant.dtype.kind != "i" or len(cuts) != 1 or cuts[0].step != 1 or not constant.size:
        return None
    if constant.size != constant.shape[cuts[0].axis] or (np.diff(constant.reshape(-1)) != 1).any():
        return None
    first = cuts[0].start + int(constant.flat[0])
    return first, first + cuts[0].length - 1


def _require_in_range(context: NodeContext, dim: Dim) -> None:
    if (extremes := context.info(1).extremes()) and all(map(ex.is_known, extremes)):
        context.facts.require_at_least(dim, extremes[1] + 1)
        context.facts.require_at_least(dim, -extremes[0])


@rule("Gather")
def gather(context: NodeContext) -> Result:
    axis, indices = context.axis(), context.info(1).constant
    _require_in_range(context, context.shape()[axis])
    shape = with_dim(context.shape(), axis, *context.shape(1))
    return shape if indices is None else context.rearranged(shape, lambda values: values.take(indices, axis))


@rule("GatherElements")
def gather_elements(context: NodeContext) -> Result:
    _require_in_range(context, context.shape()[context.axis()])
    return context.shape(1)


@rule("GatherND")
def gather_nd(context: NodeContext) -> Result:
    [depth] = static(context.shape(1, min_rank=1)[-1:])
    return (*context.shape(1)[:-1], *context.shape()[context.attr("batch_dims", 0) + depth :])


@rule("ScatterND", "ScatterElements")
def scatter(context: NodeContext) -> Result:
    index_shape, update_shape = context.info(1).shape, context.info(2).shape
    if index_shape and update_shape is not None:
        if context.node.op == "ScatterND":
            depth = index_shape[-1]
            index_shape = (*index_shape[:-1], *(context.shape()[depth:] if isinstance(depth, int) else ()))
        for expected, given in zip(index_shape, update_shape, strict=False):
            context.facts.unify(expected, given)
    elements, indices, updates = context.info().elements(), context.info(1).constant, context.info(2).elements()
    dtype = context.info().dtype
    if (
        elements is None
        or indices is None
        or updates is None
        or len(context.shape()) != 1
        or not dtype
        or dtype.kind != "i"
    ):
        return context.shape()
    if context.attr("reduction", "none") != "none":
        return context.shape()
    for index, update in zip(indices.reshape(-1), with_length(updates, indices.size, "operand 2"), strict=True):
        require(-len(elements) <= index < len(elements), f"the index {index} is out of range")
        elements[index] = update
    return of_elements(elements, [len(elements)], dtype)


@rule("NonZero")
def non_zero(context: NodeContext) -> Result:
    constant = context.info().constant
    return max(len(context.shape()), 1), context.unknown() if constant is None else int(np.count_nonzero(constant))


@rule("Compress")
def compress(context: NodeContext) -> Result:
    return (
        (context.unknown(),)
        if context.attr("axis") is None
        else with_dim(context.shape(), context.axis(), context.unknown())
    )


@rule("TopK")
def top_k(context: NodeContext) -> Result:
    axis, count = context.axis(-1), context.size(1)
    context.facts.require_at_least(context.shape()[axis], count)
    return with_dim(context.shape(), axis, count)


@rule("OneHot")
def one_hot(context: NodeContext) -> Result:
    shape, depth = context.shape(), context.info(1).constant
    axis = context.axis(-1, len(shape) + 1)
    count: Dim
    if depth is not None:
        require(depth.size == 1, "its depth is not one number")
        count = int(depth.item())
    else:
        count = context.size(1) if context.info(1).denominator == 1 else context.unknown()
    return Info(context.info(2).dtype, (*shape[:axis], count, *shape[axis:]))


@rule("NonMaxSuppression")
def non_max_suppression(context: NodeContext) -> Result:
    context.facts.unify(context.shape(rank=3)[0], context.shape(1, rank=3)[0])
    context.facts.unify(context.shape()[1], context.shape(1)[2])
    return context.unknown(), 3
