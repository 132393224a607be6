"""Inputs that select a path through the model, and the values that select each path."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection

import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, keeps_values
from ...analysis.roles import find_roles
from ...analysis.shapes import expr as ex
from ...ir.operators import Trait, has

_MOST_COMBINATIONS = 4
_MOST_VALUES = 6
_LOGIC = {"Not", "And", "Or", "Xor"}
COMPARISONS = {
    "Equal": operator.eq, "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "Less": operator.lt, "LessOrEqual": operator.le,
}  # fmt: skip


def find_settings(flow: Flow, fixed: Collection[str]) -> list[dict[str, int]]:
    """Flags, and single integers that decide an If, such as a sample rate. Those in `fixed` have a value already."""
    roles, choices = find_roles(flow.analysis), dict[str, list[int]]()
    for tensor in flow.graph.inputs:
        is_single = ex.product(flow.analysis.dims.shapes[tensor.name]) == 1
        if roles[tensor.name].kind == "flag":
            choices[tensor.name] = [False, True]
        elif is_single and tensor.dtype.kind in "iu" and tensor.name not in fixed:
            choices |= {tensor.name: values} if (values := _deciding_values(flow, tensor)) else {}
    combinations = list(itertools.islice(itertools.product(*choices.values()), _MOST_COMBINATIONS + 1))
    if len(combinations) <= _MOST_COMBINATIONS:
        return [dict(zip(choices, values, strict=True)) for values in combinations]
    first, last = ({name: values[end] for name, values in choices.items()} for end in (0, -1))
    alone = [first | {name: value} for name, values in choices.items() for value in values[1:]]
    return [first, *(setting for setting in alone if setting != last), last]


def _deciding_values(flow: Flow, tensor: gs.Variable) -> list[int]:
    """One value for each way in which its comparisons can come out."""
    tests = []
    for node, index in flow.uses(tensor):
        constant = flow.analysis.info(node.inputs[1 - index]).constant if has(node, Trait.COMPARES) else None
        if constant is not None and constant.size == 1 and abs(constant.item()) < 2**31 and _decides(flow, node):
            tests.append((COMPARISONS[node.op], index, int(constant.item())))
    constants = [constant for _, _, constant in tests]
    # Half of a sample rate is a sample rate, so it is the likeliest other value to be accepted.
    halves = [constant // 2 for test, _, constant in tests if test is operator.eq and constant > 2]
    nearby = [constant + step for constant in constants for step in (1, -1) if constant + step >= min(constant, 0)]
    outcomes: dict[tuple[bool, ...], int] = {}
    for value in [*constants, *halves, *nearby]:
        outcomes.setdefault(tuple(test(c, value) if index else test(value, c) for test, index, c in tests), value)
    return list(outcomes.values())[:_MOST_VALUES]


def _decides(flow: Flow, comparison: gs.Node) -> bool:
    uses = flow.uses(comparison.outputs[0], lambda node, index: node.op in _LOGIC or keeps_values(node, index))
    return any(node.op == "If" for node, _ in uses)
