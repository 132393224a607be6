"""Remove nodes that do nothing (identity elimination) or repeat another (common subexpression elimination).

x -> Identity, or a Cast to x's own type   becomes   x
Slice(mask, ...) in each layer             becomes   one Slice
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.limits import WEIGHT_BYTES
from ...ir.model import Model, all_graphs, all_nodes, graph_output_names, subgraphs
from ...ir.operators import Trait, has
from ...ir.rewrite import redirect_inputs
from ...results import Change


def drop_no_ops(analysis: Analysis) -> list[Change]:
    outputs = graph_output_names(analysis.model.graph)
    replacements: dict[str, gs.Tensor] = {}
    for node in all_nodes(analysis.model.graph):
        redirect_inputs(node, replacements)
        if node.outputs[0].name not in outputs and not node.domain and _changes_nothing(analysis, node):
            replacements[node.outputs[0].name] = node.inputs[0]
    return []


def _changes_nothing(analysis: Analysis, node: gs.Node) -> bool:
    if node.op == "Cast":
        dtype = analysis.info(node.inputs[0]).dtype
        return dtype is not None and dtype == analysis.info(node.outputs[0]).dtype
    if node.op == "Dropout":
        training = analysis.context(node).info(2).constant if len(node.inputs) > 2 else False
        return training is not None and not training
    return node.op == "Identity"


def merge_repeats(model: Model) -> list[Change]:
    """Merge the nodes of a graph that apply the same operator to the same operands."""
    replacements: dict[str, gs.Tensor] = {}
    for graph in all_graphs(model.graph):
        results, seen = {tensor.name for tensor in graph.outputs}, dict[Hashable, gs.Node]()
        for node in graph.nodes:
            redirect_inputs(node, replacements)
            if has(node, Trait.RANDOM) or node.op == "Dropout" or node.domain or subgraphs(node):
                continue
            attrs = tuple((name, _comparable(value)) for name, value in sorted(node.attrs.items()))
            key = (node.op, attrs, tuple(map(_comparable, node.inputs)), tuple(bool(t.name) for t in node.outputs))
            first = seen.setdefault(key, node)
            if first is not node and not any(tensor.name in results for tensor in node.outputs):
                replacements |= {
                    old.name: new for old, new in zip(node.outputs, first.outputs, strict=True) if old.name
                }
    return []


def _comparable(value: Any) -> Hashable:
    if isinstance(value, gs.Constant) and value.values.nbytes < WEIGHT_BYTES and value.values.dtype != object:
        return value.values.dtype.name, value.values.shape, value.values.tobytes()
    return id(value) if isinstance(value, gs.Tensor) and value.name else repr(value)
