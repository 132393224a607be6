"""The operators that remain, each in the form that its handler gets right at any size.

before   Slice(x, computed bounds)     Reshape(x, [0, -1])            Concat(a, b)
after    Gather(x, Range(...))         Reshape(x, [dim of x, -1])     Squeeze(Concat(a[..., None], b[..., None]))
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...analysis.shapes.context import UnknownError
from ...ir.model import producer
from ...ir.operators import Trait, names_with
from .rule import INT64, TO_THE_END, Rules, Site, Size, Term

# These build on the forms below, so they go first.
SLICES = Rules("slices")
RULES = Rules("core forms")
_HUGE = np.iinfo(np.int32).max


@SLICES.on("Slice")
def slice_(site: Site) -> Any:
    """The handler reads a negative or computed bound as "all", and in a Loop it reads none."""
    x, count = site.input(), len(site.context.ints(1))
    steps = site.context.static_ints(4) if site.has(4) else [1] * count
    for position, axis in enumerate(site.context.axes(3, site.rank()) or range(count)):
        start, end, step = site.element(1, position), site.element(2, position), steps[position]
        dim = site.dim(axis)
        if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int):
            kept = range(dim)[max(start, -dim) : end : step]
            if len(kept) == dim and step > 0:
                continue
            if not kept or step < 0 or site.in_subgraph:
                x = site.op("Gather", x, list(kept), axis=axis)
                continue
            start, end = kept[0], kept[-1] + 1
        if isinstance(start, int) and isinstance(end, int) and 0 <= start < end and step > 0 and not site.in_subgraph:
            x = site.cut(x, axis, start, TO_THE_END if end >= _HUGE else end, step)
        else:
            x = site.op("Gather", x, _kept_positions(site, position, axis, step), axis=axis)
    return x


def _kept_positions(site: Site, position: int, axis: int, step: int) -> Term:
    dim, known_dim, facts = site.dim(axis), site.context.shape()[axis], site.context.facts

    def bound(index: int, lowest: int, short_by: int) -> Size:
        """Counted from the start, and clamped unless it is proved to be in range."""
        known, value = site.context.ints(index)[position], site.element(index, position)
        if isinstance(value, int) and abs(value) >= _HUGE:
            return dim - short_by if value > 0 else lowest
        if facts.at_least(known):
            return value if facts.at_least(known_dim - short_by, known) else site.minimum(value, dim - short_by)
        if facts.at_least(-1, known):
            return site.maximum(value + dim, lowest)
        assert isinstance(value, Term)
        return site.where(value < 0, site.maximum(value + dim, lowest), site.minimum(value, dim - short_by))

    if step > 0:
        start, end = bound(1, 0, 0), bound(2, 0, 0)
        return site.op("Range", start, end, step)
    start, end = site.minimum(bound(1, 0, 1), dim - 1), bound(2, -1, 1)
    # onnxruntime would fuse a falling Range and its Gather into the wrong Slice.
    return start - site.op("Range", 0, start - end, -step)


@RULES.on("Range")
def range_(site: Site) -> Any:
    """TensorFlow fails where ONNX gives an empty result."""
    (start, limit, step), stride = site.inputs(), site.constant(2)
    if stride is None:
        return site.again(start, site.where(step > 0, site.maximum(limit, start), site.minimum(limit, start)), step)
    first, last = (site.context.info(index).elements() for index in (0, 1))
    if stride > 0 and first and last and site.context.facts.at_least(last[0], first[0]):
        return None
    return site.again(start, site.op("Max" if stride > 0 else "Min", limit, start), step)


@RULES.on("Gather")
def gather(site: Site) -> Any:
    """The handler fails on constant indices that are negative or a matrix, and misreads computed int32 ones."""
    constant, axis = site.constant(1), site.context.axis()
    if constant is None:
        return None if site.input(1).dtype == INT64 else site.again(site.input(), site.cast(site.input(1), INT64))
    indices: Any = constant.astype(np.int64)
    if (indices < 0).any():
        indices = indices + site.dim(axis) * (indices < 0).astype(np.int64)
    elif indices.ndim < 2:
        return None
    if isinstance(indices, np.ndarray) and indices.ndim > 1:
        indices = site.op("Identity", indices)
    return site.again(site.input(), indices)


def _of_known_length(site: Site, index: int) -> Any:
    """TensorFlow knows a result's rank only if it knows the length of its shape."""
    if (constant := site.constant(index)) is not None:
        return constant
    if producer(site.node.inputs[index], "Concat", "Shape"):
        return site.input(index)
    return site.reshape(site.input(index), [len(site.context.ints(index))])


@RULES.on("Reshape")
def reshape(site: Site) -> Any:
    """The handler takes a constant 0 from the declared shape, and a computed 0 for an empty axis."""
    known, facts = site.context.ints(1), site.context.facts
    may_copy = [
        axis
        for axis, size in enumerate(known[: site.rank()])
        if not (site.attr("allowzero") or size == -1 or facts.at_least(size, 1))
    ]
    if may_copy:
        sizes = [site.element(1, axis) for axis in range(len(known))]
        for axis in may_copy:
            given, own = sizes[axis], site.dim(axis)
            sizes[axis] = own if isinstance(given, int) else site.where(site.combine("Equal", given, 0), own, given)
        target = site.vector(sizes)
    else:
        target = _of_known_length(site, 1)
    if isinstance(target, np.ndarray) and not target.all():
        return site.again(site.input(), site.op("Identity", target), allowzero=1)
    return site.again(site.input(), target) if site.builder.nodes or may_copy else None


@RULES.on("Expand")
def expand(site: Site) -> Any:
    missing = len(site.result_shape()) - site.rank()
    return site.again(site.unsqueeze(site.input(), *range(missing)), _of_known_length(site, 1))


@RULES.on("Unsqueeze")
def unsqueeze(site: Site) -> Any:
    """The handler inserts only the first of several axes, and misplaces a negative one."""
    axes = site.context.axes(1, len(site.result_shape())) or []
    is_plain = len(axes) == 1 and site.context.static_ints(1) == axes and site.rank(1) == 1
    return None if is_plain else site.unsqueeze(site.input(), *axes)


@RULES.on("Squeeze")
def squeeze(site: Site) -> Any:
    if site.has(1):
        return None
    if None in (shape := site.context.info().static_shape or [None]):
        raise UnknownError
    return site.op("Squeeze", site.input(), [axis for axis, dim in enumerate(shape) if dim == 1])


@RULES.on("Concat")
def concat(site: Site) -> Any:
    """Where dims are unknown or alike the handler searches for a layout, for minutes, or picks the axis at run time."""
    rank, operands = site.rank(), site.inputs()
    if len(operands) == 1:
        return operands[0]
    if rank == 1 and all(isinstance(shape[0], int) for shape in site.context.shapes()):
        return None
    joined = site.op("Concat", *(site.unsqueeze(x, rank) for x in operands), axis=site.context.axis())
    return site.op("Squeeze", joined, [rank])


@RULES.on("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceLogSumExp")
def reduction(site: Site) -> Any:
    """An empty list of axes means all of them in ONNX, and none in TensorFlow."""
    axes = site.context.axes(1, site.rank())
    if axes and not site.attr("noop_with_empty_axes"):
        return None
    if not site.rank() or (not axes and site.attr("noop_with_empty_axes")):
        return site.input()
    return site.reduce(site.node.op, site.input(), axes or range(site.rank()), bool(site.attr("keepdims", 1)))


@RULES.on(*set(names_with(Trait.BROADCASTS)) - {"Max", "Min", "Where"})
def binary(site: Site) -> Any:
    """The handlers transpose an operand that looks misplaced to them."""
    a, b = (site.context.info(index).static_shape for index in (0, 1))
    if a is None or b is None or len(a) != len(b) or a == b:
        return None
    if site.input().dtype == bool and None not in (*a, *b):
        return site.again(*(site.op("Expand", x, site.result_shape()) for x in site.inputs()))
    if len(a) == 3 and any(x[1] == 1 and x[2] is not None and x[2] == y[1] for x, y in ((a, b), (b, a))):
        return site.op("Squeeze", *site.again(*(site.unsqueeze(x, 0) for x in site.inputs())), [0])
    return None
