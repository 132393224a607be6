"""Indexing by Gather, Slice and Reshape, which onnx2tf converts without knowing any size.

before   GatherND(x, indices)                Trilu(x, k)                        Split(x, sizes)
after    Gather(flat x, offsets)             Where(column - row >= k, x, 0)     one Slice for each part
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .rule import INT64, Rules, Site, Size, Term, product

RULES = Rules("indexing")


@RULES.on("Shape")
def part_of_shape(site: Site) -> Any:
    if not site.node.attrs:
        return None
    axes = range(site.rank())[site.attr("start") : site.attr("end")]
    return site.op("Gather", site.op("Shape", site.input()), list(axes))


@RULES.on("Flatten")
def flatten(site: Site) -> Any:
    dims, axis = site.dims(), site.attr("axis", 1)
    return site.reshape(site.input(), [product(dims[:axis]), product(dims[axis:])])


@RULES.on("Expand")
def expand(site: Site) -> Any:
    """The handler multiplies by ones too, but in a loop's body it cannot take a computed shape."""
    if site.constant(1) is not None:
        return None
    x = site.unsqueeze(site.input(), *range(len(site.result_shape()) - site.rank()))
    dtype = np.dtype(np.int32) if x.dtype == bool else x.dtype
    ones = site.filled(site.reshape(site.input(1), [len(site.context.ints(1))]), 1, dtype)
    return site.cast(site.cast(x, dtype) * ones, x.dtype)


@RULES.on("Split")
def split(site: Site) -> Any:
    axis, count = site.context.axis(), len(site.node.outputs)
    start: Size = 0
    parts = []
    for position in range(count):
        size = site.element(1, position) if site.has(1) else (site.dim(axis) + (count - 1)) // count
        parts.append(site.cut(site.input(), axis, start, start := start + size))
    return parts


@RULES.on("Tile")
def tile(site: Site) -> Any:
    x = site.input()
    for axis, dim in enumerate(site.dims()):
        if (repeats := site.element(1, axis)) != 1:
            x = site.op("Gather", x, site.positions(dim * repeats) % site.maximum(dim, 1), axis=axis)
    return x


@RULES.on("DepthToSpace")
def depth_to_space(site: Site) -> Any:
    (batch, channels, height, width), block = site.dims(), site.attr("blocksize")
    depth = channels // (block * block)
    depth_first = site.attr("mode", "DCR") == "CRD"
    split = [depth, block, block] if depth_first else [block, block, depth]
    blocks = site.reshape(site.input(), [batch, *split, height, width])
    moved = site.transpose(blocks, [0, 1, 4, 2, 5, 3] if depth_first else [0, 3, 4, 1, 5, 2])
    return site.reshape(moved, [batch, depth, height * block, width * block])


@RULES.on("SpaceToDepth")
def space_to_depth(site: Site) -> Any:
    (batch, channels, height, width), block = site.dims(), site.attr("blocksize")
    blocks = site.reshape(site.input(), [batch, channels, height // block, block, width // block, block])
    moved = site.transpose(blocks, [0, 3, 5, 1, 2, 4])
    return site.reshape(moved, [batch, channels * block * block, height // block, width // block])


@RULES.on("Trilu")
def trilu(site: Site) -> Any:
    x, diagonal = site.input(), site.positions(site.dim(-1)) - site.positions(site.dim(-2), 1)
    k = site.input(1) if site.has(1) else 0
    kept = diagonal >= k if site.attr("upper", 1) else diagonal <= k
    return x & kept if x.dtype == bool else site.where(kept, x, 0)


@RULES.on("OneHot")
def one_hot(site: Site) -> Any:
    rank, depth = site.rank() + 1, site.reshape(site.cast(site.input(1), INT64), [])
    axis = site.context.axis(-1, rank)
    indices = site.unsqueeze(_from_the_start(site, site.input(), depth), axis)
    off, on = (site.op("Gather", site.input(2), position) for position in (0, 1))
    return site.where(site.op("Equal", indices, site.positions(depth, rank - axis - 1)), on, off)


@RULES.on("Pad")
def pad(site: Site) -> Any:
    """onnx2tf is right for constant amounts of a constant on every axis."""
    mode, amounts = site.attr("mode", "constant"), site.constant(1)
    axes = site.context.axes(3, site.rank()) or range(site.rank())
    fill = site.constant(2) if site.has(2) else np.zeros([], site.input().dtype)
    if mode == "constant" and amounts is not None and amounts.min() >= 0 and not site.has(3):
        if fill is not None and not fill.ndim:
            return None
    x = site.input()
    for position, axis in enumerate(axes):
        before, after = site.element(1, position), site.element(1, position + len(axes))
        if (before, after) == (0, 0):
            continue
        dim = site.dim(axis)
        sources = site.positions(dim + before + after) - before
        if mode == "constant":
            value = site.reshape(site.input(2), []) if fill is None else fill.reshape([])
            x = gather_or_fill(site, x, site.rank(), axis, sources, dim, value)
        elif mode == "reflect":
            period = site.maximum(2 * dim - 2, 1)
            x = site.op("Gather", x, site.minimum(sources % period, period - sources % period) % dim, axis=axis)
        else:
            x = site.op("Gather", x, sources % dim if mode == "wrap" else clamped(site, sources, dim), axis=axis)
    return x


def clamped(site: Site, positions: Term, dim: Size) -> Term:
    return site.maximum(site.minimum(positions, dim - 1), 0)


def gather_or_fill(site: Site, x: Term, rank: int, axis: int, sources: Term, dim: Size, fill: Any) -> Term:
    """Positions outside the axis read one more element, which holds `fill`."""
    one_more = [int(place == rank + axis) for place in range(2 * rank)]
    if isinstance(fill, Term):
        longer = site.where(site.positions(dim + 1, rank - axis - 1) < dim, site.op("Pad", x, one_more), fill)
    else:
        longer = site.op("Pad", x, one_more, fill)
    return site.op("Gather", longer, site.where((sources >= 0) & (sources < dim), sources, dim), axis=axis)


def _from_the_start(site: Site, indices: Term, dim: Size) -> Term:
    indices = site.cast(indices, INT64)
    return site.where(indices < 0, indices + dim, indices)


def _offsets(coordinates: Sequence[Term], dims: Sequence[Size]) -> Term:
    """Places in a flattened tensor."""
    offsets = coordinates[0]
    for coordinate, dim in zip(coordinates[1:], dims[1:], strict=False):
        offsets = offsets * dim + coordinate
    return offsets


def _row_offsets(site: Site) -> tuple[Term, int]:
    """For GatherND and ScatterND: the offsets, and how many leading axes of the data they run over."""
    batch, last, width, dims = site.attr("batch_dims", 0), site.rank(1) - 1, site.dim(-1, 1), site.dims()
    if not isinstance(width, int):
        raise site.refusal("the length of its index tuples is known only at run time")
    coordinates = [site.positions(dims[axis], last - axis - 1) for axis in range(batch)]
    for position in range(width):
        given = site.op("Gather", site.input(1), position, axis=last)
        coordinates.append(_from_the_start(site, given, dims[batch + position]))
    return _offsets(coordinates, dims), batch + width


def _element_offsets(site: Site) -> Term:
    """For GatherElements and ScatterElements."""
    rank, dims = site.rank(), site.dims()
    coordinates = [site.positions(dim, rank - axis - 1) for axis, dim in enumerate(site.dims(1))]
    axis = site.context.axis()
    coordinates[axis] = _from_the_start(site, site.input(1), dims[axis])
    return _offsets(coordinates, dims)


@RULES.on("GatherND")
def gather_nd(site: Site) -> Any:
    (offsets, leading), dims = _row_offsets(site), site.dims()
    return site.op("Gather", site.reshape(site.input(), [product(dims[:leading]), *dims[leading:]]), offsets)


@RULES.on("GatherElements")
def gather_elements(site: Site) -> Any:
    return site.op("Gather", site.reshape(site.input(), [-1]), _element_offsets(site))


@RULES.on("ScatterND", "ScatterElements")
def scatter(site: Site) -> Any:
    if site.node.op == "ScatterElements":
        if site.rank() == 1:
            return None
        offsets = _element_offsets(site)
    else:
        offsets, leading = _row_offsets(site)
        if leading < site.rank():
            row = product(site.dims()[leading:])
            offsets = site.reshape(offsets, [-1, 1]) * row + site.positions(row)
    flat = (site.reshape(x, [-1]) for x in (site.input(), offsets, site.input(2)))
    attrs = {"reduction": site.attr("reduction")} if site.attr("reduction") else {}
    return site.reshape(site.op("ScatterElements", *flat, **attrs), site.dims())
