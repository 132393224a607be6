"""Which weights of a .tflite model become integers, and of how many bits."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir.packed import PackedWeight
from ..ir.weights import release_pages
from ..quantise.integers import INT4_BLOCK, IntegerWeight, from_floats, from_grid, from_packed, kept_block
from ..quantise.precision import is_reducible
from .flatbuffer import LiteModel
from .graph import Operator, Subgraph, Tensor, Type
from .integer_weights import weight_operand

_FEWEST_ELEMENTS = 1024
_LARGEST_KERNEL = 1 << 24
_SHORTEST_ROW = 32  # below it, a row's scale and zero point take up what its integers save
# A table under this share of all weights holds positions or the like: precise values, and little to save.
_SMALL_TABLE = 0.02
# Normally distributed weights are off by 9% in 4 bits, and by 0.7% in 8. Much more means outliers, which need room.
_WORST_ERROR = {4: 0.11, 8: 0.05}
_VOCABULARY = 1000  # a last layer with this many rows gives logits


@dataclass
class _Candidate:
    tensor: Tensor
    readers: set[int | None] = field(default_factory=set)  # kinds of operator; None for one that needs floats
    is_last: bool = False  # its product is an output


@dataclass
class Choice:
    weights: dict[int, IntegerWeight] = field(default_factory=dict)  # by buffer
    halved: int = 0  # how many weights lose too much even in 8 bits
    rounded_again: int = 0  # how many weights were integers already, and could not stay as they were
    rounded_scales: int = 0  # how many keep their integers, but have scales that float16 does not hold


def choose(lite: LiteModel, bits: int, was_quantised: bool) -> Choice:
    candidates, choice = _candidates(lite), Choice()
    total = sum(candidate.tensor.size for candidate in candidates.values())
    for index, candidate in candidates.items():
        weight, rows = lite.contents(candidate.tensor, np.float32), int(candidate.tensor.shape[0])
        is_packed = isinstance(weight, PackedWeight)
        has_kernels = None not in candidate.readers and (is_packed or _is_worth_it(candidate, weight, total))
        if has_kernels and was_quantised and (kept := _kept(weight, rows, bits)):
            choice.weights[index] = kept
            choice.rounded_scales += kept.bits == 4 and not _fits_float16(weight.scales)
        elif has_kernels:
            # What the model's own quantiser left in floats, it left for a reason.
            narrow = bits == 4 and _suits_4_bits(candidate) and (is_packed or not was_quantised)
            if rounded := _rounded(weight, rows, [4, 8] if narrow else [8]):
                choice.weights[index] = rounded
            choice.halved += rounded is None
            choice.rounded_again += was_quantised
        else:
            choice.rounded_again += is_packed  # to float16
        release_pages()
    return choice


def _is_worth_it(candidate: _Candidate, values: np.ndarray, total: int) -> bool:
    matrix = values.reshape(candidate.tensor.shape[0], -1)
    is_small_table = candidate.readers == {Operator.GATHER} and candidate.tensor.size < _SMALL_TABLE * total
    return matrix.shape[1] >= _SHORTEST_ROW and not is_small_table and is_reducible(matrix)


def _kept(weight: Any, rows: int, bits: int) -> IntegerWeight | None:
    if not isinstance(weight, PackedWeight):  # a kernel or a small matrix, which TensorFlow's converter had to see
        return from_grid(weight.reshape(rows, -1)) if weight.size <= _LARGEST_KERNEL else None
    for width in [4, 8] if bits == 4 and weight.bits <= 4 else [bits]:
        if block := kept_block(weight, width):
            return from_packed(weight, width, block)
    return None


def _fits_float16(scales: np.ndarray) -> bool:
    return bool((scales.astype(np.float16) == scales).all())


def _suits_4_bits(candidate: _Candidate) -> bool:
    """The layer that gives logits suffers most of all, since no later one averages its errors out."""
    rows, columns = candidate.tensor.shape[:2]
    is_tied = {Operator.GATHER, Operator.FULLY_CONNECTED} <= candidate.readers
    gives_logits = is_tied or (candidate.is_last and rows >= _VOCABULARY)
    return Operator.CONV_2D not in candidate.readers and not gives_logits and columns % INT4_BLOCK == 0


def _rounded(values: Any, rows: int, widths: list[int]) -> IntegerWeight | None:
    attempts = (from_floats(values, rows, bits) for bits in widths)
    return next((weight for weight in attempts if weight.error <= _WORST_ERROR[weight.bits]), None)


def _candidates(lite: LiteModel) -> dict[int, _Candidate]:
    """The large float constants, by buffer."""
    found: dict[int, _Candidate] = {}
    for graph in lite.subgraphs:
        uses: list[tuple[int, int | None]] = [(index, None) for index in graph.outputs]
        for operator in graph.operators:
            place, kind = weight_operand(graph, operator), operator.kind
            uses += [(index, kind if at == place else None) for at, index in enumerate(operator.inputs) if index >= 0]
        for index, reader in uses:
            tensor = graph.tensors[index]
            if tensor.type == Type.FLOAT32 and lite.is_constant(tensor) and tensor.size >= _FEWEST_ELEMENTS:
                candidate = found.setdefault(tensor.buffer, _Candidate(tensor))
                same_shape = list(tensor.shape) == list(candidate.tensor.shape)  # equal bytes share a buffer
                candidate.readers.add(reader if same_shape else None)
        for buffer in found.keys() & _last_weights(lite, graph):
            found[buffer].is_last = True
    return found


def _last_weights(lite: LiteModel, graph: Subgraph) -> set[int]:
    """The buffers of the products that reach an output through nothing but a bias and a change of shape."""
    ends, buffers = set(graph.outputs), set()
    for operator in reversed(graph.operators):
        if ends.isdisjoint(operator.outputs):
            continue
        kind, operands = operator.kind, [graph.tensors[index] for index in operator.inputs[:2]]
        if kind == Operator.FULLY_CONNECTED:
            buffers.add(operands[1].buffer)
        elif kind in (Operator.RESHAPE, Operator.CAST):
            ends.add(operator.inputs[0])
        elif kind == Operator.ADD and any(map(lite.is_constant, operands)):
            ends.update(operator.inputs)
    return buffers
