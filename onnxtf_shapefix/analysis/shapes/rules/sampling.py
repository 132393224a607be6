"""Operators that read an image between its pixels, and a few others that are rarely met."""

from __future__ import annotations

from .. import expr as ex
from ..context import NodeContext, Result, require, rule, with_dim, with_length
from ..generic import infer_with_onnx
from .windows import sliding_windows

rule("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")(infer_with_onnx)


@rule("GridSample")
def grid_sample(context: NodeContext) -> Result:
    (batch, channels, *spatial), (grids, *points, coordinates) = context.shape(min_rank=3), context.shape(1, min_rank=3)
    context.facts.unify(coordinates, len(spatial))
    return context.facts.unify(batch, grids), channels, *points


@rule("AffineGrid")
def affine_grid(context: NodeContext) -> Result:
    require(len(context.sizes(1)) in (4, 5), "its size operand must have 4 or 5 elements")
    batch, _, *spatial = context.sizes(1)
    return context.facts.unify(context.shape(rank=3)[0], batch), *spatial, len(spatial)


@rule("RoiAlign")
def roi_align(context: NodeContext) -> Result:
    context.facts.unify(context.shape(1, rank=2)[1], 4)
    regions = context.facts.unify(context.shape(1)[0], context.shape(2, min_rank=1)[0])
    return regions, context.shape(rank=4)[1], context.attr("output_height", 1), context.attr("output_width", 1)


@rule("MaxRoiPool")
def max_roi_pool(context: NodeContext) -> Result:
    context.facts.unify(context.shape(1, rank=2)[1], 5)
    return context.shape(1)[0], context.shape(rank=4)[1], *with_length(context.attr("pooled_shape"), 2, "pooled_shape")


@rule("DeformConv")
def deform_conv(context: NodeContext) -> Result:
    batch, _, *places = context.shape(2, rank=len(context.shape(min_rank=3)))
    outputs = [context.facts.unify(size, w.outputs) for size, w in zip(places, sliding_windows(context), strict=True)]
    return context.facts.unify(context.shape()[0], batch), context.shape(1, min_rank=3)[0], *outputs


@rule("Col2Im")
def columns_to_image(context: NodeContext) -> Result:
    (batch, rows, _), block = context.shape(rank=3), ex.product(context.sizes(2))
    require(block != 0, "its block is empty")
    return batch, rows // block if isinstance(block, int) else context.unknown(), *context.sizes(1)


@rule("TensorScatter")
def tensor_scatter(context: NodeContext) -> Result:
    cache, axis = context.shape(), context.axis(-2)
    update = context.shape(1, rank=len(cache))
    context.facts.require_at_least(cache[axis], update[axis])
    if context.has(2):
        context.facts.unify(cache[0], context.shape(2, rank=1)[0])
    pairs = enumerate(zip(cache, update, strict=True))
    return tuple(old if at == axis else context.facts.unify(old, new) for at, (old, new) in pairs)


@rule("Unique")
def unique(context: NodeContext) -> Result:
    shape, count = context.shape(), context.unknown()
    if context.attr("axis") is None:
        return [(count,), (count,), (ex.product(shape),), (count,)]
    axis = context.axis()
    return [with_dim(shape, axis, count), (count,), (shape[axis],), (count,)]
