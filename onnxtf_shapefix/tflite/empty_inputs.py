"""Make LiteRT raise on an empty input that would crash a later kernel.

    added    Range(0, n, n), where n = Gather(Shape(input), axis)

A step of 0 is an error. These operators come first, and are computed while tensors are allocated, so they cost a
call nothing and XNNPACK never sees the empty tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .graph import Operator, Type


def refuse_empty_axes(lite: LiteModel, axes: Sequence[tuple[int, int]]) -> None:
    """Check each of these axes, which are given as (position of an input, axis)."""
    editor = GraphEditor(lite, lite.main, "must_not_be_empty")
    operators = editor.take_operators()
    for position, axis in axes:
        operands = [editor.shape_of(lite.main.inputs[position]), editor.constant(axis)]
        size = editor.op(Operator.GATHER, operands, editor.tensor([], Type.INT32), schema.GatherOptionsT())
        editor.op(Operator.RANGE, [editor.constant(0), size, size], editor.tensor([1], Type.INT32))
    for operator in operators:
        editor.keep(operator)
