"""Probes for integer inputs that state the size of another input, as a grid does for its patches.

Random values never fit, so the values are drawn first and the size follows from them, by one of the usual relations.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ...ir.model import operand
from .feeds import input_shapes
from .plan import Probe, Scenario
from .sizes import Choice

_SIZE_OPERANDS = {"Reshape": (1,), "Split": (1,), "SplitToSequence": (1,), "Slice": (1, 2)}
_UNITS = (1, 2, 4, 8, 14, 16)  # patches are merged in squares, or a size is given in pixels
_LARGEST = 4096
# The values of each probe, repeated as often as needed. The first two are to find the relation.
_DRAWS = ((3, 2, 1), (9, 12, 1), (1, 5, 2), (1, 1, 1), (2, 2, 2), (1, 4, 7), (6, 1, 3), (2, 3, 4), (1, 11, 9))


class _Total(Enum):
    PRODUCT = auto()  # of each row, summed over the rows
    SUM = auto()
    LAST_OFFSET = auto()  # the values are running sums, from 0


@dataclass(frozen=True)
class _Relation:
    dims: Sequence[str]
    total: _Total
    unit: int  # every value is a multiple of it
    counts_units: bool  # the size follows from the values divided by the unit
    extra: int  # such as a class token


def find_consistent_probes(scenario: Scenario, answer: Callable[[Probe], Probe]) -> list[Probe]:
    """Answered probes by the first relation that the original accepts, or none."""
    inputs = _stating_inputs(scenario)
    for relation in _relations(scenario, inputs) if inputs else ():
        planned = (_probe(scenario, inputs, relation, turn) for turn in range(len(_DRAWS)))
        answered = (answer(probe) for probe in planned if probe)
        first = list(itertools.takewhile(lambda probe: probe.expected, itertools.islice(answered, 2)))
        if len(first) == 2:
            return [*first, *answered]
    return []


def _stating_inputs(scenario: Scenario) -> list[str]:
    flow = scenario.flow
    operands = (operand(node, index) for node in flow.nodes for index in _SIZE_OPERANDS.get(node.op, ()))
    sources = flow.upstream(tensor for tensor in operands if tensor is not None) | flow.sets_sizes
    held = {*scenario.flags, *scenario.options.value_hints}
    integers = (name for name, role in scenario.roles.items() if role.kind in ("integers", "count"))
    return [name for name in integers if name in sources and name not in held]


def _relations(scenario: Scenario, inputs: list[str]) -> Iterator[_Relation]:
    places = scenario.analysis.dims.places
    dims = [name for name in scenario.planner.free if not any(tensor in inputs for tensor, _ in places[name])]
    groups = [[name] for name in dims] + ([dims] if len(dims) > 1 else [])
    for extra, unit, total, group in itertools.product((0, 1), _UNITS, _Total, groups):
        for counts_units in (False, True) if unit > 1 else (False,):
            yield _Relation(group, total, unit, counts_units, extra)


def _probe(scenario: Scenario, inputs: list[str], relation: _Relation, turn: int) -> Probe | None:
    planner = scenario.planner
    sizes = planner.with_companions(**dict.fromkeys(planner.batches, 1 + turn % 2))
    shapes, draws = input_shapes(scenario.analysis, planner.complete(sizes)), itertools.cycle(_DRAWS[turn])
    units = [np.fromiter(draws, np.int64, int(np.prod(shapes[name]))).reshape(shapes[name]) for name in inputs]
    if relation.total is _Total.LAST_OFFSET:
        units = [np.cumsum(part).reshape(part.shape) - part.flat[0] for part in units]
    values = [part * relation.unit for part in units]
    size = _total(relation.total, units if relation.counts_units else values) + relation.extra
    if not relation.extra < size <= _LARGEST:
        return None
    stated = ", ".join(f"{name}={part.tolist()}" for name, part in zip(inputs, values, strict=True))
    probe = scenario.probe(Choice(sizes | dict.fromkeys(relation.dims, size), stated))
    if not probe.skipped:
        for name, part in zip(inputs, values, strict=True):
            probe.feed[name] = np.asarray(part, probe.feed[name].dtype)
    return probe


def _total(total: _Total, parts: list[np.ndarray]) -> int:
    if total is _Total.LAST_OFFSET:
        return int(parts[0].flat[-1])
    if total is _Total.SUM:
        return int(sum(part.sum() for part in parts))
    if len({part.shape for part in parts}) == 1 and len(parts) > 1:  # heights in one input and widths in another
        return int(np.prod(parts, axis=0).sum())
    return int(np.prod([np.atleast_1d(part).prod(axis=-1).sum() for part in parts]))
