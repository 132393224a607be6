"""The places where the data decides what a model computes. Each has cases, and each case has to be compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, readers
from ...analysis.shapes.analysis import Analysis
from ...ir.model import producer, subgraphs
from ...ir.operators import Trait, has
from ..probes.plan import CoverageGoal

_SELECTS = {"NonZero", "Compress", "NonMaxSuppression"}
_MOST_CONDITIONS = 12


@dataclass(frozen=True)
class BranchPoint:
    node: gs.Node
    watched: gs.Tensor  # a condition, or for a size the result
    cases: tuple[CoverageGoal, ...]


def find_branch_points(flow: Flow) -> list[BranchPoint]:
    found = []
    for node in _live_nodes(flow.analysis, flow.graph):
        if node.op == "If" and flow.analysis.info(node.inputs[0]).constant is None:
            found.append(_decision(node, node.inputs[0], "branch", ["then", "else"]))
        elif node.op == "Loop":
            found.append(_decision(node, node.outputs[0], "loop", ["body"]))
        elif node.op in _SELECTS and not flow.has_known_shape(node.outputs[0]):
            # A mask that hides everything is no input to expect. Scores that all miss a threshold are.
            is_measured = node.outputs[0].name in flow.measured
            found.append(_decision(node, node.outputs[0], "size", ["not empty", "empty"][: 1 + is_measured]))
        elif selection := _selection(flow, node):
            found.append(_decision(node, selection[0], "comparison", selection[1]))
    return found


def _decision(node: gs.Node, watched: gs.Tensor, kind: str, outcomes: list[str]) -> BranchPoint:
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


def conditions_of(flow: Flow, decision: BranchPoint) -> list[gs.Tensor]:
    """The boolean tensors that the decision is made from, nearest first."""
    node = decision.node
    roots = {"Loop": node.inputs[1:2], "Compress": node.inputs[1:2], "NonZero": node.inputs[:1]}
    found = flow.upstream(
        roots.get(node.op, [] if node.op in _SELECTS else [decision.watched]),
        lambda maker, index: not has(maker, Trait.COMPARES) and (index == 0 or has(maker, Trait.BROADCASTS)),
    )
    booleans = [t for t in found.values() if flow.analysis.info(t).dtype == bool and t.inputs]
    return booleans[:_MOST_CONDITIONS]


def compared_constants(flow: Flow, decisions: list[BranchPoint]) -> list[float]:
    comparisons = [producer(tensor) for decision in decisions for tensor in conditions_of(flow, decision)]
    operands = [t for node in comparisons if node and has(node, Trait.COMPARES) for t in node.inputs]
    operands += [t for d in decisions if d.node.op == "NonMaxSuppression" for t in d.node.inputs[4:] if t.name]
    values = (flow.analysis.info(tensor).constant for tensor in operands)
    return list(dict.fromkeys(float(v.flat[0]) for v in values if v is not None and v.size and v.dtype.kind in "fiu"))
