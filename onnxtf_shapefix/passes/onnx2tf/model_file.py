"""Write a rewritten model in the form that onnx2tf reads: with every tensor's type, and each graph's own constants."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from ...ir.model import Model, onnx_type, subgraphs
from ...ir.weights import release_pages
from ...onnx_io.exporter import to_proto


def save_for_onnx2tf(model: Model, path: Path) -> None:
    proto = to_proto(model, lambda constant: onnx.TensorProto())
    del proto.graph.initializer[:]
    _complete(model, model.graph, proto.graph)
    path.write_bytes(proto.SerializeToString())
    release_pages()


def _complete(model: Model, graph: gs.Graph, proto: onnx.GraphProto) -> None:
    results, stored = {tensor.name for tensor in graph.outputs}, dict[str, str]()
    for node, written in zip(graph.nodes, proto.node, strict=True):
        for index, tensor in enumerate(node.inputs):
            if not isinstance(tensor, gs.Constant):
                continue
            if tensor.name not in stored:  # onnx2tf does not find an outer graph's constants
                stored[tensor.name] = tensor.name if graph is model.graph else model.tensor_names.claim(tensor.name)
                proto.initializer.append(onnx.numpy_helper.from_array(tensor.values, stored[tensor.name]))
            written.input[index] = stored[tensor.name]
        proto.value_info.extend(
            onnx.helper.make_tensor_value_info(tensor.name, onnx_type(tensor.dtype), tensor.shape)
            for tensor in node.outputs
            if tensor.name and tensor.name not in results and tensor.dtype is not None
        )
        bodies = [attribute.g for attribute in written.attribute if attribute.HasField("g")]
        for inner, inner_proto in zip(subgraphs(node), bodies, strict=True):
            _complete(model, inner, inner_proto)
