"""Record a golden file: choose the probes, run them, and shrink what is too large to commit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...errors import BadInputError, ValidationError, WorkerDiedError, WorkerError, brief
from ...ir.weights import release_pages
from ...runtime.runner import Tensors
from ..baseline import Baseline
from ..comparison import Runnable
from ..generation import ProbedDecoder, Run
from ..probes.plan import Probe
from ..probes.sizes import Choice
from ..quantisers import quantised_activations
from ..reference.expectations import Expectations
from ..reference.sensitivity import measure_sensitivity
from ..reference.ties import measure_ties
from .file import LAST, SUMMARY, Case, Draw, Golden, RecordedText, Source, Weights
from .guarded import Guarded, this_processor
from .summaries import drawn_from, sample_of, stored_count, summary_of

# Beside the usual probes: the default signatures of the static formats, and a long text.
_LENGTHS = (32, 128, 1024)
_MOST_STORED_INPUTS = 1 << 13  # random values in one probe. More are drawn from a pool
_POOL = 256
# Outputs are stored whole up to the first of these sizes at which they all fit the budget, of about 1 MB.
_WHOLE_SIZES = (1 << 16, 1 << 14, 1 << 12, 1 << 10, 1 << 8)
_BUDGET = 1 << 18
_MOST_BYTES = 4_300_000  # of all probes together, before compression
_FEWEST_KEPT = 8
_STEPS = 16
_LEAST_CASES = 2


def record_golden(baseline: Baseline, artifact: Guarded | None = None) -> Golden:
    """Record the original's outputs, or else those of an artifact that was made from it."""
    if baseline.subject.unverified and artifact is None:
        raise ValidationError(baseline.subject.unverified)
    pools = _Pools(baseline)
    if (known := baseline.expectations).problem:
        raise ValidationError(known.problem)
    probes = [probe for probe in _probes(baseline, pools) if not probe.skipped and (probe.expected or probe.past_bound)]
    baseline.options.say("measuring how far rounding errors move the outputs")
    measure_sensitivity(probes, baseline.oracle())
    measure_ties(probes, baseline.oracle(), with_routers=True)
    known = replace(known, probes=[], cases=[])  # coverage is the validator's concern
    rounds = bool(quantised_activations(baseline.analysis))
    if artifact is None:
        source = Source(rounds_activations=rounds, processor=this_processor())
        with contextlib.closing(baseline.oracle()) as oracle:
            decoding = _decode(baseline, pools, oracle.answer)
    else:
        source = Source(
            artifact.format, artifact.weights, rounds or artifact.weights is Weights.INTEGER, this_processor()
        )
        runner = artifact.candidate.open(known)
        probes = list(_with_own_outputs(probes, runner, artifact))
        decoding = _decode(baseline, pools, lambda feed, _: runner.run(feed))
    if sum(bool(probe.expected) for probe in probes) < _LEAST_CASES:
        raise ValidationError("too few inputs could be run to record anything. Give some with --lengths or --feed.")
    largest_whole = _largest_whole(probes)
    logits = decoding.spec.logits if decoding else None
    cases = [_case(probe, pools, known, largest_whole, logits) for probe in probes]
    return Golden(known, within_budget(cases, _MOST_BYTES), source, decoding)


def _probes(baseline: Baseline, pools: _Pools) -> list[Probe]:
    """The validator's probes and a few more lengths, each with the original's outputs."""
    usual = baseline.expectations.probes
    kept = [probe for probe in usual if not pools.is_too_large(probe)]
    # Extreme values cannot be drawn, and a partial probe is derived from a whole one again.
    large = [probe for probe in usual if pools.is_too_large(probe) and not (probe.edge_inputs or probe.partial)]
    changed = [pools.with_drawn_inputs(probe) for probe in (*large, *_further_lengths(baseline, usual))]
    answered = baseline.expect(changed, baseline.oracle()).probes if changed else []
    return kept + [
        probe for probe in answered if probe.evidence in ("original", "repaired") or not pools.is_too_large(probe)
    ]


def _further_lengths(baseline: Baseline, usual: Sequence[Probe]) -> list[Probe]:
    options, found = baseline.options, list[Probe]()
    if options.lengths or options.dims:
        return []
    for scenario in baseline.scenarios:
        planner = scenario.planner
        lengths = [name for name in planner.lengths if name not in planner.caches]
        for name in lengths:
            for length in dict.fromkeys([*_LENGTHS, *options.static_lengths]):
                wanted = planner.with_companions(**{name: length}) | dict.fromkeys(planner.caches, 0)
                sizes = planner.nearest(wanted, [name])
                others = (p for p in (*usual, *found) if p.flags == scenario.flags and not (p.is_padded or p.skipped))
                if sizes and not any(other.sizes.get(name) == sizes[name] for other in others):
                    found.append(scenario.probe(Choice(sizes, "", optional=True, is_requested=True)))
    return found


class _Pools:
    """Replaces a probe's random floats, if they are many, by draws from one small pool for each input."""

    def __init__(self, baseline: Baseline) -> None:
        self._random_inputs = [
            name for name, role in baseline.scenarios[0].roles.items() if role.kind in ("reals", "cache")
        ]
        self._pools: Tensors = {}
        self._drawn: dict[int, np.ndarray] = {}  # by id. Holding each array keeps its id its own

    def is_too_large(self, probe: Probe) -> bool:
        count = sum(probe.feed[name].size for name in self._random_inputs if name in probe.feed)
        return count > _MOST_STORED_INPUTS and not probe.is_given

    def with_drawn_inputs(self, probe: Probe) -> Probe:
        if not self.is_too_large(probe):
            return probe
        feed = dict(probe.feed)
        for name in (name for name in self._random_inputs if feed[name].size > _POOL):
            pool = self._pools.setdefault(name, feed[name].reshape(-1)[:_POOL].copy())
            feed[name] = drawn_from(pool, feed[name].shape)
            self._drawn[id(feed[name])] = feed[name]
        return replace(probe, feed=feed)

    def split(self, feed: Tensors) -> tuple[Tensors, dict[str, Draw]]:
        """The inputs to store, and those to draw."""
        draws = {name: Draw(self._pools[name], v.shape) for name, v in feed.items() if id(v) in self._drawn}
        return {name: values for name, values in feed.items() if name not in draws}, draws


def _with_own_outputs(probes: Sequence[Probe], runner: Runnable, artifact: Guarded) -> Iterator[Probe]:
    """The probes with the artifact's outputs for the original's. One that a static artifact refuses is left out."""
    for probe in probes:
        if not probe.expected:
            yield probe
        elif artifact.takes(probe):
            try:
                outputs = runner.run(probe.feed)
            except WorkerError as error:
                if isinstance(error, WorkerDiedError) or not (artifact.has_fixed_shapes or probe.may_raise):
                    raise ValidationError(f"the artifact fails at {probe.sizes}: {brief(error)}") from None
                continue
            own = {name: outputs[name] for name in probe.expected if name in outputs}
            same = [name for name in own if own[name].shape == probe.expected[name].shape]
            undefined = {name: places for name, places in probe.undefined.items() if name in same}
            yield replace(probe, expected=own, undefined=undefined)


def _decode(baseline: Baseline, pools: _Pools, run: Run) -> RecordedText | None:
    """The greedy tokens after a random prompt. None if the model is no decoder."""
    try:
        decoder = ProbedDecoder(baseline.scenarios)
    except BadInputError:
        return None
    spec = decoder.plan
    vocabulary = (baseline.analysis.info(baseline.flow.graph.outputs[0]).shape or (0,))[-1]
    if not (spec.has_state or baseline.options.generate or vocabulary == decoder.later.roles[spec.tokens].limit):
        return None  # an encoder also takes tokens, and gives a vector for each
    start = pools.with_drawn_inputs(Probe({}, "", decoder.start()))
    prompt = decoder.prompt_in(start.feed)
    try:
        tokens, _ = decoder.generate(run, start.feed, prompt, baseline.options.generate or _STEPS)
    except WorkerError:
        return None  # such as a decoder that takes only the steps after the first
    feed, draws = pools.split({n: v for n, v in start.feed.items() if n not in spec.names("state")})
    return RecordedText(spec, Case(replace(start, feed=feed), draws), prompt, tokens, decoder.table)


def _largest_whole(probes: Sequence[Probe]) -> int:
    outputs = [values for probe in probes for values in (probe.expected or {}).values()]

    def total(limit: int) -> int:
        return sum(values.size if _is_whole(values, limit) else stored_count(values.shape) for values in outputs)

    return next((limit for limit in _WHOLE_SIZES if total(limit) <= _BUDGET), _WHOLE_SIZES[-1])


def _is_whole(values: np.ndarray, largest_whole: int) -> bool:
    return values.size <= max(largest_whole, stored_count(values.shape))


def _case(probe: Probe, pools: _Pools, known: Expectations, largest_whole: int, logits: str | None) -> Case:
    outputs = dict(probe.expected or {})
    if logits in outputs and outputs[logits].ndim == 3 and outputs[logits].shape[1] > 1 and not probe.undefined:
        outputs[logits + LAST] = outputs[logits][:, -1:]
    ties = {name: moved for name, moved in probe.ties.items() if moved.any()}
    expected, shapes = {}, {}
    for name, values in outputs.items():
        if _is_whole(values, largest_whole) or name in probe.noisy:
            expected[name] = np.zeros_like(values) + 1 if name in probe.noisy else values  # only its shape counts
        elif name not in ties and name not in probe.tie_shapes:  # a summary cannot leave out the values at a near tie
            scale = known.scales.get(name.removesuffix(LAST), 0)
            expected |= summarised(name, values, scale, probe.undefined)
            shapes[name] = values.shape
        release_pages()
    feed, draws = pools.split(probe.feed)
    ties = {name: moved for name, moved in ties.items() if name in expected}
    return Case(replace(probe, feed=feed, expected=probe.expected and expected, ties=ties, reaches=[]), draws, shapes)


def within_budget(cases: Sequence[Case], most_bytes: int) -> list[Case]:
    """Drop the largest cases until the rest fit. The user's feeds stay, and for each dim a case at its largest size."""

    def bytes_of(case: Case) -> int:
        return sum(values.nbytes for values in (*case.probe.feed.values(), *(case.probe.expected or {}).values()))

    def is_spare(case: Case) -> bool:
        others = [other.probe.sizes for other in kept if other is not case and other.probe.expected]
        is_exceeded = all(any(sizes.get(dim, 0) >= size for sizes in others) for dim, size in case.probe.sizes.items())
        return is_exceeded and not case.probe.is_given

    kept = list(cases)
    for case in sorted(cases, key=bytes_of, reverse=True):
        if sum(bytes_of(own) for own in kept if not own.probe.is_given) <= most_bytes or len(kept) <= _FEWEST_KEPT:
            break
        if is_spare(case):
            kept = [other for other in kept if other is not case]
    return kept


def summarised(name: str, values: np.ndarray, scale: float, undefined: Mapping[str, np.ndarray]) -> Tensors:
    """The two arrays that stand for a large output. Positions that have no defined value count as zeros."""
    if name in undefined:
        values = np.where(undefined[name], np.zeros([], values.dtype), values)
    return {name: sample_of(values), name + SUMMARY: summary_of(values, scale)}
