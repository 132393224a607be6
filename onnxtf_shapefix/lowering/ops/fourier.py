"""Fourier transforms as matrix products: neither LiteRT nor TF.js has kernels for any length.

A short transform is one product with its basis. Any other is Bluestein's algorithm: a convolution,
done by transforms of a square length, each of which is two products (the four-step FFT).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ...analysis.shapes.rules.fourier import LONGEST_TRANSFORM, dft_axis, is_inverse_real
from .. import exact, portable, sizes
from ..integers import magnitude
from ..op import Op, UnsupportedError, lowers
from ..sizes import Size, dims_of
from ..target import Target

_LONGEST_DIRECT = 2048  # its basis takes 32 MB
_LONGEST_EXACT = 64  # of a length that is known only at run time
_RESIDUE = 2.0**-44


@dataclass(frozen=True)
class _Complex:
    real: tf.Tensor
    imaginary: tf.Tensor

    def times(self, other: _Complex, multiply: Any = tf.multiply) -> _Complex:
        return _Complex(
            multiply(self.real, other.real) - multiply(self.imaginary, other.imaginary),
            multiply(self.real, other.imaginary) + multiply(self.imaginary, other.real),
        )

    def map(self, function: Any) -> _Complex:
        return _Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)


def _roots_of_unity(steps: tf.Tensor, period: Size, sign: int, dtype: tf.DType) -> _Complex:
    """Compute exp(sign * 2 pi i * steps / period), for steps from 0 to the period."""

    def wave(quarters: int) -> tf.Tensor:
        # The angle is folded into a quarter turn in integers, so that zeros and symmetries are exact.
        folded = magnitude((4 * steps + (quarters + 3) * period) % (4 * period) - 2 * period) - period
        return tf.sin(tf.cast(folded, dtype) * (math.pi / 2 / tf.cast(period, dtype)))

    return _Complex(wave(1), wave(0) * sign)


def _index_products(rows: Size, columns: Size) -> tf.Tensor:
    return portable.positions(rows, 0, 2) * portable.positions(columns, 1, 2)


def _transform(op: Op, rows: tf.Tensor, length: Size, onesided: bool, sign: int) -> tf.Tensor:
    """Transform [rows, samples, 1 or 2] to [rows, bins, 2]. Samples that are missing from `length` count as zeros."""
    count, _, parts = dims_of(rows)
    if not isinstance(parts, int):
        raise UnsupportedError("whether its input is real or complex is known only at run time")
    bins = length // 2 + 1 if onesided else length
    if not isinstance(length, int):
        method = _by_length
    else:
        method = _direct if length <= _LONGEST_DIRECT else _bluestein
    return portable.reshape(method(op.target, rows, length, bins, sign), [count, bins, 2])


def _by_length(target: Target, rows: tf.Tensor, length: Any, bins: Any, sign: int) -> tf.Tensor:
    """Choose at run time. Bluestein's algorithm would leave noise in the bins of a short signal that are exactly 0."""
    count, samples, _ = dims_of(rows)
    head, first_bins = sizes.minimum(samples, _LONGEST_EXACT), sizes.minimum(bins, _LONGEST_EXACT)
    short = _direct(target, portable.slice_axis(target, rows, 1, 0, head), length, first_bins, sign)
    short = portable.pad(target, short, [(0, 0), (0, 2 * (bins - first_bins))], may_be_empty=True)
    long = portable.reshape(_bluestein(target, rows, length, bins, sign), [count, 2 * bins])
    is_long = tf.cast(tf.minimum(tf.maximum(length - _LONGEST_EXACT, 0), 1), rows.dtype)
    return long * is_long + short * (1 - is_long)


def _direct(target: Target, rows: tf.Tensor, length: Any, bins: Any, sign: int) -> tf.Tensor:
    count, samples, parts = dims_of(rows)
    roots = _roots_of_unity(_index_products(samples, bins) % length, length, sign, rows.dtype)
    from_parts = [tf.stack([roots.real, roots.imaginary], 2), tf.stack([-roots.imaginary, roots.real], 2)][:parts]
    basis = portable.reshape(tf.stack(from_parts, 1), [samples * parts, bins * 2])
    product = portable.matmul(target, portable.reshape(rows, [count, samples * parts]), basis)
    return product + _rounding_residue(rows) if isinstance(length, int) and length.bit_count() > 1 else product


def _rounding_residue(rows: tf.Tensor) -> tf.Tensor:
    """Return a term far below the rounding error of a bin, which shows only in one that would be exactly 0.

    Unless its length is a power of two, onnxruntime's transform leaves such a residue too. Vocoders count on it:
    they take the phase as atan(imaginary / real), and one NaN spreads over the whole waveform.
    """
    return tf.expand_dims(tf.reduce_sum(tf.abs(rows), [1, 2]), 1) * _RESIDUE


def _bluestein(target: Target, rows: tf.Tensor, length: Size, bins: Size, sign: int) -> tf.Tensor:
    """Compute X[k] = w[k] * sum(x[n] * w[n] / w[k - n]), where the chirp w[n] is exp(sign * pi i * n * n / length)."""
    (count, samples, parts), dtype = dims_of(rows), rows.dtype
    if isinstance(length, int):
        side = math.isqrt(2 * length) + 1
    else:
        side = tf.cast(tf.sqrt(tf.cast(2 * length, tf.float32)), tf.int32) + 2
    area = side * side
    # Element [a, b] of a square is number a + side * b of its sequence. `_four_step` keeps that order.
    numbers = portable.positions(side, 0, 2) + portable.positions(side, 1, 2) * side
    chirp = _chirp(tf.minimum(numbers, area - numbers), length, sign, dtype)
    basis = _roots_of_unity(_index_products(side, side) % side, side, 1, dtype)
    twiddles = _roots_of_unity(_index_products(side, side), area, 1, dtype)

    def square_of(part: int) -> tf.Tensor:
        values = portable.reshape(portable.slice_axis(target, rows, 2, part, 1), [count, samples])
        values = portable.pad(target, values, [(0, 0), (0, area - samples)], may_be_empty=True)
        return portable.transpose(target, portable.reshape(values, [count, side, side]), [0, 2, 1])

    def first_bins(square: tf.Tensor) -> tf.Tensor:
        values = portable.reshape(portable.transpose(target, square, [0, 2, 1]), [count, area])
        return portable.slice_axis(target, values, 1, 0, bins)

    real = square_of(0)
    signal = chirp.map(lambda factor: real * factor) if parts == 1 else _Complex(real, square_of(1)).times(chirp)
    kernel = chirp.conjugate().map(lambda values: tf.expand_dims(values / tf.cast(area, dtype), 0))
    spectrum = _four_step(target, signal, basis, twiddles).times(_four_step(target, kernel, basis, twiddles))
    result = _four_step(target, spectrum.conjugate(), basis, twiddles).conjugate().times(chirp).map(first_bins)
    imaginary = result.imaginary
    if parts == 1:  # noise would flip the phase of a bin that is real: the first and, if exact, the middle one
        middle_or_end = tf.where(_is_power_of_two(length), sizes.maximum(length // 2, 1), length)
        imaginary *= tf.cast(tf.minimum(tf.range(bins) % middle_or_end, 1), dtype)
    return portable.concat([tf.expand_dims(result.real, 2), tf.expand_dims(imaginary, 2)], 2)


def _is_power_of_two(length: Size) -> tf.Tensor:
    return tf.equal(LONGEST_TRANSFORM % length, 0)


def _chirp(numbers: tf.Tensor, length: Size, sign: int, dtype: tf.DType) -> _Complex:
    """Compute the chirp with onnxruntime's phases, which the original model's answers rest on.

    They are exact if the length is a power of two. Otherwise they are rounded as floats, which moves the spectrum by
    0.1% at 16,000 points, and in proportion beyond.
    """
    # The square may wrap around, but by a multiple of a period that is a power of two.
    exact_chirp = _roots_of_unity(numbers * numbers % (2 * length), 2 * length, sign, dtype)
    n = tf.cast(numbers, dtype)
    phases = exact.quotient(exact.opaque(sign * math.pi, n) * n * n, tf.cast(length, dtype))
    is_exact = _is_power_of_two(length)
    return _Complex(
        tf.where(is_exact, exact_chirp.real, tf.cos(phases)), tf.where(is_exact, exact_chirp.imaginary, tf.sin(phases))
    )


def _four_step(target: Target, squares: _Complex, basis: _Complex, twiddles: _Complex) -> _Complex:
    """Transform [rows, side, side]: along one axis, and after the twiddle factors along the other."""
    count, side, _ = dims_of(squares.real)

    def along_last_axis(x: _Complex) -> _Complex:
        flat = x.map(lambda values: portable.reshape(values, [count * side, side]))
        product = flat.times(basis, lambda a, b: portable.matmul(target, a, b))
        return product.map(lambda values: portable.reshape(values, [count, side, side]))

    half_done = along_last_axis(squares).times(twiddles)
    return along_last_axis(half_done.map(lambda values: portable.transpose(target, values, [0, 2, 1])))


def _inverse_real(op: Op, rows: tf.Tensor, length: Size) -> tf.Tensor:
    """Complete the spectrum with the conjugate of each bin, and keep the real part of its transform."""
    half = portable.pad(op.target, rows, [(0, 0), (0, length // 2 + 1 - dims_of(rows)[1]), (0, 0)], may_be_empty=True)
    numbers = tf.range(length)
    signs = tf.stack([tf.ones_like(numbers), 1 - 2 * tf.cast(2 * numbers > length, tf.int32)], 1)
    whole = portable.gather(op.target, half, tf.minimum(numbers, length - numbers), 1) * tf.cast(signs, rows.dtype)
    signal = _transform(op, portable.reshape(whole, [dims_of(rows)[0], length, 2]), length, False, 1)
    return portable.slice_axis(op.target, signal, 2, 0, 1)


@lowers("DFT")
def dft(op: Op) -> Any:
    rank, axis, inverse = op.rank(), dft_axis(op.context), op.attr("inverse", 0)
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    *outer, samples, parts = (op.dims()[other] for other in order)
    gives_reals = is_inverse_real(op.context)
    length = op.ints(1)[0] if op.has(1) else 2 * (samples - 1) if gives_reals else samples
    rows = portable.reshape(op.scope.tensor(op.value().transposed(order)), [sizes.product(outer), samples, parts])
    if op.has(1):
        rows = portable.slice_axis(
            op.target, rows, 1, 0, sizes.minimum(samples, length // 2 + 1 if gives_reals else length)
        )
    if gives_reals:
        result = _inverse_real(op, rows, length)
    else:
        result = _transform(op, rows, length, op.attr("onesided", 0), 1 if inverse else -1)
    if inverse:
        result /= tf.cast(length, result.dtype)
    result = portable.reshape(result, [*outer, *dims_of(result)[1:]])
    return portable.transpose(op.target, result, [order.index(place) for place in range(rank)])


@lowers("STFT")
def stft(op: Op) -> Any:
    (batch, samples, *parts), step = op.dims(), op.ints(1)[0]
    length = op.ints(3)[0] if op.has(3) else op.dims(2)[0]
    count = (samples - length) // step + 1
    places = tf.reshape(portable.positions(count, 0, 2) * step + portable.positions(length, 1, 2), [-1])
    frames = portable.gather(op.target, op.input(), places, 1)
    frames = portable.reshape(frames, [batch * count, length, *(parts or [1])])
    frames = frames * tf.reshape(op.input(2), [-1, 1]) if op.has(2) else frames
    result = _transform(op, frames, length, op.attr("onesided", 1), -1)
    return portable.reshape(result, [batch, count, *dims_of(result)[1:]])
