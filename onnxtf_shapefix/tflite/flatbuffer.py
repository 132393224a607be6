"""Edit a .tflite model, and write it with its weights streamed in after the graph."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ir.limits import WEIGHT_BYTES
from ..ir.weights import map_file, release_pages
from ..quantise.precision import contiguous
from .graph import OPERATOR_NAMES as OPERATOR_NAMES
from .graph import LiteOp, Subgraph, Tensor, record, typed_subgraph
from .graph import Operator as Operator
from .versions import OFFSET_BUFFERS, RUNTIME_VERSION_KEY, least_runtime

_ALIGNMENT = 64
_INLINE_ALIGNMENT = 16  # the schema asks for it, and its Python classes forget it
_FLATBUFFER_LIMIT = 2**31 - 2**20
_DATA_FIELD, _OFFSET_FIELD = 4, 6  # vtable slots of Buffer


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:  # noqa: N802
        if self.data is not None:
            builder.Prep(_INLINE_ALIGNMENT, len(self.data))
        return int(super().Pack(builder))


class SharedQuantization(schema.QuantizationParametersT):
    """Written once, however many subgraphs have a tensor that points to it."""

    _written: tuple[Any, int] = (None, 0)

    def Pack(self, builder: flatbuffers.Builder) -> int:  # noqa: N802
        if self._written[0] is not builder:
            self._written = builder, super().Pack(builder)
        return self._written[1]


class LiteModel:
    def __init__(self, content: Any) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.model.metadata = [entry for entry in self.model.metadata or [] if entry.name == RUNTIME_VERSION_KEY]
        kinds = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in self.model.operatorCodes or []]
        self.model.subgraphs = [typed_subgraph(graph, kinds) for graph in self.model.subgraphs]
        # buffer index: its size, and a function that gives its contents
        self.streamed: dict[int, tuple[int, Callable[[], Any]]] = {}
        for index, buffer in enumerate(self.model.buffers):
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            if buffer.offset > 1 or (buffer.data is not None and len(buffer.data) >= WEIGHT_BYTES):
                self.streamed[index] = len(buffer.data), buffer.data.view
                self.model.buffers[index] = schema.BufferT()

    @classmethod
    def read(cls, path: Path) -> LiteModel:
        """Read the graph. The weights stay in the file."""
        return cls(map_file(path))

    @property
    def subgraphs(self) -> list[Subgraph]:
        return list(self.model.subgraphs)

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    def copy(self) -> LiteModel:
        """Copy the graph, so that it can be edited apart. The weights are shared."""
        other, model = copy.copy(self), copy.copy(self.model)
        other.model, other.streamed = model, dict(self.streamed)
        model.buffers, model.operatorCodes = list(model.buffers), list(model.operatorCodes)
        model.subgraphs = [copy.copy(graph) for graph in model.subgraphs]
        for graph in model.subgraphs:
            graph.tensors, graph.operators = list(map(copy.copy, graph.tensors)), list(map(copy.copy, graph.operators))
            graph.inputs, graph.outputs = list(graph.inputs), list(graph.outputs)
            for operator in graph.operators:
                operator.inputs, operator.builtinOptions = list(operator.inputs), copy.copy(operator.builtinOptions)
        return other

    def is_constant(self, tensor: Tensor) -> bool:
        inline = self.model.buffers[tensor.buffer].data
        return tensor.buffer in self.streamed or (inline is not None and len(inline) > 0)

    def contents(self, tensor: Tensor, dtype: Any) -> Any:
        """A constant's elements: a PackedWeight, or an array that is flat if it came from a file."""
        if tensor.buffer not in self.streamed:
            return self.model.buffers[tensor.buffer].data.view(dtype)
        values = self.streamed[tensor.buffer][1]()
        return values.view(dtype) if values.dtype == np.uint8 else values

    def drop_unused_buffers(self) -> None:
        used = {tensor.buffer for graph in self.model.subgraphs for tensor in graph.tensors}
        used |= {entry.buffer for entry in self.model.metadata}
        for index in set(range(len(self.model.buffers))) - used:
            self.model.buffers[index] = schema.BufferT()
            self.streamed.pop(index, None)

    def add_buffer(self, size: int, contents: Callable[[], Any]) -> int:
        self.model.buffers.append(schema.BufferT())
        self.streamed[len(self.model.buffers) - 1] = size, contents
        return len(self.model.buffers) - 1

    def add_array(self, array: np.ndarray) -> int:
        return self.add_buffer(array.nbytes, lambda: array.reshape(-1))

    def add_inline(self, array: np.ndarray) -> int:
        """Add a small buffer, which is stored within the graph."""
        self.model.buffers.append(record(schema.BufferT, data=np.frombuffer(array.tobytes(), np.uint8)))
        return len(self.model.buffers) - 1

    def kind(self, operator: LiteOp) -> int:
        return operator.kind

    def version(self, operator: LiteOp) -> int:
        return int(self.model.operatorCodes[operator.opcodeIndex].version)

    def set_kind(self, operator: LiteOp, kind: int, version: int = 1) -> None:
        operator.kind = kind
        operator.opcodeIndex = self.opcode(kind, version)

    def opcode(self, kind: int, version: int) -> int:
        for index, code in enumerate(self.model.operatorCodes):
            if (code.builtinCode, code.version) == (kind, version):
                return index
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode, code.version = kind, min(kind, 127), version
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1

    def make_constant(self, graph_index: int, position: int, buffer: int) -> None:
        """Turn a subgraph's input into a constant, and likewise in the branches that it is passed to."""
        graph = self.subgraphs[graph_index]
        index = graph.inputs.pop(position)
        graph.tensors[index].buffer, graph.tensors[index].shapeSignature = buffer, None
        for operator in graph.operators:
            while operator.kind == Operator.IF and index in operator.inputs[1:]:
                operand = operator.inputs.index(index, 1)
                del operator.inputs[operand]
                for branch in {operator.builtinOptions.thenSubgraphIndex, operator.builtinOptions.elseSubgraphIndex}:
                    self.make_constant(branch, operand - 1, buffer)

    def set_signature(
        self, inputs: list[str], outputs: list[str], key: str = "serving_default", graph: int = 0
    ) -> None:
        """Name a subgraph's inputs and outputs. A file may have a signature for each subgraph."""
        main = self.subgraphs[graph]

        def entries(names: list[str], indices: list[int]) -> list[Any]:
            made = []
            for name, index in zip(names, indices, strict=True):
                main.tensors[index].name = name.encode()
                made.append(record(schema.TensorMapT, name=name, tensorIndex=index))
            return made

        signature = record(schema.SignatureDefT, signatureKey=key, subgraphIndex=graph)
        signature.outputs = entries(outputs, main.outputs)
        signature.inputs = entries(inputs, main.inputs)
        others = [other for other in self.model.signatureDefs or [] if other.subgraphIndex != graph]
        self.model.signatureDefs = [*others, signature]

    def replace_file(self, path: Path) -> None:
        """Write over the file that this model's weights are still read from."""
        self.write(rewritten := path.with_suffix(".rewritten"))
        rewritten.replace(path)

    def write(self, path: Path) -> None:
        """Write the file. Past 2 GB its buffers are offsets; below, vectors, which old runtimes read too."""
        by_offset = sum(size + _ALIGNMENT for size, _ in self.streamed.values()) > _FLATBUFFER_LIMIT
        model = copy.copy(self.model)
        model.buffers = [_AlignedBuffer(buffer.data) for buffer in model.buffers]
        for index, (size, _) in self.streamed.items():
            buffer = model.buffers[index]
            buffer.data, buffer.offset, buffer.size = (None, 1, size) if by_offset else (np.zeros(1, np.uint8), 0, 0)
        for entry in model.metadata:
            declared = bytes(model.buffers[entry.buffer].data).rstrip(b"\0").decode()
            version = least_runtime(model, [declared, *[OFFSET_BUFFERS] * by_offset])
            model.buffers[entry.buffer].data = np.frombuffer(version.encode().ljust(16, b"\0"), np.uint8)
        builder = flatbuffers.Builder(1 << 20)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        head = bytearray(builder.Output())
        packed = schema.Model.GetRootAs(head, 0)
        with path.open("wb") as file:
            file.write(head)
            for index, (size, contents) in self.streamed.items():
                file.write(bytes(-(file.tell() + 4) % _ALIGNMENT) + struct.pack("<I", size & 0xFFFFFFFF))
                table = packed.Buffers(index)._tab
                field = table.Pos + table.Offset(_OFFSET_FIELD if by_offset else _DATA_FIELD)
                if by_offset:
                    struct.pack_into("<Q", head, field, file.tell())
                else:  # a vector is found from its field, and starts with its length
                    struct.pack_into("<I", head, field, file.tell() - 4 - field)
                file.write(contiguous(contents()).data)
                release_pages()
            file.seek(0)
            file.write(head)


def read_with_shared_scales(path: Path) -> LiteModel:
    """Read a file so that writing it again stores the scales of a shared weight once, as before."""
    lite, shared = LiteModel.read(path), dict[tuple[int, bytes], SharedQuantization]()
    for tensor in (tensor for graph in lite.subgraphs for tensor in graph.tensors):
        if tensor.quantization is not None and tensor.quantization.scale is not None:
            own = record(SharedQuantization, **vars(tensor.quantization))
            tensor.quantization = shared.setdefault((tensor.buffer, own.scale.tobytes()), own)
    return lite
