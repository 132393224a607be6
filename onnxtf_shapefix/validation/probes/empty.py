"""Probes with nothing in them, as when a detector found no crop to classify. An artifact must match, or raise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .plan import Probe, Scenario
from .sizes import Choice

_MOST_DIMS = 3


def empty_probes(scenario: Scenario) -> list[Probe]:
    """A size of 0 for each dim in turn, and a value of 0 for each input that gives a length."""
    options = scenario.options
    if options.lengths or options.dims:
        return []
    return [replace(probe, may_raise=True) for probe in _planned(scenario) if not probe.skipped]


def _planned(scenario: Scenario) -> Iterator[Probe]:
    planner = scenario.planner
    usual = planner.nearest(planner.with_companions(**dict.fromkeys(planner.batches, 2))) or planner.smallest()
    for name in [name for name in (*planner.batches, *planner.lengths) if name not in planner.caches][:_MOST_DIMS]:
        yield scenario.probe(Choice(usual | {name: 0}, "empty"))
    held = {*scenario.flags, *scenario.options.value_hints, *scenario.flow.sets_sizes}
    for name in (name for name, role in scenario.roles.items() if role.kind == "count" and name not in held):
        probe = scenario.probe(Choice(usual, f"a 0 in {name}"))
        if not probe.skipped:
            probe.feed[name].flat[:1] = 0
            yield probe
