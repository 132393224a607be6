"""Expected outputs at other sizes than the traced ones that still come from the original, not from the repair."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...analysis.shapes import expr as ex
from ...errors import WorkerError
from ...passes.unfreeze.length_use import computes_with_length
from ...runtime.runner import Tensors
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .oracle import Oracle
from .padding import is_unchanged

_PADDED_PROBES = 4


def _head(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(values[tuple(slice(size) for size in shape)])


def padded_evidence(scenario: Scenario, probes: list[Probe], oracle: Oracle) -> list[Probe]:
    """Expected outputs for a repaired model's shorter inputs, from the original run on them with padding.

    It is run with two different paddings, and only the outputs that ignore the padding count.
    """
    traced, found = oracle.subject.traced, list[Probe]()
    if not traced or computes_with_length(scenario.analysis, set(traced)):
        return []
    for probe in probes:
        shorter = probe.evidence == "repaired" and all(probe.sizes[name] <= size for name, size in traced.items())
        if not shorter or not probe.expected or len(found) == _PADDED_PROBES:
            continue
        sizes = {name: traced.get(name, probe.sizes[name]) for name in scenario.planner.free}
        try:
            first, second = (oracle.run(_padded(scenario, probe, sizes, repeat), "original") for repeat in (1, 2))
        except WorkerError:
            continue
        expected = {}
        for name, values in probe.expected.items():
            fits = values.ndim == first[name].ndim and all(
                a <= b for a, b in zip(values.shape, first[name].shape, strict=True)
            )
            if fits and is_unchanged(*(heads := [_head(outputs[name], values.shape) for outputs in (first, second)])):
                expected[name] = heads[0].copy()
        if expected and any(role.kind in ("ids", "reals") and probe.sizes != sizes for role in scenario.roles.values()):
            found.append(
                replace(
                    probe,
                    evidence="original, padded",
                    expected=expected,
                    partial=True,
                    undefined=dict(probe.undefined),
                    sensitivity={},
                )
            )
    return found


def row_evidence(scenario: Scenario, oracle: Oracle) -> list[Probe]:
    """For a model traced at a batch of 1: expected outputs for a larger batch, from the original run on each row."""
    traced, analysis = oracle.subject.traced, scenario.analysis
    found = []
    for batch in (name for name in scenario.planner.batches if traced.get(name) == 1):
        dim, sizes = ex.symbol(batch), scenario.planner.with_companions(**traced | {batch: 3})
        probe = scenario.probe(Choice({name: sizes[name] for name in scenario.planner.free}, ""), "right")
        shapes = {
            tensor.name: analysis.info(tensor).shape or ()
            for tensor in (*analysis.model.graph.inputs, *analysis.model.graph.outputs)
        }
        axes = {name: shape.index(dim) for name, shape in shapes.items() if shape.count(dim) == 1}
        feeds = [{k: v.take([row], axes[k]) if k in axes else v for k, v in probe.feed.items()} for row in range(3)]
        try:
            rows = [oracle.run(feed, "original") for feed in feeds]
        except WorkerError:
            continue
        if expected := {
            name: np.concatenate([row[name] for row in rows], axes[name]) for name in rows[0] if name in axes
        }:
            found.append(replace(probe, evidence="original, row by row", expected=expected, partial=True))
    return found


def _padded(scenario: Scenario, probe: Probe, sizes: dict[str, int], repeat: int) -> Tensors:
    feed = scenario.probe(Choice(sizes, ""), repeat=repeat).feed
    for name, role in scenario.roles.items():
        own = probe.feed[name]
        if role.kind in ("mask", "bias") and own.ndim:
            feed[name][..., own.shape[-1] :] = -1e4 if role.kind == "bias" else role.inverted
        if role.kind == "ids":  # a different token at every padded position
            feed[name] = np.full_like(feed[name], (role.limit - repeat) % role.limit)
        feed[name][tuple(slice(size) for size in own.shape)] = own
    return feed
