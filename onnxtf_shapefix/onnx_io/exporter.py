"""graphsurgeon to ModelProto, and to a file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..ir.limits import WEIGHT_BYTES
from ..ir.model import Model, all_constants, onnx_type
from ..ir.weights import Nibbles, StoredConstant, release_pages
from .importer import import_model
from .skeleton import point_to
from .tensors import TensorReader

_PROTOBUF_LIMIT = 2**31 - 2**26  # leaves room for the graph itself
_PAGE = 4096
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input too
_WIDELY_READ_IR_VERSION = 10


def to_proto(model: Model, store: Callable[[gs.Constant], onnx.TensorProto] | None = None) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.header)
    proto.ir_version = _ir_version(model)
    others = [(entry.domain, entry.version) for entry in proto.opset_import if entry.domain not in ("", "ai.onnx")]
    del proto.opset_import[:]
    for domain, version in [("", model.opset), *others]:
        proto.opset_import.add(domain=domain, version=version)
    _fill_graph(proto.graph, model.graph, model.opset)
    # All constants live in the main graph, so branches that share a weight store it once.
    for constant in all_constants(model.graph):
        proto.graph.initializer.append((store or _inline)(constant))
    return proto


def _ir_version(model: Model) -> int:
    """The input's, unless that is newer than the opset needs: onnxruntime refuses a version that it does not know."""
    version = max(int(model.header.ir_version), _OLDEST_IR_VERSION)
    needed = onnx.helper.OP_SET_ID_VERSION_MAP.get(("ai.onnx", model.opset), version)
    return min(version, max(needed, _WIDELY_READ_IR_VERSION))


def pack(model: Model) -> bytes:
    """A small form for another process, in which weights are references to their files."""
    return bytes(to_proto(model, _by_reference).SerializeToString())


def unpack(data: bytes) -> Model:
    return import_model(onnx.ModelProto.FromString(data), TensorReader(None))


def clone(model: Model) -> Model:
    return unpack(pack(model))


def weight_bytes(model: Model) -> int:
    return sum(constant.values.nbytes for constant in all_constants(model.graph))


def save(
    model: Model, path: Path, external: bool = False, values: Callable[[gs.Constant], np.ndarray] | None = None
) -> list[Path]:
    """Write the model and return its files. Weights go to `<name>.data` past protobuf's 2 GB.

    `values` gives other contents for the constants, one at a time.
    """
    if not external and weight_bytes(model) < _PROTOBUF_LIMIT:
        path.write_bytes(to_proto(model).SerializeToString())
        release_pages()
        return [path]
    data_path = path.with_name(path.name + ".data")
    with data_path.open("wb") as file:

        def store(constant: gs.Constant) -> onnx.TensorProto:
            if values and not isinstance(constant.values, Nibbles):
                constant = gs.Constant(constant.name, values(constant))
            raw = constant.values.pairs if isinstance(constant.values, Nibbles) else constant.values
            if raw.nbytes < WEIGHT_BYTES or raw.dtype.kind not in "fiub":
                return _inline(constant)
            file.write(bytes(-file.tell() % _PAGE))
            offset = file.tell()
            file.write(np.ascontiguousarray(raw).data)
            release_pages()
            return _reference(constant, data_path.name, offset)

        path.write_bytes(to_proto(model, store).SerializeToString())
    return [data_path, path]


def node_to_proto(node: gs.Node, opset: int) -> onnx.NodeProto:
    proto = onnx.NodeProto(
        op_type=node.op, name=node.name, input=[t.name for t in node.inputs], output=[t.name for t in node.outputs]
    )
    if node.domain:
        proto.domain = node.domain
    for name, value in node.attrs.items():
        if isinstance(value, gs.Graph):
            _fill_graph(proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, value, opset)
        else:
            proto.attribute.append(_attribute(node, name, value, opset))
    return proto


def _attribute(node: gs.Node, name: str, value: Any, opset: int) -> onnx.AttributeProto:
    if isinstance(value, gs.Constant):
        value = _inline(value)
    if isinstance(value, list) and not value:
        declared = None if node.domain else onnx.defs.get_schema(node.op, opset).attributes.get(name)
        kind: Any = int(getattr(declared, "type", onnx.AttributeProto.INTS))
        return onnx.AttributeProto(name=name, type=kind)
    return onnx.helper.make_attribute(name, value)


def _fill_graph(proto: onnx.GraphProto, graph: gs.Graph, opset: int) -> None:
    proto.name = graph.name
    proto.node.extend(node_to_proto(node, opset) for node in graph.nodes)
    for infos, tensors in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for tensor in tensors:
            if tensor.dtype is None:
                infos.add(name=tensor.name)
            else:
                infos.append(onnx.helper.make_tensor_value_info(tensor.name, onnx_type(tensor.dtype), tensor.shape))


def _inline(constant: gs.Constant) -> onnx.TensorProto:
    if isinstance(values := constant.values, Nibbles):
        kind = onnx_type(values.dtype)
        return onnx.TensorProto(name=constant.name, data_type=kind, dims=values.shape, raw_data=values.pairs.tobytes())
    return onnx.numpy_helper.from_array(values, constant.name)


def _reference(constant: gs.Constant, location: str, offset: int) -> onnx.TensorProto:
    values = constant.values
    tensor = onnx.TensorProto(name=constant.name, data_type=onnx_type(values.dtype), dims=values.shape)
    return point_to(tensor, location, offset, values.nbytes)


def _by_reference(constant: gs.Constant) -> onnx.TensorProto:
    if isinstance(constant, StoredConstant):
        return _reference(constant, str(constant.file), constant.offset)
    return _inline(constant)
