"""A weight as signed integers with positive scales, one for each row or each block of a row.

That is all that integer kernels take. From floats, the scales are searched for. A packed weight keeps its integers:

    (code - zero_point) * scale  =  (code - centre) * scale      +  (centre - zero_point) * scale       scale > 0
                                 =  (centre - 1 - code) * |scale|  +  (zero_point - centre + 1) * |scale|   scale < 0

The second term is the same throughout a block. It is that block's offset, which the graph adds by itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..ir.packed import PackedWeight

INT4_BLOCK = 32
# A scale is this close to the one that fits its codes best. The validator holds stored weights to it.
SCALE_SLACK = 2.0**-8
SMALLEST_SCALE = 2.0**-24  # float16's
_CHUNK = 1 << 16  # elements that stay in the processor's cache through a search
# The 4-bit codes that a block's largest magnitude is tried at. Past the last code, it is clipped.
_TRIED_PEAKS = (6.5, 7.0, 7.5, 8.0, 8.5)
_MOST_REFINEMENTS = 200
_FEWEST_NARROW_OFFSETS = 8  # in a row. Fewer are read sooner as floats than their scale is applied
# In steps of the weight's codes. XNNPACK's own rounding of a block's scale, to a bfloat16, moves a weight about as far.
_LARGEST_OFFSET_ERROR = 0.01


@dataclass(frozen=True, eq=False)
class IntegerWeight:
    bits: int
    block: int
    scales: np.ndarray  # float32 [rows, blocks]; in 4 bits, they are stored as float16
    read_codes: Callable[[], np.ndarray]  # int8 [rows, columns]
    read_floats: Callable[[], np.ndarray]  # what the codes and scales stand for
    offsets: np.ndarray | None = None  # [rows, blocks]
    error: float = 0.0  # the root mean square of the rounding, as a fraction of the weight's

    @property
    def size(self) -> int:
        return self.scales.size * self.block

    def dequantise(self) -> np.ndarray:
        """Return the matrix that the kernels multiply by."""
        blocks = self.read_codes().reshape(*self.scales.shape, self.block) * self.scales[..., None]
        if self.offsets is not None:
            blocks += self.offsets[..., None]
        return np.asarray(blocks.reshape(len(blocks), -1))


def code_range(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def from_floats(read_floats: Callable[[], np.ndarray], bits: int) -> IntegerWeight:
    """Round a matrix. It is read again whenever its floats are needed, so that they need not be held."""
    matrix = read_floats()
    block = INT4_BLOCK if bits == 4 else matrix.shape[1]
    codes, scales = np.empty(matrix.shape, np.int8), []
    error = energy = 0.0
    start = 0
    for groups in _groups(matrix, block):
        own_scales, own_codes = _search(groups, bits)
        scales.append(own_scales)
        codes.reshape(-1, block)[start : start + len(groups)] = own_codes
        start += len(groups)
        own_codes *= own_scales
        own_codes -= groups
        error += float(_dot(own_codes, own_codes).sum())
        energy += float(_dot(groups, groups).sum())
    by_row = np.concatenate(scales).reshape(len(matrix), -1)
    return IntegerWeight(bits, block, by_row, lambda: codes, read_floats, error=math.sqrt(error / (energy or 1)))


def _groups(matrix: np.ndarray, block: int) -> Iterator[np.ndarray]:
    """Yield a few rows at a time, with each block as a row."""
    step = max(_CHUNK // matrix.shape[1], 1)
    for start in range(0, len(matrix), step):
        yield np.ascontiguousarray(matrix[start : start + step], np.float32).reshape(-1, block)


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)[:, None]


def _nearest(groups: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    low, high = code_range(bits)
    codes = np.rint(groups / scales)
    return np.clip(codes, -high if bits == 8 else low, high, out=codes)  # LiteRT's specification leaves out -128


def best_scales(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Fit a scale to each row's codes by least squares. It is zero where every code is."""
    return np.asarray(_dot(groups, codes) / np.maximum(_dot(codes, codes), 1))


def _search(groups: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a scale for each row, and the codes as floats. From a first guess, they are fitted by turns."""
    peaks = np.abs(groups).max(1, keepdims=True)
    scales = _storable(_best_clipping(groups, peaks) if bits == 4 else peaks / np.float32(127), bits)
    codes, unsettled = _nearest(groups, scales, bits), np.arange(len(groups))
    fitted = best_scales(groups, codes)
    for _ in range(_MOST_REFINEMENTS):
        old, new = scales[unsettled], _storable(fitted, bits)
        moved = (np.abs(new - old) > (0 if bits == 4 else SCALE_SLACK * old))[:, 0]
        if not len(unsettled := unsettled[moved]):
            break
        part = groups[unsettled]
        scales[unsettled] = new[moved]
        codes[unsettled] = own = _nearest(part, new[moved], bits)
        fitted = best_scales(part, own)
    return scales, codes


def _best_clipping(groups: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """Try a few 4-bit scales for each row, and return the one that leaves the least error."""
    scales, explained = np.zeros_like(peaks), np.full_like(peaks, -1)
    for peak in _TRIED_PEAKS:
        codes = _nearest(groups, _storable(peaks / np.float32(peak), 4), 4)
        fitted = best_scales(groups, codes)
        gain = fitted * _dot(groups, codes)
        scales = np.where(gain > explained, fitted, scales)
        explained = np.maximum(gain, explained)
    return scales


def _storable(scales: np.ndarray, bits: int) -> np.ndarray:
    """Round scales to what is stored. A block's must be a float16 for the file, and a bfloat16 for XNNPACK."""
    if bits == 8:
        return np.maximum(scales, np.float32(1e-30))
    rounded = (scales.astype(np.float32).view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)
    return np.maximum(rounded.view(np.float32), np.float32(SMALLEST_SCALE)).astype(np.float16).astype(np.float32)


def from_grid(matrix: np.ndarray) -> IntegerWeight | None:
    """Return the int8 weight that these floats were made from, if there is one."""
    ordered = np.sort(np.abs(matrix), 1)
    gaps, peaks = np.diff(ordered, axis=1, prepend=np.float32(0)), ordered[:, -1:]
    steps = np.where(gaps > peaks / 256, gaps, np.inf).min(1, keepdims=True)
    # A short row may have no two values one step apart, but then the whole tensor may have one step.
    for guess in (steps, np.full_like(steps, steps.min())):
        codes = np.rint(matrix / guess)
        scales = np.maximum(best_scales(matrix, codes), np.float32(1e-30))
        if -128 <= codes.min() and codes.max() <= 127 and (np.abs(codes * scales - matrix) <= 1e-5 * peaks).all():
            return IntegerWeight(8, matrix.shape[1], scales, partial(codes.astype, np.int8), lambda: matrix)
    return None


def kept_block(weight: PackedWeight, bits: int) -> int | None:
    """Return the size of block in which `bits` bits can hold this weight's own integers, if there is one."""
    if weight.is_transposed or weight.bits > bits or weight.code_book is not None:
        return None
    whole_rows = weight.block >= weight.columns
    if bits == 8:
        return weight.columns if whole_rows else None
    block = weight.columns if whole_rows else math.gcd(weight.block, weight.columns)
    magnitudes = np.abs(weight.scales[weight.scales != 0])
    return block if block % INT4_BLOCK == 0 and magnitudes.max(initial=0) < np.finfo(np.float16).max else None


def from_packed(weight: PackedWeight, bits: int, block: int) -> IntegerWeight:
    low, high = code_range(bits)
    own_blocks = np.arange(0, weight.columns, block) // weight.block
    signed, zero_points = (
        np.broadcast_to(part, weight.scales.shape)[:, own_blocks].astype(np.float32)
        for part in (weight.scales, weight.zero_points)
    )
    exact, signs = np.abs(signed), np.sign(signed).astype(np.int16)

    def own_codes() -> np.ndarray:
        return np.asarray(weight.read_codes()).astype(np.int16).reshape(weight.rows, -1, block)

    # Each block is moved as little as will bring it into range: not at all, if it can be.
    codes = own_codes() * signs[..., None]
    wanted = zero_points * signs
    shifts = np.clip(np.rint(wanted), codes.max(2) - high, codes.min(2) - low).astype(np.int16)
    offsets = (shifts - wanted) * exact
    del codes

    def read_codes() -> np.ndarray:
        return (own_codes() * signs[..., None] - shifts[..., None]).astype(np.int8).reshape(weight.rows, -1)

    def read_floats() -> np.ndarray:
        return (read_codes().reshape(weight.rows, -1, block) * exact[..., None]).reshape(weight.rows, -1)

    scales = np.maximum(exact, SMALLEST_SCALE).astype(np.float16) if bits == 4 else np.maximum(exact, 1e-30)
    needed = offsets if offsets.any() else None
    return IntegerWeight(bits, block, scales.astype(np.float32), read_codes, read_floats, needed)


def offsets_in_8_bits(weight: IntegerWeight) -> IntegerWeight | None:
    """Round the offsets of a weight in blocks, if that hardly moves it. As floats they take a fifth of its size.

    It does for those of negative scales, which are one step. Those of zero points are up to eight.
    """
    offsets = weight.offsets
    if offsets is None or offsets.shape[1] < _FEWEST_NARROW_OFFSETS:
        return None
    narrow = from_floats(lambda: offsets, 8)
    moved = np.linalg.norm(narrow.dequantise() - offsets)
    return narrow if moved <= _LARGEST_OFFSET_ERROR * np.linalg.norm(weight.scales) else None
