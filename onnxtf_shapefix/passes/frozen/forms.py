"""Recognise constants that can be rebuilt at any size: fills, ranges, and triangular or banded masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Ramp:
    """start + sum(step * position), where start and the steps may vary along the other axes."""

    start: np.ndarray
    steps: dict[int, np.ndarray]


@dataclass(frozen=True)
class Band:
    """`inside` where low <= column - row <= high; a side that is None is open."""

    low: int | None
    high: int | None
    inside: np.ndarray
    outside: np.ndarray


def is_uniform(values: np.ndarray, axis: int) -> bool:
    first = values.take([0], axis)
    # The second row settles it for a weight, without reading the rest.
    return bool(np.array_equal(first, values.take([min(1, values.shape[axis] - 1)], axis)) and (values == first).all())


def as_ramp(values: np.ndarray, axes: Sequence[int]) -> Ramp | None:
    if values.dtype.kind not in "if" or any(values.shape[axis] < 3 for axis in axes):
        return None

    def corner(moved: int | None = None) -> np.ndarray:
        return values[
            tuple(slice(int(a == moved), int(a == moved) + 1) if a in axes else slice(None) for a in range(values.ndim))
        ]

    with np.errstate(all="ignore"):
        ramp = Ramp(corner(), {axis: corner(axis) - corner() for axis in axes})
        if not all(
            np.array_equal(values.take([2], axis)[tuple(map(slice, corner().shape))], ramp.start + 2 * step)
            for axis, step in ramp.steps.items()
        ):
            return None
        grids = np.indices(values.shape, values.dtype, sparse=True)
        rebuilt = ramp.start + sum(step * grids[axis] for axis, step in ramp.steps.items())
    return ramp if np.array_equal(rebuilt, values) else None


def as_band(values: np.ndarray, axes: Sequence[int]) -> Band | None:
    if len(axes) != 2 or not all(is_uniform(values, axis) for axis in range(values.ndim) if axis not in axes):
        return None
    matrix = values[tuple(slice(None) if axis in axes else 0 for axis in range(values.ndim))]
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])  # from the lower left corner to the upper right
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1])
    rows, columns = matrix.shape
    if not 1 <= len(changes) <= 2 or (len(changes) == 2 and diagonals[0] != diagonals[-1]):
        return None
    if not np.array_equal(diagonals[np.arange(columns) - np.arange(rows)[:, None] + rows - 1], matrix):
        return None
    edges = [int(change) - (rows - 1) for change in changes]
    if len(edges) == 1:
        return Band(None, edges[0], np.asarray(diagonals[0]), np.asarray(diagonals[-1]))
    return Band(edges[0] + 1, edges[1], np.asarray(diagonals[changes[1]]), np.asarray(diagonals[0]))


def is_generated(values: np.ndarray, axis: int) -> bool:
    """Whether an axis looks made from a size, not learnt."""
    if is_uniform(values, axis) or as_ramp(values, [axis]):
        return True
    return (
        values.ndim > 1 and axis >= values.ndim - 2 and as_band(values, [values.ndim - 2, values.ndim - 1]) is not None
    )
