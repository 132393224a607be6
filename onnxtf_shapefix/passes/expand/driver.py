"""One walk of the shape analysis, which expands each fused node when it gets there and goes on through the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analyser, Analysis
from ...analysis.shapes.dims import input_dims
from ...analysis.shapes.facts import Facts
from ...analysis.shapes.info import Info
from ...errors import ConversionError
from ...ir.model import Model, all_graphs, all_nodes
from ...ir.operators import operator_of
from ...results import Change
from ..opsets import raise_opset
from .expansion import OPSET, Expansion, RefusedError, Shared

# The expansion to use for a node, or None to keep it.
Choice = Callable[[gs.Node], Callable[..., Any] | None]


@dataclass
class Expanded:
    changes: list[Change] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # node name: its operator, in the form that is not taken
    remarks: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        counts = Counter(change.detail for change in self.changes)
        listing = ", ".join(f"{op} ({count})" for op, count in sorted(counts.items()))
        return [f"expanded into standard operators: {listing}", *dict.fromkeys(self.remarks)] if counts else []

    def require_complete(self) -> None:
        if self.refused:
            raise ConversionError(
                f"these forms of operators cannot be converted: {', '.join(dict.fromkeys(self.refused.values()))}. "
                f"The first is node {next(iter(self.refused))!r}. Use a file of this model that was made without them."
            )


def expand_fused(model: Model) -> Expanded:
    """Rewrite the model in place. A node that is refused stays as it is."""
    # onnxruntime had a LayerNormalization in the default domain before ONNX did. A newer opset makes it standard.
    early = {"LayerNormalization"} if model.opset < 17 else set()
    if not any(operator_of(node).expansion or node.op in early for node in all_nodes(model.graph)):
        return Expanded()
    raise_opset(model, OPSET)
    expanded = expand_with(model, lambda node: operator_of(node).expansion)
    used = {"", "ai.onnx", *(node.domain for node in all_nodes(model.graph))}
    for entry in [entry for entry in model.header.opset_import if entry.domain not in used]:
        model.header.opset_import.remove(entry)
    return expanded


def expand_with(model: Model, choose: Choice) -> Expanded:
    walk = _Walk(model, choose)
    walk.visit(model.graph, walk.inputs(), walk.analysis.facts)
    for graph in all_graphs(model.graph):
        if id(graph) not in walk.shared:  # a branch that the analysis knows is never taken
            walk.visit(graph, [Info(t.dtype) for t in graph.inputs], walk.inner_facts(graph, walk.analysis.facts))
    model.graph.cleanup()
    _pin_cache_depths(walk.analysis)
    return walk.expanded


def _pin_cache_depths(analysis: Analysis) -> None:
    """A file may declare the size of a head as a symbol, also where a plain Concat extends the cache."""
    for tensor in analysis.model.graph.inputs:
        for node in tensor.outputs if len(tensor.shape) == 4 else ():
            if node.op == "Concat" and node.inputs[0] is tensor and node.attrs.get("axis") in (2, -2):
                depth = (analysis.info(node.inputs[-1]).shape or [None])[-1]
                if isinstance(depth, int) and not isinstance(tensor.shape[3], int):
                    tensor.shape = [*tensor.shape[:3], depth]


class _Walk(Analyser):
    def __init__(self, model: Model, choose: Choice) -> None:
        super().__init__(model, input_dims(model.graph), {})
        self.choose, self.expanded, self.shared = choose, Expanded(), dict[int, Shared]()

    def inputs(self) -> list[Info]:
        return [self._input(tensor) for tensor in self.model.graph.inputs]

    def visit(self, graph: gs.Graph, inputs: list[Info], facts: Facts) -> list[Info]:
        shared, nodes = self.shared.setdefault(id(graph), {}), []
        super().visit(gs.Graph(inputs=graph.inputs), inputs, facts)
        for node in graph.nodes:
            standard = self._expand(node, shared)
            super().visit(gs.Graph(standard), [], facts)
            nodes += standard
        graph.nodes = nodes
        return [self.analysis.info(tensor) for tensor in graph.outputs]

    def _expand(self, node: gs.Node, shared: Shared) -> list[gs.Node]:
        if (function := self.choose(node)) is None:
            return [node]
        try:
            nodes = (expansion := Expansion(self.analysis, node, shared)).run(function)
        except RefusedError as form:
            self.expanded.refused[node.name] = f"{node.op} {form}"
            return [node]
        self.expanded.remarks += expansion.notes
        self.expanded.changes.append(Change("expanded operators", node.name, node.op))
        return nodes
