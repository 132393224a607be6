"""Expand the fused nodes during one walk of the shape analysis, which goes on through the nodes that replace each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analyser, Analysis
from ...analysis.shapes.dims import input_dims
from ...analysis.shapes.facts import Facts
from ...analysis.shapes.generic import schema_of
from ...analysis.shapes.info import Info
from ...errors import ConversionError
from ...ir.builder import Builder
from ...ir.model import Model, all_graphs, all_nodes
from ...ir.operators import operator_of
from ...results import Change
from ..opsets import raise_opset
from .expansion import OPSET, Expansion, RefusedError, UnknownInputError


@dataclass
class Expanded:
    changes: list[Change] = field(default_factory=list)
    # By node name: its operator, and the form of it that is not supported. A node that stays only because the shape
    # of such a node's result is unknown is not listed.
    refused: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        counts = Counter(change.detail for change in self.changes)
        listing = ", ".join(f"{op} ({count})" for op, count in sorted(counts.items()))
        return [f"expanded into standard operators: {listing}", *dict.fromkeys(self.remarks)] if counts else []

    def require_complete(self) -> None:
        if self.refused:
            raise ConversionError(
                f"these operators cannot be converted: {', '.join(dict.fromkeys(self.refused.values()))}. "
                f"The first is node {next(iter(self.refused))!r}. Use a file of this model that was made without them."
            )


def expand_fused(model: Model) -> Expanded:
    """Expand every fused node in place. A node that is refused stays as it is."""
    # onnxruntime had a LayerNormalization in the default domain before ONNX did. A newer opset makes it standard.
    early = {"LayerNormalization"} if model.opset < 17 else set()
    if not any(operator_of(node).expansion or node.op in early for node in all_nodes(model.graph)):
        return Expanded()
    raise_opset(model, OPSET)
    walk = _Walk(model)
    walk.visit(model.graph, walk.inputs(), walk.analysis.facts)
    for graph in all_graphs(model.graph):
        if id(graph) not in walk.builders:  # a branch that the analysis knows is never taken
            walk.visit(graph, [Info(t.dtype) for t in graph.inputs], walk.inner_facts(graph, walk.analysis.facts))
    model.graph.cleanup()
    _declare_head_sizes(walk.analysis)
    used = {"", "ai.onnx", *(node.domain for node in all_nodes(model.graph))}
    for entry in [entry for entry in model.header.opset_import if entry.domain not in used]:
        model.header.opset_import.remove(entry)
    return walk.expanded


def _declare_head_sizes(analysis: Analysis) -> None:
    """Make a cache's head size static where a plain Concat extends the cache. The file may give it a symbol."""
    for tensor in analysis.model.graph.inputs:
        if not tensor.shape or len(tensor.shape) != 4:
            continue
        for node in tensor.outputs:
            if node.op == "Concat" and node.inputs[0] is tensor and node.attrs.get("axis") in (2, -2):
                depth = (analysis.info(node.inputs[-1]).shape or [None])[-1]
                if isinstance(depth, int) and not isinstance(tensor.shape[3], int):
                    tensor.shape = [*tensor.shape[:3], depth]


class _Walk(Analyser):
    def __init__(self, model: Model) -> None:
        super().__init__(model, input_dims(model.graph), {})
        self.expanded = Expanded()
        self.builders: dict[int, Builder] = {}  # by id() of the graph
        # By tensor name: the nearest unknown or refused operator that the tensor is computed from.
        self._obstacles: dict[str, gs.Node] = {}

    def inputs(self) -> list[Info]:
        return [self._input(tensor) for tensor in self.model.graph.inputs]

    def visit(self, graph: gs.Graph, inputs: list[Info], facts: Facts) -> list[Info]:
        builder = self.builders[id(graph)] = Builder(self.model, "", reuse=True)
        super().visit(gs.Graph(inputs=graph.inputs), inputs, facts)
        for node in graph.nodes:
            start = len(builder.nodes)
            self._expand(node, builder)
            super().visit(gs.Graph(builder.nodes[start:]), [], facts)
        graph.nodes = builder.nodes
        return [self.analysis.info(tensor) for tensor in graph.outputs]

    def _expand(self, node: gs.Node, builder: Builder) -> None:
        obstacle = next((self._obstacles[t.name] for t in node.inputs if t.name in self._obstacles), None)
        results = [tensor.name for tensor in node.outputs if tensor.name]
        if function := operator_of(node).expansion:
            obstacle = self._replace(Expansion(self.analysis, node, builder), function, obstacle)
        else:
            builder.keep(node)
            if not operator_of(node).rule and not schema_of(node.op, node.domain, self.model.opset):
                obstacle = obstacle if operator_of(node).float_form else node
        if obstacle:
            self._obstacles |= dict.fromkeys(results, obstacle)

    def _replace(self, e: Expansion, function: Callable[..., Any], obstacle: gs.Node | None) -> gs.Node | None:
        """Expand a node or record why not. Return the obstacle that its results are computed from, if any."""
        node = e.node
        try:
            e.run(function)
        except RefusedError as form:
            e.keep(node)
            if obstacle and isinstance(form, UnknownInputError):
                self.expanded.refused.setdefault(obstacle.name, ".".join(filter(None, [obstacle.domain, obstacle.op])))
                return obstacle
            self.expanded.refused[node.name] = f"{node.op} {form}"
            return node
        self.expanded.remarks += e.notes
        self.expanded.changes.append(Change("expanded operators", node.name, node.op))
        return obstacle
