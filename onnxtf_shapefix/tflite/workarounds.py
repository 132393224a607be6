"""Edits to a converted file that keep LiteRT right on dynamic sizes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs
from ai_edge_litert import schema_py_generated as schema

from .copies import isolate_copies
from .early_sizes import compute_sizes_early
from .flatbuffer import BINARY, DELEGATED, LiteModel, Operator, declared_shape

_NEVER_DELEGATED = {Operator.TILE, Operator.GATHER, Operator.SELECT_V2, Operator.RANGE, Operator.FILL, Operator.PACK}
_SIZE_TYPES = {schema.TensorType.INT32, schema.TensorType.INT64}


def finished(lite: LiteModel, inputs: list[str], outputs: list[str], declared: Sequence[gs.Tensor]) -> LiteModel:
    keep_xnnpack_right(lite)
    compute_sizes_early(lite)
    _copy_outputs(lite, declared)
    lite.set_signature(inputs, outputs)
    return lite


def keep_xnnpack_right(lite: LiteModel) -> None:
    """Call it again after adding operators. What it has seen to already stays as it is."""
    _isolate_broadcasts(lite)
    isolate_copies(lite)


def _copy_outputs(lite: LiteModel, declared: Sequence[gs.Tensor]) -> None:
    """End in a Cast, which is sized before it runs.

    A Reshape or a Slice of run-time size swaps its output's memory for its own. CompiledModel's caller is then left
    with a buffer of zeros, and no error. The Interpreter fails to read such an output once it has shrunk to nothing.
    """
    main = lite.model.subgraphs[0]
    is_dynamic = any(-1 in declared_shape(tensor) for tensor in main.tensors)
    makers = lite.makers(main)
    for position, tensor in enumerate(declared):
        index = main.outputs[position]
        shared = index in main.inputs or index in main.outputs[:position]
        # Other operators may take memory of their own, when their size is known only late.
        # Integers may be sizes, which are computed early, and in memory of their own too.
        is_float = main.tensors[index].type == schema.TensorType.FLOAT32
        in_place = is_float and makers.get(index) in DELEGATED
        if shared or _may_become_empty(tensor) or (is_dynamic and not in_place):
            casts = main.tensors[index].type != schema.TensorType.UINT64
            main.outputs[position] = lite.copy_tensor(main, index, Operator.CAST if casts else Operator.BITCAST)


def _may_become_empty(output: gs.Tensor) -> bool:
    """A dim of an input, or a sum of such dims, is empty only if the input is."""
    return not all(dim and re.fullmatch(r"\w+( \+ \w+)*", str(dim)) for dim in output.shape or ())


def _isolate_broadcasts(lite: LiteModel) -> None:
    """Keep XNNPACK from computing [batch, seq, n] * [batch, 1, n] in the second operand's memory.

    It does so when seq is 1, and keeps that plan for later, longer inputs, which come out wrong.
    It never reuses what it did not make, so the operand goes through a Tile, which it does not take over.
    """
    for graph in lite.model.subgraphs:
        makers = lite.makers(graph)
        operators, graph.operators = graph.operators, []
        for operator in operators:
            for position, index in enumerate(operator.inputs if lite.kind(operator) in BINARY else ()):
                operand, result = graph.tensors[index], graph.tensors[operator.outputs[0]]
                is_made_by_delegate = index in makers and makers[index] not in _NEVER_DELEGATED
                if is_made_by_delegate and operand.type not in _SIZE_TYPES and _may_fill(operand, result):
                    operator.inputs[position] = _outside_the_delegate(lite, graph, index)
            graph.operators.append(operator)


def _outside_the_delegate(lite: LiteModel, graph: Any, index: int) -> int:
    if declared_shape(graph.tensors[index]):
        return lite.copy_tensor(graph, index, Operator.TILE)
    # A scalar's Tile would have no constant repeats, and so would put off all later shapes.
    packed = lite.copy_tensor(graph, index, Operator.PACK)
    operator, graph.tensors[packed].shape = graph.operators[-1], [1]
    operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.PackOptions, schema.PackOptionsT()
    operator.builtinOptions.valuesCount, graph.tensors[packed].shapeSignature = 1, None
    return packed


def _may_fill(operand: Any, result: Any) -> bool:
    """Whether an operand is as large as the result at some sizes, and smaller at others."""
    own, whole = declared_shape(operand), declared_shape(result)
    aligned = [1] * (len(whole) - len(own)) + own
    spread = [new for old, new in zip(aligned, whole, strict=False) if old == 1]
    return -1 in spread and max(spread) <= 1
