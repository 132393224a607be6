"""Indexing by Gather, Slice and Reshape, which onnx2tf converts without knowing any size.

before   GatherND(x, indices)                Trilu(x, k)                        Split(x, sizes)
after    Gather(flat x, offsets)             Where(column - row >= k, x, 0)     one Slice for each part
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.builder import INT64, Size, Value, product
from ..rules import RewriteContext, Rules
from .refusal import refusal

RULES = Rules("indexing")


@RULES.on("Shape")
def part_of_shape(ctx: RewriteContext) -> Any:
    if not ctx.node.attrs:
        return None
    axes = range(ctx.rank())[ctx.attr("start") : ctx.attr("end")]
    return ctx.call("Gather", ctx.call("Shape", ctx.input()), list(axes))


@RULES.on("Flatten")
def flatten(ctx: RewriteContext) -> Any:
    dims, axis = ctx.dims(), ctx.attr("axis", 1)
    return ctx.reshape(ctx.input(), [product(dims[:axis]), product(dims[axis:])])


@RULES.on("Expand")
def expand(ctx: RewriteContext) -> Any:
    """The handler multiplies by ones too, but in a loop's body it cannot take a computed shape."""
    if ctx.constant(1) is not None:
        return None
    x = ctx.unsqueeze(ctx.input(), *range(len(ctx.result_shape()) - ctx.rank()))
    dtype = np.dtype(np.int32) if x.dtype == bool else x.dtype
    ones = ctx.full(ctx.reshape(ctx.input(1), [len(ctx.known.ints(1))]), 1, dtype)
    return ctx.cast(ctx.cast(x, dtype) * ones, x.dtype)


@RULES.on("Split")
def split(ctx: RewriteContext) -> Any:
    axis, count = ctx.known.axis(), len(ctx.node.outputs)
    start: Size = 0
    parts = []
    for position in range(count):
        size = ctx.element(1, position) if ctx.has(1) else (ctx.dim(axis) + (count - 1)) // count
        parts.append(ctx.slice(ctx.input(), axis, start, start := start + size))
    return parts


@RULES.on("Tile")
def tile(ctx: RewriteContext) -> Any:
    x = ctx.input()
    for axis, dim in enumerate(ctx.dims()):
        if (repeats := ctx.element(1, axis)) != 1:
            x = ctx.call("Gather", x, ctx.positions(dim * repeats) % ctx.maximum(dim, 1), axis=axis)
    return x


@RULES.on("DepthToSpace")
def depth_to_space(ctx: RewriteContext) -> Any:
    (batch, channels, height, width), block = ctx.dims(), ctx.attr("blocksize")
    depth = channels // (block * block)
    depth_first = ctx.attr("mode", "DCR") == "CRD"
    split = [depth, block, block] if depth_first else [block, block, depth]
    blocks = ctx.reshape(ctx.input(), [batch, *split, height, width])
    moved = ctx.transpose(blocks, [0, 1, 4, 2, 5, 3] if depth_first else [0, 3, 4, 1, 5, 2])
    return ctx.reshape(moved, [batch, depth, height * block, width * block])


@RULES.on("SpaceToDepth")
def space_to_depth(ctx: RewriteContext) -> Any:
    (batch, channels, height, width), block = ctx.dims(), ctx.attr("blocksize")
    blocks = ctx.reshape(ctx.input(), [batch, channels, height // block, block, width // block, block])
    moved = ctx.transpose(blocks, [0, 3, 5, 1, 2, 4])
    return ctx.reshape(moved, [batch, channels * block * block, height // block, width // block])


@RULES.on("Trilu")
def trilu(ctx: RewriteContext) -> Any:
    x, diagonal = ctx.input(), ctx.positions(ctx.dim(-1)) - ctx.positions(ctx.dim(-2), 1)
    k = ctx.input(1) if ctx.has(1) else 0
    kept = diagonal >= k if ctx.attr("upper", 1) else diagonal <= k
    return x & kept if x.dtype == bool else ctx.where(kept, x, 0)


@RULES.on("OneHot")
def one_hot(ctx: RewriteContext) -> Any:
    rank, depth = ctx.rank() + 1, ctx.reshape(ctx.cast(ctx.input(1), INT64), [])
    axis = ctx.known.axis(-1, rank)
    indices = ctx.unsqueeze(_from_the_start(ctx, ctx.input(), depth), axis)
    off, on = (ctx.call("Gather", ctx.input(2), position) for position in (0, 1))
    return ctx.where(ctx.call("Equal", indices, ctx.positions(depth, rank - axis - 1)), on, off)


@RULES.on("Pad")
def pad(ctx: RewriteContext) -> Any:
    """onnx2tf is right for constant amounts of a constant on every axis."""
    mode, amounts = ctx.attr("mode", "constant"), ctx.constant(1)
    axes = ctx.known.axes(3, ctx.rank()) or range(ctx.rank())
    fill = ctx.constant(2) if ctx.has(2) else np.zeros([], ctx.input().dtype)
    if mode == "constant" and amounts is not None and amounts.min() >= 0 and not ctx.has(3):
        if fill is not None and not fill.ndim:
            return None
    x = ctx.input()
    for position, axis in enumerate(axes):
        before, after = ctx.element(1, position), ctx.element(1, position + len(axes))
        if (before, after) == (0, 0):
            continue
        dim = ctx.dim(axis)
        sources = ctx.positions(dim + before + after) - before
        if mode == "constant":
            value = ctx.reshape(ctx.input(2), []) if fill is None else fill.reshape([])
            x = gather_or_fill(ctx, x, ctx.rank(), axis, sources, dim, value)
        elif mode == "reflect":
            period = ctx.maximum(2 * dim - 2, 1)
            x = ctx.call("Gather", x, ctx.minimum(sources % period, period - sources % period) % dim, axis=axis)
        else:
            x = ctx.call("Gather", x, sources % dim if mode == "wrap" else clamped(ctx, sources, dim), axis=axis)
    return x


def clamped(ctx: RewriteContext, positions: Value, dim: Size) -> Value:
    return ctx.maximum(ctx.minimum(positions, dim - 1), 0)


def gather_or_fill(ctx: RewriteContext, x: Value, rank: int, axis: int, sources: Value, dim: Size, fill: Any) -> Value:
    """Gather along an axis, with `fill` for the positions outside it."""
    one_more = [int(place == rank + axis) for place in range(2 * rank)]
    if isinstance(fill, Value):
        longer = ctx.where(ctx.positions(dim + 1, rank - axis - 1) < dim, ctx.call("Pad", x, one_more), fill)
    else:
        longer = ctx.call("Pad", x, one_more, fill)
    return ctx.call("Gather", longer, ctx.where((sources >= 0) & (sources < dim), sources, dim), axis=axis)


def _from_the_start(ctx: RewriteContext, indices: Value, dim: Size) -> Value:
    indices = ctx.cast(indices, INT64)
    return ctx.where(indices < 0, indices + dim, indices)


def _offsets(coordinates: Sequence[Value], dims: Sequence[Size]) -> Value:
    """Turn coordinates into offsets in the flattened tensor."""
    offsets = coordinates[0]
    for coordinate, dim in zip(coordinates[1:], dims[1:], strict=False):
        offsets = offsets * dim + coordinate
    return offsets


def _row_offsets(ctx: RewriteContext) -> tuple[Value, int]:
    """Return a GatherND's or ScatterND's offsets, and how many leading axes of the data they run over."""
    batch, last, width, dims = ctx.attr("batch_dims", 0), ctx.rank(1) - 1, ctx.dim(-1, 1), ctx.dims()
    if not isinstance(width, int):
        raise refusal(ctx.node, "the length of its index tuples is known only at run time")
    coordinates = [ctx.positions(dims[axis], last - axis - 1) for axis in range(batch)]
    for position in range(width):
        given = ctx.call("Gather", ctx.input(1), position, axis=last)
        coordinates.append(_from_the_start(ctx, given, dims[batch + position]))
    return _offsets(coordinates, dims), batch + width


def _element_offsets(ctx: RewriteContext) -> Value:
    """Return a GatherElements' or ScatterElements' offsets."""
    rank, dims = ctx.rank(), ctx.dims()
    coordinates = [ctx.positions(dim, rank - axis - 1) for axis, dim in enumerate(ctx.dims(1))]
    axis = ctx.known.axis()
    coordinates[axis] = _from_the_start(ctx, ctx.input(1), dims[axis])
    return _offsets(coordinates, dims)


@RULES.on("GatherND")
def gather_nd(ctx: RewriteContext) -> Any:
    (offsets, leading), dims = _row_offsets(ctx), ctx.dims()
    return ctx.call("Gather", ctx.reshape(ctx.input(), [product(dims[:leading]), *dims[leading:]]), offsets)


@RULES.on("GatherElements")
def gather_elements(ctx: RewriteContext) -> Any:
    return ctx.call("Gather", ctx.reshape(ctx.input(), [-1]), _element_offsets(ctx))


@RULES.on("ScatterND", "ScatterElements")
def scatter(ctx: RewriteContext) -> Any:
    if ctx.node.op == "ScatterElements":
        if ctx.rank() == 1:
            return None
        offsets = _element_offsets(ctx)
    else:
        offsets, leading = _row_offsets(ctx)
        if leading < ctx.rank():
            row = product(ctx.dims()[leading:])
            offsets = ctx.reshape(offsets, [-1, 1]) * row + ctx.positions(row)
    flat = (ctx.reshape(x, [-1]) for x in (ctx.input(), offsets, ctx.input(2)))
    attrs = {"reduction": ctx.attr("reduction")} if ctx.attr("reduction") else {}
    return ctx.reshape(ctx.call("ScatterElements", *flat, **attrs), ctx.dims())
