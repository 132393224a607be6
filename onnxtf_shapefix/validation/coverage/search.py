"""Add probes until every goal is reached, as far as inputs can reach them. Only the original is run here."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...analysis.dataflow import Flow
from ...errors import WorkerError
from ...results import OutputCheck
from ..magnitudes import typical_magnitude
from ..metrics import FLOAT32
from ..noise.reach import NoiseReach
from ..probes.domains import GUESSES
from ..probes.edge_values import EdgeValueInputs
from ..probes.plan import CoverageGoal, Probe, Scenario
from ..reference.oracle import NoOracleError
from ..reference.reference_outputs import ReferenceRunner
from ..reference.sensitivity import saturating_outputs
from .branch_counters import BranchCounters
from .branch_points import compared_constants, find_branch_points, settled_goals
from .outputs import output_goals, reached_outputs, says_something

# A probe with edge values is a copy of the smallest with this many values: enough for a pattern, and quick to run.
_ENOUGH_REALS, _ENOUGH_INTEGERS = 256, 12
_SMALL_ANSWER = 1 << 16
_SILENCED = 6
_SATURATED_ATOL = 1e-4


class CoverageSearch:
    def __init__(self, flow: Flow, scenarios: Sequence[Scenario], reference: ReferenceRunner) -> None:
        self.flow, self.scenarios, self.reference = flow, scenarios, reference
        self.points = find_branch_points(flow)
        self.cases = [*output_goals(flow), *(goal for point in self.points for goal in point.cases)]
        self.saturating = saturating_outputs(flow)
        self._counters = BranchCounters(reference.oracle, self.points)

    def explore(self, probes: list[Probe], has_default_tolerance: bool) -> list[Probe]:
        """Add probes with edge values, and others until every goal is reached. All have their expected outputs."""
        probes, generators = self._within_domain(probes), []
        probes += self._silenced(probes)
        for scenario in self.scenarios:
            if base := base_probe([probe for probe in probes if probe.flags == scenario.flags], scenario):
                generators.append(EdgeValueInputs(scenario, base, has_default_tolerance))
                probes += self.reference.answer_all(list(generators[-1].usual()), like=base)
        with contextlib.closing(self._counters):
            self._watch(probes)
            for generator in generators:
                probes += self._search(generator, probes)
        return probes

    def watch(self, probes: list[Probe]) -> None:
        """Fills in what the probes reach, until nothing is missing."""
        with contextlib.closing(self._counters):
            self._watch(probes)

    def _watch(self, probes: list[Probe]) -> None:
        for scenario in self.scenarios if self.points else ():
            settled = list(settled_goals(scenario.analysis, scenario.analysis.model.graph))
            for probe in (probe for probe in probes if probe.flags == scenario.flags and probe.expected):
                probe.reaches = list(dict.fromkeys([*probe.reaches, *settled]))
        for probe in sorted((probe for probe in probes if probe.expected), key=_answer_size):
            missing = {goal.kind for goal in self._missing_branches(probes)}
            # A large probe is worth a second run only where its size may be what decides.
            if missing & {"branch", "loop", "expert"} or (
                missing and (_answer_size(probe) <= _SMALL_ANSWER or probe.edge_inputs)
            ):
                self._look_into(probe)

    def _look_into(self, probe: Probe) -> None:
        with contextlib.suppress(WorkerError, NoOracleError):  # its goals stay unreached
            probe.reaches = self._counters.reached(probe.feed)

    def _missing_branches(self, probes: Sequence[Probe]) -> set[CoverageGoal]:
        reached = {goal for probe in probes for goal in probe.reaches}
        return {goal for goal in self.cases if goal.kind != "output"} - reached

    def _missing(self, probes: Sequence[Probe]) -> set[CoverageGoal]:
        """The goals that no probe reaches. An output counts as varied by the tolerance that it is likely to get."""

        def likely(name: str, values: np.ndarray) -> OutputCheck:
            if values.dtype.kind != "f":
                return OutputCheck(name)
            atol = FLOAT32.atol_fraction * (typical_magnitude(values) or 0)
            return OutputCheck(name, rtol=FLOAT32.rtol, atol=max(atol, _SATURATED_ATOL * (name in self.saturating)))

        answered = sorted((probe for probe in probes if probe.expected), key=_answer_size)
        missing = {goal for goal in self.cases if goal.kind == "output"}
        for count in (4, len(answered)):  # a few small probes settle it for most models
            names = {goal.name for goal in missing}
            compared = [
                (
                    probe,
                    {name: likely(name, values) for name, values in (probe.expected or {}).items() if name in names},
                )
                for probe in answered[:count]
            ]
            missing -= reached_outputs(missing, compared, self.saturating)
        noisy = {name for probe in answered for name in probe.noisy}
        return {goal for goal in missing if goal.name not in noisy} | self._missing_branches(probes)

    def _search(self, generator: EdgeValueInputs, probes: list[Probe]) -> list[Probe]:
        found, missing = list[Probe](), self._missing(probes)
        open_points = [point for point in self.points if missing.intersection(point.cases)]
        for candidate in generator.further(compared_constants(self.flow, open_points)) if missing else ():
            for probe in self.reference.answer_all([candidate], like=generator.base):
                if self._missing_branches([*probes, *found]):
                    self._look_into(probe)
                if (left := self._missing([*probes, *found, probe])) < missing:
                    found, missing = [*found, probe], left
            if not missing:
                break
        return found

    def _within_domain(self, probes: list[Probe]) -> list[Probe]:
        """Where the original answers NaN, the inputs are probably outside its domain, and runtimes differ there."""
        reals = [name for name, role in self.scenarios[0].roles.items() if role.kind == "reals"]
        hints = self.scenarios[0].options.value_hints
        reals = [name for name in reals if name not in hints and "*" not in hints]
        spoilt = [probe for probe in probes if reals and not probe.is_given and _has_nan(probe)]
        for domain in GUESSES if spoilt else ():

            def moved(probe: Probe) -> Probe:
                feed = {k: np.asarray(domain(v), v.dtype) if k in reals else v for k, v in probe.feed.items()}  # noqa: B023
                return self.reference.answer(replace(probe, feed=feed))

            trial = moved(max(spoilt, key=lambda probe: (_answer_size(probe) <= _SMALL_ANSWER, _answer_size(probe))))
            if trial.expected and not _has_nan(trial):
                for scenario in self.scenarios:
                    scenario.domains |= dict.fromkeys(reals, domain)
                return [probe if probe.is_given or not probe.expected else moved(probe) for probe in probes]
        return probes

    def _silenced(self, probes: list[Probe]) -> list[Probe]:
        reach = NoiseReach(self.flow)
        if not reach.can_be_silenced():
            return []
        usable = sorted((probe for probe in probes if probe.expected and not probe.is_given), key=_answer_size)
        small = usable[: max(len(usable) * 2 // 3, _SILENCED)]
        spread = small[:: max(len(small) // _SILENCED, 1)]
        return self.reference.answer_all([reach.silenced(probe) for probe in spread])


def base_probe(probes: Sequence[Probe], scenario: Scenario) -> Probe | None:
    """An ordinary probe to vary: small, but with no size of 1 to hide behind, and without padding."""
    reals = [name for name, role in scenario.roles.items() if role.kind == "reals"]

    def merit(probe: Probe) -> tuple[bool, bool, bool, int]:
        count = sum(values.size for name, values in probe.feed.items() if name in reals or not reals)
        is_enough = count >= (_ENOUGH_REALS if reals else _ENOUGH_INTEGERS)
        is_small = _answer_size(probe) <= 16 * _SMALL_ANSWER
        return (
            is_small,
            min(probe.sizes.values(), default=2) > 1,
            is_enough,
            -count if is_enough or not is_small else count,
        )

    ordinary = [p for p in probes if p.expected and not (p.is_given or p.optional or p.partial or p.past_bound)]
    unpadded = [probe for probe in ordinary if not probe.is_padded]
    telling = [p for p in unpadded or ordinary if any(map(says_something, (p.expected or {}).values()))]
    return max(telling or unpadded or ordinary, key=merit, default=None)


def _answer_size(probe: Probe) -> int:
    return sum(values.size for values in (probe.expected or {}).values())


def _has_nan(probe: Probe) -> bool:
    is_small = not probe.is_padded and _answer_size(probe) <= 16 * _SMALL_ANSWER
    return is_small and any(v.dtype.kind == "f" and bool(np.isnan(v).any()) for v in (probe.expected or {}).values())
