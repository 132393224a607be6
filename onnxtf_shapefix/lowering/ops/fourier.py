"""Fourier transforms as matrix products: neither LiteRT nor TF.js has kernels for any length."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from ...analysis.shapes.rules.fourier import dft_axis
from .. import portable, sizes
from ..integers import magnitude
from ..op import Op, UnsupportedError, lowers
from ..sizes import Size, dims_of

# The basis has a square of this many elements, and products of its indices must fit 32 bits.
_LONGEST = 8192
_RESIDUE = 2.0**-44


def _transform(op: Op, rows: tf.Tensor, length: Size, onesided: bool, sign: int) -> tf.Tensor:
    """From [rows, samples, 1 or 2] to [rows, bins, 2]. Samples that are missing from `length` count as zeros."""
    if isinstance(length, int) and length > _LONGEST:
        raise UnsupportedError(f"a transform is a matrix product here, of at most {_LONGEST} points")
    count, samples, parts = dims_of(rows)
    if not isinstance(parts, int):
        raise UnsupportedError("whether its input is real or complex is known only at run time")
    length = length if isinstance(length, int) else length + portable.zero_or_fail(tf.maximum(length - _LONGEST, 0))
    bins = length // 2 + 1 if onesided else length
    turns = portable.positions(samples, 0, 2) * portable.positions(bins, 1, 2) % length

    def wave(quarters: int) -> tf.Tensor:
        """Folded into a quarter turn in integers, so that zeros and symmetries are exact."""
        folded = magnitude((4 * turns + (quarters + 3) * length) % (4 * length) - 2 * length) - length
        return tf.sin(tf.cast(folded, rows.dtype) * (math.pi / 2 / tf.cast(length, rows.dtype)))

    cosines, sines = wave(1), wave(0) * sign
    from_parts = [tf.stack([cosines, sines], 2), tf.stack([-sines, cosines], 2)][:parts]
    basis = portable.reshape(tf.stack(from_parts, 1), [samples * parts, bins * 2])
    product = portable.matmul(op.target, portable.reshape(rows, [count, samples * parts]), basis)
    if isinstance(length, int) and length.bit_count() > 1:
        product += _rounding_residue(rows)
    return portable.reshape(product, [count, bins, 2])


def _rounding_residue(rows: tf.Tensor) -> tf.Tensor:
    """Far below the rounding error of a bin, so it shows only in one that would be exactly 0.

    Unless its length is a power of two, onnxruntime's transform leaves such a residue too. Vocoders count on it:
    they take the phase as atan(imaginary / real), and one NaN spreads over the whole waveform.
    """
    return tf.expand_dims(tf.reduce_sum(tf.abs(rows), [1, 2]), 1) * _RESIDUE


@lowers("DFT")
def dft(op: Op) -> Any:
    rank, inverse = op.rank(), op.attr("inverse", 0)
    if inverse and op.attr("onesided"):
        raise UnsupportedError("an inverse transform of half a spectrum is not supported")
    axis = dft_axis(op.context)
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    *outer, samples, parts = (op.dims()[other] for other in order)
    length = op.ints(1)[0] if op.has(1) else samples
    rows = portable.reshape(op.scope.tensor(op.value().transposed(order)), [sizes.product(outer), samples, parts])
    rows = portable.slice_axis(op.target, rows, 1, 0, sizes.minimum(samples, length)) if op.has(1) else rows
    result = _transform(op, rows, length, op.attr("onesided", 0), 1 if inverse else -1)
    result = portable.reshape(
        result / tf.cast(length, result.dtype) if inverse else result, [*outer, *dims_of(result)[1:]]
    )
    return portable.transpose(op.target, result, [order.index(place) for place in range(rank)])


@lowers("STFT")
def stft(op: Op) -> Any:
    (batch, samples, *parts), step = op.dims(), op.ints(1)[0]
    length, parts = op.ints(3)[0] if op.has(3) else op.dims(2)[0], parts or [1]
    count = (samples - length) // step + 1
    places = tf.reshape(portable.positions(count, 0, 2) * step + portable.positions(length, 1, 2), [-1])
    frames = portable.reshape(portable.gather(op.target, op.input(), places, 1), [batch * count, length, *parts])
    frames = frames * tf.reshape(op.input(2), [-1, 1]) if op.has(2) else frames
    result = _transform(op, frames, length, op.attr("onesided", 1), -1)
    return portable.reshape(result, [batch, count, *dims_of(result)[1:]])
