"""Run the probes on the oracle, and work out what an artifact is then held to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...errors import WorkerError, brief
from ...formats.running import Port
from ...shapes.analysis import Analysis
from ..compare import typical_magnitude
from ..probes.planning import Probe, Scenario
from ..probes.sizing import Choice
from .oracle import NoOracleError, Oracle
from .padding import mark_undefined
from .repair_evidence import padded_evidence, row_evidence

GIVEN = "given answers"


@dataclass
class Expectations:
    """All that is needed to judge an artifact. A golden file stores exactly this."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dims: list[str]
    probes: list[Probe]
    half_precision: bool = False
    scales: dict[str, float] = field(default_factory=dict)
    problem: str = ""  # why there are no answers
    notes: list[str] = field(default_factory=list)  # the corrections to the oracle's copy


def expect(
    analysis: Analysis, cases: list[Scenario], probes: list[Probe], oracle: Oracle, only_these: bool = False
) -> Expectations:
    def ports(tensors: list[gs.Tensor]) -> dict[str, Port]:
        infos = {tensor.name: analysis.info(tensor) for tensor in tensors}
        return {
            name: Port(str(i.dtype), None if i.shape is None else tuple(i.static_shape or ()))
            for name, i in infos.items()
        }

    graph = analysis.model.graph
    # Weights that are merely stored as float16 and cast at once lose nothing more at run time.
    half = any(i.dtype == np.float16 and i.constant is None for i in analysis.infos.values())
    dims = [name for name in analysis.dims.places if not isinstance(analysis.dependent_dims().get(name), int)]
    result = Expectations(ports(graph.inputs), ports(graph.outputs), dims, [], half)
    try:
        for number, probe in enumerate(probes, 1):
            oracle.options.say(f"onnxruntime: probe {number} of {len(probes)}")
            result.probes.append(_answered(probe, oracle))
        for scenario in cases:
            own = [probe for probe in result.probes if probe.flags == scenario.flags or not probe.flags]
            result.probes += [] if only_these else _replacements(scenario, own, oracle)
            mark_undefined(scenario, own, oracle)
            result.probes += padded_evidence(scenario, own, oracle)
            result.probes += [] if only_these else row_evidence(scenario, oracle)
        result.probes += [] if oracle.rounding else _given_answers(result.probes)
    except NoOracleError as error:
        result.probes, result.problem = [], str(error)
    for probe in result.probes:
        probe.expected = probe.expected and oracle.as_delivered(probe.expected)
        probe.undefined = oracle.as_delivered(probe.undefined)
    for name in result.outputs:
        answers = [probe.expected[name] for probe in result.probes if probe.expected and name in probe.expected]
        magnitudes = [magnitude for magnitude in map(typical_magnitude, answers) if magnitude]
        result.scales[name] = float(np.median(magnitudes)) if magnitudes else 0.0
    result.notes = list(oracle.notes)
    return result


def _answered(probe: Probe, oracle: Oracle) -> Probe:
    if probe.skipped:
        return probe
    probe = replace(probe, evidence=oracle.source_for(probe.sizes), undefined={}, sensitivity={})
    try:
        probe.expected = oracle.run(probe.feed, probe.evidence)
        probe.seconds = oracle.seconds
    except WorkerError as error:
        probe.refusal = brief(error)
    return probe


def _given_answers(probes: list[Probe]) -> list[Probe]:
    """The user's answers are a second oracle for their feed. They are at full precision."""
    return [
        replace(
            probe, evidence=GIVEN, expected=probe.answers, partial=True, past_bound=False, refusal="", sensitivity={},
            undefined={
                name: positions for name, positions in probe.undefined.items()
                if name in probe.answers and probe.expected and probe.answers[name].shape == probe.expected[name].shape
            },
        )
        for probe in probes
        if probe.answers
    ]  # fmt: skip


def _replacements(scenario: Scenario, probes: list[Probe], oracle: Oracle) -> list[Probe]:
    """The original has limits that the analysis could not see: look for sizes that it does accept."""
    planner, found = scenario.planner, []
    refused = [probe for probe in probes if probe.refusal and not (probe.past_bound or probe.is_given)]
    accepted = [probe for probe in probes if probe.expected]

    def attempt(sizes: dict[str, int], label: str) -> Probe:
        return _answered(scenario.probe(Choice({name: sizes[name] for name in planner.free}, label)), oracle)

    if scenario.options.lengths or scenario.options.dims:
        return []
    if len(refused) > len(accepted) and planner.lengths:
        for turn, size in enumerate((32, 64, 96, 128, 224, 256)):
            sizes = dict.fromkeys(planner.lengths, size) | dict.fromkeys(planner.batches, 1 + turn % 2)
            found.append(attempt(sizes, "a rounder size"))
        return found
    for probe in refused:
        if name := probe.long_dim:
            low, high, best = (
                max((p.sizes[name] for p in accepted if p.sizes[name] < probe.sizes[name]), default=0),
                probe,
                None,
            )
            while high.sizes[name] - low > 1:
                middle = attempt(probe.sizes | {name: (low + high.sizes[name]) // 2}, "longest that the original takes")
                low, high, best = (middle.sizes[name], high, middle) if middle.expected else (low, middle, best)
            found += [*filter(None, [best]), replace(high, label="past the longest", past_bound=True)]
    return found
