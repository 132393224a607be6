"""If, Loop and Scan. A subgraph has facts of its own, since it may never run."""

from __future__ import annotations

import numpy as np

from .. import expr as ex
from ..context import NodeContext, Result, positive_axis, require, rule, with_dim, with_length
from ..expr import Dim
from ..info import Info, of_elements
from .sequences import SequenceInfo, common

_RANK = -1  # stands for "even the rank varies" among the varying axes


@rule("If")
def branch(context: NodeContext) -> Result:
    walk = context.analyser
    branches = context.attr("then_branch"), context.attr("else_branch")
    if (condition := context.info().constant) is not None:
        require(condition.size == 1, "its condition is not one value")
        return walk.visit(branches[0 if condition.item() else 1], [], context.facts)
    first, second = (walk.visit(graph, [], walk.inner_facts(graph, context.facts)) for graph in branches)

    def merge(a: Info, b: Info) -> Info:
        if isinstance(a, SequenceInfo) and isinstance(b, SequenceInfo):
            return SequenceInfo(item=common(a.item, b.item), length=a.length if a.length == b.length else None)
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return Info(a.dtype or b.dtype)
        return Info(a.dtype, tuple(x if x == y else context.unknown() for x, y in zip(a.shape, b.shape, strict=True)))

    require(len(first) == len(second), "its branches differ in their number of outputs")
    return [merge(a, b) for a, b in zip(first, second, strict=True)]


@rule("Loop")
def loop(context: NodeContext) -> Result:
    walk = context.analyser
    body = context.attr("body")
    facts = walk.inner_facts(body, context.facts)
    with_length(body.inputs, len(context.inputs), "its body's list of inputs")
    counter = context.unknown()
    limit = (
        with_length(context.ints(0), 1, "its trip count")[0]
        if context.has(0) and context.info().shape is not None
        else None
    )
    if limit is not None:
        facts.require_at_least(limit, counter + 1)
    initial = [context.info(index) for index in range(2, len(context.inputs))]
    flag = Info(np.dtype(bool), ())

    def step(state: list[Info]) -> list[Info]:
        return walk.visit(body, [of_elements([counter], [], np.int64), flag, *state], facts)

    if any(map(_is_empty, initial)):  # only the body can tell what such a sequence will hold
        first = step(_carried(context, initial))[1:]
        initial = [new if _is_empty(old) else old for old, new in zip(initial, first, strict=False)]
    results = step(carried := _carried(context, initial))
    _check_carried(context, carried, results[1:])
    starts = not context.has(1) or _is_true(context.info(1))
    goes_on = not context.has(1) or results[0] is flag or _is_true(results[0])
    trips = context.facts.maximum(limit, 0) if limit is not None and starts and goes_on else context.unknown()
    finals = _carried(context, initial)
    return [*finals, *(_stacked(context, info, 0, trips) for info in results[1 + len(carried) :])]


def _is_empty(info: Info) -> bool:
    return isinstance(info, SequenceInfo) and info.item is None


def _is_true(info: Info) -> bool:
    return info.constant is not None and bool(info.constant.all())


@rule("Scan")
def scan(context: NodeContext) -> Result:
    walk = context.analyser
    body, scanned = context.attr("body"), context.attr("num_scan_inputs")
    with_length(body.inputs, len(context.inputs), "its body's list of inputs")
    states = len(context.inputs) - scanned
    rows, lengths = list[Info](), list[Dim]()
    for index, axis in enumerate(context.attr("scan_input_axes") or [0] * scanned, states):
        axis = positive_axis(axis, len(context.shape(index)))
        lengths.append(
            context.facts.unify(context.shape(index)[axis], lengths[0]) if lengths else context.shape(index)[axis]
        )
        rows.append(Info(context.info(index).dtype, with_dim(context.shape(index), axis)))
    initial = [context.info(index) for index in range(states)]
    carried = _carried(context, initial)
    results = walk.visit(body, [*carried, *rows], walk.inner_facts(body, context.facts))
    _check_carried(context, carried, results)
    axes = context.attr("scan_output_axes") or [0] * (len(results) - states)
    stacks = [_stacked(context, info, axis, lengths[0]) for info, axis in zip(results[states:], axes, strict=True)]
    return [*_carried(context, initial), *stacks]


def _carried(context: NodeContext, initial: list[Info]) -> list[Info]:
    """Describe the loop's state at any step. It is taken to keep its initial shape, unless that was seen to fail."""
    varying = context.analyser.varying.setdefault(context.node.name, set())

    def at_any_step(position: int, info: Info) -> Info:
        if isinstance(info, SequenceInfo):
            return SequenceInfo(item=info.item and common(at_any_step(position, info.item), None))
        if info.shape is None or (position, _RANK) in varying:
            return Info(info.dtype)
        dims = (context.unknown() if (position, axis) in varying else dim for axis, dim in enumerate(info.shape))
        return Info(info.dtype, tuple(dims))

    return [at_any_step(position, info) for position, info in enumerate(initial)]


def _check_carried(context: NodeContext, before: list[Info], after: list[Info]) -> None:
    """Record the axes of the state that a step changes, and have the analysis start again if one is new."""
    varying = context.analyser.varying[context.node.name]
    for position, (old, new) in enumerate(zip(before, after, strict=False)):
        if isinstance(old, SequenceInfo) and isinstance(new, SequenceInfo):
            new = new.item or old.item or Info()
            old = old.item or Info()
        if old.shape is None:
            continue
        if new.shape is None:
            # A node that only later steps reach may not fit the initial sizes, so try without those first.
            changed = {axis for axis in range(len(old.shape)) if (position, axis) not in varying} or {_RANK}
        elif len(new.shape) != len(old.shape):
            changed = {_RANK}
        else:
            pairs = enumerate(zip(old.shape, new.shape, strict=True))
            changed = {axis for axis, (a, b) in pairs if not context.facts.same(a, b)}
        if found := {(position, axis) for axis in changed} - varying:
            varying |= found
            context.analyser.must_restart = True


def _stacked(context: NodeContext, row: Info, axis: int, count: Dim) -> Info:
    if row.shape is None:
        return Info(row.dtype)
    dims = [dim if ex.is_known(dim) else context.unknown() for dim in row.shape]
    dims.insert(positive_axis(axis, len(dims) + 1), count)
    return Info(row.dtype, tuple(dims))
