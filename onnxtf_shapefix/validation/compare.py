"""Judge one output against the oracle's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..results import Mismatch, OutputCheck, Quality

_CHUNK = 1 << 20
_SAMPLE = 1 << 14
_MASK_LIKE = 1e8
_COARSE_LIMIT = 0.25


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |actual - expected| <= atol + rtol * |expected|.

    Unless given, atol is `share` of the output's typical magnitude, since rounding errors
    follow the size of the terms that were summed, not of the one result.
    """

    rtol: float = 1e-3
    share: float = 1.5e-4
    atol: float | None = None
    rms: float | None = None  # a limit on the relative error of the output as a whole

    @property
    def is_coarse(self) -> bool:
        return self.share == np.inf


FLOAT32 = Tolerance()
# onnxruntime rounds some intermediate results of a float16 model, and our artifacts none.
FLOAT16 = Tolerance(rtol=1e-2, share=2e-2, rms=5e-3)
# With quantised activations, one flipped rounding moves all that follows; only gross errors show end to end.
COARSE = Tolerance(rtol=0, share=np.inf, rms=_COARSE_LIMIT)


def typical_magnitude(values: np.ndarray) -> float | None:
    if values.dtype.kind != "f" or not values.size:
        return None
    flat = values.reshape(-1)
    sample = flat if flat.size <= _SAMPLE else flat[np.random.default_rng(0).integers(0, flat.size, _SAMPLE)]
    sample = np.abs(sample.astype(np.float64))
    sample = sample[(sample > 0) & (sample < _MASK_LIKE)]
    return float(np.quantile(sample, 0.9)) if sample.size else None


def _chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    flats = [array.reshape(-1) for array in arrays]
    for start in range(0, flats[0].size, _CHUNK):
        yield tuple(flat[start : start + _CHUNK] for flat in flats)


def compare(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: Tolerance,
    scale: float = 0.0,
    undefined: np.ndarray | None = None,
) -> OutputCheck:
    """`scale` is the output's typical magnitude over all probes: one probe's few values may be small by chance."""
    check = OutputCheck(name)
    if actual.shape != expected.shape:
        check.mismatch, check.problem = "shape", f"shape {list(actual.shape)}, expected {list(expected.shape)}"
    elif actual.dtype != expected.dtype:
        check.mismatch, check.problem = "dtype", f"dtype {actual.dtype}, expected {expected.dtype}"
    if check.problem:
        return check
    if undefined is not None:
        check.undefined_positions = int(undefined.sum())
        if expected.dtype.kind == "f" and (np.isfinite(expected) & ~np.isfinite(actual) & undefined).any():
            check.mismatch, check.problem = "not finite", "NaN or Inf at a masked position where the original is finite"
            return check
        defined = ~np.broadcast_to(undefined, expected.shape)
        actual, expected = actual[defined], expected[defined]
    if expected.dtype.kind != "f":
        wrong = int((actual != expected).sum())
        if wrong > (_COARSE_LIMIT * expected.size if tolerance.is_coarse else 0):
            check.mismatch, check.problem = "values", f"{wrong} of {expected.size} values differ"
            check.error = check.passing_atol = (
                float(np.abs(actual.astype(float) - expected).max()) if expected.dtype.kind in "iub" else 0.0
            )
        return check
    magnitude = max(typical_magnitude(expected) or 0.0, scale)
    check.rtol = tolerance.rtol
    check.atol = tolerance.atol if tolerance.atol is not None else tolerance.share * magnitude if magnitude else 1e-6
    check.mismatch, check.problem = _compare_floats(check, actual, expected, tolerance.rms) or (None, None)
    check.atol = check.atol if np.isfinite(check.atol) else 0.0  # judged as a whole, not by element
    return check


def _compare_floats(
    check: OutputCheck, actual: np.ndarray, expected: np.ndarray, rms_limit: float | None
) -> tuple[Mismatch, str] | None:
    squared_error = squared_size = 0.0
    for have, want in _chunks(actual, expected):
        have, want = (part.astype(np.promote_types(part.dtype, np.float32), copy=False) for part in (have, want))
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.abs(have - want)
        if not np.isfinite(difference.max()):
            special = ~(np.isfinite(have) & np.isfinite(want))
            if not np.array_equal(have[special], want[special], equal_nan=True):
                return "not finite", "NaN or Inf where the original differs"
            difference, want = np.minimum(difference[~special], 1e38), want[~special]
        check.error = max(check.error, float(difference.max(initial=0)))
        check.passing_atol = max(check.passing_atol, float((difference - check.rtol * np.abs(want)).max(initial=0)))
        if rms_limit:
            ordinary = np.abs(want) < _MASK_LIKE
            squared_error += float(np.square(difference[ordinary], dtype=np.float64).sum())
            squared_size += float(np.square(want[ordinary], dtype=np.float64).sum())
    if check.passing_atol > check.atol:
        used = f"atol {check.atol:.2g} with rtol {check.rtol:g}"
        return "values", f"off by {check.error:.3g} ({used}; atol {check.passing_atol:.2g} would pass)"
    if rms_limit and squared_error > rms_limit**2 * squared_size:
        share = np.sqrt(squared_error / max(squared_size, 1e-300))
        return "overall", f"off by {share:.1%} overall (the limit is {rms_limit:.1%})"
    return None


def quality(name: str, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Quality | None:
    """Top-1 agreement and mean KL divergence, reading the last axis as logits, on the last 64 rows of each pair."""
    agreed, divergences, worst = [], [], 0.0
    for actual, expected in pairs:
        if actual.shape != expected.shape or not expected.size or not expected.ndim:
            continue
        have, want = (array.reshape(-1, array.shape[-1])[-64:].astype(np.float64) for array in (actual, expected))
        finite = np.isfinite(have).all(1) & np.isfinite(want).all(1)
        have, want = have[finite], want[finite]
        agreed += list(have.argmax(1) == want.argmax(1))
        divergences += list((np.exp(_log_softmax(want)) * (_log_softmax(want) - _log_softmax(have))).sum(1))
        worst = max(worst, float(np.abs(have - want).max(initial=0)))
    return Quality(name, float(np.mean(agreed)), float(np.mean(divergences)), worst) if agreed else None


def _log_softmax(rows: np.ndarray) -> np.ndarray:
    shifted = rows - rows.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
