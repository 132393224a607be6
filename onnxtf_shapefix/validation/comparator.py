"""Run the probes on one artifact in one runner, and object to what differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ..errors import WorkerDiedError, WorkerError, brief
from ..ir.weights import release_pages, release_pages_after
from ..options import Options
from ..results import Objection, OutputCheck, ProbeCheck, Quality
from ..runtime.runner import RemoteRunner, Tensors
from ..system.resources import return_freed_memory
from .allowances import deserves_second_look, first_look, look_again
from .coverage.outputs import says_something
from .metrics import FLOAT16, FLOAT32, Tolerance, compare_kinds, quality
from .probes.plan import Probe
from .reference.expectations import GIVEN, Expectations
from .reference.oracle import Oracle
from .verdict import SIZES, doubt, fault

_STATIC_EVIDENCE = 2
_MOST_CRASHES = 2
_CALLED_TWICE = 3
_QUALITY_ELEMENTS = 1 << 22


class Runnable(Protocol):
    def run(self, feed: Tensors) -> Tensors: ...


@dataclass(frozen=True)
class Standard:
    """What an artifact is held to."""

    expectations: Expectations
    tolerance: Tolerance
    oracle: Oracle | None = None  # the one that gave the expectations; it is asked whether rounding explains a miss
    exact: Expectations | None = None  # the full-precision answers, against which a loss of quality is measured
    # Takes the tolerance's place, from a probe, an output's name and the artifact's values.
    own_comparison: Callable[[Probe, str, np.ndarray], OutputCheck] | None = None


@dataclass
class Judgement:
    probes: list[ProbeCheck] = field(default_factory=list)  # one for each of the standard's
    quality: Quality | None = None
    notes: list[str] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)


def tolerance_for(expectations: Expectations, options: Options) -> Tolerance:
    tolerance = FLOAT16 if expectations.half_precision else FLOAT32
    if options.rtol is None and options.atol is None:
        return tolerance
    return replace(
        tolerance, rtol=tolerance.rtol if options.rtol is None else options.rtol, atol=options.atol, rms=None
    )


def judge(
    runner: Runnable, standard: Standard, say: Callable[[str], None] = lambda message: None, narrow: bool = False
) -> Judgement:
    """A `narrow` runner has 32 bits for every integer."""
    expectations, exact, judgement = standard.expectations, standard.exact, Judgement()
    logits = next((name for name, port in expectations.outputs.items() if port.dtype.startswith("float")), None)
    reference = {_key(probe): probe.expected for probe in (exact.probes if exact else ()) if probe.expected}
    pairs, deaths, misses = [], list[WorkerDiedError](), dict[int, Tensors]()
    growing = _first_to_grow(expectations.probes)
    for number, probe in enumerate(expectations.probes, 1):
        say(f"probe {number} of {len(expectations.probes)}")
        if len(deaths) == _MOST_CRASHES:
            probe = replace(probe, skipped="the artifact kept crashing or hanging")
        elif probe.steered and standard.tolerance.is_coarse:
            probe = replace(probe, skipped="quantised activations are not meant for such values")
        elif narrow and probe.steered and _needs_64_bits(probe):
            probe = replace(probe, skipped="the format has no 64-bit integers")
        result, outputs = _run_probe(runner, probe, standard, deaths)
        if number - 1 in growing and result.status == "match":
            result, outputs = _run_probe(runner, probe, standard, deaths)
            result.message = result.message and f"in a second call, {result.message}"
        judgement.probes.append(result)
        if not standard.own_comparison and deserves_second_look(probe, result, expectations, standard.tolerance):
            misses[number - 1] = outputs
        is_ordinary = not (probe.undefined or probe.steered or probe.noisy)
        if logits in outputs and logits in reference.get(_key(probe), ()) and is_ordinary:
            if outputs[logits].size <= _QUALITY_ELEMENTS:
                pairs.append((outputs[logits], reference[_key(probe)][logits]))
        release_pages()
        return_freed_memory()
    judgement.quality = quality(logits, pairs) if logits else None
    if misses and standard.oracle and (remote := _remote(runner)):
        remote.worker.stop()  # the oracle needs its memory
    judgement.notes = look_again(misses, judgement.probes, expectations, standard.tolerance, standard.oracle, say)
    judgement.objections = [*probe_faults(judgement.probes), *_doubts(judgement.probes, expectations)]
    judgement.objections += _refused_feeds(judgement.probes, expectations.probes)
    return judgement


def _first_to_grow(probes: Sequence[Probe]) -> list[int]:
    """The first few that are larger than any before. A runtime moves its memory for each, but not for a repeat."""
    largest, growing = 0, list[int]()
    for index, probe in enumerate(probes):
        if probe.expected and probe.volume > largest:
            largest, growing = probe.volume, [*growing, index]
    return growing[:_CALLED_TWICE]


def _needs_64_bits(probe: Probe) -> bool:
    arrays = [*probe.feed.values(), *(probe.expected or {}).values()]
    return any(values.dtype.kind in "iu" and (values != values.astype(np.int32)).any() for values in arrays)


def _key(probe: Probe) -> tuple[object, ...]:
    return tuple(probe.sizes.items()), probe.label, probe.evidence


def _run_probe(
    runner: Runnable, probe: Probe, standard: Standard, deaths: list[WorkerDiedError]
) -> tuple[ProbeCheck, Tensors]:
    shapes = {name: list(values.shape) for name, values in probe.feed.items()}
    result = ProbeCheck(probe.sizes, probe.label, shapes, probe.evidence, "match", length=probe.length)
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
    remote = _remote(runner)
    result.seconds, result.reference_seconds = remote.seconds if remote else 0.0, probe.seconds
    if probe.expected is None:
        result.status, result.message = "mismatch", "it answers past the bound, where the original refuses"
        return result, {}
    for name, expected in probe.expected.items():
        if name in outputs and name in probe.noisy:
            result.outputs.append(compare_kinds(name, outputs[name], expected, shape_varies=probe.noisy[name]))
        elif name in outputs and standard.own_comparison:
            result.outputs.append(standard.own_comparison(probe, name, outputs[name]))
        elif name in outputs:
            result.outputs.append(first_look(probe, name, outputs[name], standard.expectations, standard.tolerance))
        else:
            result.outputs.append(OutputCheck(name, "it is missing", mismatch="missing"))
        release_pages_after(expected)
    if wrong := next((output for output in result.outputs if output.problem), None):
        result.status, result.message = "mismatch", f"{wrong.name}: {wrong.problem}"
    elif any(values.size for values in probe.expected.values()) and not any(
        map(says_something, probe.expected.values())
    ):
        result.status, result.message = "refused", "the original gives only NaN or Inf here"
    return result, outputs


def _remote(runner: object) -> RemoteRunner | None:
    """The runner in the worker, under whatever adapts it."""
    remote = getattr(runner, "runner", runner)
    return remote if isinstance(remote, RemoteRunner) else None


def describe_probe(probe: ProbeCheck) -> str:
    sizes = ", ".join(f"{name}={size}" for name, size in probe.sizes.items())
    place = f"{sizes} ({probe.label})" if sizes and probe.label else sizes or probe.label
    place += f", against the {probe.evidence}" if probe.evidence == GIVEN else ""
    return f"{place}, under {probe.runner}" if probe.runner else place


def probe_faults(results: Sequence[ProbeCheck], first: int = 0) -> list[Objection]:
    """`first` is the index of the first of these among the artifact's probes."""
    return [
        fault("outputs", f"at {describe_probe(result)}: {result.message}", index)
        for index, result in enumerate(results, first)
        if result.status in ("mismatch", "crash")
    ]


def _refused_feeds(results: Sequence[ProbeCheck], probes: Sequence[Probe]) -> list[Objection]:
    """The user asked for these by name, so other probes cannot stand in for them."""
    return [
        doubt("feeds", f"the feed {probe.label} could not be compared: {result.message}. Check its values.", index)
        for index, (probe, result) in enumerate(zip(probes, results, strict=True))
        if probe.is_given and result.status == "refused"
    ]


def _doubts(results: Sequence[ProbeCheck], expectations: Expectations) -> list[Objection]:
    if expectations.problem:
        return [doubt("oracle", expectations.problem)]
    pairs = zip(expectations.probes, results, strict=True)
    compared = [probe for probe, result in pairs if result.status in ("match", "mismatch", "crash")]
    unvaried = [name for name in expectations.dims if len({probe.sizes.get(name) for probe in compared}) < 2]
    # Where a model refuses some value of an integer setting, it is for coverage to say what that leaves out.
    settings = [probe.flags for probe in expectations.probes if all(isinstance(v, bool) for v in probe.flags.values())]
    untried = [flags for flags in settings if flags and not any(other.flags == flags for other in compared)]
    refusal = next((f" The original said: {result.message}" for result in results if result.status == "refused"), "")
    advice = f"Give inputs that the model accepts, with --lengths, --dim or --feed.{refusal}"
    if unvaried:
        return [doubt(SIZES, f"{', '.join(unvaried)} could not be tried at two sizes. {advice}")]
    if len(compared) < _STATIC_EVIDENCE or untried:
        setting = f" with {untried[0]}" if untried else ""
        return [doubt(SIZES, f"too few inputs could be compared{setting}. {advice}")]
    if not any(probe.evidence == "original" for probe in compared):
        return [doubt(SIZES, f"it could not be compared with the original at the traced size. {advice}")]
    return []
