"""Resizing, sampling and detection, and the forms that operators had in old opsets."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto as Type

from .arithmetic import each
from .expressions import Family, Input, op
from .layers import codes, image, signal, volume, weights
from .values import among, between, positions_in, reals

COORDINATES = among(-3.2, -1.5, -1, -1, -0.75, -0.5, -0.31, 0, 0.13, 0.25, 0.5, 0.9, 1, 1, 1.2, 2.6)
grid, volume_grid = Input("grid", "n k 3 2", COORDINATES), Input("volume_grid", "n 2 k 2 3", COORDINATES)
scale, target = Input("scale", "2", among(0.5, 0.75, 1, 1.1, 1.5, 3)), Input("target", "2", between(1, 14), "int64")
regions = Input("regions", "k 4", among(-3, 0, 0, 0.7, 1, 2.5, 4, 6, 9.5))
owners, affine = Input("owners", "k", positions_in("n", negative=False), "int64"), Input("affine", "n 2 3", reals)
# Corners on a small lattice give boxes of no area, flipped and equal boxes, and overlaps of exactly a half.
boxes, scores = Input("boxes", "n k 4", between(0, 3)), Input("scores", "n 2 k", among(0, 0.25, 0.5, 0.5, 0.75, 1))
patches, offsets = Input("patches", "n 8 6", reals), Input("offsets", "n 8 h w", reals)
SIZES = [
    {"n": 3, "h": 6, "w": 7, "k": 24}, {"n": 1, "h": 1, "w": 1, "k": 1}, {"n": 2, "h": 3, "w": 4, "k": 0},
    {"n": 2, "h": 14, "w": 41, "k": 5},
]  # fmt: skip
FILLED = [sizes for sizes in SIZES if sizes["k"]]
TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
given_scales = op.Concat([1.0, 1.0], scale, axis=0)
given_sizes = op.Concat(op.Shape(image, end=2), target, axis=0)
owned_regions = op.Concat(op.Unsqueeze(op.Cast(owners, to=Type.FLOAT), [1]), regions, axis=1)
pooled = op.MaxPool(image, kernel_shape=[2, 2], strides=[2, 2]).each_of(2)

RESIZES = [
    *(
        op.Resize(image, None, [1.0, 1.0, *scales], mode=mode)
        for mode in ("nearest", "linear", "cubic")
        for scales in ((1.1, 2.0), (1.1, 1.1), (0.6, 1.0))
    ),
    *(
        op.Resize(image, None, [1.0, 1.0, 7.0, 1.5], nearest_mode=rounding, coordinate_transformation_mode=transform)
        for rounding in ROUNDINGS
        for transform in ("half_pixel", "align_corners", "asymmetric")
    ),
    *(op.Resize(image, None, given_scales, mode="linear", coordinate_transformation_mode=t) for t in TRANSFORMS),
    *(op.Resize(image, None, None, given_sizes, coordinate_transformation_mode=t) for t in TRANSFORMS),
    op.Resize(image, None, None, given_sizes, nearest_mode="floor", coordinate_transformation_mode="asymmetric"),
    op.Resize(image, None, given_scales, mode="cubic", exclude_outside=1),
    *(op.Resize(image, None, given_scales, mode=mode, antialias=1) for mode in ("linear", "cubic")),
    *(
        op.Resize(image, None, None, target, axes=[2, 3], keep_aspect_ratio_policy=policy, mode="linear")
        for policy in ("not_larger", "not_smaller")
    ),
    *(
        op.Resize(
            image, [0.0, 0.0, 0.2, -0.3, 1.0, 1.0, 1.4, 0.9], None, given_sizes, mode=mode,
            coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=5.0,
        )
        for mode in ("nearest", "linear")
    ),
    op.Resize(codes, None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
    op.Resize(volume, None, [1.0, 1.0, 2.0, 1.5, 1.0], mode="linear"),
]  # fmt: skip
SAMPLING = [
    *(
        op.GridSample(image, grid, mode=mode, padding_mode=padding, align_corners=corners)
        for mode in ("linear", "nearest", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ),
    *(op.GridSample(volume, volume_grid, mode=mode) for mode in ("linear", "nearest")),
    *(op.AffineGrid(affine, op.Shape(image), align_corners=corners) for corners in (0, 1)),
]
REGIONS = [
    *(
        op.RoiAlign(
            image, regions, owners, output_height=2, output_width=3, sampling_ratio=ratio, spatial_scale=0.5,
            mode=mode, coordinate_transformation_mode=transform,
        )
        for ratio in (0, 2)
        for mode, transform in (("avg", "half_pixel"), ("avg", "output_half_pixel"), ("max", "output_half_pixel"))
    ),
    op.MaxRoiPool(image, owned_regions, pooled_shape=[2, 2]),
    op.Col2Im(patches, [3, 4], [2, 2]),
    op.Col2Im(patches, [4, 5], [2, 2], strides=[2, 2], pads=[1, 1, 0, 1], dilations=[2, 1]),
    op.DeformConv(image, weights(2, 4, 2, 2), offsets, pads=[0, 0, 1, 1]),
    pooled[1],
    op.MaxUnpool(*pooled, kernel_shape=[2, 2], strides=[2, 2]),
]  # fmt: skip
SUPPRESSION = [
    *(op.NonMaxSuppression(boxes, scores, [100], [overlap], [0.25]) for overlap in (0.0, 0.5, 1.0)),
    op.NonMaxSuppression(boxes, scores, [3], [0.25]),
    op.NonMaxSuppression(op.Sub(boxes, 1.0), scores, [2**63 - 1], [0.25], [0.0], center_point_box=1),
    op.NonMaxSuppression(boxes, scores, [5], [0.5], [1.0]),
    op.NonMaxSuppression(boxes, scores),
]
half_image = op.Cast(codes, to=Type.FLOAT16)
OPSET_10 = [
    *(op.Resize(image, [1.0, 1.0, *scales]) for scales in ((0.6, 1.5), (0.6, 0.75), (2.5, 3.0))),
    op.Resize(image, given_scales),
    op.Resize(image, [1.0, 1.0, 0.6, 1.5], mode="linear"),
    op.Clip(half_image, min=10.0, max=200.0),
    op.Clip(half_image, min=10.0),
    op.Pad(half_image, pads=[0, 0, 1, 0, 0, 0, 0, 1], value=2.0),
    *each("Softmax LogSoftmax Hardmax", signal),
    op.Scatter(image, np.zeros((1, 1, 1, 1), np.int64), np.ones((1, 1, 1, 1), np.float32)),
    op.RoiAlign(image, regions, owners, output_height=2, output_width=2),
]

FAMILIES = [
    Family("resizes", RESIZES, FILLED, ("plain",), opset=19, sums=True, atol=1e-5),
    Family("sampling", SAMPLING, SIZES, ("plain",), sums=True, atol=1e-5),
    Family("regions", REGIONS, SIZES, ("plain", "ties"), sums=True),
    Family("suppression", SUPPRESSION, SIZES),
    Family("opset 10", OPSET_10, FILLED, ("plain", "ties"), opset=10, sums=True),
    Family(
        "opset 9",
        [op.Upsample(image, [1.0, 1.0, 1.5, 3.0], mode=m) for m in ("nearest", "linear")],
        FILLED,
        ("plain",),
        opset=9,
        sums=True,
    ),
]
