"""Put a .tflite model's weights on LiteRT's integer kernels, which take float activations and round them as they go.

before   FULLY_CONNECTED(x, float)    GATHER(float, ids)                       CONV_2D(x, float)
after    FULLY_CONNECTED(x, int)      EMBEDDING_LOOKUP(flat ids, int) -> RESHAPE    CONV_2D(x, int8)

The kernels have no zero points, so a weight with offsets (see quantise/integers.py) gets a small second term:

         ... + FULLY_CONNECTED(the sum of each block of x, offsets)     ... + GATHER(offsets, ids)
"""

from __future__ import annotations

import copy
from collections.abc import Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..quantise.integers import IntegerWeight, offsets_in_8_bits
from .builder import GraphEditor
from .flatbuffer import LiteModel, SharedQuantization
from .graph import LiteOp, Operator, Subgraph, Type, record

# By operator and bits. Runtimes check nothing else, and those before LiteRT 2.1 misread scales in blocks. No version
# stands for such scales, so 4 bits declare a matmul of the newest version that 2.1 knows, which the older ones refuse.
_VERSIONS = {
    (Operator.CONV_2D, 8): 5,
    (Operator.FULLY_CONNECTED, 8): 12,
    (Operator.FULLY_CONNECTED, 4): 14,
    (Operator.EMBEDDING_LOOKUP, 8): 4,
    (Operator.EMBEDDING_LOOKUP, 4): 4,
}


def weight_operand(graph: Subgraph, operator: LiteOp) -> int | None:
    """Return the position of the operand that could be integers, were it a constant."""
    kind, shapes = operator.kind, [graph.tensors[index].shape for index in operator.inputs[:2]]
    if kind == Operator.FULLY_CONNECTED:
        return 1
    if kind == Operator.CONV_2D:
        return 1 if len(shapes[0]) == 4 and shapes[0][3] == shapes[1][3] else None  # not in groups
    if kind == Operator.GATHER and len(shapes[0]) == 2 and graph.tensors[operator.inputs[1]].hasRank:
        return 0 if operator.builtinOptions.axis == operator.builtinOptions.batchDims == 0 else None
    return None


def use_integer_kernels(lite: LiteModel, weights: Mapping[int, IntegerWeight]) -> dict[int, IntegerWeight]:
    """Replace these float buffers, which only `weight_operand`s read. Return the weights by their new buffers."""
    stored = {index: _Stored(lite, weight) for index, weight in weights.items()}
    for graph in lite.subgraphs:
        _IntegerRewriter(lite, graph, stored).rewrite()
    if any(weight.bits == 4 for weight in weights.values()):  # a file may have lookups alone
        lite.opcode(Operator.FULLY_CONNECTED, _VERSIONS[Operator.FULLY_CONNECTED, 4])
    parts = [part for entry in stored.values() for part in (entry, entry.offsets) if isinstance(part, _Stored)]
    return {part.codes: part.weight for part in parts}


class _Stored:
    """One weight's buffers, which every subgraph shares."""

    def __init__(self, lite: LiteModel, weight: IntegerWeight) -> None:
        self.weight, scales, offsets = weight, weight.scales, weight.offsets
        self.by_channel = SharedQuantization()
        if weight.bits == 8:
            self.codes = lite.add_buffer(weight.size, weight.read_codes)
            self.by_channel.scale, self.by_channel.zeroPoint = scales.reshape(-1), np.zeros(len(scales), np.int64)
        else:
            self.codes = lite.add_buffer(weight.size // 2, lambda: _nibbles(weight.read_codes()))
            self.scales = lite.add_buffer(2 * scales.size, lambda: scales.astype(np.float16))
        self.offsets: _Stored | int | None = None  # as integers, or the buffer of their floats
        if offsets is not None:
            narrow = offsets_in_8_bits(weight)
            self.offsets = _Stored(lite, narrow) if narrow else lite.add_buffer(offsets.nbytes, lambda: offsets)


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """Pack two codes to a byte, the first in the low half."""
    flat = codes.reshape(-1).view(np.uint8)
    return np.asarray((flat[::2] & 15) | (flat[1::2] << 4))


class _IntegerRewriter(GraphEditor):
    def __init__(self, lite: LiteModel, graph: Subgraph, stored: Mapping[int, _Stored]) -> None:
        super().__init__(lite, graph)
        self.stored = {index: stored[t.buffer] for index, t in enumerate(graph.tensors) if t.buffer in stored}
        self._sums: dict[tuple[int, int], int] = {}

    def rewrite(self) -> None:
        for index in self.stored:
            self._retype(index, self.stored[index])
        for operator in self.take_operators():
            position = weight_operand(self.graph, operator)
            if position is None or (stored := self.stored.get(operator.inputs[position])) is None:
                self.keep(operator)
            elif operator.kind == Operator.GATHER:
                self._look_up(operator, stored)
            else:
                self._multiply(operator, stored)

    def _retype(self, index: int, stored: _Stored) -> None:
        tensor, weight = self.graph.tensors[index], stored.weight
        tensor.buffer, tensor.type, tensor.quantization = stored.codes, Type.INT8, stored.by_channel
        if weight.bits == 4:
            blocks = record(
                schema.BlockwiseQuantizationT,
                scales=self.tensor(weight.scales.shape, Type.FLOAT16, stored.scales),
                zeroPoints=-1,
                blockSize=weight.block,
            )
            kind = schema.QuantizationDetails.BlockwiseQuantization
            tensor.type = Type.INT4
            tensor.quantization = record(schema.QuantizationParametersT, detailsType=kind, details=blocks)

    def _offsets(self, stored: _Stored) -> int:
        if isinstance(stored.offsets, int):
            return self.tensor(stored.weight.scales.shape, buffer=stored.offsets)
        assert stored.offsets
        self._retype(index := self.tensor(stored.weight.scales.shape), stored.offsets)
        return index

    def _multiply(self, operator: LiteOp, stored: _Stored) -> None:
        kind, options = operator.kind, operator.builtinOptions
        self.lite.set_kind(operator, kind, _VERSIONS[kind, stored.weight.bits])
        if kind == Operator.FULLY_CONNECTED:
            options.asymmetricQuantizeInputs = True  # as XNNPACK does, whatever this says
        self.keep(operator)
        if stored.weight.offsets is None:
            return
        [result], (rows, blocks) = operator.outputs, stored.weight.scales.shape
        product = self.tensor(self.shape(result))
        sums = self._block_sums(operator.inputs[0], blocks, stored.weight.block)
        term, are_integers = self.tensor([*self.shape(sums)[:-1], rows]), isinstance(stored.offsets, _Stored)
        options = record(
            schema.FullyConnectedOptionsT, keepNumDims=len(self.shape(sums)) > 2, asymmetricQuantizeInputs=are_integers
        )
        version = _VERSIONS[Operator.FULLY_CONNECTED, 8] if are_integers else 6
        self.op(Operator.FULLY_CONNECTED, [sums, self._offsets(stored), -1], term, options, version)
        if self.shape(term) != self.shape(result):
            term = self.unflatten(term, product, len(self.shape(result)) - 1, self.tensor(self.shape(result)))
        self.add_after(operator, term, product)

    def _block_sums(self, source: int, blocks: int, block: int) -> int:
        if (source, block) not in self._sums:
            *leading, columns = self.shape(source)
            if len(leading) != 2 or -1 in leading or columns != blocks * block:
                leading = [self.count(source, blocks * block)]
            in_blocks = self.reshape(source, [*leading, blocks, block])
            self._sums[source, block] = self.reduce(Operator.SUM, in_blocks, [len(leading) + 1], keep=False)
        return self._sums[source, block]

    def _look_up(self, operator: LiteOp, stored: _Stored) -> None:
        (table, ids), [result] = operator.inputs, operator.outputs
        count, columns = self.count(ids, 1), self.shape(table)[1]
        flat = ids
        if self.graph.tensors[ids].type != Type.INT32:
            flat = self.op(Operator.CAST, [ids], self.tensor(self.shape(ids), Type.INT32))
        flat = self.reshape(flat, [count])
        rows, version = self.tensor([count, columns]), _VERSIONS[Operator.EMBEDDING_LOOKUP, stored.weight.bits]
        self.op(Operator.EMBEDDING_LOOKUP, [flat, table], rows, version=version)
        if stored.weight.offsets is not None:
            blocks, block = stored.weight.scales.shape[1], stored.weight.block
            offsets = self.tensor([count, blocks])
            if isinstance(stored.offsets, _Stored):
                self.op(Operator.EMBEDDING_LOOKUP, [flat, self._offsets(stored)], offsets, version=version)
            else:
                self.op(Operator.GATHER, [self._offsets(stored), flat], offsets, copy.copy(operator.builtinOptions))
            terms = [self.reshape(rows, [count, blocks, block]), self.reshape(offsets, [count, blocks, 1])]
            total = self.op(Operator.ADD, terms, self.tensor([count, blocks, block]), schema.AddOptionsT())
            rows = self.reshape(total, [count, columns])
        # CompiledModel leaves an output empty if it comes straight from a RESHAPE.
        shaped = self.tensor(self.shape(result)) if result in self.graph.outputs else result
        self.unflatten(rows, ids, len(self.shape(ids)), shaped)
        if shaped != result:
            self.op(Operator.CAST, [shaped], result)
