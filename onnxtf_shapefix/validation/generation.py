"""Greedy decoding, in which each runtime feeds back its own tokens and its own cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ..analysis.decoder import plan_from_graph
from ..errors import WorkerError, brief
from ..generation.session import GrowingSession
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


class _PastTheBoundError(Exception):
    """The text has become as long as the model allows."""


class Decoder:
    """Decodes from a probe: its tokens are the prompt, and it supplies an encoder's states."""

    def __init__(self, cases: list[Scenario]) -> None:
        # A merged decoder reads its prompt with the flag off, and goes on with it on.
        self.first, self.later = cases[0], cases[-1]
        analysis, graph = self.later.analysis, self.later.analysis.model.graph
        self.ports = {t.name: Port(str(t.dtype), tuple(analysis.info(t).static_shape or ())) for t in graph.inputs}
        self.plan = plan_from_graph(analysis, self.later.roles)

    def generate(self, run: Run, steps: int) -> tuple[list[int], list[np.ndarray]]:
        planner, analysis = self.later.planner, self.later.analysis
        sizes = (planner.nearest(planner.with_companions()) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
        start = self.later.probe(Choice({name: sizes[name] for name in planner.free}, "")).feed
        chosen, rows = list[int](), list[np.ndarray]()

        def run_within_bounds(feed: Tensors) -> Tensors:
            sizes = sizes_of(analysis, {name: values.shape for name, values in feed.items()})
            rules = (self.later if chosen else self.first).planner.rules
            if any(rule.is_upper_bound and not rule.holds(sizes) for rule in rules):
                raise _PastTheBoundError
            return run(feed, sizes)

        session = GrowingSession(self.plan, self.ports, run_within_bounds, start)
        prompt = start[self.plan.names("tokens")[0]][0].tolist()
        for _ in range(steps):
            try:
                rows.append(session.read(chosen[-1:] or prompt))
            except _PastTheBoundError:
                break
            chosen.append(int(rows[-1].argmax()))
        return chosen, rows


def check_generation(context: Context) -> list[Result]:
    """With --generate, decode greedily in the artifact and in the reference."""
    if not (steps := context.options.generate):
        return []
    context.say(f"decoding {steps} tokens")
    tolerance = context.comparison.tolerance
    if context.comparison.oracle is None and quantises_activations(context):  # a rounding may flip at any step
        tolerance = COARSE
    runner = context.candidate.open(context.comparison.expectations)
    with contextlib.closing(context.comparison.oracle or context.once(same_weights)[0]) as oracle:
        generation = compare_generation(
            Decoder(context.baseline.scenarios), lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes)),
            lambda feed, _: runner.run(feed), steps, tolerance,
        )  # fmt: skip
    objections = [failure("decoding", generation.message)] if generation.outcome == "fault" else []
    return [Result("greedy decoding", objections, generation=generation)]


def compare_generation(decoder: Decoder, oracle: Run, artifact: Run, steps: int, tolerance: Tolerance) -> Generation:
    try:
        expected, expected_rows = decoder.generate(oracle, steps)
    except WorkerError as error:
        return Generation(0, [], "fault", None, f"the original cannot decode: {brief(error)}")
    try:
        tokens, rows = decoder.generate(artifact, steps)
    except (WorkerError, KeyError, IndexError) as error:
        return Generation(0, [], "fault", None, f"it failed while decoding: {brief(error)}")
    for step, (want, have) in enumerate(zip(expected_rows, rows, strict=True)):
        atol = tolerance.atol_fraction * (typical_magnitude(want) or 0) if tolerance.atol is None else tolerance.atol
        # Its own cache feeds its rounding errors back, so they may add up.
        allowed = 4 * (atol + tolerance.rtol * np.abs(want))
        if not (np.abs(have - want)[np.isfinite(want)] <= allowed[np.isfinite(want)]).all():
            return Generation(
                len(tokens),
                tokens,
                "fault",
                step,
                f"at step {step} the logits are off by {np.abs(have - want).max():.3g}",
            )
        if tokens[step] != expected[step]:
            gap = want[expected[step]] - want[tokens[step]]
            message = (
                f"step {step} gives token {tokens[step]}, not {expected[step]}; the original has them {gap:.2g} apart"
            )
            return Generation(len(tokens), tokens, "near tie", step, message)
    return Generation(len(tokens), tokens, "same")
