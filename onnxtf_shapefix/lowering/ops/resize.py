"""Resize, one axis at a time. onnx2tf's handler ignores nearest_mode and needs static sizes."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import exact, portable, sizes
from ..op import Op, lowers
from ..scope import LazyTensor, inverse
from ..sizes import Size


@lowers("Resize")
def resize(op: Op) -> Any:
    value, dims = op.value(), op.dims()
    order = value.order if value.array is None else None
    x, targets = value.source if order else op.input(), _targets(op, dims)
    crops, smooth = _transform(op) == "tf_crop_and_resize", op.attr("antialias") and _mode(op) != "nearest"
    # onnxruntime copies when no length changes. If any does, a scale of 1.1 moves even an axis that keeps its length.
    changes = [_changes(dims[axis], length) for axis, (length, _) in targets.items()]
    any_change = 1 if any(sizes.equals(change, 1) for change in changes) else portable.total([0, *changes])
    outside = []
    for axis, (length, scale) in targets.items():
        if sizes.equals(any_change, 0) or (_is_given_by_size(op) and sizes.equals(_changes(dims[axis], length), 0)):
            continue
        coordinates, at = _source_coordinates(op, axis, dims[axis], length, scale), order[axis] if order else axis
        coordinates = tf.where(tf.not_equal(scale, 1) & (any_change > 0), coordinates, to_float(tf.range(length)))
        x = (
            _smooth(op, x, at, coordinates, dims[axis], scale)
            if smooth
            else _sample(op, x, at, coordinates, dims[axis])
        )
        if crops:
            beyond = (coordinates < 0) | (coordinates > to_float(dims[axis] - 1))
            outside.append(tf.reshape(beyond, [-1, *[1] * (len(dims) - at - 1)]))
    for beyond in outside:
        x = portable.select(op.target, beyond, tf.cast(op.attr("extrapolation_value", 0.0), x.dtype), x)
    return LazyTensor(x, order)


def to_float(size: Size) -> tf.Tensor:
    return tf.cast(size, tf.float32)


def _transform(op: Op) -> str:
    return str(op.attr("coordinate_transformation_mode", "half_pixel"))


def _mode(op: Op) -> str:
    return str(op.attr("mode", "nearest"))


def _axes(op: Op) -> list[int]:
    return [axis % op.rank() for axis in op.attr("axes") or range(op.rank())]


def _has_sizes(op: Op) -> bool:
    return op.has(3) and op.context.info(3).shape != (0,)


def _is_given_by_size(op: Op) -> bool:
    return _has_sizes(op) and op.attr("keep_aspect_ratio_policy", "stretch") == "stretch"


def _changes(old: Size, new: Size) -> Size:
    """1 if the lengths differ, and else 0."""
    if old is new or sizes.is_static(old, new):
        return int(old is not new and old != new)
    return tf.cast(tf.not_equal(old, new), tf.int32)


def _targets(op: Op, dims: list[Size]) -> dict[int, tuple[Size, tf.Tensor]]:
    """Each axis's new length and scale."""
    axes = _axes(op)
    if _has_sizes(op):
        lengths = dict(zip(axes, op.ints(3), strict=True))
        scales = {axis: exact.quotient(to_float(length), to_float(dims[axis])) for axis, length in lengths.items()}
        if (policy := op.attr("keep_aspect_ratio_policy", "stretch")) != "stretch":
            common = (tf.reduce_min if policy == "not_larger" else tf.reduce_max)(tf.stack(list(scales.values())))
            return {axis: (tf.cast(common * to_float(dims[axis]) + 0.5, tf.int32), common) for axis in axes}
        return {axis: (lengths[axis], scales[axis]) for axis in axes}
    constant, known, targets = op.context.info(2).constant, op.result_dims(), {}
    for index, axis in enumerate(axes):
        if constant is None or constant[index] != 1:
            scale = tf.gather(op.input(2), index) if constant is None else tf.constant(constant[index], tf.float32)
            targets[axis] = known[axis] if known else tf.cast(scale * to_float(dims[axis]), tf.int32), scale
    return targets


def _source_coordinates(op: Op, axis: int, old: Size, new: Size, scale: tf.Tensor) -> tf.Tensor:
    """In onnxruntime's order of operations: the last bit decides which pixel is the nearest."""
    transform, positions = _transform(op), to_float(tf.range(new))
    span, intervals = to_float(old - 1), to_float(sizes.maximum(new - 1, 1))
    if transform == "align_corners":
        return exact.quotient(positions * span, intervals)
    if transform == "tf_crop_and_resize":
        axes = _axes(op)
        start, end = (to_float(tf.gather(op.input(1), axes.index(axis) + side)) for side in (0, len(axes)))
        spread = start * span + exact.quotient(positions * (end - start) * span, intervals)
        return tf.where(tf.greater(new, 1), spread, 0.5 * (start + end) * span)
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        return exact.quotient(positions + (0.0 if transform == "asymmetric" else 0.5), scale)
    centred = exact.quotient(positions + 0.5, scale) - 0.5
    if transform == "half_pixel_symmetric":
        return centred + to_float(old) / 2 * (1 - exact.quotient(to_float(new), scale * to_float(old)))
    return centred * to_float(sizes.minimum(new - 1, 1)) if transform == "pytorch_half_pixel" else centred


def _sample(op: Op, x: tf.Tensor, axis: int, coordinates: tf.Tensor, length: Size) -> tf.Tensor:
    def at(positions: tf.Tensor) -> tf.Tensor:
        return portable.gather(op.target, x, tf.maximum(tf.minimum(tf.cast(positions, tf.int32), length - 1), 0), axis)

    mode, below = _mode(op), tf.floor(coordinates)
    if mode == "nearest":
        rounding = {
            "floor": lambda: below,
            "ceil": lambda: tf.math.ceil(coordinates),
            "round_prefer_floor": lambda: below + to_float(coordinates - below > 0.5),
            "round_prefer_ceil": lambda: below + to_float(coordinates - below >= 0.5),
        }
        return at(rounding[op.attr("nearest_mode", "round_prefer_floor")]())
    taps = [below + offset for offset in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
    weights = [_weight(op, tf.abs(coordinates - tap)) for tap in taps]
    if op.attr("exclude_outside"):
        weights = [w * to_float((tap >= 0) & (tap < to_float(length))) for w, tap in zip(weights, taps, strict=True)]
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
    weights = _weight(op, tf.minimum(tf.abs(tf.expand_dims(to_float(taps), 1) - coordinates) * stretch, reach))
    order = [*(other for other in range(x.shape.rank) if other != axis), axis]
    rows = portable.transpose(
        op.target, portable.gather(op.target, x, tf.maximum(tf.minimum(taps, length - 1), 0), axis), order
    )
    *others, width = sizes.dims_of(rows)
    product = portable.matmul(
        op.target, to_float(portable.reshape(rows, [sizes.product(others), width])), weights / tf.reduce_sum(weights, 0)
    )
    return portable.transpose(
        op.target, portable.reshape(product, [*others, sizes.dims_of(product)[1]]), inverse(order)
    )


def _weight(op: Op, distance: tf.Tensor) -> tf.Tensor:
    return 1 - distance if _mode(op) == "linear" else cubic_weight(distance, op.attr("cubic_coeff_a", -0.75))


def cubic_weight(distance: tf.Tensor, a: float = -0.75) -> tf.Tensor:
    """Keys' kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return tf.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))
