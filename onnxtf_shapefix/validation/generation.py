"""Greedy decoding, in which each runtime feeds back its own tokens and its own cache."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import BadInputError, WorkerError, brief
from ..formats.running import Tensors
from ..results import Generation
from ..shapes import expr as ex
from .compare import Tolerance, typical_magnitude
from .probes.planning import Scenario
from .probes.sizing import Choice

Run = Callable[[Tensors, dict[str, int]], Tensors]


class Decoder:
    """How to drive a causal decoder: which input takes tokens, and which outputs become its cache."""

    def __init__(self, cases: list[Scenario]) -> None:
        # A merged decoder reads its prompt with the flag off, and goes on with it on.
        self.first, self.later = cases[0], cases[-1]
        analysis, roles = self.later.analysis, self.later.roles
        outputs = analysis.model.graph.outputs
        self.logits, shape = outputs[0].name, analysis.info(outputs[0]).shape or ()
        tokens = [
            name for name, role in roles.items()
            if role.kind == "ids" and len(shape) == 3 and role.limit == shape[2]
            and len(analysis.dims.shapes[name]) == 2
        ]  # fmt: skip
        tokens.sort(key=lambda name: analysis.dims.shapes[name][1] != shape[1])
        if not tokens or not isinstance(analysis.dims.shapes[tokens[0]][1], ex.Expr):
            raise BadInputError(
                "--generate needs a decoder: token ids of dynamic length in, and [batch, length, vocabulary] logits "
                "as the first output. Leave the flag out for this model."
            )
        self.tokens, self.length = tokens[0], str(analysis.dims.shapes[tokens[0]][1])
        self.caches = {}
        spare = [tensor for tensor in outputs[1:] if len(analysis.info(tensor).shape or ()) > 2]
        for name in (name for name, role in roles.items() if role.kind == "cache"):
            named = [t for t in spare if t.name.partition(".")[2] == name.partition(".")[2] != ""]
            if not (candidates := named or spare):
                raise BadInputError(f"--generate found no output that continues the cache {name!r}.")
            self.caches[name] = candidates[0].name
            spare.remove(candidates[0])

    def generate(self, run: Run, steps: int) -> tuple[list[int], list[np.ndarray]]:
        planner = self.first.planner
        base = (planner.nearest(planner.with_companions()) or planner.smallest()) | dict.fromkeys(planner.caches, 0)
        start = self.first.probe(Choice(base, ""))
        history, cache, chosen, rows = start.feed[self.tokens], dict[str, np.ndarray](), [], []
        for step in range(steps):
            fresh = history[:, -1:] if self.caches and step else history
            sizes = (
                base | {self.length: fresh.shape[1]} | dict.fromkeys(planner.caches, history.shape[1] - fresh.shape[1])
            )
            scenario = self.later if step else self.first
            if not scenario.planner.allowed(sizes):
                break  # the model's bound
            probe = scenario.probe(Choice({name: sizes.get(name, 0) for name in scenario.planner.free}, ""))
            # What does not grow, an encoder's states say, stays as it was.
            kept = {
                k: v
                for k, v in start.feed.items()
                if v.shape == probe.feed[k].shape and scenario.roles[k].kind == "reals"
            }
            outputs = run(probe.feed | kept | cache | {self.tokens: fresh}, probe.sizes)
            cache = {name: outputs[source] for name, source in self.caches.items()}
            following = outputs[self.logits][:, -1].argmax(-1).astype(history.dtype)
            history = np.concatenate([history, following[:, None]], 1)
            chosen.append(int(following[0]))
            rows.append(np.array(outputs[self.logits][0, -1], np.float64))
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
