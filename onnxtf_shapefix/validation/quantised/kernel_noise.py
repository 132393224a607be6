"""Hold integer kernels to the error that rounding their activations accounts for.

One rounding that flips moves everything after it, so no second run gives the same values. A simulation in floats
does give an error of the same size, for each output of each probe.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from ...ir.weights import release_pages_after
from ...results import OutputCheck
from ...runtime.runner import Tensors
from ..probes.plan import Probe

_MARGIN = 3.0
# The error of a few values says little about its usual size.
FEW_VALUES, _MARGIN_FOR_FEW = 64, 6.0
# XNNPACK shortens a block's scale to bfloat16, which the simulation does not.
_LEAST_LIMIT = 5e-3
# An integer, such as a class, changes whenever two scores are close.
_INTEGER_FRACTION, _INTEGER_COUNT = 0.25, 2
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Distance:
    fraction: float  # of the output's size: by root mean square for floats, by count for integers
    largest: float = 0.0


def distance(actual: np.ndarray, expected: np.ndarray, undefined: np.ndarray | None, scale: float) -> Distance:
    """Measure the error where the expected value is defined and finite. `scale` is the output's usual magnitude."""
    if undefined is not None:
        defined = ~np.broadcast_to(undefined, expected.shape)
        actual, expected = actual[defined], expected[defined]
    if not expected.size:
        return Distance(0.0)
    if expected.dtype.kind != "f":
        return Distance(float((actual != expected).mean()))
    actual, expected, error, energy, largest = actual.reshape(-1), expected.reshape(-1), 0.0, 0.0, 0.0
    for start in range(0, expected.size, _CHUNK):
        have, want = (part[start : start + _CHUNK].astype(np.float64) for part in (actual, expected))
        if not (finite := np.isfinite(want)).all():
            have, want = have[finite], want[finite]
        difference = np.abs(have - want)
        error, energy = error + float(difference @ difference), energy + float(want @ want)
        largest = max(largest, float(difference.max(initial=0)))
    return Distance(math.sqrt(error / max(energy, expected.size * (scale / 2) ** 2, 1e-60)), largest)


def _key(probe: Probe) -> Hashable:
    return id(probe.feed), probe.evidence


class KernelNoise:
    def __init__(self, scales: dict[str, float], data_dependent: Collection[str]) -> None:
        """`data_dependent` are the outputs whose shapes follow from values, which rounding may change."""
        self.scales, self.data_dependent = scales, data_dependent
        self._errors: dict[str, dict[Hashable, float]] = defaultdict(dict)  # by output, then by probe

    def _distance(self, probe: Probe, name: str, actual: np.ndarray) -> Distance:
        assert probe.expected
        return distance(actual, probe.expected[name], probe.undefined.get(name), self.scales.get(name, 0))

    def record(self, probe: Probe, simulated: Tensors) -> None:
        """Of several simulations of a probe, the largest error counts."""
        for name, expected in (probe.expected or {}).items():
            if simulated[name].shape == expected.shape:
                error = self._distance(probe, name, simulated[name]).fraction
                self._errors[name][_key(probe)] = max(error, self._errors[name].get(_key(probe), 0.0))
            release_pages_after(expected)

    def compare(self, probe: Probe, name: str, actual: np.ndarray) -> OutputCheck:
        assert probe.expected
        expected, check = probe.expected[name], OutputCheck(name)
        if actual.dtype != expected.dtype:
            check.problem, check.mismatch = f"dtype {actual.dtype}, expected {expected.dtype}", "dtype"
        elif actual.shape != expected.shape and name not in self.data_dependent:
            check.problem, check.mismatch = f"shape {list(actual.shape)}, expected {list(expected.shape)}", "shape"
        elif actual.shape == expected.shape:
            found, limit = self._distance(probe, name, actual), self._limit(probe, name, expected)
            check.error = found.largest if math.isfinite(found.largest) else 0.0
            if math.isfinite(found.fraction) and math.isfinite(limit):
                check.relative_error, check.relative_limit = found.fraction, limit
                check.share = found.fraction / limit
            if not math.isfinite(found.fraction) and math.isfinite(limit):
                check.problem, check.mismatch = "NaN or Inf where the original is finite", "not finite"
            elif found.fraction > limit:
                check.problem = f"off by {found.fraction:.1%} overall, where rounding accounts for {limit:.1%} at most"
                check.mismatch = "overall"
        return check

    def _limit(self, probe: Probe, name: str, expected: np.ndarray) -> float:
        own = self._errors[name].get(_key(probe), 0.0)
        if not math.isfinite(own):  # as when an infinite activation leaves no range to round in
            return math.inf
        errors = [error for error in self._errors[name].values() if math.isfinite(error)] or [0.0]
        if expected.size < FEW_VALUES:
            limit = _MARGIN_FOR_FEW * max(own, math.sqrt(np.mean(np.square(errors))))
        else:
            limit = _MARGIN * max(own, float(np.median(errors)))
        if expected.dtype.kind != "f":
            return limit + _INTEGER_FRACTION + _INTEGER_COUNT / max(expected.size, 1)
        return max(limit, _LEAST_LIMIT)
