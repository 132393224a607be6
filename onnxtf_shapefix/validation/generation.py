"""Greedy decoding: the artifact generates with its own state, and the reference is asked about each of its tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from ..analysis.decoder import require_decoder
from ..errors import WorkerError, brief
from ..generation.loop import Read, generate_tokens
from ..generation.session import GrowingSession, looking_up
from ..ir.decoder import Purpose
from ..results import Generation
from ..runtime.runner import Port, Tensors
from .comparison import Result
from .context import Context
from .end_to_end import same_weights
from .layerwise import quantises_activations
from .metrics import COARSE, Tolerance, typical_magnitude
from .probes.feeds import sizes_of
from .probes.plan import Scenario
from .probes.sizes import Choice
from .verdict import failure

Run = Callable[[Tensors, dict[str, int]], Tensors]
_TABLE_ROWS = 61
# Each of two logits may be off by the tolerance. Over many steps, a cache feeds its rounding errors back too.
_TIE_FACTOR, _LOGITS_FACTOR = 2, 4


class PastTheBoundError(Exception):
    """The sequence has become as long as the model allows."""


class ProbedDecoder:
    """The original as a decoder. A probe supplies the prompt, and an encoder's states."""

    def __init__(self, cases: list[Scenario]) -> None:
        # A merged decoder reads its prompt with the flag off, and goes on with it on.
        self.first, self.later = cases[0], cases[-1]
        analysis, graph = self.later.analysis, self.later.analysis.model.graph
        self.ports = {t.name: Port(str(t.dtype), tuple(analysis.info(t).static_shape or ())) for t in graph.inputs}
        self.plan = require_decoder(analysis, self.later.roles)

    @property
    def table(self) -> np.ndarray | None:
        """Random embeddings that stand for the tokens, if the decoder takes no ids."""
        if not self.plan.takes_embeddings:
            return None
        width = (self.ports[self.plan.tokens].shape or (0,))[-1] or 0
        return np.random.default_rng(0).standard_normal((_TABLE_ROWS, width), np.float32)

    def start(self) -> Tensors:
        """A probe with an empty cache."""
        return self.later.probe(Choice(self._first_sizes(), "")).feed

    def _first_sizes(self) -> dict[str, int]:
        planner = self.later.planner
        sizes = (planner.nearest(planner.with_companions()) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
        return {name: sizes[name] for name in planner.free}

    def prompt_in(self, feed: Tensors) -> list[int]:
        row = feed[self.plan.tokens][0]
        return list(range(len(row))) if self.plan.takes_embeddings else row.tolist()

    def steps_after(self, length: int, most: int) -> int:
        """How many tokens, up to `most`, the model's rules let it generate after a prompt of this length."""
        planner, sizes = self.later.planner, self._first_sizes()
        fresh = dict.fromkeys(self._lengths_of(self.plan.tokens), 1)
        for step in range(1, most):
            grown = dict.fromkeys(planner.caches, length + step - 1) | fresh
            grown = grown if self.plan.has_state else dict.fromkeys(fresh, length + step)
            if not all(rule.holds(planner.complete(sizes | grown)) for rule in planner.rules):
                return step
        return most

    def _lengths_of(self, name: str) -> list[str]:
        dim = self.later.analysis.dims.shapes[name][1]
        return [str(dim)] if str(dim) in self.later.planner.free else []

    def reader(self, run: Run, given: Tensors) -> Read:
        """Begin a sequence. `given` has an encoder's states. Reading raises PastTheBoundError at a bound."""

        def run_within_bounds(feed: Tensors) -> Tensors:
            sizes = sizes_of(self.later.analysis, {name: values.shape for name, values in feed.items()})
            rules = (self.later if session.cached else self.first).planner.rules
            if any(rule.is_upper_bound and not rule.holds(sizes) for rule in rules):
                raise PastTheBoundError("the sequence is longer than the original allows")
            return run(feed, sizes)

        fixed = {name: values for name, values in given.items() if self.plan.purposes[name] is not Purpose.STATE}
        session = GrowingSession(self.plan, self.ports, run_within_bounds, fixed)
        return looking_up(self.table, session.read)

    def generate(self, run: Run, given: Tensors, prompt: list[int], steps: int) -> tuple[list[int], list[np.ndarray]]:
        """The greedy tokens and their logits, up to the model's bound."""
        tokens, rows = list[int](), list[np.ndarray]()

        def record(logits: np.ndarray, generated: Sequence[int]) -> int:
            rows.append(logits)
            tokens.append(int(logits.argmax()))
            return tokens[-1]

        with contextlib.suppress(PastTheBoundError):
            list(generate_tokens(self.reader(run, given), prompt, steps, record))
        return tokens, rows


def judge_tokens(
    reference: Read, prompt: Sequence[int], tokens: list[int], tolerance: Tolerance, logits: Sequence[np.ndarray] = ()
) -> Generation:
    """Feed the artifact's tokens to the reference. Each must be its likeliest, or within the tolerance of that.

    The artifact's `logits`, if they are known, must be close to the reference's at every step too.
    """
    result = Generation(len(tokens), tokens, "same")
    for step, token in enumerate(tokens):
        expected = reference([tokens[step - 1]] if step else prompt)
        atol = tolerance.atol
        if atol is None:
            atol = tolerance.atol_fraction * (typical_magnitude(expected) or 0)
        allowed, is_finite = atol + tolerance.rtol * np.abs(expected), np.isfinite(expected)
        if logits:
            errors = np.abs(logits[step][is_finite] - expected[is_finite])
            if not (errors <= _LOGITS_FACTOR * allowed[is_finite]).all():
                message = f"at step {step} the logits are off by {errors.max():.3g}"
                return Generation(len(tokens), tokens, "fault", step, message)
        if (best := int(expected.argmax())) == token:
            continue
        gap = expected[best] - expected[token]
        message = f"step {step} gives token {token}, not {best}; the reference has them {gap:.2g} apart"
        if not logits and not gap <= _TIE_FACTOR * allowed[best]:
            return Generation(len(tokens), tokens, "fault", step, message)
        if result.outcome == "same":
            result = Generation(len(tokens), tokens, "near tie", step, message)
    return result


def result_of(name: str, generation: Generation) -> Result:
    objections = [failure("decoding", generation.message)] if generation.outcome == "fault" else []
    return Result(name, objections, generation=generation)


def check_generation(context: Context) -> list[Result]:
    """With --generate, decode greedily in the artifact, and compare the logits of each step."""
    if not (steps := context.options.generate):
        return []
    context.say(f"decoding {steps} tokens")
    tolerance = context.comparison.tolerance
    if context.comparison.oracle is None and quantises_activations(context):  # a rounding may flip at any step
        tolerance = COARSE
    runner = context.candidate.open(context.comparison.expectations)
    with contextlib.closing(context.comparison.oracle or context.once(same_weights)[0]) as oracle:
        generation = compare_generation(
            ProbedDecoder(context.baseline.scenarios), lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes)),
            lambda feed, _: runner.run(feed), steps, tolerance,
        )  # fmt: skip
    return [result_of("greedy decoding", generation)]


def compare_generation(
    decoder: ProbedDecoder, oracle: Run, artifact: Run, steps: int, tolerance: Tolerance
) -> Generation:
    start = decoder.start()
    prompt = decoder.prompt_in(start)
    try:
        tokens, logits = decoder.generate(artifact, start, prompt, steps)
    except (WorkerError, KeyError, IndexError) as error:
        return Generation(0, [], "fault", None, f"it failed while decoding: {brief(error)}")
    try:
        return judge_tokens(decoder.reader(oracle, start), prompt, tokens, tolerance, logits)
    except WorkerError as error:
        return Generation(0, [], "fault", None, f"the original cannot decode: {brief(error)}")
