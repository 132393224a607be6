"""Expand operators that have no handler into the function that ONNX defines them by."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.model import Builder, all_graphs, detach
from ..passes.expand.code_books import pack_code_books
from ..passes.function_bodies import function_nodes
from ..passes.integer_operators import in_floats, is_integer_operator
from .support import has_handler, is_function


def expand_functions(analysis: Analysis) -> bool:
    """One round; a function's body may hold more functions."""
    model, expanded = analysis.model, pack_code_books(analysis.model)
    for graph in all_graphs(model.graph):
        nodes = []
        for node in graph.nodes:
            if is_integer_operator(node):
                nodes += in_floats(analysis, node)
                expanded = True
            elif has_handler(node) or not is_function(node, model.opset):
                nodes.append(node)
            else:
                nodes += _splice(analysis, node)
                expanded = True
        graph.nodes = nodes
    return expanded


def _splice(analysis: Analysis, node: gs.Node) -> list[gs.Node]:
    nodes, results = function_nodes(analysis, node)
    builder, outputs = Builder(analysis.model, node.name), [tensor for tensor in node.outputs if tensor.name]
    detach(node)
    for tensor in outputs:
        builder.op("Identity", results[tensor.name], out=tensor)
    return [*nodes, *builder.nodes]
