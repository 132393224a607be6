"""How large an output's values are. Rounding errors follow the terms that were summed, not the one result."""

from __future__ import annotations

import functools
import math

import numpy as np

MASK_LIKE = 1e8
_SAMPLE = 1 << 14
# Values this large, this close together and this far above all others were filled in, or had a mask added.
_FILL, _FILL_SPREAD, _FILL_GAP = 100, 4, 16
# A small value is this many times under the output's magnitude,
SMALL_RATIO = 8
# and is taken for no smaller than this fraction of it: at float32's tolerance, that leaves 8 bits in the last place.
SMALLEST_FRACTION = 1 / 150
_LEAST_CHANNEL = 16
_LEAST_GROUP = 8


@functools.lru_cache(maxsize=8)  # a decoder's caches are all of one size
def _places(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(0, size, _SAMPLE))


def _sorted_sample(values: np.ndarray) -> np.ndarray:
    """Absolute values, without zeros and without masked positions."""
    if values.dtype.kind != "f" or not values.size:
        return np.zeros(0)
    flat = values.reshape(-1)
    sample = flat if flat.size <= _SAMPLE else flat[_places(flat.size)]
    sample = np.abs(sample.astype(np.float64))
    sample = np.sort(sample[(sample > 0) & (sample < MASK_LIKE)])
    above = sample[1:]
    gaps = (above >= _FILL) & (above >= _FILL_GAP * sample[:-1]) & (_FILL_SPREAD * above >= sample[-1:])
    return sample[: gaps.argmax() + 1] if gaps.any() else sample


def typical_magnitude(values: np.ndarray) -> float | None:
    sample = _sorted_sample(values)
    return float(np.quantile(sample, 0.9)) if sample.size else None


def lowest_magnitude(values: np.ndarray) -> float | None:
    """That of the smallest values, if they are of another kind than the rest, as scores are beside coordinates.

    Values that are small by chance are spread evenly near zero: a tenth of them lie under a tenth of the magnitude.
    """
    sample = _sorted_sample(values)
    if not sample.size:
        return None
    implied = sample * sample.size / np.arange(1, sample.size + 1)
    return float(implied[min(_LEAST_GROUP, math.ceil(sample.size / _LEAST_GROUP)) - 1 :].min())


def own_magnitudes(values: np.ndarray, magnitude: float, lowest: float) -> np.ndarray:
    """For each value: `magnitude`, unless it is one of many small ones, or lies in a small row or channel."""
    sizes, usual = np.abs(values), np.float32(magnitude)
    own = np.where(sizes <= magnitude / SMALL_RATIO, np.float32(lowest), usual)
    for axis, count in enumerate(values.shape):
        if count > 1 and values.size >= _LEAST_CHANNEL * count:
            others = tuple(other for other in range(values.ndim) if other != axis)
            own = np.fmin(own, sizes.max(others, keepdims=True))
    return np.where(own <= magnitude / SMALL_RATIO, np.maximum(own, usual * np.float32(SMALLEST_FRACTION)), usual)
