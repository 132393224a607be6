"""Give the model itself the names and the axis order that its artifacts are to show.

before   "image:0"[n, c, h, w] -> ... -> "/head/out"
after    image_0[n, h, w, c] -> Transpose -> ... -> Identity -> head_out
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, all_nodes
from ...ir.signature import Signature, to_channels_last


def present(model: Model, signature: Signature) -> None:
    graph, before, after = model.graph, Builder(model, "input"), Builder(model, "output")
    names = {*signature.inputs.values(), *signature.outputs.values()}
    model.tensor_names.taken |= names
    inputs = [_outer(tensor, signature.inputs[tensor.name], signature) for tensor in graph.inputs]
    outputs = [_outer(tensor, signature.outputs[tensor.name], signature) for tensor in graph.outputs]
    for outer, inner in zip(inputs, graph.inputs, strict=True):
        rank = len(inner.shape)
        order = [0, rank - 1, *range(1, rank - 1)] if inner.name in signature.channels_last else []
        _connect(before, outer, inner, order)
    for outer, inner in zip(outputs, graph.outputs, strict=True):
        order = list(to_channels_last(len(inner.shape))) if inner.name in signature.channels_last else []
        _connect(after, inner, outer, order)
        if outer.name in signature.inputs.values():  # a graph has one tensor of each name
            outer.name = model.tensor_names.claim(outer.name)
    tensors = (t for node in all_nodes(graph) for t in (*node.inputs, *node.outputs))
    for tensor in (*graph.inputs, *tensors):
        if tensor.name in names:
            tensor.name = model.tensor_names.claim(tensor.name)
    graph.inputs, graph.outputs, graph.nodes = inputs, outputs, [*before.nodes, *graph.nodes, *after.nodes]


def _outer(tensor: gs.Variable, name: str, signature: Signature) -> gs.Variable:
    moved = tensor.name in signature.channels_last
    shape = [tensor.shape[axis] for axis in to_channels_last(len(tensor.shape))] if moved else tensor.shape
    return gs.Variable(name, tensor.dtype, shape)


def _connect(builder: Builder, source: gs.Variable, result: gs.Variable, order: list[int]) -> None:
    if order:
        builder.op("Transpose", source, perm=order, out=result)
    else:
        builder.op("Identity", source, out=result)
