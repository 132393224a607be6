"""Turn a ModelProto into a graphsurgeon graph.

graphsurgeon's own importer would load external data, trust value_info and keep shadowed
names; this one does none of that, and orders the nodes without recursing on graph depth.
"""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..errors import BadInputError, ConversionError
from ..ir.builder import Builder
from ..ir.limits import MAX_NESTING, MAX_RANK
from ..ir.model import Model, numpy_type
from .tensors import TensorReader

_Scope = ChainMap[str, gs.Tensor]
_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def import_model(proto: onnx.ModelProto, reader: TensorReader) -> Model:
    header = onnx.ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, metadata_props=proto.metadata_props,
        producer_name=proto.producer_name, producer_version=proto.producer_version, doc_string=proto.doc_string,
        domain=proto.domain, model_version=proto.model_version,
    )  # fmt: skip
    model = Model(gs.Graph(), default_opset(proto), header)
    model.graph = _Importer(model, reader).graph(proto.graph, ChainMap(), 0)
    return model


def default_opset(proto: onnx.ModelProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        pending += [a.g for node in current.node for a in node.attribute if a.HasField("g")]


class _Importer:
    def __init__(self, model: Model, reader: TensorReader) -> None:
        self.model, self.reader = model, reader

    def graph(self, proto: onnx.GraphProto, outer: _Scope, depth: int) -> gs.Graph:
        if depth > MAX_NESTING:
            raise BadInputError(f"subgraphs are nested more than {MAX_NESTING} deep, which is the limit.")
        scope, claim = outer.new_child(), self.model.tensor_names.claim
        stored = {t.name for t in proto.initializer} | {t.values.name for t in proto.sparse_initializer}
        inputs = []
        for info in proto.input:
            if info.name not in stored:
                inputs.append(self._define(scope, info.name, gs.Variable(claim(info.name), *_declared(info, depth))))
        # The outputs' names are set aside first, so that nothing in a subgraph can take them.
        reserved = {info.name: claim(info.name) for info in proto.output if depth == 0 and info.name not in scope}
        for tensor in proto.initializer:
            self._define(scope, tensor.name, self.reader.read(tensor, claim(tensor.name)))
        for sparse in proto.sparse_initializer:
            self._define(scope, sparse.values.name, self.reader.read_sparse(sparse, claim(sparse.values.name)))
        builder = Builder(self.model, "output")
        for node in _in_order(proto):
            if node.op_type == "Constant" and not node.domain and len(node.output) == len(node.attribute) == 1:
                self._define(scope, node.output[0], self._constant(node.attribute[0], claim(node.output[0])))
                continue
            operands = [self._find(scope, name) for name in node.input]
            attrs = {attribute.name: self._attribute(attribute, scope, depth) for attribute in node.attribute}
            if node.op_type == "Loop" and isinstance(body := attrs.get("body"), gs.Graph) and body.inputs:
                self._make_counter_scalar(body)
            results = [
                self._define(scope, name, gs.Variable(reserved.get(name) or claim(name))) if name else gs.Variable("")
                for name in node.output
            ]
            name = self.model.node_names.claim(node.name or node.op_type)
            domain = node.domain if node.domain not in ("", "ai.onnx") else None
            builder.nodes.append(gs.Node(node.op_type, name, attrs, operands, results, domain))
        outputs: dict[str, gs.Tensor] = {}
        for info in proto.output:
            result = self._find(scope, info.name)
            made_here = info.name in scope.maps[0] and not isinstance(result, gs.Constant)
            if depth == 0 and info.name in outputs:
                continue
            if not made_here or (depth and (result.name in outputs or not result.inputs)):
                name = reserved.get(info.name) or claim(info.name)
                result = builder.op("Identity", result, out=gs.Variable(name))
            if result.inputs:
                result.dtype, result.shape = _declared(info, depth, required=False)
            outputs[result.name] = result
        return gs.Graph(builder.nodes, inputs, list(outputs.values()), name=proto.name or "graph")

    def _make_counter_scalar(self, body: gs.Graph) -> None:
        """Paddle and PyTorch may declare a Loop's counter as a vector, and onnxruntime then passes it as one."""
        if (declared := body.inputs[0]).shape and declared.outputs:
            builder = Builder(self.model, declared.name)
            body.inputs[0] = gs.Variable(self.model.tensor_names.claim(declared.name), declared.dtype, [])
            builder.op("Reshape", body.inputs[0], [1], out=declared)
            body.nodes = [*builder.nodes, *body.nodes]

    @staticmethod
    def _define(scope: _Scope, name: str, tensor: gs.Tensor) -> gs.Tensor:
        if name in scope.maps[0] or not name:
            raise BadInputError(f"the tensor name {name!r} is empty or defined twice. Export the model again.")
        scope[name] = tensor
        return tensor

    @staticmethod
    def _find(scope: _Scope, name: str) -> gs.Tensor:
        if name and name not in scope:
            raise BadInputError(f"tensor {name!r} is used, but nothing in the graph makes it. Export the model again.")
        return scope[name] if name else gs.Variable("")

    def _constant(self, attribute: onnx.AttributeProto, name: str) -> gs.Constant:
        if attribute.name == "value":
            return self.reader.read(attribute.t, name)
        if attribute.name == "sparse_value":
            return self.reader.read_sparse(attribute.sparse_tensor, name)
        dtype = _LITERAL_TYPES[attribute.name.removeprefix("value_").removesuffix("s")]
        return gs.Constant(name, np.array(onnx.helper.get_attribute_value(attribute), dtype))

    def _attribute(self, attribute: onnx.AttributeProto, scope: _Scope, depth: int) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, scope, depth + 1)
        if isinstance(value, onnx.TensorProto):
            return self.reader.read(value, "value")
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _declared(info: onnx.ValueInfoProto, depth: int, required: bool = True) -> tuple[Any, Any]:
    """Return the declared dtype and shape. A dim is an int, a name, or None where it is dynamic and unnamed."""
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if depth == 0 and kind not in ("tensor_type", None):
        raise ConversionError(f"{info.name!r} is not a tensor, and a TensorFlow signature holds only tensors.")
    if not tensor.elem_type:
        if depth == 0 and required:
            raise BadInputError(f"input {info.name!r} declares no type. Export the model again.")
        return None, None
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    ]
    if len(dims) > MAX_RANK:
        raise BadInputError(f"{info.name!r} has rank {len(dims)}; the limit is {MAX_RANK}.")
    return numpy_type(tensor.elem_type), dims if tensor.HasField("shape") else None


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Sort the nodes into execution order, as close to the file's order as possible."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    waiting, consumers = [0] * len(nodes), [list[int]() for _ in nodes]
    for index, node in enumerate(nodes):
        for producer in {producers[name] for name in _needs(node) if name in producers}:
            waiting[index] += 1
            consumers[producer].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for consumer in consumers[index]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise BadInputError(
            f"the graph has a cycle, at or before {stuck.op_type} node {stuck.name!r}. Export it again."
        )
    return order


def _needs(node: onnx.NodeProto) -> set[str]:
    needs = set(node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            body = attribute.g
            used = {info.name for info in body.output}.union(*map(_needs, body.node))
            made = {item.name for item in (*body.input, *body.initializer)}.union(*(n.output for n in body.node))
            needs |= used - made
    return needs
