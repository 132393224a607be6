"""Fill a decoder's probes with state that the original computed, in place of random numbers.

A trained decoder gives most of its attention to the first token's entry. A random cache has no such entry, and
after one the rounding of integer kernels changes the logits by 20% in one run and by 80% in the next. A comparison of
two such errors says nothing about the file.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ...analysis.decoder import find_decoder
from ...errors import WorkerError
from ...ir.decoder import StateKind
from ...runtime.runner import Tensors, repeat_to
from ...system.disk_arrays import on_disk
from ..baseline import Baseline
from ..probes.plan import Probe
from ..probes.sizes import Choice
from ..reference.oracle import NoOracleError, Oracle

_PROMPT_LENGTH = 61  # a prime, so that the repeats line up with no chunk and no window


def with_real_states(baseline: Baseline, probes: list[Probe]) -> list[Probe]:
    """Return the probes, with the state after a prompt repeated to each one's size. Answers are brought up to date."""
    with contextlib.closing(baseline.oracle()) as oracle:
        states = _states_after_a_prompt(baseline, oracle)
        return [_refilled(probe, states, oracle) if _is_made_up(probe, oracle) else probe for probe in probes]


def _is_made_up(probe: Probe, oracle: Oracle) -> bool:
    """Whether its values are ordinary random ones, and any answers are the oracle's own."""
    has_other_answers = probe.partial or (probe.expected and probe.evidence != oracle.source_for(probe.sizes))
    return not (probe.is_given or probe.edge_inputs or probe.past_bound or probe.refusal or has_other_answers)


def _refilled(probe: Probe, states: Tensors, oracle: Oracle) -> Probe:
    shapes = {name: values.shape for name, values in probe.feed.items() if name in states and values.size}
    if probe.skipped or not shapes:
        return probe
    feed = probe.feed | on_disk(
        {name: repeat_to(states[name], shape) for name, shape in shapes.items()}, oracle.scratch
    )
    label = ", ".join(filter(None, [probe.label, "after a real prompt"]))
    return replace(probe, feed=feed, label=label, expected=probe.expected and oracle.answer(feed, probe.sizes))


def _states_after_a_prompt(baseline: Baseline, oracle: Oracle) -> Tensors:
    """Return the next value of each state, by its input's name. There are none if the original takes no prompt."""
    scenario = baseline.scenarios[0]
    planner, spec = scenario.planner, find_decoder(baseline.scenarios[-1].analysis, baseline.scenarios[-1].roles)
    if spec is None or not spec.has_state:
        return {}
    wanted = planner.with_companions(**{dim: _PROMPT_LENGTH for dim in planner.lengths if dim not in planner.caches})
    sizes = (planner.nearest(wanted) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
    prompt = scenario.probe(Choice({dim: sizes[dim] for dim in planner.free}, ""))
    if prompt.skipped:
        return {}
    pairs = spec.pairs(StateKind.APPENDED, StateKind.REPLACED)
    try:
        outputs = oracle.answer(prompt.feed | {name: 0 * prompt.feed[name] for name in pairs}, prompt.sizes)
    except (WorkerError, NoOracleError):
        return {}
    return {name: outputs[output] for name, output in pairs.items() if outputs[output].size}
