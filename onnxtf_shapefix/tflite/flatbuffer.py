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
from .versions import OFFSET_BUFFERS, RUNTIME_VERSION_KEY, least_runtime

Operator = schema.BuiltinOperator
BINARY = {getattr(Operator, name) for name in "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU".split()}
# XNNPACK runs these on floats, and they write into the memory that they are given.
DELEGATED = BINARY | {
    getattr(Operator, name)
    for name in """BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOGISTIC RELU SOFTMAX TANH
    TRANSPOSE""".split()
}
OPERATOR_NAMES = {code: name for name, code in vars(Operator).items() if isinstance(code, int)}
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
        for graph in self.model.subgraphs:
            graph.inputs, graph.outputs, graph.operators = (
                _ints(graph.inputs),
                _ints(graph.outputs),
                graph.operators or [],
            )
            for operator in graph.operators:
                operator.inputs = _ints(operator.inputs)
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
        """The weights stay in the file."""
        return cls(map_file(path))

    def copy(self) -> LiteModel:
        """Edits to the copy leave this one as it is. The weights are shared."""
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

    def is_constant(self, tensor: Any) -> bool:
        inline = self.model.buffers[tensor.buffer].data
        return tensor.buffer in self.streamed or (inline is not None and len(inline) > 0)

    def contents(self, tensor: Any, dtype: Any) -> Any:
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

    def kind(self, operator: Any) -> int:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def opcode(self, kind: int, version: int) -> int:
        for index, code in enumerate(self.model.operatorCodes):
            if (code.builtinCode, code.version) == (kind, version):
                return index
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode, code.version = kind, min(kind, 127), version
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1

    def append_operator(self, graph: Any, kind: int, source: int, result: int) -> None:
        operator = schema.OperatorT()
        operator.opcodeIndex, operator.inputs, operator.outputs = self.opcode(kind, 1), [source], [result]
        graph.operators.append(operator)

    def makers(self, graph: Any) -> dict[int, int]:
        """The kind of operator that makes each tensor."""
        return {int(index): self.kind(operator) for operator in graph.operators for index in operator.outputs}

    def copy_tensor(self, graph: Any, index: int, kind: int) -> int:
        """Append a Cast, a Tile or the like that changes nothing, and return its result."""
        graph.tensors.append(copy.copy(graph.tensors[index]))
        result, graph.tensors[-1].buffer = len(graph.tensors) - 1, 0
        self.append_operator(graph, kind, index, result)
        if kind == Operator.TILE:
            ones = np.ones(len(_ints(graph.tensors[index].shape)), np.int32)
            repeats = schema.TensorT()
            repeats.type, repeats.shape, repeats.name = schema.TensorType.INT32, [ones.size], f"once_{result}"
            repeats.buffer = self.add_buffer(ones.nbytes, lambda: ones) if ones.size else 0
            graph.tensors.append(repeats)
            graph.operators[-1].inputs.append(result + 1)
        return result

    def make_constant(self, graph_index: int, position: int, buffer: int) -> None:
        """Turn a subgraph's input into a constant, and likewise in the branches that it is passed to."""
        graph = self.model.subgraphs[graph_index]
        index = graph.inputs.pop(position)
        graph.tensors[index].buffer, graph.tensors[index].shapeSignature = buffer, None
        for operator in graph.operators:
            while self.kind(operator) == Operator.IF and index in operator.inputs[1:]:
                operand = operator.inputs.index(index, 1)
                del operator.inputs[operand]
                for branch in {operator.builtinOptions.thenSubgraphIndex, operator.builtinOptions.elseSubgraphIndex}:
                    self.make_constant(branch, operand - 1, buffer)

    def set_signature(
        self, inputs: list[str], outputs: list[str], key: str = "serving_default", graph: int = 0
    ) -> None:
        """A file may have one for each subgraph. They share the weights, whose buffers belong to the file."""
        main, signature = self.model.subgraphs[graph], schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, graph

        def entries(names: list[str], indices: list[int]) -> list[Any]:
            made = []
            for name, index in zip(names, indices, strict=True):
                made.append(schema.TensorMapT())
                made[-1].name, made[-1].tensorIndex, main.tensors[index].name = name, index, name
            return made

        signature.outputs, signature.inputs = entries(outputs, main.outputs), entries(inputs, main.inputs)
        others = [other for other in self.model.signatureDefs or [] if other.subgraphIndex != graph]
        self.model.signatureDefs = [*others, signature]

    def write(self, path: Path) -> None:
        """Past 2 GB a buffer is an offset into the file; below, an ordinary vector, which old runtimes read too."""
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


def declared_shape(tensor: Any) -> list[int]:
    """With -1 for a dynamic dim."""
    return _ints(tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature)


def _ints(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]
