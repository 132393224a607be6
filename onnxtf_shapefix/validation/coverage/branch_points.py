"""The places where the data decides what a model computes. Each outcome there has to be compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, readers
from ...analysis.shapes.analysis import Analysis
from ...ir.model import operand, producer, subgraphs
from ...ir.operators import Trait, has
from ..probes.plan import CoverageGoal
from ..probes.settings import COMPARISONS
from ..reference.routers import find_routers

_SELECTS = {"NonZero", "Compress", "NonMaxSuppression"}
_MOST_CONDITIONS = 12


@dataclass(frozen=True)
class BranchPoint:
    node: gs.Node
    watched: gs.Tensor  # a condition, a router's indices, or for a size the result
    cases: tuple[CoverageGoal, ...]


def find_branch_points(flow: Flow) -> list[BranchPoint]:
    found = []
    routers = {id(router.node): router for router in find_routers(flow) if router.is_last}
    of_experts = {id(branch) for router in routers.values() for branch in router.branches}
    for node in _live_nodes(flow.analysis, flow.graph):
        if id(node) in routers:
            found.append(_point(node, node.outputs[1], "expert", list(map(str, routers[id(node)].experts))))
        elif id(node) in of_experts:
            continue  # forced, it would give its expert a weight of 0, and so compare nothing
        elif node.op == "If" and flow.analysis.info(node.inputs[0]).constant is None:
            found.append(_point(node, node.inputs[0], "branch", ["then", "else"]))
        elif node.op == "Loop":
            found.append(_point(node, node.outputs[0], "loop", ["body"]))
        elif node.op in _SELECTS and not flow.has_known_shape(node.outputs[0]):
            # A mask that hides everything is no input to expect. Scores that all miss a threshold are.
            may_be_empty = node.outputs[0].name in flow.measured and not _keeps_the_best_box(node)
            found.append(_point(node, node.outputs[0], "size", ["not empty", "empty"][: 1 + may_be_empty]))
        elif selection := _selection(flow, node):
            found.append(_point(node, selection[0], "comparison", selection[1]))
    return found


def _keeps_the_best_box(node: gs.Node) -> bool:
    """With no score threshold, NonMaxSuppression is empty only if an earlier selection is."""
    return node.op == "NonMaxSuppression" and operand(node, 4) is None


def goals_when_empty(flow: Flow, point: BranchPoint) -> list[CoverageGoal]:
    """The goals that only an empty tensor reaches: an empty selection, or the branch that guards against one."""
    taken = _truth_when_empty(flow, point.watched) if point.node.op == "If" else None
    outcome = {None: "empty", True: "then", False: "else"}[taken]
    return [goal for goal in point.cases if goal.outcome == outcome]


def _truth_when_empty(flow: Flow, condition: gs.Tensor) -> bool | None:
    """The value of a test of whether a size is 0, when it is. None for any other condition."""
    if (node := producer(condition)) is None:
        return None
    if node.op == "Cast" and _is_size(node.inputs[0]):
        return False
    if node.op == "Not" or has(node, Trait.REARRANGES):
        truth = _truth_when_empty(flow, node.inputs[0])
        return None if truth is None else truth != (node.op == "Not")
    for index in (0, 1) if has(node, Trait.COMPARES) else ():
        constant = flow.analysis.info(node.inputs[1 - index]).constant
        if constant is not None and constant.size == 1 and _is_size(node.inputs[index]):
            pairs = [(size, constant.item()) if index == 0 else (constant.item(), size) for size in (0, 1, 2)]
            empty, one, two = (COMPARISONS[node.op](*pair) for pair in pairs)
            return empty if empty != one == two else None
    return None


def _is_size(tensor: gs.Tensor) -> bool:
    node = producer(tensor)
    while node and (node.op in ("Gather", "ReduceProd") or has(node, Trait.REARRANGES)):
        node = producer(node.inputs[0])
    return node is not None and node.op in ("Shape", "Size")


def _point(node: gs.Node, watched: gs.Tensor, kind: str, outcomes: list[str]) -> BranchPoint:
    return BranchPoint(node, watched, tuple(CoverageGoal(kind, node.name, outcome) for outcome in outcomes))


def _live_nodes(analysis: Analysis, graph: gs.Graph) -> Iterator[gs.Node]:
    for node in graph.nodes:
        if any(tensor.outputs or tensor in graph.outputs for tensor in node.outputs):
            yield node
            taken = _taken_branch(analysis, node)
            for inner in [node.attrs[f"{taken}_branch"]] if taken else subgraphs(node):
                yield from _live_nodes(analysis, inner)


def _taken_branch(analysis: Analysis, node: gs.Node) -> str | None:
    condition = analysis.info(node.inputs[0]).constant if node.op == "If" else None
    return None if condition is None else "then" if condition.item() else "else"


def settled_goals(analysis: Analysis, graph: gs.Graph) -> Iterator[CoverageGoal]:
    """The branches that every input takes, under the settings with which the analysis was made."""
    for node in graph.nodes:
        if taken := _taken_branch(analysis, node):
            yield CoverageGoal("branch", node.name, taken)
            yield from settled_goals(analysis, node.attrs[f"{taken}_branch"])


def _selection(flow: Flow, node: gs.Node) -> tuple[gs.Tensor, list[str]] | None:
    """A Where, or a product with a comparison. Only a side that is computed for it alone would go unchecked."""
    sides: dict[str, gs.Tensor] = {}
    if node.op == "Where":
        condition, sides = node.inputs[0], {"true": node.inputs[1], "false": node.inputs[2]}
    for index in (0, 1) if node.op == "Mul" else ():
        if (cast := producer(node.inputs[index], "Cast")) and flow.analysis.info(cast.inputs[0]).dtype == bool:
            condition, sides = cast.inputs[0], {"true": node.inputs[1 - index]}
    outcomes = [outcome for outcome, tensor in sides.items() if _is_made_for(flow, tensor, node)]
    return (condition, outcomes) if outcomes and condition.name in flow.measured else None


def _is_made_for(flow: Flow, tensor: gs.Tensor, node: gs.Node) -> bool:
    is_alone = all(reader is node for reader, _ in readers(tensor)) and tensor not in flow.graph.outputs
    return bool(tensor.inputs) and is_alone and tensor.name in flow.measured


def conditions_of(flow: Flow, point: BranchPoint) -> list[gs.Tensor]:
    """The boolean tensors that the point is made from, nearest first."""
    node = point.node
    roots = {"Loop": node.inputs[1:2], "Compress": node.inputs[1:2], "NonZero": node.inputs[:1]}
    found = flow.upstream(
        roots.get(node.op, [] if node.op in (*_SELECTS, "TopK") else [point.watched]),
        lambda maker, index: not has(maker, Trait.COMPARES) and (index == 0 or has(maker, Trait.BROADCASTS)),
    )
    booleans = [t for t in found.values() if flow.analysis.info(t).dtype == bool and t.inputs]
    return booleans[:_MOST_CONDITIONS]


def compared_constants(flow: Flow, points: list[BranchPoint]) -> list[float]:
    comparisons = [producer(tensor) for point in points for tensor in conditions_of(flow, point)]
    operands = [t for node in comparisons if node and has(node, Trait.COMPARES) for t in node.inputs]
    operands += [t for d in points if d.node.op == "NonMaxSuppression" for t in d.node.inputs[4:] if t.name]
    values = (flow.analysis.info(tensor).constant for tensor in operands)
    return list(dict.fromkeys(float(v.flat[0]) for v in values if v is not None and v.size and v.dtype.kind in "fiu"))
