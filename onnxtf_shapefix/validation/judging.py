"""Run the probes on one artifact, and reach a verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..errors import WorkerDiedError, WorkerError, brief
from ..formats.running import Tensors
from ..ir.weights import release_pages
from ..options import Options
from ..results import ArtifactCheck, OutputCheck, ProbeCheck
from .compare import FLOAT16, FLOAT32, Tolerance, compare, quality
from .probes.planning import Probe
from .reference.expectations import Expectations
from .reference.oracle import Oracle
from .reference.sensitivity import allow_for_sensitivity, measure_sensitivity, near_misses

_STATIC_EVIDENCE = 2
_MOST_CRASHES = 2
_QUALITY_ELEMENTS = 1 << 22


class Runnable(Protocol):
    def run(self, feed: Tensors) -> Tensors: ...


def tolerance_for(expectations: Expectations, options: Options) -> Tolerance:
    tolerance = FLOAT16 if expectations.half_precision else FLOAT32
    if options.rtol is None and options.atol is None:
        return tolerance
    return replace(
        tolerance, rtol=tolerance.rtol if options.rtol is None else options.rtol, atol=options.atol, rms=None
    )


def judge(
    check: ArtifactCheck,
    runner: Runnable,
    expectations: Expectations,
    tolerance: Tolerance,
    say: Callable[[str], None],
    exact: Expectations | None = None,
    oracle: Oracle | None = None,
) -> None:
    """Fills in `check`. `exact` has the full-precision answers, against which a loss of quality is measured.

    `oracle` is the one that gave the expectations. It is asked whether rounding explains a near miss.
    """
    logits = next((name for name, port in expectations.outputs.items() if port.dtype.startswith("float")), None)
    reference = {_key(probe): probe.expected for probe in (exact.probes if exact else ()) if probe.expected}
    pairs, deaths, check.probes = [], list[WorkerDiedError](), []
    for number, probe in enumerate(expectations.probes, 1):
        say(f"{check.format}: probe {number} of {len(expectations.probes)}")
        if len(deaths) == _MOST_CRASHES:
            probe = replace(probe, skipped="the artifact kept crashing or hanging")
        result, outputs = _run_probe(runner, probe, tolerance, expectations.scales, deaths)
        check.probes.append(result)
        if logits in outputs and logits in reference.get(_key(probe), ()) and not probe.undefined:
            if outputs[logits].size <= _QUALITY_ELEMENTS:
                pairs.append((outputs[logits], reference[_key(probe)][logits]))
        release_pages()
    check.quality = quality(logits, pairs) if logits else None
    if tolerance == FLOAT32 and (near := near_misses(check)):
        if oracle:
            say(f"{check.format}: measuring how the original amplifies rounding errors")
            measure_sensitivity([expectations.probes[index] for index in near], oracle)
        allow_for_sensitivity(check, expectations.probes)
    _conclude(check, expectations)


def _key(probe: Probe) -> tuple[object, ...]:
    return tuple(probe.sizes.items()), probe.label, probe.evidence


def _run_probe(
    runner: Runnable, probe: Probe, tolerance: Tolerance, scales: dict[str, float], deaths: list[WorkerDiedError]
) -> tuple[ProbeCheck, Tensors]:
    shapes = {name: list(values.shape) for name, values in probe.feed.items()}
    result = ProbeCheck(probe.sizes, probe.label, shapes, probe.evidence, "match")
    if probe.skipped or (probe.expected is None and not probe.past_bound):
        result.status, result.message = ("skipped", probe.skipped) if probe.skipped else ("refused", probe.refusal)
        return result, {}
    try:
        outputs = runner.run(probe.feed)
    except WorkerError as error:
        result.message = brief(error, 600)
        deaths += [error] if isinstance(error, WorkerDiedError) else []
        result.status = "raised" if probe.expected is None and not isinstance(error, WorkerDiedError) else "crash"
        return result, {}
    if probe.expected is None:
        result.status, result.message = "mismatch", "it answers past the bound, where the original refuses"
        return result, {}
    for name, expected in probe.expected.items():
        if name in outputs:
            result.outputs.append(
                compare(name, outputs[name], expected, tolerance, scales.get(name, 0), probe.undefined.get(name))
            )
        else:
            result.outputs.append(OutputCheck(name, "it is missing"))
    if wrong := next((output for output in result.outputs if output.problem), None):
        result.status, result.message = "mismatch", f"{wrong.name}: {wrong.problem}"
    elif any(values.size for values in probe.expected.values()) and not any(
        map(_says_something, probe.expected.values())
    ):
        result.status, result.message = "refused", "the original gives only NaN or Inf here"
    return result, outputs


def _says_something(values: np.ndarray) -> bool:
    return bool(values.size) and (
        values.dtype.kind != "f" or bool(np.isfinite(values.flat[-1]) or np.isfinite(values).any())
    )


def describe_probe(probe: ProbeCheck) -> str:
    sizes = ", ".join(f"{name}={size}" for name, size in probe.sizes.items())
    return f"{sizes} ({probe.label})" if sizes and probe.label else sizes or probe.label


def _conclude(check: ArtifactCheck, expectations: Expectations) -> None:
    failed = [probe for probe in check.probes if probe.status in ("mismatch", "crash")]
    matched = [
        probe for probe, result in zip(expectations.probes, check.probes, strict=True) if result.status == "match"
    ]
    unvaried = [name for name in expectations.dims if len({probe.sizes.get(name) for probe in matched}) < 2]
    untried = [probe.flags for probe in expectations.probes if not any(other.flags == probe.flags for other in matched)]
    refusal = next((f" The original said: {p.message}" for p in check.probes if p.status == "refused"), "")
    advice = f"Give inputs that the model accepts, with --lengths, --dim or --feed.{refusal}"
    check.verdict, check.reason = "unverified", ""
    if failed:
        check.verdict, check.reason = "failed", f"at {describe_probe(failed[0])}: {failed[0].message}"
    elif expectations.problem:
        check.reason = expectations.problem
    elif unvaried:
        check.reason = f"{', '.join(unvaried)} could not be tried at two sizes. {advice}"
    elif len(matched) < _STATIC_EVIDENCE or untried:
        check.reason = (
            f"too few inputs could be compared{f' with {untried[0]}' if untried and untried[0] else ''}. {advice}"
        )
    elif not any(probe.evidence == "original" for probe in matched):
        check.reason = f"it could not be compared with the original at the traced size. {advice}"
    else:
        check.verdict = "passed"
