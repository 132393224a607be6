"""Run a comparison: each probe in the candidate, and each output against the expected one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import WorkerDiedError, WorkerError, brief
from ..ir.weights import release_pages, release_pages_after
from ..options import Options
from ..results import Objection, OutputCheck, ProbeCheck, Quality
from ..runtime.runner import RemoteRunner, Tensors
from ..system.resources import return_freed_memory
from .allowances import compare_output, needs_recheck, recheck
from .comparison import Comparison, Result, Runnable
from .coverage.outputs import says_something
from .io_mapping import InterfaceError
from .metrics import FLOAT16, FLOAT32, Tolerance, compare_kinds
from .probes.plan import Probe
from .quantised.quality import OutputPair, measure_quality
from .reference.expectations import GIVEN, Expectations
from .router_ties import settle_router_ties
from .verdict import SIZES, failure, inconclusive

_STATIC_EVIDENCE = 2
_MOST_CRASHES = 2
_CALLED_TWICE = 3
_QUALITY_ELEMENTS = 1 << 22
_QUALITY_ROWS = 64
# A repeated comparison takes the probes with outputs up to this size, and at least this many.
_REPEATED_BYTES = 8 << 20
_LEAST_REPEATED = 6


def tolerance_for(expectations: Expectations, options: Options) -> Tolerance:
    tolerance = FLOAT16 if expectations.half_precision else FLOAT32
    if options.rtol is None and options.atol is None:
        return tolerance
    return replace(
        tolerance, rtol=tolerance.rtol if options.rtol is None else options.rtol, atol=options.atol, rms=None
    )


def run_comparison(
    comparison: Comparison, say: Callable[[str], None] = lambda message: None, runner_name: str = ""
) -> Result:
    """`runner_name` names the runtime in the results, where it is not the format's usual one."""
    expectations = comparison.expectations
    try:
        runner = comparison.candidate.open(expectations)
    except (WorkerError, InterfaceError) as error:
        place = f" under {runner_name}" if runner_name else ""
        objection = failure("loading", f"it cannot be used{place}: {brief(error, 600)}")
        return Result(comparison.name, [objection], comparison=comparison)
    results: list[ProbeCheck] = []
    misses: dict[int, Tensors] = {}
    deaths: list[WorkerDiedError] = []
    loss, growing = _LossOnProbes(comparison), _first_to_grow(expectations.probes)
    for index, probe in enumerate(expectations.probes):
        say(f"{comparison.name}: probe {index + 1} of {len(expectations.probes)}")
        probe = replace(probe, skipped=_reason_to_skip(probe, comparison, len(deaths)))
        result, outputs = _run_probe(runner, probe, comparison, deaths)
        if index in growing and result.status == "match":
            result, outputs = _run_probe(runner, probe, comparison, deaths)
            result.message = result.message and f"in a second call, {result.message}"
        result.runner = runner_name
        results.append(result)
        if not comparison.metric and needs_recheck(probe, result, expectations, comparison.tolerance):
            misses[index] = outputs
        loss.add(probe, outputs)
        release_pages()
        return_freed_memory()
    if misses and comparison.oracle and (remote := _remote(runner)):
        remote.worker.stop()  # the oracle needs its memory
    notes = [*expectations.notes, *getattr(runner, "notes", ())]
    settled, about_routers = settle_router_ties(misses, results, expectations, comparison.tolerance, comparison.oracle)
    notes += [*about_routers, *recheck(misses, results, settled, comparison.tolerance, comparison.oracle, say)]
    objections = [
        *_probe_failures(results),
        *_too_little_evidence(results, expectations),
        *_refused_feeds(results, expectations.probes),
    ]
    return Result(comparison.name, objections, notes, comparison, results, quality=loss.quality())


def has_other_values(result: ProbeCheck) -> bool:
    """True if the probe's outputs are of the right kind, and differ in their values alone."""
    kinds = {output.mismatch for output in result.outputs if output.problem}
    return bool(kinds) and kinds <= {"values", "overall"}


def cheaper_probes(probes: list[Probe]) -> list[Probe]:
    """The probes with small outputs. They keep their order, since a runtime may keep something between calls."""

    def output_bytes(probe: Probe) -> int:
        return sum(values.nbytes for values in (probe.expected or {}).values())

    smallest = sorted(output_bytes(probe) for probe in probes if probe.expected)[:_LEAST_REPEATED]
    return [probe for probe in probes if output_bytes(probe) <= max([_REPEATED_BYTES, *smallest])]


def with_cheaper_probes(comparison: Comparison, probes: list[Probe] | None = None) -> Comparison:
    """The comparison to repeat in another runtime, now that the usual one has checked the arithmetic at every size."""
    chosen = cheaper_probes(comparison.expectations.probes if probes is None else probes)
    return replace(comparison, expectations=replace(comparison.expectations, probes=chosen), exact=None)


class _LossOnProbes:
    """Collects the first float output of each ordinary probe, beside the exact original's."""

    def __init__(self, comparison: Comparison) -> None:
        ports = comparison.expectations.outputs
        self.name = next((name for name, port in ports.items() if port.dtype.startswith("float")), "")
        exact = comparison.exact.probes if comparison.exact else ()
        self.exact = {_key(probe): probe.expected for probe in exact if probe.expected}
        self.pairs: list[OutputPair] = []

    def add(self, probe: Probe, outputs: Tensors) -> None:
        actual, expected = outputs.get(self.name), self.exact.get(_key(probe), {}).get(self.name)
        is_ordinary = not (probe.undefined or probe.edge_inputs or probe.noisy or probe.may_raise)
        if actual is not None and expected is not None and is_ordinary and actual.size <= _QUALITY_ELEMENTS:
            self.pairs.append(OutputPair(actual, expected))

    def quality(self) -> Quality | None:
        return measure_quality(self.name, self.pairs, are_logits=True, most_rows=_QUALITY_ROWS)


def _reason_to_skip(probe: Probe, comparison: Comparison, deaths: int) -> str:
    if deaths == _MOST_CRASHES:
        return "the artifact kept crashing or hanging"
    if probe.edge_inputs and comparison.tolerance.is_coarse:
        return "quantised activations are not meant for such values"
    if probe.edge_inputs and comparison.candidate.narrows_types and needs_64_bits(probe):
        return "the format has no 64-bit integers"
    return probe.skipped


def _first_to_grow(probes: Sequence[Probe]) -> list[int]:
    """The first few probes that are larger than any before. A runtime reallocates for each, not for a repeat."""
    largest, growing = 0, list[int]()
    for index, probe in enumerate(probes):
        if probe.expected and not probe.may_raise and probe.volume > largest:
            largest, growing = probe.volume, [*growing, index]
    return growing[:_CALLED_TWICE]


def needs_64_bits(probe: Probe) -> bool:
    arrays = [*probe.feed.values(), *(probe.expected or {}).values()]
    return any(values.dtype.kind in "iu" and (values != values.astype(np.int32)).any() for values in arrays)


def _key(probe: Probe) -> tuple[object, ...]:
    return tuple(probe.sizes.items()), probe.label, probe.evidence


def _run_probe(
    runner: Runnable, probe: Probe, comparison: Comparison, deaths: list[WorkerDiedError]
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
        may_raise = probe.expected is None or probe.may_raise
        result.status = "raised" if may_raise and not isinstance(error, WorkerDiedError) else "crash"
        return result, {}
    remote = _remote(runner)
    result.seconds, result.reference_seconds = remote.seconds if remote else 0.0, probe.seconds
    if probe.expected is None:
        result.status, result.message = "mismatch", "it answers past the bound, where the original refuses"
        return result, {}
    for name, expected in probe.expected.items():
        if name in outputs and name in probe.noisy:
            result.outputs.append(compare_kinds(name, outputs[name], expected, shape_varies=probe.noisy[name]))
        elif name in outputs and comparison.metric:
            result.outputs.append(comparison.metric(probe, name, outputs[name]))
        elif name in outputs:
            result.outputs.append(
                compare_output(probe, name, outputs[name], comparison.expectations, comparison.tolerance)
            )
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


def describe_place(sizes: Mapping[str, int], label: str) -> str:
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"{listed} ({label})" if listed and label else listed or label


def describe_probe(probe: ProbeCheck) -> str:
    place = describe_place(probe.sizes, probe.label)
    place += f", against the {probe.evidence}" if probe.evidence == GIVEN else ""
    return f"{place}, under {probe.runner}" if probe.runner else place


def _probe_failures(results: Sequence[ProbeCheck]) -> list[Objection]:
    return [
        failure("outputs", f"at {describe_probe(result)}: {result.message}", index)
        for index, result in enumerate(results)
        if result.status in ("mismatch", "crash")
    ]


def _refused_feeds(results: Sequence[ProbeCheck], probes: Sequence[Probe]) -> list[Objection]:
    """Object to each --feed that was not compared: the user asked for it, so no other probe can stand in."""
    return [
        inconclusive(
            "feeds",
            f"the feed {probe.label} could not be compared: {result.message}. Change it, or leave it out.",
            index,
        )
        for index, (probe, result) in enumerate(zip(probes, results, strict=True))
        if probe.is_given and result.status in ("refused", "skipped")
    ]


def _too_little_evidence(results: Sequence[ProbeCheck], expectations: Expectations) -> list[Objection]:
    if expectations.problem:
        return [inconclusive("oracle", expectations.problem)]
    pairs = zip(expectations.probes, results, strict=True)
    compared = [p for p, result in pairs if result.status in ("match", "mismatch", "crash") and not p.may_raise]
    unvaried = [name for name in expectations.dims if len({probe.sizes.get(name) for probe in compared}) < 2]
    # Where a model refuses some value of an integer setting, it is for coverage to say what that leaves out.
    settings = [probe.flags for probe in expectations.probes if all(isinstance(v, bool) for v in probe.flags.values())]
    untried = [flags for flags in settings if flags and not any(other.flags == flags for other in compared)]
    refusal = next((f" The original said: {result.message}" for result in results if result.status == "refused"), "")
    advice = f"Give inputs that the model accepts, with --lengths, --dim or --feed.{refusal}"
    if unvaried:
        return [inconclusive(SIZES, f"{', '.join(unvaried)} could not be tried at two sizes. {advice}")]
    if len(compared) < _STATIC_EVIDENCE or untried:
        setting = f" with {untried[0]}" if untried else ""
        return [inconclusive(SIZES, f"too few inputs could be compared{setting}. {advice}")]
    if not any(probe.evidence == "original" for probe in compared):
        return [inconclusive(SIZES, f"it could not be compared with the original at the traced size. {advice}")]
    return []
