"""Probes for a file whose activations have fixed ranges. Outside what it was calibrated on, it saturates by design."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..context import Trial
from ..probes.plan import Probe
from ..reference.expectations import Expectations


def in_calibrated_range(trial: Trial) -> Expectations:
    """The usual probes, with each real-valued input cut from the calibration data. The user's own feeds stay."""
    validator = trial.validator
    roles, random = validator.cases[0].roles, np.random.default_rng(trial.options.seed)
    names = [name for name, role in roles.items() if role.kind in ("reals", "cache")]

    def refilled(probe: Probe) -> Probe:
        if probe.is_given or not probe.feed or any(probe.feed is sample for sample in validator.samples):
            return probe
        data = {name: [sample[name] for sample in validator.samples] for name in names}
        return replace(probe, feed=probe.feed | {name: _like(probe.feed[name], data[name], random) for name in names})

    return validator.expect(list(map(refilled, trial.probes)), trial.oracle(), only_these=True)


def _like(values: np.ndarray, samples: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Samples for the first axis; along the others they are cropped or mirrored, which keeps neighbours alike."""
    if not values.size or not samples[0].size:
        return values
    chosen = np.concatenate([samples[index] for index in random.integers(len(samples), size=len(values))])
    cropped = chosen[tuple(slice(size) for size in values.shape)]
    return np.pad(
        cropped, [(0, want - have) for want, have in zip(values.shape, cropped.shape, strict=True)], "symmetric"
    )
