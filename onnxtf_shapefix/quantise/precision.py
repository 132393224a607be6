"""Weights in fewer bits, and a way to recognise a weight whatever its name and axis order."""

from __future__ import annotations

from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.limits import WEIGHT_BYTES
from ..ir.model import Model, all_constants, is_float
from ..ir.operators import Trait, has
from ..ir.packed import PackedWeight
from ..ir.weights import release_pages

Storage = Literal["float32", "float16", "uint8"]
Fingerprint = tuple[int, int, int]
_FEWEST_ELEMENTS = 128
_FLOAT16_MAX = 65504.0
_FLOAT16_PRECISE = 2.0**-16  # from here up, float16's step is within 0.4% of a value
_UNUSED = 1e-20  # weight decay leaves such values in channels that nothing uses


def fingerprint(values: np.ndarray) -> Fingerprint:
    """Summarise the bits of an array's elements, whatever their order."""
    bits = values.ravel("K").view(f"u{values.itemsize}")
    return bits.size, int(np.add.reduce(bits, dtype=np.uint64)), int(np.bitwise_xor.reduce(bits))


def is_reducible(values: np.ndarray) -> bool:
    """Whether it is a matrix or a kernel that fewer bits can hold. Biases are small, and masks would overflow."""
    if not is_float(values.dtype) or sum(dim > 1 for dim in values.shape) < 2 or values.size < _FEWEST_ELEMENTS:
        return False
    return bool(-_FLOAT16_MAX <= values.min() and values.max() <= _FLOAT16_MAX)


def underflows_float16(values: np.ndarray) -> bool:
    """Whether a weight is too small for float16, or any row or column of a matrix is. Inputs may be large to match."""
    for axis in (0, 1) if values.ndim == 2 else (None,):
        peaks = np.maximum(values.max(axis), -values.min(axis))
        if np.any((peaks > _UNUSED) & (peaks < _FLOAT16_PRECISE)):
            return True
    return False


def reducible_weights(model: Model) -> frozenset[Fingerprint]:
    """Find the weights that writers may round: those that the validator can round alike in the original."""
    found = set()
    for constant in all_constants(model.graph):
        if is_reducible(constant.values) and not _may_be_folded_in_part(constant):
            found.add(fingerprint(constant.values.astype(np.float32, copy=False)))
            release_pages()
    return frozenset(found)


def _may_be_folded_in_part(constant: gs.Constant) -> bool:
    """TensorFlow's converter folds small constants and kernels into their neighbours, before they could be rounded.

    If it did that for only some of a weight's readers, no oracle could know for which.
    """
    if len(readers := _readers(constant)) < 2:
        return False
    convolved = [node.outputs[0] for node in readers if node.op in ("Conv", "ConvTranspose")]
    is_scaled = any(node.op in ("BatchNormalization", "Mul", "Div") for t in convolved for node in t.outputs)
    return is_scaled or 4 * constant.values.size < WEIGHT_BYTES


def _readers(tensor: gs.Tensor) -> list[gs.Node]:
    """List the nodes that read a tensor, looking through transposes and the like."""
    found, pending = [], list(tensor.outputs)
    while pending:
        if has(node := pending.pop(), Trait.REARRANGES):
            pending += node.outputs[0].outputs
        else:
            found.append(node)
    return found


def affine_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the step of TF.js's uint8 storage."""
    low, high = float(values.min()), float(values.max())
    return low, (high - low) / 255 or 1.0


def encode(values: np.ndarray, storage: Storage) -> np.ndarray:
    if storage != "uint8":
        return values.astype(storage, copy=False)
    low, step = affine_range(values)
    return np.rint((values.astype(np.float32, copy=False) - np.float32(low)) / np.float32(step)).astype(np.uint8)


def encode_by_channel(values: np.ndarray, channels: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 codes, in which 128 is zero, and a scale for each position along the axes of the `channels`."""
    values = values.astype(np.float32, copy=False)
    others = tuple(axis for axis in range(values.ndim) if axis not in channels)
    peaks = np.maximum(values.max(others, keepdims=True), -values.min(others, keepdims=True))
    scales = np.maximum(peaks / np.float32(127), np.float32(1e-30))
    codes = np.rint(values / scales)
    codes += 128
    return codes.astype(np.uint8), scales


def decode(stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    if stored.dtype != np.uint8:
        return stored.astype(original.dtype)
    low, step = affine_range(original)
    return (np.arange(256) * step + low).astype(original.dtype)[stored]


def contiguous(values: np.ndarray | PackedWeight) -> np.ndarray:
    """Return it in row order. A transposed matrix is copied in tiles, several times faster than by numpy."""
    values = np.asarray(values)
    if values.ndim != 2 or values.flags.c_contiguous:
        return np.asarray(values, order="C")
    result, tile = np.empty(values.shape, values.dtype), 256
    for row in range(0, values.shape[0], tile):
        for column in range(0, values.shape[1], tile):
            result[row : row + tile, column : column + tile] = values[row : row + tile, column : column + tile]
    return result
