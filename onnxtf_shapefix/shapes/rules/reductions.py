"""Operators that reduce or scan along axes."""

from __future__ import annotations

from functools import reduce

from .. import expr as ex
from ..context import Result, Site, UnknownError, rule, with_dim
from ..info import of_elements

REDUCTIONS = [f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()]


def reduced_axes(site: Site) -> list[int]:
    rank = len(site.shape())
    axes = None if site.has(1) and site.info(1).shape == (0,) else site.axes(1, rank)
    return axes or ([] if site.attr("noop_with_empty_axes") else list(range(rank)))


@rule(*REDUCTIONS)
def reduction(site: Site) -> Result:
    keep = site.attr("keepdims", 1)
    try:
        axes = reduced_axes(site)
    except UnknownError:
        if not keep:
            raise
        return tuple(site.unknown() for _ in site.shape())
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(site.shape()) if keep or axis not in axes)
    source, facts = site.info(), site.facts
    combine = {
        "ReduceProd": ex.product,
        "ReduceSum": sum,
        "ReduceMax": lambda items: reduce(facts.maximum, items),
        "ReduceMin": lambda items: reduce(facts.minimum, items),
    }.get(site.node.op)
    if combine and source.is_symbolic and source.denominator == 1 and ex.product(shape) == 1:
        return of_elements([combine(source.elements())], [1] * len(shape), source.dtype)  # type: ignore[operator]
    return shape


@rule("ArgMax", "ArgMin")
def arg_extreme(site: Site) -> Result:
    site.facts.require_at_least(site.shape()[site.axis()], 1)
    return with_dim(site.shape(), site.axis(), *[1] * site.attr("keepdims", 1))


@rule("Softmax", "LogSoftmax", "Hardmax", "CumSum", "Trilu", "LpNormalization", "ReverseSequence")
def same_shape(site: Site) -> Result:
    return site.shape()
