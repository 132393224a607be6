"""Check a model or an artifact against a golden file, and say what changed, by how much and at which lengths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import WorkerError, brief
from ...generation.session import GrowingSession, looking_up
from ...options import Options
from ...results import OutputCheck, ProbeCheck
from ...runtime.runner import Tensors
from ..comparator import describe_probe, run_comparison, tolerance_for
from ..comparison import Comparison, LoadedCandidate, Runnable
from ..generation import judge_tokens
from ..io_mapping import InterfaceError
from ..metrics import COARSE, FLOAT16, Tolerance, distance
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from .file import LAST, SUMMARY, Case, Golden, RecordedText, Weights
from .guarded import Guarded, this_processor
from .record import summarised
from .summaries import changed_slices

_MOST_OUTPUTS_SHOWN = 4
_MOST_LENGTHS_SHOWN = 6
_LEAST_COMPARED = 2
_WEIGHT_WORDS = {Weights.EXACT: "exact weights", Weights.ROUNDED: "rounded weights", Weights.INTEGER: "integer kernels"}


@dataclass(frozen=True)
class GoldenCheck:
    changes: list[str]  # one sentence for each; none if it passed
    compared: int = 0  # how many probes
    is_rough: bool = False  # only gross changes could show


@dataclass(frozen=True)
class _Change:
    """One output at one probe that is out of tolerance."""

    probe: ProbeCheck
    check: OutputCheck
    relative: float | None = None  # the RMS change, as a fraction of the values
    slices: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # the indices that changed, where not all did


def check_golden(golden: Golden, guarded: Guarded, options: Options) -> GoldenCheck:
    source, has_own_tolerance = golden.source, options.rtol is not None or options.atol is not None
    tolerance, remarks = tolerance_for(golden.known, options), []
    if guarded.weights is not source.weights and not has_own_tolerance:
        mismatch = f"It has {_WEIGHT_WORDS[guarded.weights]}, and the golden file is of {_WEIGHT_WORDS[source.weights]}"
        if Weights.INTEGER in (guarded.weights, source.weights):  # their loss would hide a real change
            return GoldenCheck(
                [f"{mismatch}, so the two cannot be compared tightly. Give it a golden file of its own."]
            )
        tolerance = FLOAT16
        remarks.append(f"{mismatch}. If only that differs, give it a golden file of its own.")
    try:
        runner = guarded.candidate.open(golden.known)
    except (WorkerError, InterfaceError) as error:
        return GoldenCheck([f"It cannot be run on the recorded inputs: {brief(error, 600)}"])
    outcome = _compare(golden, guarded, runner, tolerance, options)
    has_other_kernels = (guarded.format, this_processor()) != (source.format, source.processor)
    if outcome.changes and source.rounds_activations and has_other_kernels and not has_own_tolerance:
        # A last bit that differs flips the rounding of an activation, and that moves all that follows.
        return replace(_compare(golden, guarded, runner, COARSE, options), is_rough=True)
    return replace(outcome, changes=outcome.changes and [*outcome.changes, *remarks])


def _compare(golden: Golden, guarded: Guarded, runner: Runnable, tolerance: Tolerance, options: Options) -> GoldenCheck:
    logits = golden.decoding.spec.logits if golden.decoding else next(iter(golden.known.outputs))
    cases = [
        _as_promised(case, guarded, logits, golden.source.format) for case in golden.cases if guarded.takes(case.probe)
    ]
    adapter = _Summariser(runner, golden.known, cases)
    known = _with_summaries(golden.known, [_comparable(case) for case in cases])
    candidate = LoadedCandidate(adapter.run, guarded.candidate.narrows_types)
    results = run_comparison(Comparison("against the golden file", candidate, known, tolerance), options.say).probes
    changes = list(_describe_failures(results, cases, adapter.outputs))
    compared = sum(result.status in ("match", "mismatch") for result in results)
    if not changes and compared < _LEAST_COMPARED:
        changes.append("It takes too few of the recorded sizes. Give it a golden file of its own.")
    if golden.decoding and not tolerance.is_coarse:
        changes += _changed_tokens(golden.decoding, golden.known, runner, tolerance, guarded)
    return GoldenCheck(changes, compared)


def _as_promised(case: Case, guarded: Guarded, logits: str, recorded_from: str) -> Case:
    """Keep what this candidate has to give. A static one may refuse sizes, unless it was the one recorded."""
    probe, shapes, expected = case.probe, dict(case.shapes), dict(case.probe.expected or {})
    last = {
        logits + part: expected.pop(logits + LAST + part) for part in ("", SUMMARY) if logits + LAST + part in expected
    }
    last_shapes = {logits: shapes.pop(logits + LAST)} if logits + LAST in shapes else {}
    has_every_position = logits in expected and shapes.get(logits, expected[logits].shape)[1:2] != (1,)
    if guarded.gives_last_position and has_every_position:
        shapes = {name: shape for name, shape in shapes.items() if name != logits} | last_shapes
        expected = {name: values for name, values in expected.items() if name.removesuffix(SUMMARY) != logits} | last
    if guarded.has_fixed_shapes:  # a merged decoder's empty output stands for "as before"
        expected = {name: values for name, values in expected.items() if values.size}
    may_raise = probe.may_raise or (guarded.has_fixed_shapes and guarded.format != recorded_from)
    promised = replace(probe, expected=probe.expected and expected, may_raise=may_raise)
    return replace(case, probe=promised, shapes=shapes)


def _comparable(case: Case) -> Probe:
    """The probe for the comparator. Its feed stays as stored, and _Summariser completes it."""
    probe = case.probe
    undefined = {name: places for name, places in probe.undefined.items() if name not in case.shapes}
    return replace(probe, undefined=undefined, sensitivity=_for_summaries_too(probe.sensitivity))


def _with_summaries(known: Expectations, probes: list[Probe]) -> Expectations:
    """A summary's values are of the magnitude of its output's, so none of them counts as small."""
    scales = _for_summaries_too(known.scales)
    return replace(known, probes=probes, scales=scales, lowest_scales=scales | known.lowest_scales)


def _for_summaries_too(by_output: Mapping[str, float]) -> dict[str, float]:
    return {name + suffix: value for name, value in by_output.items() for suffix in ("", SUMMARY)}


class _Summariser:
    """Runs a case, and gives its outputs in the form that they were stored in."""

    def __init__(self, runner: Runnable, known: Expectations, cases: Sequence[Case]) -> None:
        self._runner, self._scales = runner, known.scales
        self._cases = {id(case.probe.feed): case for case in cases}
        self.outputs: dict[int, Tensors] = {}  # by the id of the feed too

    def run(self, feed: Tensors) -> Tensors:
        case = self._cases[id(feed)]
        outputs = dict(self._runner.run(case.feed()))
        for name, shape in case.shapes.items():
            if name in outputs and outputs[name].shape == shape:
                outputs |= summarised(name, outputs[name], self._scales.get(name, 0), case.probe.undefined)
        self.outputs[id(feed)] = outputs
        return outputs


def _describe_failures(
    results: Sequence[ProbeCheck], cases: Sequence[Case], outputs: Mapping[int, Tensors]
) -> Iterator[str]:
    if crashed := [result for result in results if result.status == "crash"]:
        yield f"It fails {_at_lengths(crashed)}. At {describe_probe(crashed[0])}: {crashed[0].message}"
    if unbounded := [result for result in results if result.status == "mismatch" and not result.outputs]:
        yield f"It gives an answer at {describe_probe(unbounded[0])}, where it raised an error."
    changes: dict[str, list[_Change]] = {}
    for result, case in zip(results, cases, strict=True):
        for check in (check for check in result.outputs if check.problem):
            change = _measure(result, check, case, outputs[id(case.probe.feed)])
            changes.setdefault(check.name.removesuffix(SUMMARY), []).append(change)
    compared = [result for result in results if result.outputs]
    for name in list(changes)[:_MOST_OUTPUTS_SHOWN]:
        yield _describe_output(name, changes[name], compared)
    if len(changes) > _MOST_OUTPUTS_SHOWN:
        yield f"{len(changes) - _MOST_OUTPUTS_SHOWN} more outputs changed."


def _measure(result: ProbeCheck, check: OutputCheck, case: Case, outputs: Tensors) -> _Change:
    name, expected = check.name, case.probe.expected or {}
    output = name.removesuffix(SUMMARY)
    if output in case.shapes and output in outputs and output + SUMMARY not in outputs:
        problem = f"shape {list(outputs[output].shape)}, expected {list(case.shapes[output])}"
        return _Change(result, replace(check, problem=problem, mismatch="shape"))
    if check.mismatch not in ("values", "overall"):
        return _Change(result, check)
    errors = np.nan_to_num(distance(outputs[name], expected[name]))
    if name not in case.shapes:
        errors = np.where(case.probe.undefined.get(name, False), 0, errors)
    sizes = np.abs(np.nan_to_num(expected[name].astype(np.float64), posinf=0, neginf=0))
    is_changed = errors > check.atol + check.rtol * sizes
    if name != output:
        shape = case.shapes[output]
        slices = changed_slices(shape, is_changed.any(axis=1))
    else:
        shape = errors.shape
        indices = np.nonzero(is_changed) if errors.ndim and name not in case.shapes else ()
        slices = {axis: (int(at.min()), int(at.max())) for axis, at in enumerate(indices) if at.size}
    # By chance a few slices at either end stay within the tolerance, so only a much shorter range says anything.
    slices = {axis: (a, b) for axis, (a, b) in slices.items() if b - a + 1 <= 0.75 * shape[axis]}
    is_float = expected[name].dtype.kind == "f"
    relative = float(np.linalg.norm(errors) / np.linalg.norm(sizes)) if is_float and sizes.any() else None
    return _Change(result, check, relative, slices)


def _describe_output(name: str, changes: Sequence[_Change], compared: Sequence[ProbeCheck]) -> str:
    changed = list({id(change.probe): change.probe for change in changes}.values())
    where = f"on {len(changed)} of {len(compared)} inputs {_at_lengths(changed)}".rstrip()
    if broken := next((change for change in changes if change.check.mismatch not in ("values", "overall")), None):
        return f"{name} changed {where}. At {describe_probe(broken.probe)}: {broken.check.problem}."
    worst = max(changes, key=lambda change: change.check.error)
    relative = [change.relative for change in changes if change.relative is not None]
    if relative:
        sentence = f"{name} is off by up to {worst.check.error:.3g} ({max(relative):.2%} RMS) {where}"
    else:
        sentence = f"{name} has other values {where}"
    if same := sorted(set(map(_length_of, compared)) - set(map(_length_of, changed))):
        sentence += f"; it is unchanged at {_listed(same)}"
    # A short or a padded input hides part of a change, so the longest says best where it lies.
    located = max(changes, key=lambda change: (_length_of(change.probe), change.check.name.endswith(SUMMARY)))
    if located.slices:
        places = [f"{a if a == b else f'{a} to {b}'} of axis {axis}" for axis, (a, b) in located.slices.items()]
        sentence += f". At {describe_probe(located.probe)}, only index {' and '.join(places)} changed"
    return sentence + "."


def _length_of(probe: ProbeCheck) -> int:
    """The largest size that is not the batch's, where there is one."""
    return max(
        [size for name, size in probe.sizes.items() if "batch" not in name.lower()] or [*probe.sizes.values(), 0]
    )


def _at_lengths(probes: Sequence[ProbeCheck]) -> str:
    return f"at {_listed(sorted(set(map(_length_of, probes))))}" if any(probe.sizes for probe in probes) else ""


def _listed(lengths: Sequence[int]) -> str:
    if len(lengths) > _MOST_LENGTHS_SHOWN:
        return f"{len(lengths)} lengths from {lengths[0]} to {lengths[-1]}"
    return f"length{'s' if len(lengths) > 1 else ''} {', '.join(map(str, lengths))}"


def _changed_tokens(
    decoding: RecordedText, known: Expectations, runner: Runnable, tolerance: Tolerance, guarded: Guarded
) -> list[str]:
    """Feed it the recorded tokens. Each must still be its likeliest, or as likely as that within the tolerance."""
    session = GrowingSession(decoding.spec, known.inputs, runner.run, decoding.start.feed())
    try:
        result = judge_tokens(looking_up(decoding.table, session.read), decoding.prompt, decoding.tokens, tolerance)
    except (WorkerError, KeyError, IndexError) as error:
        is_too_long = guarded.has_fixed_shapes and isinstance(error, WorkerError)
        return [] if is_too_long else [f"It fails while decoding: {brief(error)}"]
    if result.outcome != "fault":
        return []
    step = result.first_difference or 0
    token = decoding.tokens[step]
    return [f"Greedy decoding changed: at step {step + 1} of {result.steps} it no longer picks token {token}."]
