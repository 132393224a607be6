"""Settle a near tie in a router the way that the artifact did, and compare again at the same tolerance.

A token that goes to another expert changes every later token and layer, so extra tolerance for it would hide any
fault. Instead the original is run with the two tied scores exchanged:

    before   MoE(x, scores)
    after    MoE(x, scores + an input), and the scores are an output too
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ..errors import WorkerError
from ..ir.builder import Builder
from ..ir.model import Model
from ..ir.rewrite import rewrite_nodes
from ..passes.opsets import raise_opset
from ..results import OutputCheck, ProbeCheck
from ..runtime.runner import Tensors
from .allowances import compare_output
from .metrics import Tolerance, distance
from .probes.plan import Probe
from .reference.expectations import Expectations
from .reference.instruments import PREFIX, add_input
from .reference.oracle import NoOracleError, Oracle
from .reference.sensitivity import measure_sensitivity
from .reference.ties import REACH, fused_router_scores, measure_ties, replayed_routers

_CAST_LIKE = 15  # the opset that has it
_MOST_RUNS = 24  # for one probe
_SAFE_STEPS = 4  # in last bits: how far the winner is put ahead, so that a softmax does not level the two again
_MESSAGE = "a router has a near tie here, which the original was made to settle the same way"


@dataclass(frozen=True)
class _Exchange:
    """Raises one expert's score for one token, just past the score that it is tied with."""

    router: int
    token: int
    expert: int
    rise: float = field(compare=False)
    shape: tuple[int, ...]  # of the router's scores


def settle_router_ties(
    misses: Mapping[int, Tensors],
    results: Sequence[ProbeCheck],
    known: Expectations,
    tolerance: Tolerance,
    oracle: Oracle | None,
) -> tuple[Expectations, list[str]]:
    """Correct the results that such ties explain. Return the expectations with those probes' new outputs, and notes."""
    if not (misses and oracle and (routers := replayed_routers(oracle.subject.flow))):
        return known, []
    probes, settled = list(known.probes), 0
    replay = _Replay(oracle, routers, known, tolerance)
    with contextlib.closing(replay.oracle), contextlib.suppress(NoOracleError):
        for index, actual in misses.items():
            try:
                expected = replay.closest_outputs(probes[index], actual)
            except WorkerError:
                continue  # no tie is allowed for
            if expected is None:
                continue
            probe, result = probes[index], results[index]
            result.outputs = replay.compare(replace(probe, expected=expected), actual)
            if wrong := next((check for check in result.outputs if check.problem), None):
                result.message = f"{wrong.name}: {wrong.problem}"
                probe = _with_other_allowances(probe, oracle)
            else:
                result.status, result.message = "match", _MESSAGE
            settled += expected is not probe.expected
            probes[index] = replace(probe, expected=expected)
    note = f"at {settled} of the probes a router has a near tie; the original was made to choose the same expert"
    return replace(known, probes=probes), [note] if settled else []


def _with_other_allowances(probe: Probe, oracle: Oracle) -> Probe:
    """Measure the later allowances now, around the original's own outputs, and allow its floats nothing for ties.

    The perturbed runs that measure ties may settle the router's either way, and would take that for their reach.
    """
    assert probe.expected
    measure_sensitivity([probe], oracle)
    integers = {name for name, values in probe.expected.items() if values.dtype.kind != "f"}
    if integers:
        measure_ties([probe], oracle)
    shapes = {name: [list(values.shape)] for name, values in probe.expected.items()}
    ties = {name: moved for name, moved in probe.ties.items() if name in integers}
    return replace(probe, ties=ties, tie_shapes=probe.tie_shapes or shapes)


class _Replay:
    def __init__(self, oracle: Oracle, routers: Mapping[str, int], known: Expectations, tolerance: Tolerance) -> None:
        self.routers, self.known, self.tolerance = routers, known, tolerance
        self.oracle = oracle.variant(oracle.rounding, self._instrument)
        self._chosen: dict[str, list[int]] = {}  # by the oracle's source: each instrumented router's k
        self._source = ""

    def compare(self, probe: Probe, actual: Tensors) -> list[OutputCheck]:
        names = [name for name in probe.expected or () if name in actual]
        return [compare_output(probe, name, actual[name], self.known, self.tolerance) for name in names]

    def closest_outputs(self, probe: Probe, actual: Tensors) -> Tensors | None:
        """Keep each exchange that brings the original nearer to the artifact. Return None where no tie is near."""
        assert probe.expected
        if probe.noisy:
            return None
        unchanged, scores = self._run(probe, [])
        if not any(self._near_ties(scores)):
            return None
        best, error = probe.expected, _error(probe.expected, actual)
        kept: list[_Exchange] = []
        tried: set[_Exchange] = set()
        for _ in range(_MOST_RUNS):
            if (exchange := next((tie for tie in self._near_ties(scores) if tie not in tried), None)) is None:
                break
            tried.add(exchange)
            outputs, later_scores = self._run(probe, [*kept, exchange])
            expected = {
                name: _moved(values, unchanged.get(name), outputs.get(name)) for name, values in probe.expected.items()
            }
            if (nearer := _error(expected, actual)) < error:
                best, error, scores, kept = expected, nearer, later_scores, [*kept, exchange]
                if not any(check.problem for check in self.compare(replace(probe, expected=best), actual)):
                    break
        return best

    def _near_ties(self, scores: Sequence[np.ndarray]) -> Iterator[_Exchange]:
        """Yield the exchanges between a last chosen expert and the first one left out, the nearest tie first."""
        ties = []
        for router, (values, k) in enumerate(zip(scores, self._chosen[self._source], strict=True)):
            if k >= values.shape[1] or not values.size:
                continue
            pairs = np.argsort(-values, axis=1)[:, k - 1 : k + 1]
            chosen, left_out = np.take_along_axis(values.astype(np.float64), pairs, 1).T
            with np.errstate(invalid="ignore", divide="ignore"):
                gaps = (chosen - left_out) / (np.abs(chosen) + np.minimum(np.abs(values), 1).mean(dtype=np.float64))
            for token in np.flatnonzero(gaps <= max(REACH, np.finfo(values.dtype).eps)).tolist():
                last_bit = np.spacing(values.dtype.type(max(abs(chosen[token]), 1)))
                rise = float(chosen[token] - left_out[token] + _SAFE_STEPS * last_bit)
                losers = pairs[token, 1:] if gaps[token] else pairs[token]  # of equal scores, either may have lost
                ties += [(gaps[token], _Exchange(router, token, int(expert), rise, values.shape)) for expert in losers]
        return (exchange for _, exchange in sorted(ties, key=lambda tie: tie[0]))

    def _run(self, probe: Probe, exchanges: Sequence[_Exchange]) -> tuple[Tensors, list[np.ndarray]]:
        """Return the original's outputs, and each router's scores as [tokens, experts]."""
        self._source = self.oracle.source_for(probe.sizes)
        shifts: Tensors = {
            f"{PREFIX}_shift_{router}": np.zeros((1, 1), np.float32) for router in range(len(self.routers))
        }
        for exchange in exchanges:
            name = f"{PREFIX}_shift_{exchange.router}"
            shifts[name] = np.broadcast_to(shifts[name], exchange.shape).copy()
            shifts[name][exchange.token, exchange.expert] = exchange.rise
        outputs = self.oracle.answer(probe.feed | shifts, probe.sizes)
        count = len(self._chosen[self._source])
        return probe.as_expected(outputs), [outputs[f"{PREFIX}_scores_{router}"] for router in range(count)]

    def _instrument(self, model: Model) -> None:
        chosen = self._chosen[self._source] = []

        def expose(builder: Builder, node: gs.Node) -> None:
            index = fused_router_scores(node)
            k = self.routers.get(node.outputs[0].name) if index is None else node.attrs.get("k", 1)
            if k is None or (scores := node.inputs[index or 0]).name not in self.oracle.subject.flow.inexact:
                return
            number = len(chosen)
            rows = builder.op("Flatten", scores, axis=-1, out=gs.Variable(f"{PREFIX}_scores_{number}"))
            shift = add_input(model, f"{PREFIX}_shift_{number}", np.float32, [None, None])
            shifted = builder.op("Add", rows, builder.op("CastLike", shift, rows))
            node.inputs[index or 0] = builder.op("Reshape", shifted, builder.op("Shape", scores), allowzero=1)
            model.graph.outputs.append(rows)
            chosen.append(k)

        raise_opset(model, _CAST_LIKE)
        rewrite_nodes(model, expose, PREFIX, main_graph_only=True)


def _moved(expected: np.ndarray, before: np.ndarray | None, after: np.ndarray | None) -> np.ndarray:
    """Change an expected output as the exchanges changed the oracle's. It may have come from elsewhere."""
    if before is None or after is None or not expected.shape == before.shape == after.shape:
        return expected
    if expected.dtype.kind != "f":
        return np.where(before == after, expected, after)
    with np.errstate(invalid="ignore"):
        return np.where(before == after, expected, expected - before + after)


def _error(expected: Tensors, actual: Tensors) -> float:
    """Sum the errors' square roots, so that mending many values counts for more than worsening a few."""
    pairs = [(actual[name], values) for name, values in expected.items() if name in actual]
    return sum(float(np.sqrt(np.nan_to_num(distance(a, b), posinf=0)).sum()) for a, b in pairs if a.shape == b.shape)
