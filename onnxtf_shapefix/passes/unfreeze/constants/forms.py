"""Recognise the plain forms of a constant: fills, ranges, runs, repeats, and triangular or banded masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A table is learnt if this fraction of its columns change direction this often. Fewer rows than these cannot show it.
_JAGGED_FRACTION, _JAGGED_TURNS, _FEWEST_ROWS = 0.5, 3, 8
_FEW_VALUES = 4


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


def rounding_of(dtype: np.dtype) -> float:
    """How far a formula's result may be from the exact one, as a fraction of its largest value."""
    if dtype.kind != "f":
        return 0.0
    # A float64 constant was often computed in float32.
    return 8 * float(np.finfo(np.float32).eps) if dtype.itemsize >= 4 else float(np.finfo(dtype).eps)


def as_ramp(values: np.ndarray, axes: Sequence[int]) -> Ramp | None:
    if values.dtype.kind not in "if" or any(values.shape[axis] < 3 for axis in axes):
        return None
    exact = np.float64 if values.dtype.kind == "f" else values.dtype.type

    def row(axis: int, position: int) -> np.ndarray:
        corner = tuple(slice(1) if other in axes else slice(None) for other in range(values.ndim))
        return values.take([position], axis)[corner].astype(exact)

    with np.errstate(all="ignore"):
        start, steps, largest = row(axes[0], 0), {}, np.abs(row(axes[0], 0))
        for axis in axes:
            rise, count = row(axis, -1) - start, values.shape[axis] - 1
            steps[axis] = rise / count if values.dtype.kind == "f" else rise // count
            largest = np.maximum(largest, np.abs(rise))
        slack = largest * rounding_of(values.dtype)
        # The second row settles it for a weight, without reading the rest.
        if not all((np.abs(start + step - row(axis, 1)) <= slack).all() for axis, step in steps.items()):
            return None
        grids = np.indices(values.shape, sparse=True)
        rebuilt = start + sum(step * grids[axis] for axis, step in steps.items())
        fits = np.isfinite(slack).all() and (np.abs(rebuilt - values) <= slack).all()
    return Ramp(start, steps) if fits else None


def rows_of(values: np.ndarray, axis: int) -> np.ndarray:
    """A matrix with a row for each position."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def run_starts(values: np.ndarray, axis: int) -> list[int] | None:
    """Where the values change, if they do so only once or twice: a mask of the first half, or of the last position."""
    rows = rows_of(values, axis)
    starts = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
    return starts.tolist() if len(starts) <= min(2, len(rows) - 2) else None


def period_of(values: np.ndarray, axis: int) -> int | None:
    rows = rows_of(values, axis)
    candidates = np.flatnonzero((rows[1 : len(rows) // 2 + 1] == rows[0]).all(axis=1)) + 1
    return next((int(period) for period in candidates if np.array_equal(rows[period:], rows[:-period])), None)


def as_profile(values: np.ndarray) -> np.ndarray | None:
    """If the last two axes hold a function of column - row: its values, from lower left to upper right."""
    profile = np.concatenate([values[..., :0:-1, 0], values[..., 0, :]], axis=-1)
    below, above = values[..., 1:, 1:], values[..., :-1, :-1]
    return profile if np.array_equal(below, above) else None


def looks_learnt(values: np.ndarray, axis: int) -> bool:
    """Whether the values are noisy, as training leaves them. A formula's are smooth, symmetric or few."""
    rows = rows_of(values, axis)
    if values.dtype.kind != "f" or len(rows) < _FEWEST_ROWS:
        return values.dtype.kind == "f" and rows.shape[1] > 1
    mirrored = (np.allclose(np.abs(part), np.abs(part[::-1]), atol=1e-5) for part in (rows, rows[1:]))
    return not any(mirrored) and is_jagged(values, axis)


def is_jagged(values: np.ndarray, axis: int) -> bool:
    rows = rows_of(values, axis)
    with np.errstate(all="ignore"):
        rises = np.sign(np.diff(rows.astype(np.float64), axis=0))
    turns = (rises[1:] * rises[:-1] < 0).sum(axis=0)
    is_varied = len(np.unique(rows[:, turns.argmax()])) > _FEW_VALUES
    return bool(is_varied and (turns >= _JAGGED_TURNS).mean() >= _JAGGED_FRACTION)


def as_band(values: np.ndarray, axes: Sequence[int]) -> Band | None:
    if len(axes) != 2 or not all(is_uniform(values, axis) for axis in range(values.ndim) if axis not in axes):
        return None
    matrix = values[tuple(slice(None) if axis in axes else 0 for axis in range(values.ndim))]
    if (diagonals := as_profile(matrix)) is None:
        return None
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1])
    if not 1 <= len(changes) <= 2 or (len(changes) == 2 and diagonals[0] != diagonals[-1]):
        return None
    edges = [int(change) - (len(matrix) - 1) for change in changes]
    if len(edges) == 1:
        return Band(None, edges[0], np.asarray(diagonals[0]), np.asarray(diagonals[-1]))
    return Band(edges[0] + 1, edges[1], np.asarray(diagonals[changes[1]]), np.asarray(diagonals[0]))


def is_generated(values: np.ndarray, axis: int) -> bool:
    """Whether an axis looks made from a size, not learnt."""
    if is_uniform(values, axis) or as_ramp(values, [axis]):
        return True
    if values.ndim < 2 or axis < values.ndim - 2 or min(values.shape[-2:]) < 2:
        return False
    has_equal_diagonal = np.array_equal(values[..., 0, 0], values[..., 1, 1])  # a weight is ruled out unread
    return has_equal_diagonal and as_band(values, [values.ndim - 2, values.ndim - 1]) is not None
