"""The operators that remain, each in the form that its handler gets right at any size.

before   Slice(x, computed bounds)     Reshape(x, [0, -1])            Concat(a, b)
after    Gather(x, Range(...))         Reshape(x, [dim of x, -1])     Squeeze(Concat(a[..., None], b[..., None]))
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.context import UnknownError
from ...ir.builder import INT64, TO_THE_END, Size, Value
from ...ir.model import producer
from ...ir.operators import Trait, names_with
from ..rules import RewriteContext, Rules

# These build on the forms below, so they go first.
SLICES = Rules("slices")
RULES = Rules("core forms")
_HUGE = np.iinfo(np.int32).max


@SLICES.on("Slice")
def slice_(ctx: RewriteContext) -> Any:
    """The handler reads a negative or computed bound as "all", and in a Loop it reads none."""
    x, count = ctx.input(), len(ctx.known.ints(1))
    steps = ctx.known.static_ints(4) if ctx.has(4) else [1] * count
    for position, axis in enumerate(ctx.known.axes(3, ctx.rank()) or range(count)):
        start, end, step = ctx.element(1, position), ctx.element(2, position), steps[position]
        dim = ctx.dim(axis)
        if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int):
            kept = range(dim)[max(start, -dim) : end : step]
            if len(kept) == dim and step > 0:
                continue
            if not kept or step < 0 or ctx.in_subgraph:
                x = ctx.call("Gather", x, list(kept), axis=axis)
                continue
            start, end = kept[0], kept[-1] + 1
        if isinstance(start, int) and isinstance(end, int) and 0 <= start < end and step > 0 and not ctx.in_subgraph:
            x = ctx.slice(x, axis, start, TO_THE_END if end >= _HUGE else end, step)
        else:
            x = ctx.call("Gather", x, _kept_positions(ctx, position, axis, step), axis=axis)
    return x


def _kept_positions(ctx: RewriteContext, position: int, axis: int, step: int) -> Value:
    dim, known_dim, facts = ctx.dim(axis), ctx.known.shape()[axis], ctx.known.facts

    def bound(index: int, lowest: int, short_by: int) -> Size:
        """Counted from the start, and clamped unless it is proved to be in range."""
        known, value = ctx.known.ints(index)[position], ctx.element(index, position)
        if isinstance(value, int) and abs(value) >= _HUGE:
            return dim - short_by if value > 0 else lowest
        if facts.at_least(known):
            return value if facts.at_least(known_dim - short_by, known) else ctx.minimum(value, dim - short_by)
        if facts.at_least(-1, known):
            return ctx.maximum(value + dim, lowest)
        assert isinstance(value, Value)
        return ctx.where(value < 0, ctx.maximum(value + dim, lowest), ctx.minimum(value, dim - short_by))

    if step > 0:
        start, end = bound(1, 0, 0), bound(2, 0, 0)
        return ctx.call("Range", start, end, step)
    start, end = ctx.minimum(bound(1, 0, 1), dim - 1), bound(2, -1, 1)
    # onnxruntime would fuse a falling Range and its Gather into the wrong Slice.
    return start - ctx.call("Range", 0, start - end, -step)


@RULES.on("Range")
def range_(ctx: RewriteContext) -> Any:
    """TensorFlow fails where ONNX gives an empty result."""
    (start, limit, step), stride = ctx.inputs(), ctx.constant(2)
    if stride is None:
        return ctx.again(start, ctx.where(step > 0, ctx.maximum(limit, start), ctx.minimum(limit, start)), step)
    first, last = (ctx.known.info(index).elements() for index in (0, 1))
    if stride > 0 and first and last and ctx.known.facts.at_least(last[0], first[0]):
        return None
    return ctx.again(start, ctx.call("Max" if stride > 0 else "Min", limit, start), step)


@RULES.on("Gather")
def gather(ctx: RewriteContext) -> Any:
    """The handler fails on constant indices that are negative or a matrix, and misreads computed int32 ones."""
    constant, axis = ctx.constant(1), ctx.known.axis()
    if constant is None:
        return None if ctx.input(1).dtype == INT64 else ctx.again(ctx.input(), ctx.cast(ctx.input(1), INT64))
    indices: Any = constant.astype(np.int64)
    if (indices < 0).any():
        indices = indices + ctx.dim(axis) * (indices < 0).astype(np.int64)
    elif indices.ndim < 2:
        return None
    if isinstance(indices, np.ndarray) and indices.ndim > 1:
        indices = ctx.call("Identity", indices)
    return ctx.again(ctx.input(), indices)


def _of_known_length(ctx: RewriteContext, index: int) -> Any:
    """TensorFlow knows a result's rank only if it knows the length of its shape."""
    if (constant := ctx.constant(index)) is not None:
        return constant
    if producer(ctx.node.inputs[index], "Concat", "Shape"):
        return ctx.input(index)
    return ctx.reshape(ctx.input(index), [len(ctx.known.ints(index))])


@RULES.on("Reshape")
def reshape(ctx: RewriteContext) -> Any:
    """The handler takes a constant 0 from the declared shape, and a computed 0 for an empty axis."""
    known, facts = ctx.known.ints(1), ctx.known.facts
    may_copy = [
        axis
        for axis, size in enumerate(known[: ctx.rank()])
        if not (ctx.attr("allowzero") or size == -1 or facts.at_least(size, 1))
    ]
    if may_copy:
        sizes = [ctx.element(1, axis) for axis in range(len(known))]
        for axis in may_copy:
            given, own = sizes[axis], ctx.dim(axis)
            sizes[axis] = own if isinstance(given, int) else ctx.where(ctx.combine("Equal", given, 0), own, given)
        target: Any = ctx.vector(sizes)
    else:
        target = _of_known_length(ctx, 1)
    target = ctx.tensor(target)
    if isinstance(target, gs.Constant) and not target.values.all():
        return ctx.again(ctx.input(), ctx.call("Identity", target), allowzero=1)
    return ctx.again(ctx.input(), target) if ctx.built or may_copy else None


@RULES.on("Expand")
def expand(ctx: RewriteContext) -> Any:
    missing = len(ctx.result_shape()) - ctx.rank()
    return ctx.again(ctx.unsqueeze(ctx.input(), *range(missing)), _of_known_length(ctx, 1))


@RULES.on("Unsqueeze")
def unsqueeze(ctx: RewriteContext) -> Any:
    """The handler inserts only the first of several axes, and misplaces a negative one."""
    axes = ctx.known.axes(1, len(ctx.result_shape())) or []
    is_plain = len(axes) == 1 and ctx.known.static_ints(1) == axes and ctx.rank(1) == 1
    return None if is_plain else ctx.unsqueeze(ctx.input(), *axes)


@RULES.on("Squeeze")
def squeeze(ctx: RewriteContext) -> Any:
    if ctx.has(1):
        return None
    if None in (shape := ctx.known.info().static_shape or [None]):
        raise UnknownError
    return ctx.call("Squeeze", ctx.input(), [axis for axis, dim in enumerate(shape) if dim == 1])


@RULES.on("Concat")
def concat(ctx: RewriteContext) -> Any:
    """Where dims are unknown or alike the handler searches for a layout, for minutes, or picks the axis at run time."""
    rank, operands = ctx.rank(), ctx.inputs()
    if len(operands) == 1:
        return operands[0]
    if rank == 1 and all(isinstance(shape[0], int) for shape in ctx.known.shapes()):
        return None
    joined = ctx.call("Concat", *(ctx.unsqueeze(x, rank) for x in operands), axis=ctx.known.axis())
    return ctx.call("Squeeze", joined, [rank])


@RULES.on("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceLogSumExp")
def reduction(ctx: RewriteContext) -> Any:
    """An empty list of axes means all of them in ONNX, and none in TensorFlow."""
    axes = ctx.known.axes(1, ctx.rank())
    if axes and not ctx.attr("noop_with_empty_axes"):
        return None
    if not ctx.rank() or (not axes and ctx.attr("noop_with_empty_axes")):
        return ctx.input()
    return ctx.reduce(ctx.node.op, ctx.input(), axes or range(ctx.rank()), bool(ctx.attr("keepdims", 1)))


@RULES.on(*set(names_with(Trait.BROADCASTS)) - {"Max", "Min", "Where"})
def binary(ctx: RewriteContext) -> Any:
    """The handlers transpose an operand that looks misplaced to them."""
    a, b = (ctx.known.info(index).static_shape for index in (0, 1))
    if a is None or b is None or len(a) != len(b) or a == b:
        return None
    if ctx.input().dtype == bool and None not in (*a, *b):
        return ctx.again(*(ctx.call("Expand", x, ctx.result_shape()) for x in ctx.inputs()))
    if len(a) == 3 and any(x[1] == 1 and x[2] is not None and x[2] == y[1] for x, y in ((a, b), (b, a))):
        return ctx.call("Squeeze", *ctx.again(*(ctx.unsqueeze(x, 0) for x in ctx.inputs())), [0])
    return None
