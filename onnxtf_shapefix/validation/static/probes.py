"""The probes of a static artifact: on both sides of each signature and threshold, and at both ends of the cache."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ...analysis.shapes import expr as ex
from ...analysis.shapes.facts import Constraint
from ...formats.tflite_static.dispatch import Sizes
from ...formats.tflite_static.manifest import Manifest, evaluate, read_manifest
from ...ir.decoder import Purpose
from ..context import Context
from ..probes.feeds import Padding, sizes_of
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .names import in_onnx_terms

_PADDINGS: tuple[Padding, ...] = ("none", "right", "left")
_MOST_ROWS = 5  # each is a run of its own
_MOST_THRESHOLDS = 6


def plan(context: Context) -> list[Probe]:
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    if manifest.decoder:
        scenarios, lengths = context.baseline.scenarios, context.options.lengths
        probes = [probe for scenario in scenarios for probe in decoder_probes(scenario, manifest, lengths)]
        return probes + _given_probes(context)
    if not any(manifest.signatures.values()):
        return context.baseline.probes
    probes = list({(*p.sizes.items(), p.label): p for p in _encoder_probes(context, manifest)}.values())
    if any(port.usual is not None for port in manifest.inputs.values()):
        probes += _without_padding(context, probes)
    unsupported = [p for p in probes if not (is_supported(manifest, p) or p.past_bound)]
    # A few are enough to show that such sizes raise an error.
    spare = {id(probe) for probe in unsupported[1:-1] if not is_requested(probe)}
    return [probe for probe in probes if id(probe) not in spare]


def _given_probes(context: Context) -> list[Probe]:
    """The user's feeds. Without any, the probes of the dynamic formats need not be run at all."""
    return [probe for probe in context.baseline.probes if probe.is_given] if context.options.feeds else []


def _without_padding(context: Context, probes: list[Probe]) -> list[Probe]:
    """The padded ones again, with every token shown."""
    roles, found = context.baseline.scenarios[0].roles, []
    for probe in (probe for probe in probes if probe.is_padded and not probe.past_bound):
        shown = {n: np.full_like(probe.feed[n], not role.inverted) for n, role in roles.items() if role.kind == "mask"}
        found.append(replace(probe.variation("all shown", probe.feed | shown), is_padded=False))
    return found


def is_supported(manifest: Manifest, probe: Probe) -> bool:
    """Whether the manifest of a model without a cache promises an answer to this probe."""
    sizes = probe.sizes | ({manifest.batch: 1} if manifest.batch else {})
    if any(own.items() <= sizes.items() for own in manifest.signatures.values()):
        return True
    if probe.feed and any(port.rules_out_padding(probe.feed[name]) for name, port in manifest.inputs.items()):
        return False
    return any(
        all(sizes[dim] == size or (sizes[dim] < size and dim in manifest.padded) for dim, size in own.items())
        for own in manifest.signatures.values()
    )


def is_requested(probe: Probe) -> bool:
    return probe.is_given or probe.length is not None


def _encoder_probes(context: Context, manifest: Manifest) -> Iterator[Probe]:
    *_, longest = signatures = list(manifest.signatures.values())
    for probe in context.baseline.probes:
        fits = all(probe.sizes[dim] <= (size if size > 1 else _MOST_ROWS) for dim, size in longest.items())
        if fits or probe.past_bound or is_requested(probe):
            yield probe
    for scenario in context.baseline.scenarios:
        planner = scenario.planner
        for number, own in enumerate(signatures):
            batches = [dim for dim in planner.batches if own.get(dim) == 1]
            lengths = [dim for dim in own if dim not in batches]
            cases = [(own, "a signature's size")] * (2 if number == 0 else 1)
            cases += [(own | {dim: 3}, "several rows") for dim in batches if number == 0]
            cases += [(own | {dim: own[dim] - 1}, "just under a signature") for dim in lengths if own[dim] > 1]
            cases += [(own | {dim: own[dim] + 1}, "just over a signature") for dim in lengths]
            for turn, (sizes, label) in enumerate(cases):
                free = {dim: sizes.get(dim, 1) for dim in planner.free}
                if planner.allowed(free):
                    label += ", again" * (turn == 1 and sizes is own)
                    yield scenario.probe(Choice(free, label), _PADDINGS[turn % 3], turn)


def decoder_probes(scenario: Scenario, manifest: Manifest, lengths: Sequence[int]) -> Iterator[Probe]:
    """`lengths` are those of the prompts that the user asked for."""
    assert manifest.decoder
    length, room = manifest.decoder.cache_length, manifest.signatures["decode"].get("context", 0)
    chunks, thresholds = manifest.chunks, _thresholds(scenario, manifest)
    # The last token of a prompt takes a step, so a chunk is full at one token more than its size.
    prompts = [(0, 1, "one token"), (0, 3, "single steps"), (0, 7, "a short prompt")]
    prompts += [(0, chunk + more, f"around prefill_{chunk}") for chunk in chunks for more in (0, 1, 2)]
    prompts += [(0, min(sum(chunks) + 9, length), "several chunks"), (0, length, "a prompt that fills the cache")]
    prompts += [(0, total + more, "near a threshold") for total in thresholds for more in (-1, 0)]
    steps = [(1, 1, "a step"), (length // 2, 1, "a step"), (length - 1, 1, "the cache's last place")]
    steps += [(total - 1 + more, 1, "a step near a threshold") for total in thresholds for more in (-1, 0)]
    continued = [(5, 7, "a chunk after a cache"), (length - 6, 6, "too near the end for a chunk")]
    continued += [(length - chunk - 1, chunk + 1, "a chunk at the cache's end") for chunk in chunks]
    full = [(length, 1, "past the cache")]
    # Exporters trace a merged decoder's later branch with one token, and some leave its causal mask out.
    switch = [on for name, on in scenario.flags.items() if manifest.inputs[name].purpose == Purpose.USE_CACHE]
    cases = prompts + steps + continued + full if not switch else steps + full if all(switch) else prompts
    tried = set()
    for turn, (past, fresh, label) in enumerate(cases):
        encoded = min(room, (5, 1, 12, room)[turn % 4])
        sizes = {"batch": 2 if turn == 1 else 1, "past": past, "fresh": fresh, "context": encoded}
        fits = past >= 0 and (past + fresh <= length or past == length)
        if fits and (past, fresh) not in tried and (manifest.decoder.caches or not past):
            tried.add((past, fresh))
            yield from decoder_probe(scenario, manifest, sizes, label)
    for fresh in lengths if cases[0] in prompts else ():
        sizes = {"batch": 1, "past": 0, "fresh": fresh, "context": min(room, 5)}
        yield from (replace(p, length=fresh) for p in decoder_probe(scenario, manifest, sizes, f"length {fresh}"))


def _thresholds(scenario: Scenario, manifest: Manifest) -> list[int]:
    """The lengths of a sequence at which a comparison of sizes changes its outcome, in a prompt or in a step."""
    assert manifest.decoder
    analysis, totals = scenario.analysis, range(2, manifest.decoder.cache_length + 1)

    @cache
    def sizes_at(total: int, is_step: bool) -> Sizes:
        past = total - 1 if is_step else 0
        return sizes_of(
            analysis, _input_shapes(manifest, {"batch": 1, "past": past, "fresh": total - past, "context": 5})
        )

    def first_as_at_the_end(rule: Constraint, is_step: bool) -> int:
        last = rule.holds(sizes_at(totals[-1], is_step))
        return totals[bisect.bisect_left(totals, True, key=lambda total: rule.holds(sizes_at(total, is_step)) == last)]

    excesses = {own for facts in (analysis.facts, *analysis.graph_facts.values()) for own in facts.thresholds}
    rules = [Constraint(excess, False) for excess in excesses if ex.is_known(excess)]
    found = {first_as_at_the_end(rule, is_step) for rule in rules for is_step in (False, True)}
    return sorted(found - {totals[0]})[-_MOST_THRESHOLDS:]


def _input_shapes(manifest: Manifest, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {name: tuple(evaluate(dim, sizes) for dim in port.shape or ()) for name, port in manifest.inputs.items()}


def decoder_probe(scenario: Scenario, manifest: Manifest, sizes: Sizes, label: str) -> list[Probe]:
    """The probe of these sizes, or none if the original does not take them and they are not past a bound."""
    assert manifest.decoder
    shapes = _input_shapes(manifest, sizes)
    given, planner = sizes_of(scenario.analysis, shapes), scenario.planner
    free = {dim: given[dim] for dim in planner.free}
    if any(not rule.holds(free) and not rule.is_upper_bound for rule in planner.rules):
        return []
    probe = scenario.probe(Choice(free, label, is_requested=True))
    if any(values.shape != shapes[name] for name, values in probe.feed.items()):
        return []
    for name, values in probe.feed.items():
        port = manifest.inputs[name]
        if port.usual is not None and port.purpose != Purpose.POSITIONS:
            values[...] = port.usual
        elif port.purpose == Purpose.ENCODER_MASK and sizes["context"] > 5:
            values[..., -2:] = 0
        elif port.purpose == Purpose.LOGITS_TO_KEEP:
            values[...] = 1
        elif port.purpose == Purpose.TOKENS and manifest.decoder.embeddings:
            values[..., 2::3] = -1  # these take the caller's embeddings
    return [probe]
