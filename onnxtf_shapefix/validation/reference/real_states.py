"""Fill a large decoder's probes with state that the original computed, in place of random numbers.

A trained decoder gives most of its attention to the first token's entry. A random cache has no such entry, and after
one, rounding alone moves the logits by 20% in one run and by 80% in the next. No comparison says anything there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ...analysis.decoder import find_decoder
from ...errors import WorkerError
from ...ir.decoder import StateKind
from ...onnx_io.exporter import weight_bytes
from ...runtime.runner import Tensors, repeat_to
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .oracle import NoOracleError, Oracle

# A smaller decoder is seldom a trained one. Its own states may be tiny, and random ones test it harder.
_LEAST_WEIGHT_BYTES = 8 << 20
_PROMPT_LENGTH = 61  # a prime, so that its repeats line up with no chunk and no window
_NOISE = 0.05  # makes every row and every repeat different


def use_real_states(scenarios: Sequence[Scenario], open_oracle: Callable[[], Oracle]) -> None:
    """Let these scenarios make their probes with real states, if the model is a large decoder that has any."""
    first, last = scenarios[0], scenarios[-1]
    spec = weight_bytes(last.analysis.model) >= _LEAST_WEIGHT_BYTES and find_decoder(last.analysis, last.roles)
    if spec and (pairs := spec.pairs(StateKind.APPENDED, StateKind.REPLACED)):
        states = _RealStates(_prompt(first), pairs, open_oracle)
        for scenario in scenarios:
            scenario.fill_states = states.fill


def _prompt(scenario: Scenario) -> Probe:
    planner = scenario.planner
    wanted = planner.with_companions(**{dim: _PROMPT_LENGTH for dim in planner.lengths if dim not in planner.caches})
    sizes = (planner.nearest(wanted) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
    return scenario.probe(Choice({dim: sizes[dim] for dim in planner.free}, ""))


class _RealStates:
    def __init__(self, prompt: Probe, pairs: dict[str, str], open_oracle: Callable[[], Oracle]) -> None:
        self.prompt, self.pairs, self.open_oracle = prompt, pairs, open_oracle

    def fill(self, feed: Tensors) -> None:
        """Replace each random state by the one after the prompt, repeated to its size."""
        for name in self.pairs:
            if feed[name].size and (real := self._after_the_prompt.get(name)) is not None:
                varied = repeat_to(real, feed[name].shape) * (1 + _NOISE * feed[name])
                feed[name] = np.asarray(varied, real.dtype)

    @cached_property
    def _after_the_prompt(self) -> Tensors:
        """The next value of each state. There are none if the original takes no prompt."""
        prompt = self.prompt
        if prompt.skipped:
            return {}
        feed = prompt.feed | {name: np.zeros_like(prompt.feed[name]) for name in self.pairs}
        with contextlib.closing(self.open_oracle()) as oracle, contextlib.suppress(WorkerError, NoOracleError):
            outputs = oracle.answer(feed, prompt.sizes)
            return {name: outputs[output] for name, output in self.pairs.items() if outputs[output].size}
        return {}
