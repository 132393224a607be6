"""Check what no probe of the artifact can show, on a twin: a changed copy of the model, converted in the same way.

noise          r = RandomNormalLike(x)     ->   a fixed draw
a decision     y = If(c)                   ->   y = If((c or switches[0]) and not switches[1])
a flat output  y = Sigmoid(Conv(x))        ->   the Conv's result is an output too
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...errors import ShapefixError, WorkerError, brief
from ...ir.model import Builder, Model, onnx_type
from ...onnx_io.exporter import clone
from ...passes.shape_fix import fix_model
from ...results import Objection
from ..comparator import Standard, judge, tolerance_for
from ..context import Trial
from ..io_mapping import InterfaceError
from ..locate import exposing
from ..metrics import COARSE
from ..noise.fixed_noise import is_random, pin_noise
from ..probes.plan import Case, Probe
from ..reference.expectations import outline, with_probes
from ..reference.instruments import PREFIX, add_input, rewrite_nodes, rewrite_results
from ..reference.oracle import NoOracleError, Oracle, Subject
from ..reference.reference_outputs import Answerer
from ..runners import cheaper_probes
from ..verdict import doubt, fault
from .branch_counters import Watcher
from .branch_points import Decision, conditions_of, find_decisions
from .outputs import FINITE, VARIED, output_cases, reached_outputs, sources_of
from .search import base_probe

_SWITCHES = f"{PREFIX}_switches"
_MOST_RUNS = 120


@dataclass
class TwinResult:
    reached: set[Case] = field(default_factory=set)
    impossible: set[Case] = field(default_factory=set)  # the original fails whenever it is forced there
    objections: list[Objection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_twin(trial: Trial, missing: set[Case]) -> TwinResult:
    flow = trial.validator.flow
    # The twin repeats the probes with noise, and so gets to what they reach without being forced.
    missing = missing - {case for probe in _noisy_probes(trial) for case in probe.reaches}
    decisions = [decision for decision in find_decisions(flow) if missing.intersection(decision.cases)]
    flat = [t for t in flow.graph.outputs if Case("output", t.name, VARIED) in missing]
    sources = {tensor.name: [source.name for source in sources_of(flow, tensor)] for tensor in flat}
    if not (decisions or flat or is_random(flow.analysis.model)):
        return TwinResult()
    trial.say("checking a twin, for what the probes cannot reach")
    twin = _Twin(trial, decisions, list(dict.fromkeys(name for names in sources.values() for name in names)))
    try:
        with contextlib.closing(twin.oracle):
            return twin.check(missing, sources)
    except (WorkerError, ShapefixError, NoOracleError, InterfaceError) as error:
        reason = f"what the probes cannot reach could not be checked on a twin: {brief(error)}"
        return TwinResult(objections=[doubt("coverage", reason)])
    finally:
        trial.worker.stop()


def _noisy_probes(trial: Trial) -> list[Probe]:
    return cheaper_probes([p for p in trial.expectations.probes if p.noisy and p.expected and not p.partial])


class _Twin:
    def __init__(self, trial: Trial, decisions: Sequence[Decision], exposed: Sequence[str]) -> None:
        self.trial, self.decisions, self.exposed = trial, decisions, exposed
        validator = trial.validator
        model = validator.subject.model
        self.model = exposing(model, exposed, keep_outputs=True) if exposed else clone(model)
        pin_noise(self.model)
        self.levers = {decision.node.name: _levers(validator.flow, decision) for decision in decisions}
        self.places = {
            name: 2 * i for i, name in enumerate(dict.fromkeys(n for ns in self.levers.values() for n in ns))
        }
        if self.places:
            _add_switches(self.model, validator.flow, self.places)
        subject = Subject(None, self.model, self.model, {}, validator.subject.last_token)
        self.oracle = Oracle(subject, validator.scratch, trial.options)

    def check(self, missing: set[Case], sources: dict[str, list[str]]) -> TwinResult:
        trial, flow, result = self.trial, self.oracle.subject.flow, TwinResult()
        assert trial.conversion and trial.standard
        answerer = Answerer(self.oracle, flow)
        probes = [*self._plain_probes(answerer), *self._forced_probes(answerer, missing, result)]
        if not probes:
            return result
        known = with_probes(outline(flow), probes)
        fixed = clone(self.model)
        fix_model(fixed, trial.validator.subject.last_token)
        runner = SimpleNamespace(run=trial.conversion.converter(trial.format.name)(fixed))
        is_rough = trial.standard.tolerance.is_coarse
        standard = Standard(known, COARSE if is_rough else tolerance_for(known, trial.options), self.oracle)
        judgement = judge(runner, standard, trial.say, trial.format.narrows_types)
        matched = sum(check.status == "match" for check in judgement.probes)
        result.notes = [f"a twin, for what the probes cannot reach, matched at {matched} of {len(probes)} probes"]
        result.notes += [f"in its twin, {note}" for note in judgement.notes]
        result.objections = [
            fault("twin", f"in its twin, {o.reason}") for o in judgement.objections if o.kind == "fault"
        ]
        compared = [
            (probe, {output.name: output for output in check.outputs})
            for probe, check in zip(probes, judgement.probes, strict=True)
            if check.status == "match"
        ]
        outputs = reached_outputs(output_cases(flow), compared, known.saturating)
        result.reached = outputs | {case for probe, _ in compared for case in probe.reaches}
        result.reached |= {
            Case("output", name, VARIED)
            for name, names in sources.items()
            if all(Case("output", source, FINITE) in outputs for source in names)
        }
        return result

    def _with_switches(self, probe: Probe, on: Sequence[int] = (), label: str = "") -> Probe:
        switches = np.zeros(2 * len(self.places), np.float32)
        switches[list(on)] = 1
        return probe.variation(label, probe.feed | ({_SWITCHES: switches} if self.places else {}))

    def _plain_probes(self, answerer: Answerer) -> list[Probe]:
        """All that noise kept the artifact from being compared on, or else a few."""
        few = {id(probe): probe for probe in self.trial.small_probes() if self.exposed}
        answered = []
        for probe in _noisy_probes(self.trial) or few.values():
            copy = replace(self._with_switches(probe), reaches=probe.reaches, steered=probe.steered)
            if self.exposed:
                copy = answerer.answer(copy)
                copy.expected = copy.expected and self.oracle.as_delivered(copy.expected)
            else:
                copy.expected = probe.expected
            answered.append(replace(copy, undefined=probe.undefined))
        return [probe for probe in answered if probe.expected]

    def _forced_probes(self, answerer: Answerer, missing: set[Case], result: TwinResult) -> Iterator[Probe]:
        """A setting of the switches that reaches something new starts a further search, for nested cases."""
        wanted = {case for decision in self.decisions for case in decision.cases} & missing
        starts: list[tuple[Probe, tuple[int, ...]]] = [(probe, ()) for probe in self._bases()]
        runs, refused = 0, set[Case]()
        with contextlib.closing(Watcher(self.oracle, self.decisions)) as watcher:
            for base, on in starts:
                for decision in self.decisions:
                    for switch in (
                        self.places[name] + way for name in self.levers[decision.node.name] for way in (0, 1)
                    ):
                        if not wanted.intersection(decision.cases) or (runs := runs + 1) > _MOST_RUNS:
                            break
                        probe = self._with_switches(base, (*on, switch))
                        try:
                            new = wanted.intersection(reached := watcher.reached(probe.feed))
                        except WorkerError:
                            refused |= wanted.intersection(decision.cases)
                            continue
                        if new:
                            label = f"{base.label}, " * bool(base.label) + f"forced into {min(new)}"
                            forced = replace(probe, label=label, optional=True, steered=[_SWITCHES])
                            for answered in answerer.answer_all([forced], like=base):
                                answered.expected = answered.expected and self.oracle.as_delivered(answered.expected)
                                wanted -= new
                                starts.append((base, (*on, switch)))
                                yield replace(answered, reaches=reached)
        # A model may be unable to go on from an empty selection. A branch that fails may only need other sizes.
        result.impossible = {case for case in refused & wanted if case.outcome == "empty"}

    def _bases(self) -> list[Probe]:
        probes, bases = self.trial.expectations.probes, []
        for scenario in self.trial.validator.cases:
            own = [probe for probe in probes if probe.flags == scenario.flags and probe.expected and not probe.partial]
            longest = max(cheaper_probes(own), key=lambda probe: probe.volume, default=None)
            bases += [probe for probe in (base_probe(own, scenario), longest) if probe]
        return list({id(probe): probe for probe in bases}.values())


def _levers(flow: Flow, decision: Decision) -> list[str]:
    """The tensors that can force the decision: its conditions, or else what it selects from."""
    node = decision.node
    if node.op == "NonMaxSuppression":
        return [node.name] if len(node.inputs) > 4 and node.inputs[4].name else []
    conditions = conditions_of(flow, decision) or [t for t in node.inputs[:1] if node.op == "NonZero" and t.inputs]
    return [tensor.name for tensor in conditions]


def _add_switches(model: Model, flow: Flow, places: dict[str, int]) -> None:
    """Each lever gets two switches: one sets it, and the next clears it."""
    switches = add_input(model, _SWITCHES, np.float32, [2 * len(places)])
    dtypes = {t.name: flow.analysis.info(t).dtype for node in flow.nodes for t in node.outputs if t.name in places}

    def pair(builder: Builder, name: str) -> list[gs.Tensor]:
        values = (builder.op("Gather", switches, places[name] + way) for way in (0, 1))
        return [builder.op("Greater", value, np.float32(0.5)) for value in values]

    def forced(builder: Builder, tensor: gs.Tensor, name: str) -> gs.Tensor:
        op, (sets, clears) = builder.op, pair(builder, name)
        if dtypes[name] == np.bool_:
            return op("And", op("Or", tensor, sets), op("Not", clears))
        return op("Where", op("Or", sets, clears), op("Cast", sets, to=onnx_type(dtypes[name])), tensor)

    def with_forced_threshold(builder: Builder, node: gs.Node) -> None:
        if node.op == "NonMaxSuppression" and node.name in places:
            sets, clears = pair(builder, node.name)
            lowered = builder.op("Where", sets, np.float32(-1e30), node.inputs[4])
            node.inputs[4] = builder.op("Where", clears, np.float32(1e30), lowered)
        builder.nodes.append(node)

    rewrite_results(model, dtypes, forced)
    rewrite_nodes(model, with_forced_threshold)
