"""Give operators the ranks that LiteRT's GPU accelerator reads rightly: at most four axes, and equal among operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from .builder import GraphEditor, editors
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Type, operators_named

MOST_AXES = 4
_BROADCASTING = operators_named(
    """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM
    MUL NOT_EQUAL POW SELECT_V2 SQUARED_DIFFERENCE SUB BATCH_MATMUL"""
)


def drop_unit_axes(lite: LiteModel) -> None:
    """Bring operators with five or more axes down to four, where enough of the axes have the size 1."""
    for editor in editors(lite):
        for operator in editor.take_operators():
            if operator.kind in _DROPS_AXES and len(editor.shape(operator.inputs[0])) > MOST_AXES:
                _DROPS_AXES[operator.kind](editor, operator)
            else:
                editor.keep(operator)
        producers = editor.graph.producers()
        for operator in editor.graph.operators:  # a RESHAPE of a RESHAPE skips the tensor between them
            earlier = producers.get(operator.inputs[0]) if operator.kind == Operator.RESHAPE else None
            if earlier and earlier.kind == Operator.RESHAPE:
                operator.inputs[0] = earlier.inputs[0]
        editor.drop_unused_operators()


def equalise_ranks(lite: LiteModel) -> None:
    """Give the operands of each broadcasting operator one rank, which is four where a constant would be misread.

    The accelerator takes a computed tensor's first axis for a batch, and a constant's for something else. So it
    silently adds only the first row of [8, 32] to [1, 8, 32].
    """
    for editor in editors(lite):
        for operator in editor.take_operators():
            if operator.kind in _BROADCASTING:
                _equalise(editor, operator)
            else:
                editor.keep(operator)


def _equalise(editor: GraphEditor, operator: LiteOp) -> None:
    result = editor.shape(operator.outputs[0])

    def is_read_rightly(constant: int) -> bool:
        """A number, or floats along the last axis."""
        shape = editor.shape(constant)
        is_float_row = len(shape) == 1 and len(result) > 1 and editor.type(constant) == Type.FLOAT32
        return not shape or is_float_row or operator.kind == Operator.BATCH_MATMUL

    kept = [index for index in operator.inputs if editor.is_constant(index) and is_read_rightly(index)]
    others = [index for index in operator.inputs if index not in kept]
    if math.prod(result[:1]) > 1 and any(editor.is_constant(i) and math.prod(editor.shape(i)) > 1 for i in others):
        result = [*[1] * (MOST_AXES - len(result)), *result]
    for position, index in enumerate(operator.inputs):
        if index in others and len(shape := editor.shape(index)) < len(result):
            operator.inputs[position] = editor.reshape_or_view(index, [*[1] * (len(result) - len(shape)), *shape])
    editor.keep_with_shape(operator, result)


def _transpose_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    shape, order = editor.shape(operator.inputs[0]), editor.integers(operator.inputs[1])
    kept = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    order = [axis for axis in order if axis in kept]
    source = editor.reshape_or_view(operator.inputs[0], [shape[axis] for axis in kept])
    operator.inputs = [source, editor.constant([kept.index(axis) for axis in order])]
    editor.keep_with_shape(operator, [shape[axis] for axis in order])


def _gather_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    shape, options = editor.shape(operator.inputs[0]), operator.builtinOptions
    if options.batchDims:
        return editor.keep(operator)
    axis = options.axis % len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    operator.inputs[0], options.axis = editor.reshape_or_view(operator.inputs[0], [1, before, shape[axis], after]), 2
    return editor.keep_with_shape(operator, [1, before, *editor.shape(operator.inputs[1]), after])


def _by_axis_on_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    """For SLICE and TILE, whose further operands have a number for each axis."""
    (source, *settings), result = operator.inputs, editor.shape(operator.outputs[0])
    if not all(editor.is_constant(index) and editor.type(index) == Type.INT32 for index in settings):
        return editor.keep(operator)
    shape = editor.shape(source)
    kept = [axis for axis in range(len(shape)) if (shape[axis], result[axis]) != (1, 1)] or [0]
    numbers = [editor.constant(np.take(editor.integers(index), kept)) for index in settings]
    operator.inputs = [editor.reshape_or_view(source, [shape[axis] for axis in kept]), *numbers]
    return editor.keep_with_shape(operator, [result[axis] for axis in kept])


_DROPS_AXES: Mapping[int, Callable[[GraphEditor, LiteOp], None]] = {
    Operator.TRANSPOSE: _transpose_fewer_axes,
    Operator.GATHER: _gather_fewer_axes,
    Operator.SLICE: _by_axis_on_fewer_axes,
    Operator.TILE: _by_axis_on_fewer_axes,
}
