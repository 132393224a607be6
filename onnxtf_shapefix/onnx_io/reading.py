"""Open an ONNX file, or say clearly why it is not one."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from ..errors import BadInputError, ConversionError, brief
from ..ir.limits import MAX_NODES
from ..ir.model import Model
from ..ir.weights import map_file
from .functions import inline_functions, inlined_node_count
from .importer import default_opset, import_model, proto_graphs
from .skeleton import parse_skeleton
from .tensors import TensorReader

CLASSICAL = "ai.onnx.ml"
CLASSICAL_ADVICE = (
    "Trees, linear models and encoders from scikit-learn and the like are not neural networks, and are not converted. "
    "Run the file with onnxruntime, which works in browsers and on phones, or compile it to tensors with Hummingbird."
)
_EXPORT_IT = "Export it to ONNX first, with torch.onnx.export."
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`.",
    b"<": "a saved web page, not the model. Download the raw file instead.",
    b"PK\x03\x04": f"a zip archive, probably a PyTorch checkpoint. {_EXPORT_IT}",
    b"\x80": f"a pickle, probably a PyTorch checkpoint. {_EXPORT_IT}",
    b"GGUF": "a GGUF file. Export the original model to ONNX first.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"\x89HDF": "an HDF5 file, probably a Keras model, which TensorFlow loads as it is.",
}
# A flatbuffer names its schema in bytes 4 to 7.
_FLATBUFFERS = {
    b"ORTM": "in onnxruntime's own .ort format, which is not ONNX. Give the .onnx file that it was made from.",
    b"TFL3": "a TFLite file, which LiteRT runs as it is. Give the .onnx file.",
}


def load(path: Path) -> Model:
    """Read a file as a checked model, with its local functions inlined and dead nodes dropped."""
    proto = _parse(path)
    if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
        raise BadInputError(
            f"{path} is not a whole ONNX model: it lacks a graph, outputs or an opset. Export it again."
        )
    if (nodes := inlined_node_count(proto)) > MAX_NODES:
        raise BadInputError(f"{path} has more than {MAX_NODES:,} nodes, which is the limit.")
    if not _text_is_valid(proto):
        raise BadInputError(f"{path} is damaged: a name in it is not valid UTF-8. Copy or export it again.")
    if (opset := default_opset(proto)) > onnx.defs.onnx_opset_version():
        raise ConversionError(f"{path} uses opset {opset}, which the installed onnx does not know. Export at opset 23.")
    try:
        proto = inline_functions(proto)
        _check_nodes(proto)
        model = import_model(proto, reader := TensorReader(path.absolute()))
    except ConversionError:
        # A classifier's output is a list of maps. Its operators are the cause to name.
        if classical := sorted({node.op_type for node in proto.graph.node if node.domain == CLASSICAL}):
            raise ConversionError(f"{path} uses {CLASSICAL}'s {', '.join(classical)}. {CLASSICAL_ADVICE}") from None
        raise
    except (onnx.checker.ValidationError, RuntimeError, KeyError, ValueError, IndexError) as error:
        raise BadInputError(f"{path} is not valid ONNX: {brief(error)}. Export it again.") from None
    model.file_nodes, model.files = nodes, tuple(dict.fromkeys([path.absolute(), *reader.maps]))
    model.graph.cleanup()
    return model


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file():
            raise BadInputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
        if path.stat().st_size == 0:
            raise BadInputError(f"{path} is empty. Copy or download it again.")
        data = map_file(path)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}.") from None
    head = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip()
    if data[8:10] == b'{"':
        raise BadInputError(f"{path} holds safetensors weights, with no graph. {_EXPORT_IT}")
    if data[4:8] in _FLATBUFFERS:
        raise BadInputError(f"{path} is {_FLATBUFFERS[data[4:8]]}")
    for signature, meaning in _IMPOSTORS.items():
        if head.startswith(signature):
            raise BadInputError(f"{path} is {meaning}")
    try:
        return parse_skeleton(memoryview(data))
    except (DecodeError, UnicodeDecodeError) as error:
        raise BadInputError(
            f"{path} is truncated, nested too deeply, or not an ONNX model ({brief(error)}). Copy or export it again."
        ) from None


def _text_is_valid(proto: onnx.ModelProto) -> bool:
    """Check that every string is UTF-8. protobuf hands back bytes for one that is not."""
    pending: list[Message] = [proto]
    while pending:
        for field, value in pending.pop().ListFields():
            if field.type == FieldDescriptor.TYPE_MESSAGE and field.name != "value_info":
                pending += [value] if isinstance(value, Message) else value
            elif field.type == FieldDescriptor.TYPE_STRING and not isinstance(value, str):
                if isinstance(value, bytes) or any(isinstance(item, bytes) for item in value):
                    return False
    return True


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Run onnx's checker on each node. On the whole model it would want the weights, sorted nodes and value_info."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = min(proto.ir_version, onnx.IR_VERSION)
    context.opset_imports = {entry.domain: entry.version for entry in proto.opset_import} | {"": default_opset(proto)}
    for graph in proto_graphs(proto.graph):
        for node in graph.node:
            nested = any(attribute.HasField("g") or attribute.HasField("t") for attribute in node.attribute)
            if node.op_type == "Cast" and not node.domain and not any(a.i for a in node.attribute if a.name == "to"):
                raise ValueError(f"the Cast {node.name!r} has no type to cast to")
            # Unknown operators are not bad input: the converter lists them all at once.
            if not nested and not node.domain and onnx.defs.has(node.op_type, default_opset(proto)):
                if not onnx.defs.get_schema(node.op_type, default_opset(proto)).deprecated:
                    onnx.checker.check_node(node, context)
