"""Slices, gathers and scatters."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .. import expr as ex
from ..context import Result, Site, UnknownError, rule, static, with_dim
from ..expr import Dim
from ..facts import ContradictionError
from ..info import Info, of_elements

# Exporters write "to the end" as the largest int32 or int64.
ENDLESS = 2**31 - 1


@dataclass(frozen=True)
class Cut:
    """One axis of a Slice, clamped: it takes `length` elements from `start`, `step` apart."""

    axis: int
    start: Dim
    length: Dim
    step: int


def slice_cuts(site: Site) -> list[Cut]:
    shape, starts, ends = site.shape(), site.ints(1), site.ints(2)
    axes = site.axes(3, len(shape)) if site.has(3) else range(len(starts))
    steps = site.static_ints(4) if site.has(4) else [1] * len(starts)
    cuts = []
    for axis, start, end, step in zip(axes or [], starts, ends, steps, strict=True):
        if step == 0:
            raise ContradictionError("a step is 0")
        dim = shape[axis]
        if step > 0:
            start, end = _clamp(site, start, dim, 0, dim), _clamp(site, end, dim, 0, dim)
        else:
            # onnxruntime reads the largest integer as "to the end" in either direction.
            end = -1 if isinstance(end, int) and end >= ENDLESS else _clamp(site, end, dim, -1, dim - 1)
            start = dim - 1 if start == -1 else _clamp(site, start, dim, 0, dim - 1)
        distance = site.facts.maximum((end - start) * (1 if step > 0 else -1), 0)
        cuts.append(Cut(axis, start, ex.ceil_div(distance, min(abs(step), ENDLESS)), step))
    return cuts


def _clamp(site: Site, bound: Dim, dim: Dim, low: Dim, high: Dim) -> Dim:
    facts = site.facts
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
def slice_(site: Site) -> Result:
    shape = list(site.shape())
    try:
        cuts = slice_cuts(site)
    except UnknownError:
        axes = site.axes(3, len(shape)) if site.has(3) and site.info(3).constant is not None else None
        return tuple(site.unknown() if axes is None or axis in axes else dim for axis, dim in enumerate(shape))
    for cut in cuts:
        shape[cut.axis] = cut.length if len(ex.atoms(cut.length)) < 12 or ex.is_known(cut.length) else site.unknown()

    def take(values: np.ndarray) -> np.ndarray:
        for cut in cuts:
            start, length = static([cut.start, cut.length])
            values = values.take(start + min(cut.step, ENDLESS) * np.arange(length), cut.axis)
        return values

    result = site.moved(shape, take)
    return result if result.value is not None else replace(result, span=_sliced_range(site, cuts))


def _sliced_range(site: Site, cuts: list[Cut]) -> tuple[Dim, Dim] | None:
    """The span of a slice of a position buffer, 0, 1, 2, ..."""
    constant = site.info().constant
    cuts = [cut for cut in cuts if cut.length != site.shape()[cut.axis]]
    if constant is None or constant.dtype.kind != "i" or len(cuts) != 1 or cuts[0].step != 1 or not constant.size:
        return None
    if constant.size != constant.shape[cuts[0].axis] or (np.diff(constant.reshape(-1)) != 1).any():
        return None
    first = cuts[0].start + int(constant.flat[0])
    return first, first + cuts[0].length - 1


def _require_in_range(site: Site, dim: Dim) -> None:
    if (extremes := site.info(1).extremes()) and all(map(ex.is_known, extremes)):
        site.facts.require_at_least(dim, extremes[1] + 1)
        site.facts.require_at_least(dim, -extremes[0])


@rule("Gather")
def gather(site: Site) -> Result:
    axis, indices = site.axis(), site.info(1).constant
    _require_in_range(site, site.shape()[axis])
    shape = with_dim(site.shape(), axis, *site.shape(1))
    return shape if indices is None else site.moved(shape, lambda values: values.take(indices, axis))


@rule("GatherElements")
def gather_elements(site: Site) -> Result:
    _require_in_range(site, site.shape()[site.axis()])
    return site.shape(1)


@rule("GatherND")
def gather_nd(site: Site) -> Result:
    [depth] = static(site.shape(1)[-1:])
    return (*site.shape(1)[:-1], *site.shape()[site.attr("batch_dims", 0) + depth :])


@rule("ScatterND", "ScatterElements")
def scatter(site: Site) -> Result:
    index_shape, update_shape = site.info(1).shape, site.info(2).shape
    if index_shape and update_shape is not None:
        if site.node.op == "ScatterND":
            depth = index_shape[-1]
            index_shape = (*index_shape[:-1], *(site.shape()[depth:] if isinstance(depth, int) else ()))
        for expected, given in zip(index_shape, update_shape, strict=False):
            site.facts.unify(expected, given)
    elements, indices, updates = site.info().elements(), site.info(1).constant, site.info(2).elements()
    dtype = site.info().dtype
    if (
        elements is None
        or indices is None
        or updates is None
        or len(site.shape()) != 1
        or not dtype
        or dtype.kind != "i"
    ):
        return site.shape()
    if site.attr("reduction", "none") != "none":
        return site.shape()
    for index, update in zip(indices.reshape(-1), updates, strict=True):
        elements[index] = update
    return of_elements(elements, [len(elements)], dtype)


@rule("NonZero")
def non_zero(site: Site) -> Result:
    constant = site.info().constant
    return max(len(site.shape()), 1), site.unknown() if constant is None else int(np.count_nonzero(constant))


@rule("Compress")
def compress(site: Site) -> Result:
    return (site.unknown(),) if site.attr("axis") is None else with_dim(site.shape(), site.axis(), site.unknown())


@rule("TopK")
def top_k(site: Site) -> Result:
    axis, [count] = site.axis(-1), site.sizes(1)
    site.facts.require_at_least(site.shape()[axis], count)
    return with_dim(site.shape(), axis, count)


@rule("OneHot")
def one_hot(site: Site) -> Result:
    shape, depth = site.shape(), site.info(1).constant
    axis = site.axis(-1, len(shape) + 1)
    count = (
        int(depth.item())
        if depth is not None
        else site.sizes(1)[0]
        if site.info(1).denominator == 1
        else site.unknown()
    )
    return Info(site.info(2).dtype, (*shape[:axis], count, *shape[axis:]))


@rule("NonMaxSuppression")
def non_max_suppression(site: Site) -> Result:
    site.facts.unify(site.shape()[0], site.shape(1)[0])
    site.facts.unify(site.shape()[1], site.shape(1)[2])
    return site.unknown(), 3
