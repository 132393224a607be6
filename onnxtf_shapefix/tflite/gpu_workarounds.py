"""Replace the forms that LiteRT's GPU accelerator refuses, dies on or miscomputes, by forms with the same values.

The accelerator takes only the largest run of operators that it supports, so one refused operator costs many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor, editors
from .flatbuffer import LiteModel
from .graph import Op, Operator, Type, operators_named

MOST_AXES = 4
_BROADCASTING = operators_named(
    """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM
    MUL NOT_EQUAL POW SELECT_V2 SQUARED_DIFFERENCE SUB BATCH_MATMUL"""
)


def replace_refused_forms(lite: LiteModel) -> None:
    for editor in editors(lite):
        for operator in editor.take_operators():
            _REWRITES.get(operator.kind, GraphEditor.keep)(editor, operator)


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
        drop_unused_operators(editor)


def equalise_ranks(lite: LiteModel) -> None:
    """Give the operands of each broadcasting operator the rank of its result, and a vector two axes.

    The accelerator takes a tensor's first axis for a batch. So it silently adds only the first row of [8, 32] to
    [1, 8, 32], and only the first element of a constant vector to a computed one.
    """
    for editor in editors(lite):
        for operator in editor.take_operators():
            if operator.kind not in _BROADCASTING:
                editor.keep(operator)
                continue
            result = editor.shape(operator.outputs[0])
            vectors = [index for index in operator.inputs if math.prod(editor.shape(index)) > 1]
            if len(result) == 1 and any(map(editor.is_constant, vectors)):
                result = [1, *result]
            for position, index in enumerate(operator.inputs):
                shape = editor.shape(index)
                is_taken = editor.is_constant(index) and (len(shape) == 1 or operator.kind == Operator.BATCH_MATMUL)
                is_lifted = result != editor.shape(operator.outputs[0])
                if 0 < len(shape) < len(result) and (is_lifted or not is_taken):
                    operator.inputs[position] = _reshaped(editor, index, [*[1] * (len(result) - len(shape)), *shape])
            _keep_with_shape(editor, operator, result)


def drop_unused_operators(editor: GraphEditor) -> None:
    needed, kept = set(editor.graph.outputs), []
    for operator in reversed(editor.take_operators()):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            kept.append(operator)
    editor.graph.operators = kept[::-1]


def _reshaped(editor: GraphEditor, index: int, shape: list[int]) -> int:
    """Reshape a tensor. A constant gets no operator, since the accelerator takes none that has only constants."""
    if editor.is_constant(index):
        return editor.tensor(shape, editor.type(index), editor.graph.tensors[index].buffer)
    return editor.reshape(index, shape)


def _keep_with_shape(editor: GraphEditor, operator: Op, shape: list[int]) -> None:
    """Keep an operator whose result now has this shape, and reshape that to the one it had."""
    [result] = operator.outputs
    editor.keep(operator)
    if shape != editor.shape(result):
        operator.outputs = [editor.tensor(shape, editor.type(result))]
        editor.op(Operator.RESHAPE, [*operator.outputs, editor.constant(editor.shape(result))], result)


def _fold_reshape(editor: GraphEditor, operator: Op) -> None:
    source, result = (editor.graph.tensors[side[0]] for side in (operator.inputs, operator.outputs))
    if editor.lite.is_constant(source) and operator.outputs[0] not in editor.graph.outputs:
        result.buffer = source.buffer
    else:
        editor.keep(operator)


def _keep_leading_dims(editor: GraphEditor, operator: Op) -> None:
    """FULLY_CONNECTED [1, 8, 32] -> [8, 64] becomes -> [1, 8, 64] -> RESHAPE.

    With integer weights, the accelerator does not reshape the result, and writes only its first row.
    """
    source, weights = (editor.shape(index) for index in operator.inputs[:2])
    if editor.type(operator.inputs[1]) == Type.FLOAT32 or source[-1:] != weights[-1:]:
        return editor.keep(operator)
    operator.builtinOptions.keepNumDims = True
    return _keep_with_shape(editor, operator, [*source[:-1], weights[0]])


def _gather_by_vector(editor: GraphEditor, operator: Op) -> None:
    """GATHER(table, ids [1, 8]) becomes RESHAPE(GATHER(table, ids [8]))."""
    table, indices = operator.inputs
    if operator.builtinOptions.batchDims:
        return editor.keep(operator)
    shape, count = editor.shape(table), math.prod(editor.shape(indices))
    shape[operator.builtinOptions.axis] = count
    if editor.shape(indices) != [count]:
        operator.inputs[1] = indices = _reshaped(editor, indices, [count])
    if editor.is_constant(table):
        operator.inputs[1] = _computed(editor, indices)
    return _keep_with_shape(editor, operator, shape)


def _look_up_computed_ids(editor: GraphEditor, operator: Op) -> None:
    operator.inputs[0] = _computed(editor, operator.inputs[0])
    editor.keep(operator)


def _computed(editor: GraphEditor, ids: int) -> int:
    """Add a zero that is made from an input to constant ids. The accelerator aborts on a lookup of two constants."""
    sizes = {index: math.prod(editor.shape(index)) for index in editor.graph.inputs}
    source = min(filter(sizes.__getitem__, sizes), key=sizes.__getitem__, default=None)
    if source is None or not editor.is_constant(ids) or editor.type(ids) != Type.INT32:
        return ids
    span = editor.constant([0, 0]), editor.constant([1, 1])
    row = editor.reshape(source, [1, sizes[source]])
    first = editor.op(Operator.SLICE, [row, *span], editor.tensor([1, 1], editor.type(source)))
    if editor.type(first) != Type.INT32:
        first = editor.op(Operator.CAST, [first], editor.tensor([1, 1], Type.INT32))
    zero = editor.elementwise(Operator.MUL, first, editor.constant(0))
    total = editor.elementwise(Operator.ADD, _reshaped(editor, ids, [1, *editor.shape(ids)]), zero)
    return editor.reshape(total, editor.shape(ids))


def _expand_choices(editor: GraphEditor, operator: Op) -> None:
    """Give each choice of a SELECT_V2 the result's shape. A single number stays one, without axes."""
    shape = editor.shape(operator.outputs[0])
    for position in (1, 2):
        choice = operator.inputs[position]
        if editor.is_constant(choice) and math.prod(editor.shape(choice)) == 1:
            operator.inputs[position] = _reshaped(editor, choice, [])
        elif editor.shape(choice) != shape:
            operator.inputs[position] = _expanded(editor, choice, editor.tensor(shape, editor.type(choice)))
    editor.keep(operator)


def _tile_for_broadcast(editor: GraphEditor, operator: Op) -> None:
    _expanded(editor, operator.inputs[0], operator.outputs[0])


def _expanded(editor: GraphEditor, source: int, result: int) -> int:
    """Broadcast `source` into `result`."""
    shape, wanted, kind = editor.shape(source), editor.shape(result), editor.type(source)
    shape = [*[1] * (len(wanted) - len(shape)), *shape]
    source = _reshaped(editor, source, shape)
    counts = [new if old == 1 else 1 for old, new in zip(shape, wanted, strict=True)]
    if editor.is_constant(source) and result not in editor.graph.outputs:
        values = editor.lite.contents(editor.graph.tensors[source], np.int8).reshape(*shape, -1)
        editor.graph.tensors[result].buffer = editor.lite.add_array(np.tile(values, [*counts, 1]).view(np.uint8))
        return result
    repeats = editor.constant(counts)
    if kind != Type.BOOL:
        return editor.op(Operator.TILE, [source, repeats], result)
    numbers = editor.op(Operator.CAST, [source], editor.tensor(shape))
    return editor.op(Operator.CAST, [editor.op(Operator.TILE, [numbers, repeats], editor.tensor(wanted))], result)


def _scan_by_doubling(editor: GraphEditor, operator: Op) -> None:
    """Sum integers by adding copies that are shifted by 1, 2, 4... CUMSUM takes floats, which are exact up to 2048."""
    (total, axis), options = operator.inputs, operator.builtinOptions
    if editor.type(total) != Type.INT32 or not editor.is_constant(axis):
        return editor.keep(operator)
    given = editor.shape(total)
    axis = _integers(editor, axis)[0] % len(given)
    shape = [1, math.prod(given[:axis]), given[axis], math.prod(given[axis + 1 :])]  # PAD is taken with four axes
    total, axis = editor.reshape(total, shape), 2

    def shifted(values: int, distance: int) -> int:
        amounts, start = np.zeros((len(shape), 2), np.int32), np.zeros(len(shape), np.int32)
        amounts[axis, int(options.reverse)] = distance
        start[axis] = distance if options.reverse else 0
        longer = editor.tensor((amounts.sum(1) + shape).tolist(), Type.INT32)
        editor.op(Operator.PAD, [values, editor.constant(amounts)], longer, schema.PadOptionsT())
        return editor.op(Operator.SLICE, [longer, editor.constant(start), editor.constant(shape)], editor.like(values))

    if options.exclusive:
        total = shifted(total, 1)
    for step in range(max(shape[axis] - 1, 0).bit_length()):
        total = editor.elementwise(Operator.ADD, total, shifted(total, 1 << step))
    editor.op(Operator.RESHAPE, [total, editor.constant(given)], operator.outputs[0])
    return None


def _separate_operands(editor: GraphEditor, operator: Op) -> None:
    """op(x, x), as in a test for NaN, becomes op(x, NEG(NEG(x))). Only ADD and MUL may read one tensor twice."""
    first, second = operator.inputs
    if first == second and editor.type(first) in (Type.FLOAT32, Type.INT32):
        operator.inputs[1] = editor.elementwise(Operator.NEG, editor.elementwise(Operator.NEG, first))
    editor.keep(operator)


def _integers(editor: GraphEditor, index: int) -> list[int]:
    return list(map(int, editor.lite.contents(editor.graph.tensors[index], np.int32)))


def _transpose_fewer_axes(editor: GraphEditor, operator: Op) -> None:
    shape, order = editor.shape(operator.inputs[0]), _integers(editor, operator.inputs[1])
    kept = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    order = [axis for axis in order if axis in kept]
    source = _reshaped(editor, operator.inputs[0], [shape[axis] for axis in kept])
    operator.inputs = [source, editor.constant([kept.index(axis) for axis in order])]
    _keep_with_shape(editor, operator, [shape[axis] for axis in order])


def _gather_fewer_axes(editor: GraphEditor, operator: Op) -> None:
    shape, options = editor.shape(operator.inputs[0]), operator.builtinOptions
    if options.batchDims:
        return editor.keep(operator)
    axis = options.axis % len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    operator.inputs[0], options.axis = _reshaped(editor, operator.inputs[0], [1, before, shape[axis], after]), 2
    return _keep_with_shape(editor, operator, [1, before, *editor.shape(operator.inputs[1]), after])


def _by_axis_on_fewer_axes(editor: GraphEditor, operator: Op) -> None:
    """For SLICE and TILE, whose further operands have a number for each axis."""
    (source, *settings), result = operator.inputs, editor.shape(operator.outputs[0])
    if not all(editor.is_constant(index) and editor.type(index) == Type.INT32 for index in settings):
        return editor.keep(operator)
    shape = editor.shape(source)
    kept = [axis for axis in range(len(shape)) if (shape[axis], result[axis]) != (1, 1)] or [0]
    numbers = [editor.constant(np.take(_integers(editor, index), kept)) for index in settings]
    operator.inputs = [_reshaped(editor, source, [shape[axis] for axis in kept]), *numbers]
    return _keep_with_shape(editor, operator, [result[axis] for axis in kept])


_DROPS_AXES: Mapping[int, Callable[[GraphEditor, Op], None]] = {
    Operator.TRANSPOSE: _transpose_fewer_axes,
    Operator.GATHER: _gather_fewer_axes,
    Operator.SLICE: _by_axis_on_fewer_axes,
    Operator.TILE: _by_axis_on_fewer_axes,
}
_REWRITES: Mapping[int, Callable[[GraphEditor, Op], None]] = {
    **dict.fromkeys(operators_named("EQUAL NOT_EQUAL MAXIMUM MINIMUM SUB DIV"), _separate_operands),
    Operator.RESHAPE: _fold_reshape,
    Operator.FULLY_CONNECTED: _keep_leading_dims,
    Operator.GATHER: _gather_by_vector,
    Operator.EMBEDDING_LOOKUP: _look_up_computed_ids,
    Operator.SELECT_V2: _expand_choices,
    Operator.BROADCAST_TO: _tile_for_broadcast,
    Operator.CUMSUM: _scan_by_doubling,
}
