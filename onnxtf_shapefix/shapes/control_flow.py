"""If, Loop and Scan. A subgraph has facts of its own, since it may never run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from . import expr as ex
from .context import Result, Site, positive_axis, with_dim
from .expr import Dim
from .info import Info, of_elements

if TYPE_CHECKING:
    from .analysis import Analyser

_RANK = -1  # stands for "even the rank varies" among the varying axes


def branch(walk: Analyser, site: Site) -> Result:
    branches = site.attr("then_branch"), site.attr("else_branch")
    if (condition := site.info().constant) is not None:
        return walk.visit(branches[0 if condition.item() else 1], [], site.facts)
    first, second = (walk.visit(graph, [], walk.inner_facts(graph, site.facts)) for graph in branches)

    def merge(a: Info, b: Info) -> Info:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return Info(a.dtype or b.dtype)
        return Info(a.dtype, tuple(x if x == y else site.unknown() for x, y in zip(a.shape, b.shape, strict=True)))

    return [merge(a, b) for a, b in zip(first, second, strict=True)]


def loop(walk: Analyser, site: Site) -> Result:
    body = site.attr("body")
    facts = walk.inner_facts(body, site.facts)
    counter = site.unknown()
    limit = site.ints(0)[0] if site.has(0) and site.info().shape is not None else None
    if limit is not None:
        facts.require_at_least(limit, counter + 1)
    carried = _carried(walk, site, range(2, len(site.inputs)))
    flag = Info(np.dtype(bool), ())
    results = walk.visit(body, [of_elements([counter], [], np.int64), flag, *carried], facts)
    _check_carried(walk, site, carried, results[1:])
    starts = not site.has(1) or _is_true(site.info(1))
    goes_on = not site.has(1) or results[0] is flag or _is_true(results[0])
    trips = site.facts.maximum(limit, 0) if limit is not None and starts and goes_on else site.unknown()
    finals = _carried(walk, site, range(2, len(site.inputs)))
    return [*finals, *(_stacked(site, info, 0, trips) for info in results[1 + len(carried) :])]


def _is_true(info: Info) -> bool:
    return info.constant is not None and bool(info.constant.all())


def scan(walk: Analyser, site: Site) -> Result:
    body, scanned = site.attr("body"), site.attr("num_scan_inputs")
    states = len(site.inputs) - scanned
    rows, lengths = list[Info](), list[Dim]()
    for index, axis in enumerate(site.attr("scan_input_axes") or [0] * scanned, states):
        axis = positive_axis(axis, len(site.shape(index)))
        lengths.append(site.facts.unify(site.shape(index)[axis], lengths[0]) if lengths else site.shape(index)[axis])
        rows.append(Info(site.info(index).dtype, with_dim(site.shape(index), axis)))
    carried = _carried(walk, site, range(states))
    results = walk.visit(body, [*carried, *rows], walk.inner_facts(body, site.facts))
    _check_carried(walk, site, carried, results)
    axes = site.attr("scan_output_axes") or [0] * (len(results) - states)
    stacks = [_stacked(site, info, axis, lengths[0]) for info, axis in zip(results[states:], axes, strict=True)]
    return [*_carried(walk, site, range(states)), *stacks]


def _carried(walk: Analyser, site: Site, indices: range) -> list[Info]:
    """The loop's state, assumed to keep its initial shape except where that was seen to fail."""
    varying, infos = walk.varying.setdefault(site.node.name, set()), []
    for position, index in enumerate(indices):
        info = site.info(index)
        if info.shape is None or (position, _RANK) in varying:
            infos.append(Info(info.dtype))
        else:
            dims = (site.unknown() if (position, axis) in varying else dim for axis, dim in enumerate(info.shape))
            infos.append(Info(info.dtype, tuple(dims)))
    return infos


def _check_carried(walk: Analyser, site: Site, before: list[Info], after: list[Info]) -> None:
    varying = walk.varying[site.node.name]
    for position, (old, new) in enumerate(zip(before, after, strict=False)):
        if old.shape is None:
            continue
        if new.shape is None or len(new.shape) != len(old.shape):
            changed = {_RANK}
        else:
            changed = {
                axis for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=True)) if not site.facts.same(a, b)
            }
        if found := {(position, axis) for axis in changed} - varying:
            varying |= found
            walk.assumed_too_much = True


def _stacked(site: Site, row: Info, axis: int, count: Dim) -> Info:
    if row.shape is None:
        return Info(row.dtype)
    dims = [dim if ex.is_known(dim) else site.unknown() for dim in row.shape]
    dims.insert(positive_axis(axis, len(dims) + 1), count)
    return Info(row.dtype, tuple(dims))


CONTROL_FLOW: dict[str, Callable[[Analyser, Site], Result]] = {"If": branch, "Loop": loop, "Scan": scan}
