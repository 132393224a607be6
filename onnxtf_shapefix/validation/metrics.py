"""Judge one output against the oracle's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..results import OutputCheck
from .magnitudes import MASK_LIKE, SMALLEST_FRACTION, lowest_magnitude, own_magnitudes
from .magnitudes import typical_magnitude as typical_magnitude

_CHUNK = 1 << 18
_COARSE_LIMIT = 0.25
_MOST_JUDGED_BY_VALUE = 1 << 25


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |actual - expected| <= atol + rtol * |expected|.

    Unless given, atol is `atol_fraction` of the output's typical magnitude, since rounding errors
    follow the size of the terms that were summed, not of the one result.
    """

    rtol: float = 1e-3
    atol_fraction: float = 1.5e-4
    atol: float | None = None
    rms: float | None = None  # a limit on the relative error of the output as a whole

    @property
    def is_coarse(self) -> bool:
        return self.atol_fraction == np.inf


FLOAT32 = Tolerance()
# onnxruntime rounds some intermediate results of a float16 model, and our artifacts none.
FLOAT16 = Tolerance(rtol=1e-2, atol_fraction=2e-2, rms=5e-3)
# With quantised activations, one flipped rounding moves all that follows; only gross errors show end to end.
COARSE = Tolerance(rtol=0, atol_fraction=np.inf, rms=_COARSE_LIMIT)


@dataclass(frozen=True)
class Allowance:
    """What is known of the noise in one output's values. With it, small values get an atol of their own."""

    lowest: float  # the magnitude of its small values over all probes
    atol: float = 0.0  # the least atol, from the measured noise
    small_atol: float = 0.0  # the same for small values
    ties: np.ndarray | None = None  # how far each value may move because a tie went the other way


def compare(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: Tolerance,
    scale: float = 0.0,
    undefined: np.ndarray | None = None,
    allowance: Allowance | None = None,
) -> OutputCheck:
    """Compare one output by shape, dtype and value.

    `scale` is the output's typical magnitude over all probes, as one probe's few values may be small by chance.
    """
    check = compare_kinds(name, actual, expected)
    if check.problem:
        return check
    if undefined is not None:
        check.undefined_positions = int(undefined.sum())
        if expected.dtype.kind == "f" and (np.isfinite(expected) & ~np.isfinite(actual) & undefined).any():
            check.mismatch, check.problem = "not finite", "NaN or Inf at a masked position where the original is finite"
            return check
        actual, expected = (np.where(undefined, np.zeros([], part.dtype), part) for part in (actual, expected))
    if allowance and allowance.ties is not None:
        tied = (actual != expected) & (distance(actual, expected) <= allowance.ties)
        check.ties, actual = int(tied.sum()), np.where(tied, expected, actual)
    if expected.dtype.kind != "f":
        return _compare_exactly(check, actual, expected, tolerance)
    magnitude = max(typical_magnitude(expected) or 0.0, scale)
    atol = tolerance.atol if tolerance.atol is not None else tolerance.atol_fraction * magnitude if magnitude else 1e-6
    check.rtol, check.atol = tolerance.rtol, max(atol, allowance.atol if allowance else 0)
    _compare_floats(check, actual, expected, tolerance.rms)
    if allowance and not check.problem and magnitude and expected.size <= _MOST_JUDGED_BY_VALUE:
        if check.passing_atol > max(SMALLEST_FRACTION * atol, allowance.small_atol):
            own = own_magnitudes(expected, magnitude, max(lowest_magnitude(expected) or 0.0, allowance.lowest))
            atols = np.where(
                own < np.float32(magnitude), np.maximum(tolerance.atol_fraction * own, allowance.small_atol), np.inf
            )
            return _compare_small_values(check, actual, expected, atols)
    check.atol = check.atol if np.isfinite(check.atol) else 0.0  # judged as a whole, not by element
    return check


def compare_kinds(name: str, actual: np.ndarray, expected: np.ndarray, shape_varies: bool = False) -> OutputCheck:
    if actual.ndim != expected.ndim or (actual.shape != expected.shape and not shape_varies):
        return OutputCheck(name, f"shape {list(actual.shape)}, expected {list(expected.shape)}", mismatch="shape")
    if actual.dtype != expected.dtype:
        return OutputCheck(name, f"dtype {actual.dtype}, expected {expected.dtype}", mismatch="dtype")
    return OutputCheck(name)


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Without wrapping around, and NaN where either is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        if a.dtype.kind in "iu":
            return np.asarray((np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)), np.float64)
        gaps = np.abs(np.asarray(a, np.promote_types(a.dtype, np.float32)) - b)
    return np.where(np.isfinite(gaps), gaps, np.nan)


def _compare_exactly(check: OutputCheck, actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> OutputCheck:
    wrong = int((actual != expected).sum())
    if wrong > (_COARSE_LIMIT * expected.size if tolerance.is_coarse else 0):
        check.mismatch, check.problem, check.share = "values", f"{wrong} of {expected.size} values differ", np.inf
        if expected.dtype.kind in "iub":
            check.error = check.passing_atol = float(distance(actual, expected).max())
    return check


def _chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    flats = [array.reshape(-1) for array in arrays]
    for start in range(0, flats[0].size, _CHUNK):
        yield tuple(flat[start : start + _CHUNK] for flat in flats)


def _compare_floats(check: OutputCheck, actual: np.ndarray, expected: np.ndarray, rms_limit: float | None) -> None:
    squared_error = squared_size = 0.0
    for have, want in _chunks(actual, expected):
        have, want = (part.astype(np.promote_types(part.dtype, np.float32), copy=False) for part in (have, want))
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.abs(have - want)
        if not np.isfinite(largest := difference.max()):
            special = ~(np.isfinite(have) & np.isfinite(want))
            if not np.array_equal(have[special], want[special], equal_nan=True):
                check.mismatch, check.problem = "not finite", "NaN or Inf where the original differs"
                return
            difference, want = np.minimum(difference[~special], 1e38), want[~special]
            largest = difference.max(initial=0)
        if rms_limit:
            ordinary = np.abs(want) < MASK_LIKE
            squared_error += float(np.square(difference[ordinary], dtype=np.float64).sum())
            squared_size += float(np.square(want[ordinary], dtype=np.float64).sum())
        allowed = np.abs(want)
        allowed *= check.rtol
        check.error = max(check.error, float(largest))
        check.passing_atol = max(check.passing_atol, float((difference - allowed).max(initial=0)))
        allowed += max(check.atol, 1e-37)
        with np.errstate(over="ignore"):
            check.share = max(check.share, float(np.divide(difference, allowed, out=allowed).max(initial=0)))
    overall = float(np.sqrt(squared_error / max(squared_size, 1e-300)))
    check.share = max(check.share, overall / rms_limit if rms_limit else 0)
    if check.passing_atol > check.atol:
        check.mismatch, check.problem = "values", _off_by(check)
    elif rms_limit and overall > rms_limit:
        check.mismatch, check.problem = "overall", f"off by {overall:.1%} overall (the limit is {rms_limit:.1%})"


def _compare_small_values(
    check: OutputCheck, actual: np.ndarray, expected: np.ndarray, atols: np.ndarray
) -> OutputCheck:
    errors, relative = np.nan_to_num(distance(actual, expected)), check.rtol * np.abs(np.nan_to_num(expected))
    shares = errors / (atols + relative)
    worst = np.unravel_index(shares.argmax(), shares.shape)
    check.share = max(check.share, float(shares[worst]))
    if shares[worst] > 1:
        check.atol = float(atols[worst])
        small = replace(check, error=float(errors[worst]))
        check.mismatch, check.problem = "values", f"among its small values, {_off_by(small)}"
    return check


def _off_by(check: OutputCheck) -> str:
    used = f"atol {check.atol:.2g} with rtol {check.rtol:g}"
    return f"off by {check.error:.3g} ({used}; atol {check.passing_atol:.2g} would pass)"
