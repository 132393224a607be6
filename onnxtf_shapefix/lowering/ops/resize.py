"""Resize, one axis at a time. onnx2tf's handler ignores nearest_mode and needs static sizes."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..op import Op, UnsupportedError, lowers
from ..scope import Value, inverse
from ..sizes import Size


@lowers("Resize")
def resize(op: Op) -> Any:
    transform = op.attr("coordinate_transformation_mode", "half_pixel")
    if transform == "tf_crop_and_resize":
        raise UnsupportedError("tf_crop_and_resize is not implemented")
    value, dims = op.value(), op.dims()
    order = value.order if value.array is None else None
    x = value.source if order else op.input()
    for axis, (length, scale) in _targets(op, dims).items():
        if length is not dims[axis] and not (sizes.is_static(length, dims[axis]) and length == dims[axis]):
            coordinates = _source_coordinates(transform, dims[axis], length, scale)
            at = order[axis] if order else axis
            smooth = op.attr("antialias") and op.attr("mode", "nearest") != "nearest"
            x = (
                _smooth(op, x, at, coordinates, dims[axis], scale)
                if smooth
                else _sample(op, x, at, coordinates, dims[axis])
            )
    return Value(x, order)


def _real(size: Size) -> tf.Tensor:
    return tf.cast(size, tf.float32)


def _targets(op: Op, dims: list[Size]) -> dict[int, tuple[Size, tf.Tensor]]:
    """Each axis's new length and scale."""
    axes = [axis % len(dims) for axis in op.attr("axes") or range(len(dims))]
    if op.has(3) and op.context.info(3).shape != (0,):
        lengths = dict(zip(axes, op.ints(3), strict=True))
        scales = {axis: _real(length) / _real(dims[axis]) for axis, length in lengths.items()}
        if (policy := op.attr("keep_aspect_ratio_policy", "stretch")) != "stretch":
            common = (tf.reduce_min if policy == "not_larger" else tf.reduce_max)(tf.stack(list(scales.values())))
            return {axis: (tf.cast(common * _real(dims[axis]) + 0.5, tf.int32), common) for axis in axes}
        return {axis: (lengths[axis], scales[axis]) for axis in axes}
    constant, known, targets = op.context.info(2).constant, op.result_dims(), {}
    for index, axis in enumerate(axes):
        if constant is None or constant[index] != 1:
            scale = tf.gather(op.input(2), index) if constant is None else tf.constant(constant[index], tf.float32)
            targets[axis] = known[axis] if known else tf.cast(scale * _real(dims[axis]), tf.int32), scale
    return targets


def _source_coordinates(transform: str, old: Size, new: Size, scale: tf.Tensor) -> tf.Tensor:
    positions = _real(tf.range(new))
    if transform == "align_corners":
        return positions * _real(old - 1) / _real(sizes.maximum(new - 1, 1))
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return (positions + (0.0 if transform == "asymmetric" else 0.5)) / scale
    centred = (positions + 0.5) / scale - 0.5
    if transform == "half_pixel_symmetric":
        return centred + _real(old) / 2 * (1 - _real(new) / (scale * _real(old)))
    return centred * _real(sizes.minimum(new - 1, 1)) if transform == "pytorch_half_pixel" else centred


def _sample(op: Op, x: tf.Tensor, axis: int, coordinates: tf.Tensor, length: Size) -> tf.Tensor:
    def at(positions: tf.Tensor) -> tf.Tensor:
        return portable.gather(op.target, x, tf.maximum(tf.minimum(tf.cast(positions, tf.int32), length - 1), 0), axis)

    mode, below = op.attr("mode", "nearest"), tf.floor(coordinates)
    if mode == "nearest":
        rounding = {
            "floor": lambda: below,
            "ceil": lambda: tf.math.ceil(coordinates),
            "round_prefer_floor": lambda: tf.math.ceil(coordinates - 0.5),
            "round_prefer_ceil": lambda: tf.floor(coordinates + 0.5),
        }
        return at(rounding[op.attr("nearest_mode", "round_prefer_floor")]())
    taps = [below + offset for offset in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
    weights = [_weight(op, tf.abs(coordinates - tap)) for tap in taps]
    if op.attr("exclude_outside"):
        weights = [w * _real((tap >= 0) & (tap < _real(length))) for w, tap in zip(weights, taps, strict=True)]
        weights = [weight / portable.total(weights) for weight in weights]
    dtype, shape = x.dtype if x.dtype.is_floating else tf.float32, [-1, *[1] * (x.shape.rank - axis - 1)]
    return portable.total([
        portable.elementwise(op.target, tf.multiply, tf.cast(at(tap), dtype), tf.cast(tf.reshape(weight, shape), dtype))
        for tap, weight in zip(taps, weights, strict=True)
    ])  # fmt: skip


def _smooth(op: Op, x: tf.Tensor, axis: int, coordinates: tf.Tensor, length: Size, scale: tf.Tensor) -> tf.Tensor:
    """Antialiasing widens the kernel as the axis shrinks, so the weights are a whole matrix."""
    stretch, reach = tf.minimum(scale, 1.0), 1 if op.attr("mode") == "linear" else 2
    margin = 0 if op.attr("exclude_outside") else tf.cast(reach / stretch, tf.int32) + 1
    taps = tf.range(length + 2 * margin) - margin
    weights = _weight(op, tf.minimum(tf.abs(tf.expand_dims(_real(taps), 1) - coordinates) * stretch, reach))
    order = [*(other for other in range(x.shape.rank) if other != axis), axis]
    rows = portable.transpose(
        op.target, portable.gather(op.target, x, tf.maximum(tf.minimum(taps, length - 1), 0), axis), order
    )
    *others, width = sizes.dims_of(rows)
    product = tf.matmul(
        _real(portable.reshape(rows, [sizes.product(others), width])), weights / tf.reduce_sum(weights, 0)
    )
    return portable.transpose(
        op.target, portable.reshape(product, [*others, sizes.dims_of(product)[1]]), inverse(order)
    )


def _weight(op: Op, distance: tf.Tensor) -> tf.Tensor:
    if op.attr("mode") == "linear":
        return 1 - distance
    a = op.attr("cubic_coeff_a", -0.75)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return tf.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))
