"""What the file declares, which is what onnx2tf guesses layouts from.

    before   value_info: float[batch, seq, 768]        output y, made by a Softmax
    after    value_info: float, with no shape          output y, made by an Identity

An output must declare a shape, so only an Identity sees it. Node names become ones that TensorFlow accepts.
"""

from __future__ import annotations

import re

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import Model, Names, all_graphs, all_nodes, replace_uses, subgraphs
from ...results import Change


def forget_shapes(analysis: Analysis) -> list[Change]:
    model = analysis.model
    builder, results = Builder(model, "output"), {tensor.name: tensor for tensor in model.graph.outputs}
    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            for index, tensor in enumerate(node.outputs):
                if graph is not model.graph or tensor.name not in results:
                    tensor.shape = None
                    continue
                node.outputs[index] = inner = model.variable(f"{node.name}/result")
                replace_uses(tensor, inner)
                builder.op("Identity", inner, out=tensor)
            for body in subgraphs(node):
                for position, tensor in enumerate(body.inputs):  # onnxruntime needs the counter's and the flag's
                    tensor.shape = [] if node.op == "Loop" and position < 2 else None
    model.graph.nodes = [*_scalar_inputs(model), *model.graph.nodes, *builder.nodes]
    return [Change("declared shapes", node.name, "hides the declared shape of an output") for node in builder.nodes]


def _scalar_inputs(model: Model) -> list[gs.Node]:
    """Reshape each scalar input to a scalar, since onnx2tf makes a vector of it."""
    builder = Builder(model, "scalar")
    for tensor in model.graph.inputs:
        if not tensor.shape:
            replace_uses(tensor, scalar := model.variable(tensor.name))
            builder.op("Reshape", tensor, [], out=scalar)
    return builder.nodes


def declare_types(analysis: Analysis) -> list[Change]:
    """Declare every tensor's type, which the handlers read from the file."""
    for graph in all_graphs(analysis.model.graph):
        for tensor in (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)):
            if tensor.name and (dtype := analysis.info(tensor).dtype) is not None:
                tensor.dtype = dtype
    return []


def use_plain_names(model: Model) -> None:
    """Use names that TensorFlow accepts. onnx2tf passes on a node's, and respells a tensor's in some places only."""
    interface = {tensor.name for tensor in (*model.graph.inputs, *model.graph.outputs)}
    model.node_names, model.tensor_names = Names(), Names()
    model.tensor_names.taken |= interface
    tensors: dict[int, gs.Tensor] = {}
    for node in all_nodes(model.graph):
        node.name = model.node_names.claim(_plain(node.name))
        inner = [tensor for body in subgraphs(node) for tensor in body.inputs]
        tensors |= {id(t): t for t in (*node.inputs, *node.outputs, *inner) if t.name and t.name not in interface}
    for tensor in tensors.values():
        tensor.name = model.tensor_names.claim(_plain(tensor.name))


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./]+", "_", name).strip("_./") or "node"
