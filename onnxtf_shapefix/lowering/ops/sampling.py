"""Operators that read an image between its pixels: GridSample, AffineGrid, RoiAlign, MaxRoiPool and DeformConv.

Each is a weighted sum of rows gathered from the image as a [pixels, channels] table. onnx2tf's handlers approximate
them, or need static sizes, or kernels that some runtime lacks or gets wrong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ...analysis.shapes.rules.windows import sliding_windows
from ...ir.signature import to_channels_last
from .. import exact, integers, portable, sizes
from ..op import Op, UnsupportedError, lowers
from ..scope import LazyTensor, inverse
from ..sizes import Size
from .indexing import checked_up_to
from .resize import cubic_weight, to_float

_FAR_OUTSIDE = 2.0**23  # a coordinate is cut off here, so that it fits an integer


@dataclass(frozen=True)
class Tap:
    """A pixel along one axis for each point, as its offset in the table's rows, and what it counts for."""

    offset: tf.Tensor
    weight: tf.Tensor


def _taps(coordinates: tf.Tensor, length: Size, stride: Size, mode: str, padding: str, aligned: bool) -> list[Tap]:
    coordinates = portable.clamp(coordinates, -_FAR_OUTSIDE, _FAR_OUTSIDE)
    base, taps = tf.round(coordinates) if mode == "nearest" else tf.floor(coordinates), []
    for step in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        pixel, distance = tf.cast(base, tf.int32) + step, tf.abs(coordinates - (base + step))
        if mode == "nearest":
            weight = exact.opaque(1.0, distance)
        else:
            weight = 1 - distance if mode == "linear" else cubic_weight(distance)
        if padding == "zeros":
            weight *= tf.cast((pixel >= 0) & (pixel < length), weight.dtype)
        elif padding == "reflection":  # about the outermost pixels' centres if aligned, and else about their edges
            period = sizes.maximum(2 * length - 2, 1) if aligned else 2 * length
            pixel = tf.minimum(pixel % period, period - (0 if aligned else 1) - pixel % period)
        taps.append(Tap(tf.maximum(tf.minimum(pixel, length - 1), 0) * stride, weight))
    return taps


def _weighted_rows(op: Op, table: tf.Tensor, first_rows: tf.Tensor, axes: Sequence[list[Tap]]) -> Iterator[tf.Tensor]:
    """A [points, channels] term for each choice of one tap on every axis. The taps broadcast together."""
    for taps in itertools.product(*axes):
        rows = tf.reshape(portable.total([first_rows, *(tap.offset for tap in taps)]), [-1])
        weights = functools.reduce(tf.multiply, (tap.weight for tap in taps))
        yield portable.gather(op.target, table, rows, 0) * tf.cast(tf.reshape(weights, [-1, 1]), table.dtype)


def _table(op: Op, groups: int = 1) -> tf.Tensor:
    batch, channels, *spatial = op.dims()
    image = op.scope.tensor(op.value().transposed(to_channels_last(op.rank())))
    image = image if image.dtype.is_floating else tf.cast(image, tf.float32)
    return portable.reshape(image, [sizes.product([batch, *spatial, groups]), channels // groups])


def _as_image(x: tf.Tensor, channels_last_dims: list[Size]) -> LazyTensor:
    return LazyTensor(portable.reshape(x, channels_last_dims), inverse(to_channels_last(len(channels_last_dims))))


@lowers("GridSample")
def grid_sample(op: Op) -> Any:
    (batch, channels, *spatial), points = op.dims(), op.dims(1)[1:-1]
    mode, aligned = op.attr("mode", "linear").removeprefix("bi"), bool(op.attr("align_corners"))
    grid, axes = portable.reshape(op.input(1), [batch, sizes.product(points), len(spatial)]), []
    for axis, length in enumerate(spatial):
        shifted = portable.slice_axis(op.target, grid, 2, len(spatial) - 1 - axis, 1) + 1  # a grid lists x first
        extent = exact.opaque(tf.cast(length - 1 if aligned else length, grid.dtype), shifted)
        coordinates = shifted / 2 * extent if aligned else (shifted * extent - 1) / 2
        stride = sizes.product(spatial[axis + 1 :])
        axes.append(_taps(coordinates, length, stride, mode, op.attr("padding_mode", "zeros"), aligned))
    first_rows = portable.positions(batch, 0, 3) * sizes.product(spatial)
    sampled = portable.total(list(_weighted_rows(op, _table(op), first_rows, axes)))
    return _as_image(sampled, [batch, *points, channels])


@lowers("AffineGrid")
def affine_grid(op: Op) -> Any:
    batch, _, *spatial = op.ints(1)
    count, grid = sizes.product(spatial), portable.slice_axis(op.target, op.input(), 2, len(spatial), 1)
    for axis, length in enumerate(spatial):
        remaining = length - 1 - tf.range(count) // sizes.product(spatial[axis + 1 :]) % length
        if op.attr("align_corners"):
            centres = 1 - to_float(2 * remaining) / to_float(sizes.maximum(length - 1, 1))
        else:
            centres = 1 - to_float(2 * remaining + 1) / to_float(length)
        grid += portable.slice_axis(op.target, op.input(), 2, len(spatial) - 1 - axis, 1) * tf.cast(centres, grid.dtype)
    return portable.reshape(portable.transpose(op.target, grid, [0, 2, 1]), [batch, *spatial, len(spatial)])


def _region_taps(op: Op, side: int, bins: int, length: Size, stride: Size) -> list[Tap]:
    """Return RoiAlign's taps of [regions, bins, samples] along x (side 0) or y.

    Without a sampling ratio each region has its own number of samples. All get the largest, and the surplus changes
    nothing: in a mean it has no weight, and in a maximum it repeats the last sample.
    """
    default = "half_pixel" if op.context.opset >= 16 else "output_half_pixel"
    is_centred = op.attr("coordinate_transformation_mode", default) == "half_pixel"
    corners = tf.cast(op.input(1), tf.float32) * op.attr("spatial_scale", 1.0) - (0.5 if is_centred else 0.0)
    start, end = (_column(op, corners, at) for at in (side, side + 2))
    width = exact.quotient(end - start if is_centred else tf.maximum(end - start, 1), float(bins))
    if most := op.attr("sampling_ratio", 0):
        counts = exact.opaque(float(most), width)
    else:
        counts = tf.maximum(tf.math.ceil(width), 0)
        most = _most_samples(counts)
    samples, divisor = to_float(portable.positions(most, 2, 3)), tf.maximum(counts, 1)
    within_bin = (tf.minimum(samples, divisor - 1) + 0.5) * width / divisor
    coordinates = start + to_float(portable.positions(bins, 1, 3)) * width + within_bin
    fraction = to_float(samples < counts) / divisor if op.attr("mode", "avg") == "avg" else to_float(counts > 0)
    fraction *= to_float((coordinates >= -1) & (coordinates <= to_float(length)))
    taps = _taps(portable.clamp(coordinates, 0, to_float(length - 1)), length, stride, "linear", "border", True)
    return [Tap(tap.offset, tap.weight * fraction) for tap in taps]


def _column(op: Op, regions: tf.Tensor, index: int) -> tf.Tensor:
    return tf.reshape(portable.slice_axis(op.target, regions, 1, index, 1), [-1, 1, 1])


def _most_samples(counts: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_max(tf.concat([tf.reshape(counts, [-1]), [1.0]], 0)), tf.int32)


def _pool_regions(op: Op, images: tf.Tensor, down: list[Tap], across: list[Tap], takes_maximum: bool) -> LazyTensor:
    """Sum the weighted pixels of each bin, or take the largest. `images` says which image each region is in."""
    (batch, channels, height, width), regions = op.dims(), op.dims(1)[0]
    (_, rows, samples_down), (_, columns, samples_across) = (sizes.dims_of(taps[0].offset) for taps in (down, across))

    def shaped(taps: list[Tap], dims: list[Size]) -> list[Tap]:
        return [Tap(portable.reshape(tap.offset, dims), portable.reshape(tap.weight, dims)) for tap in taps]

    axes = shaped(down, [regions, rows * samples_down, 1]), shaped(across, [regions, 1, columns * samples_across])
    first_rows = tf.reshape(checked_up_to(op, images, batch - 1), [-1, 1, 1]) * (height * width)
    combine, reduce = (tf.maximum, tf.reduce_max) if takes_maximum else (tf.add, tf.reduce_sum)
    x = functools.reduce(combine, _weighted_rows(op, _table(op), first_rows, axes))
    for dims in (
        [regions * rows, samples_down, columns * samples_across * channels],
        [regions * rows * columns, samples_across, channels],
    ):
        x = portable.reduce(op.target, reduce, portable.reshape(x, dims), [1])
    return _as_image(x, [regions, rows, columns, channels])


@lowers("RoiAlign")
def roi_align(op: Op) -> Any:
    """The maximum is taken over the weighted pixels themselves, as ONNX and onnxruntime define it."""
    height, width = op.dims()[2:]
    down = _region_taps(op, 1, op.attr("output_height", 1), height, width)
    across = _region_taps(op, 0, op.attr("output_width", 1), width, 1)
    return _pool_regions(op, op.input(2), down, across, op.attr("mode", "avg") == "max")


def _bin_pixels(op: Op, side: int, bins: int, length: Size, stride: Size) -> list[Tap]:
    """Return MaxRoiPool's pixels of [regions, bins, samples] along x (side 0) or y. An empty bin has no weight."""
    scaled = tf.cast(op.input(1), tf.float32) * op.attr("spatial_scale", 1.0)
    corners = integers.sign(scaled) * tf.floor(tf.abs(scaled) + 0.5)  # halves round away from 0
    start, end = (_column(op, corners, at) for at in (side + 1, side + 3))
    size = exact.quotient(tf.maximum(end - start + 1, 1), float(bins))
    numbers = to_float(portable.positions(bins, 1, 3))
    first, stop = (
        portable.clamp(edge + start, 0, to_float(length))
        for edge in (tf.floor(numbers * size), tf.math.ceil((numbers + 1) * size))
    )
    samples = to_float(portable.positions(_most_samples(stop - first), 2, 3))
    pixels = tf.maximum(tf.minimum(first + samples, stop - 1), 0)
    return [Tap(tf.cast(pixels, tf.int32) * stride, to_float(pixels >= first) * to_float(pixels < stop))]


@lowers("MaxRoiPool")
def max_roi_pool(op: Op) -> Any:
    (height, width), (rows, columns) = op.dims()[2:], op.attr("pooled_shape")
    down, across = _bin_pixels(op, 1, rows, height, width), _bin_pixels(op, 0, columns, width, 1)
    return _pool_regions(op, _column(op, op.input(1), 0), down, across, takes_maximum=True)


@lowers("DeformConv")
def deform_conv(op: Op) -> Any:
    """Sample what each tap of the kernel sees, and multiply those columns by the weights."""
    if op.rank() != 4:
        raise UnsupportedError("only images with two spatial axes are implemented")
    (batch, channels, *spatial), outputs, windows = op.dims(), op.dims(2)[2:], sliding_windows(op.context)
    groups, offset_groups = op.attr("group", 1), op.attr("offset_group", 1)
    places, kernel = sizes.product(outputs), [window.kernel for window in windows]
    taps = sizes.product(kernel)

    def by_place(index: int, last: int) -> tf.Tensor:
        moved = op.scope.tensor(op.value(index).transposed(to_channels_last(4)))
        return portable.reshape(moved, [batch, places, offset_groups * taps, last])

    place, axes = portable.positions(places, 1, 4), []
    for axis, (window, position) in enumerate(zip(windows, (place // outputs[1], place % outputs[1]), strict=True)):
        reach = np.tile(np.indices(kernel)[axis].ravel(), offset_groups).reshape(-1, 1) * window.dilation
        regular = to_float(position * window.stride - op.scope.dim(window.before)) + reach.astype(np.float32)
        coordinates = regular + tf.cast(portable.slice_axis(op.target, by_place(2, 2), 3, axis, 1), tf.float32)
        stride = sizes.product([*spatial[axis + 1 :], offset_groups])
        axes.append(_taps(coordinates, spatial[axis], stride, "linear", "zeros", True))
    own_group = np.arange(offset_groups, dtype=np.int32).repeat(taps).reshape(-1, 1)
    first_rows = portable.positions(batch, 0, 4) * sizes.product([*spatial, offset_groups]) + own_group
    seen = portable.total(list(_weighted_rows(op, _table(op, offset_groups), first_rows, axes)))
    seen = seen * tf.reshape(by_place(4, 1), [-1, 1]) if op.has(4) else seen
    seen = portable.reshape(seen, [batch * places, offset_groups, taps, channels // offset_groups])
    filters, depth = op.dims(1)[0], channels // groups * taps
    columns = portable.reshape(portable.transpose(op.target, seen, [0, 1, 3, 2]), [batch * places, groups, depth])
    weights = portable.reshape(op.input(1), [groups, filters // groups, depth])
    products = portable.matmul(op.target, portable.transpose(op.target, columns, [1, 0, 2]), weights, True, True)
    result = portable.reshape(portable.transpose(op.target, products, [1, 0, 2]), [batch * places, filters])
    return _as_image(result + op.input(3) if op.has(3) else result, [batch, *outputs, filters])
