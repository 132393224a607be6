"""Greedy decoding, in which each runtime feeds back its own tokens and its own cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ..decoding.session import GrowingSession
from ..errors import WorkerError, brief
from ..formats.running import Port, Tensors
from ..ir.decoder import DecoderPlan, Purpose, plan_decoder
from ..results import Generation
from ..shapes import expr as ex
from ..shapes.analysis import Analysis
from ..shapes.roles import Role
from .compare import Tolerance, typical_magnitude
from .probes.feeds import sizes_of
from .probes.planning import Scenario
from .probes.sizing import Choice

Run = Callable[[Tensors, dict[str, int]], Tensors]
_SAME_PURPOSE: dict[str, Purpose] = {"positions": "positions", "cache": "cache", "flag": "use_cache"}


def purposes_from_graph(analysis: Analysis, roles: Mapping[str, Role]) -> dict[str, Purpose]:
    """All are "other" unless the model maps token ids to logits over the same vocabulary."""
    shapes, logits = analysis.dims.shapes, analysis.info(analysis.model.graph.outputs[0]).shape or ()
    vocabulary = logits[-1] if len(logits) == 3 else None
    if len(logits) == 3 and not isinstance(vocabulary, int):  # the branches of a merged decoder may hide it
        vocabulary = (analysis.model.graph.outputs[0].shape or [None])[-1]
    tokens = [
        name
        for name, role in roles.items()
        if role.kind == "ids" and role.limit == vocabulary and len(shapes[name]) == 2 and ex.symbols(shapes[name][1])
    ]
    if not tokens:
        return dict.fromkeys(roles, "other")
    own = min(tokens, key=lambda name: shapes[name][1] != logits[1])
    dependent = analysis.dependent_dims()
    source_lengths = {
        shapes[name][-2] for name, role in roles.items() if role.kind == "reals" and len(shapes[name]) > 2
    }

    def purpose(name: str, role: Role) -> Purpose:
        if role.kind == "mask":
            length = ex.substitute(shapes[name][-1], dependent)
            is_source = any(length == ex.substitute(other, dependent) for other in source_lengths)
            return "encoder_mask" if is_source or "encoder" in name else "mask"
        if role.kind == "reals" and len(shapes[name]) > 2:
            return "encoder_states" if len(shapes[name]) == 3 else "encoder_cache"
        return "tokens" if name == own else _SAME_PURPOSE.get(role.kind, "other")

    return {name: purpose(name, role) for name, role in roles.items()}


def plan_from_graph(analysis: Analysis, roles: Mapping[str, Role]) -> DecoderPlan:
    """Raises BadInputError unless the model is a decoder."""
    outputs = [t.name for t in analysis.model.graph.outputs if len(analysis.info(t).shape or t.shape or ()) > 2]
    return plan_decoder(outputs, purposes_from_graph(analysis, roles))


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
        atol = tolerance.share * (typical_magnitude(want) or 0) if tolerance.atol is None else tolerance.atol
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
