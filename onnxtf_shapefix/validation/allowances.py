"""Extra tolerance for what the original shows to be rounding: amplified errors and near ties. Measured on a miss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..ir.weights import release_pages
from ..results import OutputCheck, ProbeCheck
from ..runtime.runner import Tensors
from .magnitudes import MASK_LIKE, typical_magnitude
from .metrics import FLOAT32, Allowance, Tolerance, compare
from .probes.plan import Probe
from .reference.expectations import Expectations
from .reference.oracle import Oracle
from .reference.sensitivity import measure_sensitivity
from .reference.ties import measure_ties

# Each sum rounds many times, where a perturbation changes each term once. LiteRT was measured at 10 times.
MULTIPLE = 16
# Cap on atol as a fraction of the output's magnitude, so that a 1% error is always caught.
MOST_FRACTION = 4e-3
# Cap on atol for outputs of saturating functions, such as Sigmoid. If such an output stays near 0 on all inputs,
# coverage compares its pre-activation instead.
MOST_SATURATED_ATOL = 1e-4
_FEW_TIES = 8
_MOST_TIED = 1 / 3


def compare_output(
    probe: Probe, name: str, actual: np.ndarray, known: Expectations, tolerance: Tolerance
) -> OutputCheck:
    return _compare(probe, name, actual, known, tolerance, _plain_allowance(name, known))


def _plain_allowance(name: str, known: Expectations) -> Allowance:
    return Allowance(known.lowest_scales.get(name, known.scales.get(name, 0)))


def _compare(
    probe: Probe, name: str, actual: np.ndarray, known: Expectations, tolerance: Tolerance, allowance: Allowance
) -> OutputCheck:
    assert probe.expected
    expected = probe.expected[name]
    if tolerance != FLOAT32 and allowance.ties is None:
        return compare(name, actual, expected, tolerance, known.scales.get(name, 0), probe.undefined.get(name))
    allowance = allowance if tolerance == FLOAT32 else Allowance(np.inf, small_atol=np.inf, ties=allowance.ties)
    return compare(name, actual, expected, tolerance, known.scales.get(name, 0), probe.undefined.get(name), allowance)


def _most_atol(probe: Probe, name: str, known: Expectations) -> float:
    assert probe.expected
    values = probe.expected[name]
    magnitude = max(typical_magnitude(values) or 0, known.scales.get(name, 0))
    if values.size and values.min() >= 0 and values.max() < MASK_LIKE:
        # Probabilities and other exponentials are mostly tiny, and the errors of the few large ones follow their size.
        magnitude = max(magnitude, float(values.max()))
    return max(MOST_FRACTION * magnitude, MOST_SATURATED_ATOL * (name in known.saturating))


def noise_exceeds_tolerance(probe: Probe, known: Expectations) -> bool:
    """True if 16 times the probe's measured sensitivity is above the largest permitted atol."""
    return any(MULTIPLE * moved > _most_atol(probe, name, known) for name, moved in probe.sensitivity.items())


def _may_be_amplified(probe: Probe, output: OutputCheck, known: Expectations, tolerance: Tolerance) -> bool:
    if tolerance != FLOAT32 or output.mismatch != "values" or not output.rtol:
        return False
    return probe.may_be_ill_conditioned or output.passing_atol <= _most_atol(probe, output.name, known)


def _may_be_tied(output: OutputCheck, known: Expectations, tolerance: Tolerance) -> bool:
    return output.name in known.tied and output.mismatch in ("values", "shape", "overall") and not tolerance.is_coarse


def needs_recheck(probe: Probe, result: ProbeCheck, known: Expectations, tolerance: Tolerance) -> bool:
    wrong = [output for output in result.outputs if output.problem]
    return bool(wrong) and all(
        _may_be_amplified(probe, output, known, tolerance) or _may_be_tied(output, known, tolerance) for output in wrong
    )


def recheck(
    misses: Mapping[int, Tensors],
    results: Sequence[ProbeCheck],
    known: Expectations,
    tolerance: Tolerance,
    oracle: Oracle | None,
    say: Callable[[str], None],
) -> list[str]:
    """Correct the results of the probes that rounding explains, and return notes. `misses` has their outputs."""

    def still(test: Callable[[Probe, OutputCheck], bool]) -> list[int]:
        left = [index for index in misses if results[index].status == "mismatch"]
        return [
            i for i in left if any(output.problem and test(known.probes[i], output) for output in results[i].outputs)
        ]

    def allow_for_amplification(with_ties: bool) -> list[int]:
        indices = still(lambda probe, output: _may_be_amplified(probe, output, known, tolerance))
        if oracle and indices:
            say("measuring how the original amplifies rounding errors")
            measure_sensitivity([known.probes[index] for index in indices], oracle)
        for index in indices:
            _judge_again(known.probes[index], results[index], misses[index], known, tolerance, with_ties)
        return indices

    notes, amplified = [], allow_for_amplification(with_ties=False)
    if count := sum(results[index].status == "match" for index in amplified):
        notes.append(
            f"at {count} of the probes a 1-ULP change of its weights moves the original's own outputs, "
            f"so atol there is up to {MULTIPLE} times that movement"
        )
    if tied := still(lambda probe, output: _may_be_tied(output, known, tolerance)):
        if oracle:
            say("looking for near ties in the original")
            measure_ties([known.probes[index] for index in tied], oracle)
        for index in tied:
            _judge_again(known.probes[index], results[index], misses[index], known, tolerance, with_ties=True)
        allow_for_amplification(with_ties=True)  # the large error from a tie may have hidden small ones
        if count := sum(results[index].status != "mismatch" for index in tied):
            notes.append(f"at {count} of the probes it settles a near tie the other way, as the original may too")
    return notes


def _judge_again(
    probe: Probe, result: ProbeCheck, outputs: Tensors, known: Expectations, tolerance: Tolerance, with_ties: bool
) -> None:
    checks, unsettled = [], ""
    follows_a_tie = False
    for first in result.outputs:
        name, check = first.name, first
        if first.problem:
            noise = MULTIPLE * probe.sensitivity.get(name, 0)
            small_noise = MULTIPLE * probe.quiet_sensitivity.get(name, probe.sensitivity.get(name, 0))
            allowance = replace(
                _plain_allowance(name, known), atol=min(noise, _most_atol(probe, name, known)), small_atol=small_noise,
                ties=_tie_room(probe, name) if with_ties else None,
            )  # fmt: skip
            check = _compare(probe, name, outputs[name], known, tolerance, allowance)
            if with_ties and _rests_on_ties(probe, check, outputs[name]):
                check, unsettled = OutputCheck(name), f"{name} depends on near ties in the original"
                follows_a_tie = True
            elif check.ties > _most_ties(probe, name, outputs[name]):
                check = first
            elif (
                probe.may_be_ill_conditioned
                and check.mismatch == "values"
                and allowance.atol < check.passing_atol <= noise
            ):
                check, unsettled = OutputCheck(name), f"{name} is below the original's own noise floor here"
        checks.append(check)
        release_pages()
    if follows_a_tie:  # other boxes have other scores and labels, so the probe says nothing of those either
        checks = [OutputCheck(check.name) if check.problem and check.name in known.tied else check for check in checks]
    result.outputs = checks
    if wrong := next((check for check in checks if check.problem), None):
        result.message = f"{wrong.name}: {wrong.problem}"
    elif unsettled:
        result.status, result.message = "skipped", unsettled
    else:
        result.status = "match"
        result.message = (
            "the original has a near tie here" if with_ties else "the original amplifies rounding errors here"
        )


def _tie_room(probe: Probe, name: str) -> np.ndarray | None:
    assert probe.expected
    moved = probe.ties.get(name)
    if moved is None or moved.shape != probe.expected[name].shape:
        return None
    if probe.expected[name].dtype.kind != "f":
        return moved
    # Several ties may add up or cancel in a float. A short last axis is taken for the fields of one record.
    is_record = moved.ndim > 1 and 0 < moved.shape[-1] <= moved.size // moved.shape[-1]
    return 2 * (moved.max(-1, keepdims=True) if is_record else moved)


def _most_ties(probe: Probe, name: str, actual: np.ndarray) -> float:
    """Rounding settles few ties the other way. A bias, such as the wrong rounding mode, settles many."""
    if actual.dtype.kind == "f":
        return np.inf
    return max(_FEW_TIES, min(MULTIPLE * (probe.tie_counts.get(name, 0) + 2), _MOST_TIED * actual.size))


def _rests_on_ties(probe: Probe, check: OutputCheck, actual: np.ndarray) -> bool:
    """Whether a tie changes the output's size, or so much of it that the probe says nothing."""
    assert probe.expected
    expected = probe.expected[check.name]
    shapes = [shape for shape in probe.tie_shapes.get(check.name, ()) if len(shape) == actual.ndim]
    if check.mismatch == "shape":
        return bool(shapes) and bool(((np.min(shapes, 0) <= actual.shape) & (actual.shape <= np.max(shapes, 0))).all())
    if check.problem:  # one value came in and another went out
        sizes = [int(np.prod(shape)) for shape in shapes]
        return bool(sizes) and min(sizes) < expected.size < max(sizes)
    far = ~np.isclose(actual, expected, check.rtol, check.atol) if actual.dtype.kind == "f" else np.zeros(0)
    return int(far.sum()) > max(_FEW_TIES, _MOST_TIED * actual.size)
