"""Expected outputs at other sizes than the traced ones that still come from the original, not from the repair."""

from __future__ import annotations

import itertools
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
_WINDOWS = 3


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


def row_evidence(scenario: Scenario, oracle: Oracle, only: str | None = None) -> list[Probe]:
    """Expected outputs for a batch larger than the traced one, from the original run on a sliding window of its rows.

    Only the outputs count in which a row's result is the same wherever it lies. `only` names one batch dim.
    """
    traced = oracle.subject.traced
    batches = [name for name in scenario.planner.batches if name in traced and only in (None, name)]
    return [probe for batch in batches if (probe := _by_rows(scenario, oracle, batch))]


def _by_rows(scenario: Scenario, oracle: Oracle, batch: str) -> Probe | None:
    traced, analysis, dim = oracle.subject.traced, scenario.analysis, ex.symbol(batch)
    sizes = scenario.planner.with_companions(**traced | {batch: traced[batch] + _WINDOWS - 1})
    probe = scenario.probe(Choice({name: sizes[name] for name in scenario.planner.free}, ""), "right")
    graph = analysis.model.graph
    shapes = {tensor.name: analysis.info(tensor).shape or () for tensor in (*graph.inputs, *graph.outputs)}
    axes = {name: shape.index(dim) for name, shape in shapes.items() if shape.count(dim) == 1}
    runs = []
    for start in range(_WINDOWS):
        rows = np.arange(start, start + traced[batch])
        feed = {name: values.take(rows, axes[name]) if name in axes else values for name, values in probe.feed.items()}
        try:
            runs.append(oracle.run(feed, "original"))
        except WorkerError:
            return None
    expected = {}
    for name in (name for name in runs[0] if name in axes):
        windows = [np.moveaxis(run[name], axes[name], 0) for run in runs]
        if all(a.shape == b.shape and is_unchanged(a[1:], b[:-1]) for a, b in itertools.pairwise(windows)):
            joined = np.concatenate([windows[0], *(window[-1:] for window in windows[1:])])
            expected[name] = np.ascontiguousarray(np.moveaxis(joined, 0, axes[name]))
    return replace(probe, evidence="original, row by row", expected=expected, partial=True) if expected else None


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
