"""Put probes to the oracle, and look for other sizes where it refuses those that were planned."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...analysis.dataflow import Flow
from ...analysis.shapes import expr as ex
from ...errors import WorkerError, brief
from ..noise.reach import NoiseReach
from ..probes.empty import empty_probes
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice, SizePlanner
from ..probes.stated_sizes import find_consistent_probes
from .oracle import Oracle

# For outputs whose size follows from values, so that no estimate of memory is possible: half a minute of speech.
_MOST_GROWN = 1 << 19
_PROBES_FOR_A_BRANCH = 8
_MOST_BRANCHES = 4


class ReferenceRunner:
    def __init__(self, oracle: Oracle, flow: Flow) -> None:
        self.oracle, self.flow, self.noise = oracle, flow, NoiseReach(flow)
        self._growth = (0, 0.0)  # the largest volume that was answered, and its answer's size for each unit of it

    def answer(self, probe: Probe) -> Probe:
        if probe.skipped:
            return probe
        oracle, volume = self.oracle, math.prod(max(size, 1) for size in probe.sizes.values())
        probe = replace(probe.unanswered(), evidence=oracle.source_for(probe.sizes), noisy=self.noise.noisy_at(probe))
        is_requested = probe.is_given or probe.past_bound or oracle.options.lengths or oracle.options.dims
        if volume * self._growth[1] > _MOST_GROWN and volume > self._growth[0] and not is_requested:
            return replace(probe, skipped=f"its outputs would hold about {volume * self._growth[1]:.1g} values")
        try:
            probe.expected, probe.seconds = oracle.run(probe.feed, probe.evidence), oracle.seconds
        except WorkerError as error:
            probe.refusal = brief(error)
        if probe.expected and self.flow.grows_with_values:
            self._growth = max(self._growth, (volume, sum(v.size for v in probe.expected.values()) / volume))
        return probe

    def answer_all(self, probes: list[Probe], like: Probe | None = None) -> list[Probe]:
        """An optional probe is left out if it is no input that the model is meant for. `like` is one that is."""
        answered = []
        for number, probe in enumerate(probes, 1):
            activity = "trying further inputs in onnxruntime" if like else "running the original in onnxruntime"
            self.oracle.options.say(f"{activity}: probe {number} of {len(probes)}")
            probe = self.answer(probe)
            if probe.optional and probe.expected:
                sound = {name: values for name, values in probe.expected.items() if _is_sound(values, name, like)}
                probe.expected, probe.partial = sound, len(sound) < len(probe.expected)
            if not probe.optional or (
                probe.expected and (probe.edge_inputs or any(v.size for v in probe.expected.values()))
            ):
                answered.append(probe)
        return answered

    def answer_empty(self, scenario: Scenario) -> list[Probe]:
        """The empty probes that the original takes. The mean of nothing is NaN, so such outputs are left out."""
        answered = []
        for probe in map(self.answer, empty_probes(scenario)):
            outputs = self.oracle.as_delivered(probe.expected or {})
            if sound := {name: values for name, values in outputs.items() if _is_sound(values, name, None)}:
                answered.append(replace(probe, expected=sound, partial=True))
        return answered

    def answer_again(self, probes: list[Probe]) -> list[Probe]:
        """For probes that another oracle may have answered. An output that was left out of one stays out."""
        answered = []
        for number, before in enumerate(probes, 1):
            self.oracle.options.say(f"running the original as this artifact needs it: probe {number} of {len(probes)}")
            probe = replace(self.answer(before), reaches=before.reaches)
            if before.partial and before.expected and probe.expected:
                probe.expected, probe.partial = {name: probe.expected[name] for name in before.expected}, True
            answered += [probe] if probe.expected or not probe.optional else []
        return answered

    def replacements(self, scenario: Scenario, probes: list[Probe]) -> list[Probe]:
        """The original has limits that the analysis could not be sure of: look for sizes that it does accept."""
        refused = [probe for probe in probes if probe.refusal and not (probe.past_bound or probe.is_given)]
        if scenario.options.lengths or scenario.options.dims or not refused:
            return []
        if consistent := find_consistent_probes(scenario, self.answer):
            return consistent
        found = self._for_branches(scenario, probes) + self._for_a_decoder(scenario, probes, refused)
        accepted = [probe for probe in probes if probe.expected]
        if len(refused) <= len(accepted) or not scenario.planner.lengths:
            return found + [p for probe in refused for p in self._around_the_limit(scenario, probe, accepted)]
        planner = scenario.planner
        for turn, size in enumerate(() if found else (32, 64, 96, 128, 224, 256)):
            sizes = dict.fromkeys(planner.lengths, size) | dict.fromkeys(planner.batches, 1 + turn % 2)
            found.append(self._attempt(scenario, sizes, "a rounder size"))
        return found

    def _attempt(self, scenario: Scenario, sizes: dict[str, int], label: str) -> Probe:
        return self.answer(scenario.probe(Choice({name: sizes[name] for name in scenario.planner.free}, label)))

    def _for_branches(self, scenario: Scenario, probes: list[Probe]) -> list[Probe]:
        """A branch's constraints bind only the inputs that take it. Try sizes that suit all branches, then each."""
        scopes = [[*facts.all_constraints(), *facts.usual] for facts in scenario.analysis.graph_facts.values()]
        scopes = [[rule for rule in rules if ex.is_known(rule.excess)] for rules in scopes]
        scopes = [
            rules for rules in scopes if not all(rule.holds(p.sizes) for rule in rules for p in probes if p.refusal)
        ]
        tried, found = {tuple(probe.sizes.items()) for probe in probes}, list[Probe]()
        together = [rule for rules in scopes for rule in rules]
        for rules in [together, *scopes[:_MOST_BRANCHES]] if scopes else ():
            choices = [choice for choice in SizePlanner(scenario.analysis, rules).automatic() if choice.is_ordinary]
            for choice in choices[: _PROBES_FOR_A_BRANCH if not found else 3]:
                if (key := tuple(scenario.planner.complete(choice.sizes).items())) not in tried:
                    tried.add(key)
                    found += [p for p in [self._attempt(scenario, choice.sizes, "suits a branch")] if p.expected]
        return found

    def _for_a_decoder(self, scenario: Scenario, probes: list[Probe], refused: list[Probe]) -> list[Probe]:
        """Fused attention may take a prompt or a cache but not both, or both only for one row."""
        planner, tried, found = scenario.planner, {tuple(probe.sizes.items()) for probe in probes}, []
        caches = planner.caches & set(planner.free)
        changes = [
            dict.fromkeys(caches, 0),
            dict.fromkeys(set(planner.lengths) - caches, 1),
            dict.fromkeys(planner.batches, 1),
        ]
        for turn, probe in enumerate(refused if caches else ()):
            for change in changes[turn % 3 :] + changes[: turn % 3]:
                sizes = planner.complete({name: probe.sizes[name] for name in planner.free} | change)
                if tuple(sizes.items()) not in tried and planner.allowed(sizes):
                    tried.add(tuple(sizes.items()))
                    if (answered := self._attempt(scenario, sizes, "in place of one that is refused")).expected:
                        found.append(answered)
                        break
        return found

    def _around_the_limit(self, scenario: Scenario, refused: Probe, accepted: list[Probe]) -> list[Probe]:
        if not (name := refused.long_dim):
            return []
        low = max((probe.sizes[name] for probe in accepted if probe.sizes[name] < refused.sizes[name]), default=0)
        high, best = refused, None
        while high.sizes[name] - low > 1:
            sizes = refused.sizes | {name: (low + high.sizes[name]) // 2}
            middle = self._attempt(scenario, sizes, "longest that the original takes")
            low, high, best = (middle.sizes[name], high, middle) if middle.expected else (low, middle, best)
        return [*filter(None, [best]), replace(high, label="past the longest", past_bound=True)]


def _is_sound(values: np.ndarray, name: str, like: Probe | None) -> bool:
    """Runtimes differ on what follows an overflow. An infinity is sound only in an output that has them anyway."""
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return True
    usual = (like.expected or {}).get(name) if like else None
    return usual is not None and bool(np.isinf(usual).any()) and not np.isnan(values).any()
