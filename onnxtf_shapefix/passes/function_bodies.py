"""Decompose an operator into the nodes of its ONNX function.

before   HardSwish(x)
after    Mul(x, HardSigmoid(x))
"""

from __future__ import annotations

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..errors import ConversionError
from ..ir.model import all_nodes, describe, onnx_type
from ..ir.schemas import schema_of
from ..onnx_io.exporter import node_to_proto
from ..onnx_io.importer import import_model
from ..onnx_io.tensors import TensorReader


def function_nodes(analysis: Analysis, node: gs.Node) -> tuple[list[gs.Node], dict[str, gs.Variable]]:
    """Return the body's nodes, which read the node's operands, and the tensor that stands for each output's name."""
    model, body = analysis.model, _body(analysis, node)
    operands = {tensor.name: tensor for tensor in node.inputs}
    formal = {id(tensor): operands[tensor.name] for tensor in body.inputs}
    results = {tensor.name: tensor for tensor in body.outputs}
    tensors = {id(t): t for inner in all_nodes(body) for t in (*inner.inputs, *inner.outputs) if t.name}
    for tensor in tensors.values():
        tensor.name = model.tensor_names.claim(f"{node.name}/{tensor.name}")
    for inner in all_nodes(body):
        inner.name = model.node_names.claim(f"{node.name}/{inner.name}")
        inner.inputs = [formal.get(id(tensor), tensor) for tensor in inner.inputs]
    return list(body.nodes), results


def _body(analysis: Analysis, node: gs.Node) -> gs.Graph:
    opset = analysis.model.opset
    schema, call = schema_of(node.op, None, opset), node_to_proto(node, opset)
    infos = {tensor.name: analysis.info(tensor) for tensor in node.inputs if tensor.name}
    if any(info.dtype is None for info in infos.values()):
        raise ConversionError(f"{describe(node)} cannot be expanded, because the type of an input is unknown.")
    types = {name: onnx.helper.make_tensor_type_proto(onnx_type(i.dtype), i.static_shape) for name, i in infos.items()}
    if schema.has_function:
        version = max(v for v in schema.function_opset_versions if v <= opset)
        text = schema.get_function_with_opset_version(version)
    else:
        version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
        operands = [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.input]
        text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), operands)
    function = onnx.FunctionProto.FromString(text)
    function.domain = call.domain = "expanded"
    call.attribute.extend(
        a.default_value for name, a in schema.attributes.items() if a.default_value.name and name not in node.attrs
    )
    del function.opset_import[:]
    function.opset_import.add(domain="", version=opset)
    graph = onnx.helper.make_graph(
        [call], "call", [onnx.helper.make_value_info(name, kind) for name, kind in types.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in call.output if name],
    )  # fmt: skip
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(call.domain, 1)]
    inlined = onnx.inliner.inline_local_functions(
        onnx.helper.make_model(graph, functions=[function], opset_imports=opsets)
    )
    return import_model(inlined, TensorReader(None)).graph
