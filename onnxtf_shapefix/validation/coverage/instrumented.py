"""Check what no probe of the artifact can show, on an instrumented copy of the model that is converted the same way.

noise           r = RandomNormalLike(x)   ->   a fixed draw
a branch point  y = If(c)                 ->   y = If((c or force_true) and not force_false)
a router        i = TopK(scores)          ->   i = TopK(scores, or ones that send the tokens to each expert in turn)
a flat output   y = Sigmoid(Conv(x))      ->   the Conv's result is an output too
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...errors import ShapefixError, WorkerError, brief
from ...ir.builder import Builder
from ...ir.model import Model, onnx_type
from ...ir.rewrite import rewrite_nodes
from ...onnx_io.exporter import clone
from ...passes.shape_fix import fix_model
from ..comparator import cheaper_probes, run_comparison, tolerance_for
from ..comparison import Comparison, LoadedCandidate, Result
from ..context import Context
from ..io_mapping import InterfaceError
from ..locate import exposing
from ..metrics import COARSE
from ..noise.fixed_noise import fix_noise, is_random
from ..probes.plan import CoverageGoal, Probe
from ..reference.expectations import outline, with_probes
from ..reference.instruments import PREFIX, add_input, rewrite_results
from ..reference.oracle import NoOracleError, Oracle, Subject
from ..reference.reference_outputs import ReferenceRunner
from ..verdict import failure, inconclusive
from .branch_counters import BranchCounters
from .branch_points import BranchPoint, conditions_of, find_branch_points, goals_when_empty
from .outputs import FINITE, VARIED, output_goals, reached_outputs, sources_of
from .search import base_probe

_OVERRIDES = f"{PREFIX}_overrides"
_FIRST_EXPERT = f"{PREFIX}_first_expert"  # of the first token, or -1 to leave the routers alone
_NAME = "in an instrumented copy"
_MOST_RUNS = 120


@dataclass
class InstrumentedResult:
    reached: set[CoverageGoal] = field(default_factory=set)
    impossible: set[CoverageGoal] = field(default_factory=set)  # the original fails whenever it is forced there
    results: list[Result] = field(default_factory=list)


def check_instrumented(context: Context, missing: set[CoverageGoal]) -> InstrumentedResult:
    flow = context.baseline.flow
    # The copy repeats the probes with noise, and so gets to what they reach without being forced.
    missing = missing - {goal for probe in _noisy_probes(context) for goal in probe.reaches}
    points = [point for point in find_branch_points(flow) if missing.intersection(point.cases)]
    flat = [t for t in flow.graph.outputs if CoverageGoal("output", t.name, VARIED) in missing]
    sources = {tensor.name: [source.name for source in sources_of(flow, tensor)] for tensor in flat}
    if not (points or flat or is_random(flow.analysis.model)):
        return InstrumentedResult()
    context.say("checking an instrumented copy, for what the probes cannot reach")
    model = _InstrumentedModel(
        context, points, list(dict.fromkeys(name for names in sources.values() for name in names))
    )
    try:
        with contextlib.closing(model.oracle):
            return model.check(missing, sources)
    except (WorkerError, ShapefixError, NoOracleError, InterfaceError) as error:
        reason = f"what the probes cannot reach could not be checked {_NAME}: {brief(error)}"
        return InstrumentedResult(results=[Result(_NAME, [inconclusive("coverage", reason)])])
    finally:
        context.worker.stop()


def _noisy_probes(context: Context) -> list[Probe]:
    return cheaper_probes([p for p in context.expectations.probes if p.noisy and p.expected and not p.partial])


class _InstrumentedModel:
    def __init__(self, context: Context, points: Sequence[BranchPoint], exposed: Sequence[str]) -> None:
        self.context, self.exposed = context, exposed
        self.points = [point for point in points if point.node.op != "TopK"]
        self.routers = [point for point in points if point.node.op == "TopK"]
        baseline = context.baseline
        model = baseline.subject.model
        self.model = exposing(model, exposed, keep_outputs=True) if exposed else clone(model)
        fix_noise(self.model)
        self.conditions = {point.node.name: _conditions_to_force(baseline.flow, point) for point in self.points}
        self.places = {
            name: 2 * i for i, name in enumerate(dict.fromkeys(n for ns in self.conditions.values() for n in ns))
        }
        if self.places:
            _add_condition_overrides(self.model, baseline.flow, self.places)
        if self.routers:
            _add_router_overrides(self.model, baseline.flow, self.routers)
        subject = Subject(None, self.model, self.model, {}, baseline.subject.last_token)
        self.oracle = Oracle(subject, baseline.scratch, context.options)

    def check(self, missing: set[CoverageGoal], sources: dict[str, list[str]]) -> InstrumentedResult:
        context, flow, result = self.context, self.oracle.subject.flow, InstrumentedResult()
        assert context.conversion
        reference = ReferenceRunner(self.oracle, flow)
        probes = [*self._plain_probes(reference), *self._forced_probes(reference, missing, result)]
        probes += self._routed_probes(reference, missing)
        if not probes:
            return result
        known = with_probes(outline(flow), probes)
        fixed = clone(self.model)
        fix_model(fixed, context.baseline.subject.last_token)
        candidate = LoadedCandidate(
            context.conversion.converter(context.format.name)(fixed), context.format.narrows_types
        )
        tolerance = COARSE if context.comparison.tolerance.is_coarse else tolerance_for(known, context.options)
        found = run_comparison(Comparison(_NAME, candidate, known, tolerance, self.oracle), context.say)
        matched = sum(check.status == "match" for check in found.probes)
        notes = [
            f"an instrumented copy, for what the probes cannot reach, matched at {matched} of {len(probes)} probes"
        ]
        notes += [f"{_NAME}, {note}" for note in found.notes]
        failures = [objection for objection in found.objections if objection.kind == "fault"]
        objections = [failure("instrumented", f"{_NAME}, {objection.reason}") for objection in failures]
        result.results = [replace(found, objections=objections, notes=notes, comparison=None)]
        compared = [
            (probe, {output.name: output for output in check.outputs})
            for probe, check in zip(probes, found.probes, strict=True)
            if check.status == "match"
        ]
        outputs = reached_outputs(output_goals(flow), compared, known.saturating)
        result.reached = outputs | {goal for probe, _ in compared for goal in probe.reaches}
        result.reached |= {
            CoverageGoal("output", name, VARIED)
            for name, names in sources.items()
            if all(CoverageGoal("output", source, FINITE) in outputs for source in names)
        }
        return result

    def _with_overrides(self, probe: Probe, on: Sequence[int] = (), label: str = "") -> Probe:
        overrides = np.zeros(2 * len(self.places), np.float32)
        overrides[list(on)] = 1
        feed = probe.feed | ({_OVERRIDES: overrides} if self.places else {})
        return probe.variation(label, feed | ({_FIRST_EXPERT: np.array([-1], np.float32)} if self.routers else {}))

    def _plain_probes(self, reference: ReferenceRunner) -> list[Probe]:
        """All that noise kept the artifact from being compared on, or else a few."""
        few = {id(probe): probe for probe in self.context.small_probes() if self.exposed}
        answered = []
        for probe in _noisy_probes(self.context) or few.values():
            copy = replace(self._with_overrides(probe), reaches=probe.reaches, edge_inputs=probe.edge_inputs)
            if self.exposed:
                copy = reference.answer(copy)
                copy.expected = copy.expected and self.oracle.as_delivered(copy.expected)
            else:
                copy.expected = probe.expected
            answered.append(replace(copy, undefined=probe.undefined))
        return [probe for probe in answered if probe.expected]

    def _forced_probes(
        self, reference: ReferenceRunner, missing: set[CoverageGoal], result: InstrumentedResult
    ) -> Iterator[Probe]:
        """A setting of the overrides that reaches something new starts a further search, for nested goals."""
        wanted = {goal for point in self.points for goal in point.cases} & missing
        starts: list[tuple[Probe, tuple[int, ...]]] = [(probe, ()) for probe in self._bases()]
        runs, refused = 0, set[CoverageGoal]()
        with contextlib.closing(BranchCounters(self.oracle, self.points)) as counters:
            for base, on in starts:
                for point in self.points:
                    for flag in (
                        self.places[name] + way for name in self.conditions[point.node.name] for way in (0, 1)
                    ):
                        if not wanted.intersection(point.cases) or (runs := runs + 1) > _MOST_RUNS:
                            break
                        probe = self._with_overrides(base, (*on, flag))
                        try:
                            new = wanted.intersection(reached := counters.reached(probe.feed))
                        except WorkerError:
                            refused |= wanted.intersection(point.cases)
                            continue
                        if new:
                            label = ", ".join(filter(None, [base.label, f"forced into {min(new)}"]))
                            forced = replace(probe, label=label, optional=True, edge_inputs=[_OVERRIDES])
                            for answered in reference.answer_all([forced], like=base):
                                answered.expected = answered.expected and self.oracle.as_delivered(answered.expected)
                                wanted -= new
                                starts.append((base, (*on, flag)))
                                yield replace(answered, reaches=reached)
        # A model may be unable to go on from an empty tensor. Any other branch that fails may only need other sizes.
        when_empty = {goal for point in self.points for goal in goals_when_empty(self.context.baseline.flow, point)}
        result.impossible = refused & wanted & when_empty

    def _routed_probes(self, reference: ReferenceRunner, missing: set[CoverageGoal]) -> Iterator[Probe]:
        """Send the tokens to the experts that no probe reached, in all routers at once."""
        wanted = {goal: index for point in self.routers for index, goal in enumerate(point.cases) if goal in missing}
        with contextlib.closing(BranchCounters(self.oracle, self.routers)) as counters:
            for base in sorted(self._bases(), key=lambda probe: -probe.volume) if wanted else ():
                for first in sorted(set(wanted.values())):
                    if first not in wanted.values():
                        continue
                    probe = self._with_overrides(base, label="routed to each expert in turn")
                    probe.feed[_FIRST_EXPERT] = np.array([first], np.float32)
                    forced = replace(probe, optional=True, edge_inputs=[_FIRST_EXPERT])
                    for answered in reference.answer_all([forced], like=base):
                        answered.expected = answered.expected and self.oracle.as_delivered(answered.expected)
                        reached = counters.reached(probe.feed)
                        wanted = {goal: wanted[goal] for goal in wanted.keys() - reached}
                        yield replace(answered, reaches=reached)

    def _bases(self) -> list[Probe]:
        probes, bases = self.context.expectations.probes, []
        for scenario in self.context.baseline.scenarios:
            own = [probe for probe in probes if probe.flags == scenario.flags and probe.expected and not probe.partial]
            longest = max(cheaper_probes(own), key=lambda probe: probe.volume, default=None)
            bases += [probe for probe in (base_probe(own, scenario), longest) if probe]
        return list({id(probe): probe for probe in bases}.values())


def _conditions_to_force(flow: Flow, point: BranchPoint) -> list[str]:
    """The tensors that can force the branch point: its conditions, or else what it selects from."""
    node = point.node
    if node.op == "NonMaxSuppression":
        return [node.name] if len(node.inputs) > 4 and node.inputs[4].name else []
    conditions = conditions_of(flow, point) or [t for t in node.inputs[:1] if node.op == "NonZero" and t.inputs]
    return [tensor.name for tensor in conditions]


def _add_condition_overrides(model: Model, flow: Flow, places: dict[str, int]) -> None:
    """Add an input with two flags for each condition: force true, force false."""
    overrides = add_input(model, _OVERRIDES, np.float32, [2 * len(places)])
    dtypes = {t.name: flow.analysis.info(t).dtype for node in flow.nodes for t in node.outputs if t.name in places}

    def pair(builder: Builder, name: str) -> list[gs.Tensor]:
        values = (builder.op("Gather", overrides, places[name] + way) for way in (0, 1))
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

    rewrite_results(model, dtypes, forced)
    rewrite_nodes(model, with_forced_threshold, PREFIX)


def _add_router_overrides(model: Model, flow: Flow, routers: Sequence[BranchPoint]) -> None:
    """Add an input that, unless it is negative, gives each token the k experts after those of the token before."""
    first = add_input(model, _FIRST_EXPERT, np.float32, [1])
    points = {point.node.name: point for point in routers}

    def force(builder: Builder, node: gs.Node) -> None:
        if (point := points.get(node.name)) is None:
            return
        scores, k = (flow.analysis.info(tensor) for tensor in point.node.inputs)
        count, shape = len(point.cases), builder.op("Shape", node.inputs[0])
        start = builder.cast(builder.maximum(builder.value(first, np.float32), 0), np.int64)
        tokens = builder.positions(builder.call("Size", node.inputs[0]) // count, trailing=1)
        turn = (np.arange(count) + (count - (tokens * np.asarray(k.constant) + start) % count)) % count
        in_turn = builder.call("Reshape", builder.cast(turn < np.asarray(k.constant), scores.dtype), shape, allowzero=1)
        node.inputs[0] = builder.op("Where", builder.value(first) < 0, node.inputs[0], in_turn)

    rewrite_nodes(model, force, PREFIX)
