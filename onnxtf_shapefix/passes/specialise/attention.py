"""Remove repeat_kv: group the query heads, so that MatMul reads the KV cache without a copy.

    before   k [1, 2, T, D] -> Unsqueeze -> Expand -> Reshape [1, 6, T, D] -> Transpose -> Mul(0.35) -> MatMul(q, .)
    after    q [1, 6, S, D] -> Mul(0.35) -> Reshape [1, 2, 3*S, D] -> MatMul(., Transpose(k)) -> Reshape [1, 6, S, T]

No step then copies its cache, and no tensor has five axes. What a chain of layout ops does is found by sending the
number of each element through it, so no exporter's pattern is assumed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import detach, producer

_LAYOUT_OPS = ("Expand", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_LONGEST_CHAIN = 10


@dataclass(frozen=True)
class _Source:
    tensor: gs.Tensor  # [batch, groups, rows, columns]
    is_transposed: bool
    factors: list[gs.Tensor]


def share_keys_between_heads(analysis: Analysis) -> None:
    model = analysis.model
    builder = Builder(model, "shared_keys")
    for node in model.graph.nodes:
        left, right = (_shape(analysis, tensor) for tensor in node.inputs) if node.op == "MatMul" else ((), ())
        source = _source(analysis, node.inputs[1]) if len(left) == len(right) == 4 and left[:2] == right[:2] else None
        if source is None:
            builder.nodes.append(node)
            continue
        rows, result = node.inputs[0], node.outputs[0]
        detach(node)
        for factor in source.factors:
            rows = builder.op("Mul", rows, factor)
        groups = _shape(analysis, source.tensor)[1]
        rows = builder.op("Reshape", rows, [left[0], groups, left[1] // groups * left[2], left[3]])
        columns = builder.op("Transpose", source.tensor, perm=[0, 1, 3, 2]) if source.is_transposed else source.tensor
        builder.op("Reshape", builder.op("MatMul", rows, columns), [*left[:3], right[3]], out=result)
    model.graph.nodes = builder.nodes
    model.graph.cleanup()


def _shape(analysis: Analysis, tensor: gs.Tensor) -> tuple[int, ...]:
    shape = analysis.info(tensor).shape or ()
    return tuple(dim for dim in shape if isinstance(dim, int)) if all(isinstance(d, int) for d in shape) else ()


def _source(analysis: Analysis, operand: gs.Tensor) -> _Source | None:
    """The furthest tensor of which the operand is a repeat, a transpose or a multiple; None if nothing is gained."""
    moves, factors, best, tensor = list[gs.Node](), list[gs.Tensor](), None, operand
    for _ in range(_LONGEST_CHAIN):
        if node := producer(tensor, *_LAYOUT_OPS):
            moves, tensor = [node, *moves], node.inputs[0]
        elif (node := producer(tensor, "Mul")) and _is_number(analysis, node.inputs[1]):
            factors, tensor = [*factors, node.inputs[1]], node.inputs[0]
        else:
            break
        if (is_transposed := _transposes(analysis, tensor, moves, _shape(analysis, operand))) is not None:
            best = _Source(tensor, is_transposed, factors) if len(moves) + len(factors) > is_transposed else None
    return best


def _is_number(analysis: Analysis, tensor: gs.Tensor) -> bool:
    values = analysis.info(tensor).constant
    return values is not None and values.size == 1 and values.ndim <= 4


def _transposes(analysis: Analysis, tensor: gs.Tensor, moves: list[gs.Node], wanted: tuple[int, ...]) -> bool | None:
    """Whether the layout ops swap the last two axes, if all else that they do is repeat each head."""
    shape = _shape(analysis, tensor)
    if len(shape) != 4 or 0 in shape or shape[0] != wanted[0] or wanted[1] % shape[1]:
        return None
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    moved: np.ndarray = numbers
    for node in moves:
        result = _shape(analysis, node.outputs[0])
        if node.op == "Transpose":
            moved = moved.transpose(node.attrs.get("perm"))
        elif node.op == "Tile":
            moved = np.tile(moved, [new // old for new, old in zip(result, moved.shape, strict=True)])
        else:
            moved = np.broadcast_to(moved, result) if node.op == "Expand" else moved.reshape(result)
    repeated = numbers.repeat(wanted[1] // shape[1], 1)
    return next((turn for turn in (False, True) if np.array_equal(moved, repeated.swapaxes(2, 2 + turn))), None)
