"""Fill a large decoder's probes with state that the original computed, in place of random numbers.

A trained decoder gives most of its attention to the first token's entry. A random cache has no such entry, and after
one, rounding alone moves the logits by 20% in one run and by 80% in the next. No comparison says anything there.
Random numbers in place of an encoder's states do the same to T5, whose real states are several times smaller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from ...analysis.decoder import find_decoder
from ...errors import WorkerError
from ...ir.decoder import Purpose, StateKind
from ...onnx_io.exporter import weight_bytes
from ...runtime.runner import Tensors, repeat_to
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .oracle import NoOracleError, Oracle

# A smaller decoder is seldom a trained one. Its own states may be tiny, and random ones test it harder.
_LEAST_WEIGHT_BYTES = 8 << 20
_PROMPT_LENGTH = 61  # a prime, so that its repeats line up with no chunk and no window
_NOISE = 0.05  # makes every row and every repeat different
# How much more the logits may move than an encoder's states. At the scale of real states, that is under 1.
_MOST_AMPLIFICATION, _NUDGE = 10, 1e-3
_SCALES = (1, 1 / 2, 1 / 4, 1 / 8)

Encoded = Callable[[], np.ndarray | None]  # gives an encoder's states for one input, if they can be had


def use_real_states(scenarios: Sequence[Scenario], open_oracle: Callable[[], Oracle], encoded: Encoded | None) -> None:
    """Let these scenarios make their probes with real states, if the model is a large decoder that has any."""
    first, last = scenarios[0], scenarios[-1]
    spec = weight_bytes(last.analysis.model) >= _LEAST_WEIGHT_BYTES and find_decoder(last.analysis, last.roles)
    if not spec:
        return
    if names := spec.names(Purpose.ENCODER_STATES):
        scale = cache(partial(_stable_scale, _prompt(first), names, spec.logits, open_oracle))
        for scenario in scenarios:
            scenario.state_fillers.append(partial(_fill_from_encoder, names, encoded, scale))
    if pairs := spec.pairs(StateKind.APPENDED, StateKind.REPLACED):
        states = _RealStates(_prompt(first), pairs, open_oracle)
        for scenario in scenarios:
            scenario.state_fillers.append(states.fill)


def encoder_states(scenario: Scenario, open_oracle: Callable[[], Oracle]) -> np.ndarray | None:
    """What an encoder gives its decoder for one input of an ordinary length."""
    outputs = _answer(prompt := _prompt(scenario), prompt.feed, open_oracle)
    states = next((values for values in outputs.values() if values.ndim == 3), np.zeros(0))
    return np.array(states) if states.size and np.isfinite(states).all() else None


def _answer(prompt: Probe, feed: Tensors, open_oracle: Callable[[], Oracle]) -> Tensors:
    """The original's outputs. There are none if it takes no such prompt."""
    if not prompt.skipped:
        with contextlib.closing(open_oracle()) as oracle, contextlib.suppress(WorkerError, NoOracleError):
            return oracle.answer(feed, prompt.sizes)
    return {}


def _fill_from_encoder(
    names: Sequence[str], encoded: Encoded | None, scale: Callable[[], float], feed: Tensors
) -> None:
    for name in names:
        if encoded and (real := encoded()) is not None:
            _fill(feed, name, real)
        else:
            feed[name] = np.asarray(feed[name] * scale(), feed[name].dtype)


def _stable_scale(prompt: Probe, names: Sequence[str], logits: str, open_oracle: Callable[[], Oracle]) -> float:
    """The largest scale of random encoder states at which a small change of them stays small in the logits."""
    if prompt.skipped or any(prompt.feed[name].dtype != np.float32 for name in names):
        return 1  # in float16 the change is lost in the rounding

    def logits_at(oracle: Oracle, scale: float) -> np.ndarray:
        states = {name: prompt.feed[name] * np.float32(scale) for name in names}
        return np.array(oracle.answer(prompt.feed | states, prompt.sizes)[logits])

    with contextlib.closing(open_oracle()) as oracle, contextlib.suppress(WorkerError, NoOracleError):
        for scale in _SCALES:
            before, after = logits_at(oracle, scale), logits_at(oracle, scale * (1 + _NUDGE))
            if np.std(after - before) <= _MOST_AMPLIFICATION * _NUDGE * np.std(before):
                return scale
    return 1  # something else makes it unstable, and small states would only test it less


def _fill(feed: Tensors, name: str, real: np.ndarray | None) -> None:
    """Replace a random input by the real values, repeated to its size."""
    if real is not None and feed[name].size:
        feed[name] = np.asarray(repeat_to(real, feed[name].shape) * (1 + _NOISE * feed[name]), feed[name].dtype)


def _prompt(scenario: Scenario) -> Probe:
    planner = scenario.planner
    wanted = planner.with_companions(**{dim: _PROMPT_LENGTH for dim in planner.lengths if dim not in planner.caches})
    sizes = (planner.nearest(wanted) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
    return scenario.probe(Choice({dim: sizes[dim] for dim in planner.free}, ""))


class _RealStates:
    def __init__(self, prompt: Probe, pairs: dict[str, str], open_oracle: Callable[[], Oracle]) -> None:
        self.prompt, self.pairs, self.open_oracle = prompt, pairs, open_oracle

    def fill(self, feed: Tensors) -> None:
        for name in self.pairs:
            if feed[name].size:
                _fill(feed, name, self._after_the_prompt.get(name))

    @cached_property
    def _after_the_prompt(self) -> Tensors:
        """The next value of each state."""
        empty = {name: np.zeros_like(values) for name, values in self.prompt.feed.items() if name in self.pairs}
        outputs = _answer(self.prompt, self.prompt.feed | empty, self.open_oracle)
        return {name: outputs[output] for name, output in self.pairs.items() if outputs and outputs[output].size}
