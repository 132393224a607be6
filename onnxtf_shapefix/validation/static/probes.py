"""The probes of a static artifact: on both sides of each signature, and at both ends of the cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...formats.tflite_static.dispatch import Sizes, choose_signature, has_own_padding
from ...formats.tflite_static.manifest import Manifest, evaluate, read_manifest
from ..context import Context
from ..probes.feeds import Padding, sizes_of
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .names import in_onnx_terms
from .padding import settle_padding

_PADDINGS: tuple[Padding, ...] = ("none", "right", "left")
_MOST_ROWS = 5  # each is a run of its own


def plan(context: Context) -> list[Probe]:
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    if manifest.decoder:
        probes = [
            probe for scenario in context.baseline.scenarios for probe in _decoder_probes(context, scenario, manifest)
        ]
        return probes + [probe for probe in context.baseline.probes if probe.is_given]
    if not any(manifest.signatures.values()):
        return context.baseline.probes
    probes = list({(*p.sizes.items(), p.label): p for p in _encoder_probes(context, manifest)}.values())
    if context.conversion:
        manifest = settle_padding(context, manifest, probes + _without_padding(context, probes))
    if any(port.usual is not None for port in manifest.inputs.values()):
        probes += _without_padding(context, probes)
    unserved = [p for p in probes if not (is_served(manifest, p) or p.past_bound)]
    # A few are enough to show that such sizes raise an error.
    spare = {id(probe) for probe in unserved[1:-1] if not is_requested(probe)}
    return [probe for probe in probes if id(probe) not in spare]


def _without_padding(context: Context, probes: list[Probe]) -> list[Probe]:
    """The padded ones again, with every token shown."""
    roles, found = context.baseline.scenarios[0].roles, []
    for probe in (probe for probe in probes if probe.is_padded and not probe.past_bound):
        shown = {n: np.full_like(probe.feed[n], not role.inverted) for n, role in roles.items() if role.kind == "mask"}
        found.append(replace(probe.variation("all shown", probe.feed | shown), is_padded=False))
    return found


def is_served(manifest: Manifest, probe: Probe) -> bool:
    sizes = probe.sizes | ({manifest.batch: 1} if manifest.batch else {})
    if (key := choose_signature(manifest, sizes)) is None:
        return False
    return manifest.signatures[key].items() <= sizes.items() or not has_own_padding(manifest, probe.feed)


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


def _decoder_probes(context: Context, scenario: Scenario, manifest: Manifest) -> Iterator[Probe]:
    assert manifest.decoder
    length, room = manifest.decoder.cache_length, manifest.signatures["decode"].get("context", 0)
    chunks = [sizes["fresh"] for sizes in manifest.signatures.values() if sizes.get("fresh", 1) > 1]
    # The last token of a prompt takes a step, so a chunk is full at one token more than its size.
    prompts = [(0, 1, "one token"), (0, 3, "single steps"), (0, 7, "a short prompt")]
    prompts += [(0, chunk + more, f"around prefill_{chunk}") for chunk in chunks for more in (0, 1, 2)]
    prompts += [(0, min(sum(chunks) + 9, length), "several chunks")]
    steps = [(1, 1, "a step"), (length // 2, 1, "a step"), (length - 1, 1, "the cache's last place")]
    continued = [(5, 7, "a chunk after a cache"), (length - 6, 6, "too near the end for a chunk")]
    continued += [(length - chunk - 1, chunk + 1, "a chunk at the cache's end") for chunk in chunks]
    full = [(length, 1, "past the cache")]
    # Exporters trace a merged decoder's later branch with one token, and some leave its causal mask out.
    switch = [on for name, on in scenario.flags.items() if manifest.inputs[name].purpose == "use_cache"]
    cases = prompts + steps + continued + full if not switch else steps + full if all(switch) else prompts
    for turn, (past, fresh, label) in enumerate(cases):
        encoded = min(room, (5, 1, 12, room)[turn % 4])
        sizes = {"batch": 2 if turn == 1 else 1, "past": past, "fresh": fresh, "context": encoded}
        if past >= 0 and (past + fresh <= length or past == length):
            yield from decoder_probe(scenario, manifest, sizes, label)
    for fresh in context.options.lengths if cases[0] in prompts else ():
        sizes = {"batch": 1, "past": 0, "fresh": fresh, "context": min(room, 5)}
        yield from (replace(p, length=fresh) for p in decoder_probe(scenario, manifest, sizes, f"length {fresh}"))


def decoder_probe(scenario: Scenario, manifest: Manifest, sizes: Sizes, label: str) -> list[Probe]:
    """Empty where the original does not take these sizes, unless they are past a bound."""
    shapes = {name: tuple(evaluate(dim, sizes) for dim in port.shape or ()) for name, port in manifest.inputs.items()}
    given, planner = sizes_of(scenario.analysis, shapes), scenario.planner
    free = {dim: given[dim] for dim in planner.free}
    if any(not rule.holds(free) and not rule.is_upper_bound for rule in planner.rules):
        return []
    probe = scenario.probe(Choice(free, label))
    if any(values.shape != shapes[name] for name, values in probe.feed.items()):
        return []
    for name, values in probe.feed.items():
        port = manifest.inputs[name]
        if port.usual is not None and port.purpose != "positions":
            values[...] = port.usual
        elif port.purpose == "encoder_mask" and sizes["context"] > 5:
            values[..., -2:] = 0
    return [probe]
