"""Stand a few thousand numbers in for a large tensor.

An output becomes a sample of its values and a summary of each of its slices: of each row, position, head and channel.
An input becomes draws from a small pool of values.

Stored files depend on every number and random draw here. RandomState is the generator whose stream numpy never changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..magnitudes import MASK_LIKE

_LEAST_SAMPLE, _MOST_SAMPLE, _ONE_IN = 32, 1024, 1024
_MOST_GROUPS = 2048  # along one axis. On a longer one, neighbouring slices share a summary
_PROJECTIONS = 2
_STAND_IN = 4  # what a masked or infinite value counts as, in the output's typical magnitudes


def sample_of(values: np.ndarray) -> np.ndarray:
    count = min(max(values.size // _ONE_IN, _LEAST_SAMPLE), _MOST_SAMPLE)
    return values.reshape(-1)[np.sort(np.random.RandomState(0).randint(0, values.size, count, np.int64))]


def summary_of(values: np.ndarray, scale: float) -> np.ndarray:
    """A row for each slice along each axis: two random projections of its values, and the largest of them.

    A projection has unit length, so it moves by about the RMS change in its slice, and the tolerance for one value
    suits it. Integers get exact weighted sums instead.
    """
    if values.dtype.kind != "f":
        return _exact_summary(values.astype(np.int64))
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if not (-MASK_LIKE < values.min() and values.max() < MASK_LIKE):  # one such value would drown its slice
        stand_in = _STAND_IN * (scale or 1) * np.nan_to_num(np.sign(values), nan=2)
        values = np.where(np.abs(values) < MASK_LIKE, values, stand_in).astype(values.dtype)
    random = np.random.RandomState(1)
    projections = [[random.standard_normal(size) for size in values.shape] for _ in range(_PROJECTIONS)]
    rows = []
    for axis, starts in _groups(values.shape).items():
        columns = [_projected(values, weights, axis, starts) for weights in projections]
        columns.append(np.maximum.reduceat(values.max(_other_axes(values, axis)), starts))
        rows.append(np.stack(columns, axis=1))
    return np.concatenate(rows).astype(values.dtype)


def _projected(values: np.ndarray, weights: Sequence[np.ndarray], axis: int, starts: np.ndarray) -> np.ndarray:
    """Contract every other axis with its weights, and then each group of slices along this one."""
    for other in range(values.ndim - 1, axis, -1):
        values = values @ _unit(weights[other], values.dtype)
    for other in range(axis):
        values = np.tensordot(_unit(weights[other], values.dtype), values, 1)
    own = weights[axis]
    return np.add.reduceat(values * own, starts) / np.sqrt(np.add.reduceat(own * own, starts))


def _unit(vector: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (vector / np.linalg.norm(vector)).astype(dtype)


def _exact_summary(values: np.ndarray) -> np.ndarray:
    odd_weights = 2 * np.random.RandomState(1).randint(0, 1 << 15, values.shape, np.int64) + 1
    weighted = values * odd_weights  # an overflow wraps, the same way every time
    groups = _groups(values.shape).items()
    return np.concatenate([np.add.reduceat(weighted.sum(_other_axes(values, a)), starts) for a, starts in groups])[
        :, None
    ]


def _other_axes(values: np.ndarray, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(values.ndim) if other != axis)


def _groups(shape: Sequence[int]) -> dict[int, np.ndarray]:
    """For each axis longer than 1: the first index of each group of slices."""
    return {axis: np.arange(0, size, math.ceil(size / _MOST_GROUPS)) for axis, size in enumerate(shape) if size > 1}


def stored_count(shape: Sequence[int]) -> int:
    """At most how many numbers the sample and the summary of a tensor hold."""
    sample = min(max(math.prod(shape) // _ONE_IN, _LEAST_SAMPLE), _MOST_SAMPLE)
    return sample + (_PROJECTIONS + 1) * sum(map(len, _groups(shape).values()))


def changed_slices(shape: Sequence[int], is_changed: np.ndarray) -> dict[int, tuple[int, int]]:
    """From a flag for each row of a summary to the first and the last index that changed along each axis."""
    found, offset = {}, 0
    for axis, starts in _groups(shape).items():
        changed = np.flatnonzero(is_changed[offset : offset + len(starts)])
        if changed.size:
            found[axis] = int(starts[changed[0]]), int(np.append(starts, shape[axis])[changed[-1] + 1] - 1)
        offset += len(starts)
    return found


def drawn_from(pool: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """An input of this shape, with values drawn from the pool."""
    random = np.random.RandomState([pool.size, *shape])
    return pool[random.randint(0, pool.size, tuple(shape), np.uint16)]
