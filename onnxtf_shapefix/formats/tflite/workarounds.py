"""Edits to a converted file that keep LiteRT right on dynamic sizes."""

from __future__ import annotations

import re
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from ..tracing import Trace
from .flatbuffer import LiteModel, Operator

_BINARY = {getattr(Operator, name) for name in "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU".split()}
_NEVER_DELEGATED = {Operator.TILE, Operator.GATHER, Operator.SELECT_V2, Operator.RANGE, Operator.FILL}


def finished(traced: Trace, lite: LiteModel) -> LiteModel:
    """Reading a run-time-sized output fails once it has shrunk to nothing; a copy of it is sized in advance."""
    _isolate_broadcasts(lite)
    main = lite.model.subgraphs[0]
    for position, tensor in enumerate(traced.model.graph.outputs):
        index = main.outputs[position]
        shared = index in main.inputs or index in main.outputs[:position]
        # A dim of an input, or a sum of such dims, is empty only if the input is.
        if shared or not all(dim and re.fullmatch(r"\w+( \+ \w+)*", str(dim)) for dim in tensor.shape or ()):
            main.outputs[position] = lite.copy_tensor(main, index, Operator.CAST)
    lite.set_signature(list(traced.inputs), list(traced.outputs))
    return lite


def _isolate_broadcasts(lite: LiteModel) -> None:
    """Keep XNNPACK from computing [batch, seq, n] * [batch, 1, n] in the second operand's memory.

    It does so when seq is 1, and keeps that plan for later, longer inputs, which come out wrong.
    It never reuses what it did not make, so the operand goes through a Tile, which it does not take over.
    """
    for graph in lite.model.subgraphs:
        operators, graph.operators = graph.operators, []
        makers = {int(index): lite.kind(operator) for operator in operators for index in operator.outputs}
        for operator in operators:
            for position, index in enumerate(operator.inputs if lite.kind(operator) in _BINARY else ()):
                own, result = (_declared_shape(graph.tensors[i]) for i in (index, operator.outputs[0]))
                spread = [
                    new for old, new in zip([1] * (len(result) - len(own)) + own, result, strict=False) if old == 1
                ]
                delegated = (
                    graph.tensors[index].type != schema.TensorType.INT32
                    and makers.get(index, Operator.TILE) not in _NEVER_DELEGATED
                )
                if delegated and -1 in spread and max(spread) <= 1:
                    operator.inputs[position] = lite.copy_tensor(graph, index, Operator.TILE)
            graph.operators.append(operator)


def _declared_shape(tensor: Any) -> list[int]:
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if shape is None else [int(dim) for dim in shape]
