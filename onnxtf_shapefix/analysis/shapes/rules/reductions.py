"""Operators that reduce or scan along axes."""

from __future__ import annotations

from functools import reduce

from ....ir.operators import Trait, names_with
from .. import expr as ex
from ..context import NodeContext, Result, UnknownError, rule, with_dim
from ..info import of_elements


def reduced_axes(context: NodeContext) -> list[int]:
    rank = len(context.shape())
    axes = None if context.has(1) and context.info(1).shape == (0,) else context.axes(1, rank)
    return axes or ([] if context.attr("noop_with_empty_axes") else list(range(rank)))


@rule(*names_with(Trait.REDUCES))
def reduction(context: NodeContext) -> Result:
    keep = context.attr("keepdims", 1)
    try:
        axes = reduced_axes(context)
    except UnknownError:
        if not keep:
            raise
        return tuple(context.unknown() for _ in context.shape())
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(context.shape()) if keep or axis not in axes)
    source, facts = context.info(), context.facts
    combine = {
        "ReduceProd": ex.product,
        "ReduceSum": sum,
        "ReduceMax": lambda items: reduce(facts.maximum, items),
        "ReduceMin": lambda items: reduce(facts.minimum, items),
    }.get(context.node.op)
    if combine and source.is_symbolic and source.denominator == 1 and ex.product(shape) == 1:
        return of_elements([combine(source.elements())], [1] * len(shape), source.dtype)  # type: ignore[operator]
    return shape


@rule("ArgMax", "ArgMin")
def arg_extreme(context: NodeContext) -> Result:
    context.facts.require_at_least(context.shape()[context.axis()], 1)
    return with_dim(context.shape(), context.axis(), *[1] * context.attr("keepdims", 1))


@rule("Softmax", "LogSoftmax", "Hardmax", "CumSum", "Trilu", "LpNormalization", "ReverseSequence")
def same_shape(context: NodeContext) -> Result:
    return context.shape()
