"""What padding does to the oracle's answers. Both questions are put to the model itself, by experiment."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...formats.running import Tensors
from ...shapes import expr as ex
from ...system.worker import WorkerError
from ..compare import Tolerance, compare
from ..probes.planning import Probe, Scenario
from ..probes.sizing import Choice
from .oracle import Oracle

_UNCHANGED = Tolerance(rtol=1e-5, share=1e-5)
_PADDED_PROBES = 4


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return compare("", a, b, _UNCHANGED).problem is None


def _head(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(values[tuple(slice(size) for size in shape)])


def mark_undefined(scenario: Scenario, probes: list[Probe], oracle: Oracle) -> None:
    """In a causal model, a position before a row's first real token attends to nothing, and runtimes differ on it."""
    analysis, planner = scenario.analysis, scenario.planner
    for mask, role in scenario.roles.items():
        if role.kind != "mask" or len(analysis.dims.shapes[mask]) != 2:
            continue
        total = ex.substitute(analysis.dims.shapes[mask][1], planner.dependent)
        leading = {id(p): np.cumsum((p.feed[mask] != 0) != role.inverted, 1) == 0 for p in probes if p.expected}
        if not any(padded.any() for padded in leading.values()):
            continue
        for name, axis in _causal_axes(scenario, oracle, total).items():
            for probe in probes:
                if probe.expected and leading[id(probe)].any() and name in probe.expected:
                    shape, padded = probe.expected[name].shape, leading[id(probe)]
                    if shape[0] == padded.shape[0] and 0 < shape[axis] <= padded.shape[1]:
                        spread = [size if index in (0, axis) else 1 for index, size in enumerate(shape)]
                        probe.undefined[name] = padded[:, -shape[axis] :].reshape(spread)


def _causal_axes(scenario: Scenario, oracle: Oracle, total: ex.Dim) -> dict[str, int]:
    """The outputs in which no position depends on the last input position, each with its position axis."""
    analysis, planner = scenario.analysis, scenario.planner
    fresh = total - sum(ex.symbol(name) for name in ex.symbols(total) & planner.caches)
    sizes = planner.nearest(planner.with_companions()) or {}
    first, other = (scenario.probe(Choice(sizes, ""), repeat=repeat) for repeat in (1, 2))
    changed, touched = {name: values.copy() for name, values in first.feed.items()}, False
    for name, shape in analysis.dims.shapes.items():
        if (
            scenario.roles[name].kind in ("ids", "reals")
            and len(shape) > 1
            and ex.substitute(shape[1], planner.dependent) == fresh
        ):
            limit, touched = scenario.roles[name].limit, True
            changed[name][:, -1] = (changed[name][:, -1] + 1) % limit if limit else other.feed[name][:, -1]
    try:
        before, after = (oracle.run(feed, oracle.source_for(first.sizes)) for feed in (first.feed, changed))
    except WorkerError:
        return {}
    axes: dict[str, int] = {}
    for tensor in analysis.model.graph.outputs if touched else ():
        dims = [ex.substitute(dim, planner.dependent) for dim in analysis.info(tensor).shape or ()]
        for axis in (axis for axis, dim in enumerate(dims) if axis and dim in (total, fresh)):
            a, b = (np.moveaxis(outputs[tensor.name], axis, 0) for outputs in (before, after))
            if len(a) > 1 and _same(a[:-1], b[:-1]) and not _same(a[-1], b[-1]):
                axes.setdefault(tensor.name, axis)
    return axes


def padded_evidence(scenario: Scenario, probes: list[Probe], oracle: Oracle) -> list[Probe]:
    """For a repaired model: answers for shorter inputs, from the original run on them padded to its traced size.

    It is run with two different paddings, and only the outputs that ignore the padding count.
    """
    traced, found = oracle.subject.traced, list[Probe]()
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
            if fits and _same(*(heads := [_head(outputs[name], values.shape) for outputs in (first, second)])):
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
    """For a model traced at a batch of 1: answers for a larger batch, from the original run on each row."""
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
