"""Edit a model's graphs in place: the walk over every node, and changes at a graph's two ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from .builder import Builder
from .model import Model, all_graphs, all_nodes, detach

_Result = TypeVar("_Result")


def rewrite_nodes(
    model: Model,
    rewrite: Callable[[Builder, gs.Node], _Result | None],
    prefix: str | None = None,
    *,
    reuse: bool = False,
    main_graph_only: bool = False,
) -> list[_Result]:
    """Call `rewrite` once on each node that the model has now, outer graphs first. Return its results other than None.

    What `rewrite` builds goes before the node, or after it from the moment that it calls `builder.keep(node)`.
    The node is dropped if others took over its outputs, by `builder.replace` or by `out=`.
    New nodes are named after `prefix`, or else after the node. `builder.once` remembers for one graph.
    """
    original = {id(node): node for node in all_nodes(model.graph)}
    results = []
    for graph in [model.graph] if main_graph_only else all_graphs(model.graph):
        shared = Builder(model, "", reuse=reuse)
        shared.graph = graph
        for node in list(graph.nodes):
            builder = Builder(model, prefix or node.name, shared)
            if id(node) in original and (result := rewrite(builder, node)) is not None:
                results.append(result)
            if not any(tensor.name for tensor in node.outputs):
                detach(node)
            elif not any(placed is node for placed in builder.built):
                builder.keep(node)
        graph.nodes = shared.nodes
    return results


def redirect(model: Model, replacements: Mapping[str, gs.Tensor]) -> None:
    """Make every node read these tensors in place of those with the given names."""
    for node in all_nodes(model.graph):
        redirect_inputs(node, replacements)


def redirect_inputs(node: gs.Node, replacements: Mapping[str, gs.Tensor]) -> None:
    for index, tensor in enumerate(node.inputs):
        if tensor.name in replacements:
            node.inputs[index] = replacements[tensor.name]


def wrap_output(
    model: Model, prefix: str, position: int, op: str, *operands: Any, dtype: Any = None, **attrs: Any
) -> None:
    """End an output of the main graph in a new node, which takes over the output's name and shape.

    before   y = Relu(x)
    after    y_1 = Relu(x)    y = op(y_1, *operands)

    `dtype` is the new output's type, if that differs. The node is appended to the graph.
    """
    graph, builder = model.graph, Builder(model, prefix)
    inner = graph.outputs[position]
    outer = gs.Variable(inner.name, inner.dtype if dtype is None else np.dtype(dtype), inner.shape)
    inner.name = model.tensor_names.claim(inner.name)
    graph.outputs[position] = builder.op(op, inner, *operands, out=outer, **attrs)
    graph.nodes = [*graph.nodes, *builder.nodes]
