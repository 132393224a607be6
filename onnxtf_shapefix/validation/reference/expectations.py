"""The expected outputs of a model's probes, with what else is needed to judge an artifact by them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...analysis.shapes.analysis import Analysis
from ...runtime.runner import Port
from ..magnitudes import lowest_magnitude, typical_magnitude
from ..probes.plan import CoverageGoal, Probe, Scenario
from .oracle import Oracle
from .padding import mark_undefined
from .repair_evidence import padded_evidence, row_evidence
from .sensitivity import saturating_outputs
from .ties import tied_outputs

GIVEN = "given answers"
_MEASURED_PROBES = 9


@dataclass
class Expectations:
    """All that is needed to judge an artifact."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    dims: list[str]
    probes: list[Probe]
    half_precision: bool = False
    scales: dict[str, float] = field(default_factory=dict)  # each output's typical magnitude
    problem: str = ""  # why there are no answers
    notes: list[str] = field(default_factory=list)  # the corrections to the oracle's copy
    lowest_scales: dict[str, float] = field(default_factory=dict)  # the magnitude of its small values
    saturating: list[str] = field(default_factory=list)  # outputs that come from a Sigmoid or the like
    tied: list[str] = field(default_factory=list)  # outputs that a near tie can change
    cases: list[CoverageGoal] = field(default_factory=list)  # what the probes have to reach
    empty_probes: list[Probe] = field(default_factory=list)  # run after the others, and used for nothing else


def outline(flow: Flow) -> Expectations:
    """What the graph alone says. It has no probes yet."""
    analysis = flow.analysis
    dependent = analysis.dependent_dims()
    return Expectations(
        _ports(analysis, flow.graph.inputs), _ports(analysis, flow.graph.outputs),
        [name for name in analysis.dims.places if not isinstance(dependent.get(name), int)], [],
        computes_in_float16(analysis), saturating=saturating_outputs(flow), tied=tied_outputs(flow),
    )  # fmt: skip


def computes_in_float16(analysis: Analysis) -> bool:
    """Weights that are merely stored as float16 and cast at once lose nothing more at run time."""
    return any(info.dtype == np.float16 and info.constant is None for info in analysis.infos.values())


def _ports(analysis: Analysis, tensors: Sequence[gs.Tensor]) -> dict[str, Port]:
    infos = {tensor.name: analysis.info(tensor) for tensor in tensors}
    return {
        name: Port(str(info.dtype), None if info.shape is None else tuple(info.static_shape or ()))
        for name, info in infos.items()
    }


def with_evidence(scenarios: list[Scenario], answered: list[Probe], oracle: Oracle, other_sizes: bool) -> list[Probe]:
    """Mark what padding leaves undefined, and add the probes whose expected outputs have another source."""
    probes = [replace(probe, undefined={}) for probe in answered]
    for scenario in scenarios:
        own = [probe for probe in probes if probe.flags == scenario.flags or not probe.flags]
        mark_undefined(scenario, own, oracle)
        probes += padded_evidence(scenario, [probe for probe in own if not probe.optional], oracle)
        probes += row_evidence(scenario, oracle) if other_sizes else []
    probes += [] if oracle.rounding else [_as_given(probe) for probe in probes if probe.answers and not probe.partial]
    for probe in probes:
        probe.expected = probe.expected and oracle.as_delivered(probe.expected)
        probe.undefined = oracle.as_delivered(probe.undefined)
    return probes


def _as_given(probe: Probe) -> Probe:
    """The probe with the outputs that the user gave for it, which are at full precision."""
    shapes = {name: values.shape for name, values in (probe.expected or {}).items()}
    fitting = [name for name, values in probe.answers.items() if values.shape == shapes.get(name)]
    return replace(
        probe.unanswered(), evidence=GIVEN, expected=probe.answers, partial=True, past_bound=False, noisy=probe.noisy,
        undefined={name: places for name, places in probe.undefined.items() if name in fitting},
    )  # fmt: skip


def with_probes(known: Expectations, probes: list[Probe]) -> Expectations:
    """Add the probes, and each output's magnitudes: medians over probes, as one's values may be small by chance."""
    ordinary = [probe.expected for probe in probes if probe.expected and not probe.edge_inputs]

    def medians(measure: Callable[[np.ndarray], float | None]) -> dict[str, float]:
        found = {}
        for name in known.outputs:
            answers = [expected[name] for expected in ordinary if name in expected]
            spread = answers[:: max(len(answers) // _MEASURED_PROBES, 1)]
            magnitudes = [magnitude for magnitude in map(measure, spread) if magnitude]
            found[name] = float(np.median(magnitudes)) if magnitudes else 0.0
        return found

    return replace(known, probes=probes, scales=medians(typical_magnitude), lowest_scales=medians(lowest_magnitude))
