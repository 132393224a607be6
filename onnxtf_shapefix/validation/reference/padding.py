"""Mark the output positions that left padding leaves undefined. They are found by running the model."""

from __future__ import annotations

import numpy as np

from ...analysis.dataflow import keeps_values
from ...analysis.shapes import expr as ex
from ...errors import WorkerError
from ...ir.interface_edits import find_input
from ..metrics import Tolerance, compare
from ..probes.plan import Probe, Scenario
from ..probes.sizes import Choice
from .oracle import Oracle

_UNCHANGED = Tolerance(rtol=1e-5, atol_fraction=1e-5)


def is_unchanged(a: np.ndarray, b: np.ndarray) -> bool:
    return compare("", a, b, _UNCHANGED).problem is None


def mark_undefined(scenario: Scenario, probes: list[Probe], oracle: Oracle) -> None:
    """In a causal model, a position before a row's first real token attends to nothing, and runtimes differ on it."""
    analysis, planner = scenario.analysis, scenario.planner
    for mask, role in scenario.roles.items():
        if role.kind != "mask" or len(analysis.dims.shapes[mask]) != 2 or _is_only_summed(scenario, mask):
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


def _is_only_summed(scenario: Scenario, mask: str) -> bool:
    """Whether the mask only gives lengths, and so hides no position from itself."""
    uses = scenario.flow.uses(find_input(scenario.analysis.model, mask))
    return all(node.op in ("ReduceSum", "Shape") or keeps_values(node, index) for node, index in uses)


def _causal_axes(scenario: Scenario, oracle: Oracle, total: ex.Dim) -> dict[str, int]:
    """The outputs in which no position depends on the last input position, each with its position axis."""
    analysis, planner = scenario.analysis, scenario.planner
    new_tokens = total - sum(ex.symbol(name) for name in ex.symbols(total) & planner.caches)
    sizes = planner.nearest(planner.with_companions()) or {}
    first, other = (scenario.probe(Choice(sizes, ""), repeat=repeat) for repeat in (1, 2))
    changed, touched = {name: values.copy() for name, values in first.feed.items()}, False
    for name, shape in analysis.dims.shapes.items():
        if (
            scenario.roles[name].kind in ("ids", "reals")
            and len(shape) > 1
            and ex.substitute(shape[1], planner.dependent) == new_tokens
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
        for axis in (axis for axis, dim in enumerate(dims) if axis and dim in (total, new_tokens)):
            a, b = (np.moveaxis(outputs[tensor.name], axis, 0) for outputs in (before, after))
            if len(a) > 1 and is_unchanged(a[:-1], b[:-1]) and not is_unchanged(a[-1], b[-1]):
                axes.setdefault(tensor.name, axis)
    return axes
