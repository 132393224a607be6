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
from .graph import LiteOp, Operator, Type, operators_named, record

MOST_AXES = 4
_MOST_FUSED_TERMS = 7  # two such chains together stay within the 16 textures that WebGPU promises
_LARGEST_COPY = 1 << 16  # in elements, of a constant that each signature then has for itself
_MAY_READ_TWICE = operators_named("ADD MUL CONCATENATION IF WHILE")
_MIRRORED = {
    Operator.LESS: Operator.GREATER,
    Operator.GREATER: Operator.LESS,
    Operator.LESS_EQUAL: Operator.GREATER_EQUAL,
    Operator.GREATER_EQUAL: Operator.LESS_EQUAL,
}
_BROADCASTING = operators_named(
    """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM
    MUL NOT_EQUAL POW SELECT_V2 SQUARED_DIFFERENCE SUB BATCH_MATMUL"""
)
_ON_INTEGERS: Mapping[int, Callable[..., np.ndarray]] = {
    Operator.NEG: np.negative,
    Operator.ADD: np.add,
    Operator.SUB: np.subtract,
    Operator.MUL: np.multiply,
    Operator.MAXIMUM: np.maximum,
    Operator.MINIMUM: np.minimum,
}


def replace_refused_forms(lite: LiteModel) -> None:
    for editor in editors(lite):
        for operator in editor.take_operators():
            if _fold_integers(editor, operator):
                continue
            _separate_operands(editor, operator)
            _REWRITES.get(operator.kind, GraphEditor.keep)(editor, operator)
        _drop_unread_constants(editor)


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


def break_long_sums(lite: LiteModel) -> None:
    """Put a reduction over one element into each long chain of additions.

    The accelerator fuses such a chain into one shader, and a shader that reads too many tensors never runs.
    """
    for editor in editors(lite):
        consumers, terms = editor.graph.consumers(), dict[int, int]()
        for operator in editor.take_operators():
            editor.keep(operator)
            result = operator.outputs[0]
            if operator.kind != Operator.ADD or editor.type(result) != Type.FLOAT32 or len(consumers[result]) != 1:
                continue
            terms[result] = sum(terms.get(index, 1) for index in operator.inputs if not editor.is_constant(index))
            if terms[result] >= _MOST_FUSED_TERMS:
                operator.outputs, terms[result] = [editor.like(result)], 1
                column = editor.reshape(operator.outputs[0], [math.prod(editor.shape(result)), 1])
                same = editor.reduce(Operator.SUM, column, [1], keep=True)
                editor.op(Operator.RESHAPE, [same, editor.constant(editor.shape(result))], result)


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
            operator.inputs[position] = _reshaped(editor, index, [*[1] * (len(result) - len(shape)), *shape])
    _keep_with_shape(editor, operator, result)


def drop_unused_operators(editor: GraphEditor) -> None:
    needed, kept = set(editor.graph.outputs), []
    for operator in reversed(editor.take_operators()):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            kept.append(operator)
    editor.graph.operators = kept[::-1]


def _drop_unread_constants(editor: GraphEditor) -> None:
    """Empty the integer constants that were only steps in a folding, so that their bytes are not written."""
    read = {*editor.graph.outputs, *editor.graph.consumers()}
    for index, tensor in enumerate(editor.graph.tensors):
        if index not in read and tensor.type == Type.INT32 and editor.is_constant(index):
            tensor.buffer, tensor.shape = 0, [0]


def _reshaped(editor: GraphEditor, index: int, shape: list[int]) -> int:
    """Reshape a tensor. A constant gets no operator, since the accelerator takes none that has only constants."""
    if editor.is_constant(index):
        return editor.tensor(shape, editor.type(index), editor.graph.tensors[index].buffer)
    return editor.reshape(index, shape)


def _keep_with_shape(editor: GraphEditor, operator: LiteOp, shape: list[int]) -> None:
    """Keep an operator whose result now has this shape, and reshape that to the one it had."""
    [result] = operator.outputs
    editor.keep(operator)
    if shape != editor.shape(result):
        operator.outputs = [editor.tensor(shape, editor.type(result))]
        editor.op(Operator.RESHAPE, [*operator.outputs, editor.constant(editor.shape(result))], result)


def _fold_reshape(editor: GraphEditor, operator: LiteOp) -> None:
    source, result = (editor.graph.tensors[side[0]] for side in (operator.inputs, operator.outputs))
    if editor.lite.is_constant(source) and operator.outputs[0] not in editor.graph.outputs:
        result.buffer = source.buffer
    else:
        editor.keep(operator)


def _fold_integers(editor: GraphEditor, operator: LiteOp) -> bool:
    """Compute what TensorFlow's converter left of arithmetic on large constants, such as T5's table of distances."""
    are_constant = all(editor.is_constant(index) and editor.type(index) == Type.INT32 for index in operator.inputs)
    is_plain = operator.kind in _ON_INTEGERS and not getattr(operator.builtinOptions, "fusedActivationFunction", 0)
    if not (is_plain and are_constant) or operator.outputs[0] in editor.graph.outputs:
        return False
    tensors = editor.graph.tensors
    operands = [
        editor.lite.contents(tensors[index], np.int32).reshape(editor.shape(index)) for index in operator.inputs
    ]
    values = np.asarray(_ON_INTEGERS[operator.kind](*operands))
    tensors[operator.outputs[0]].buffer = editor.lite.add_array(values)
    return True


def _keep_leading_dims(editor: GraphEditor, operator: LiteOp) -> None:
    """FULLY_CONNECTED [1, 8, 32] -> [8, 64] becomes -> [1, 8, 64] -> RESHAPE.

    With integer weights, the accelerator does not reshape the result, and writes only its first row.
    """
    source, weights = (editor.shape(index) for index in operator.inputs[:2])
    if editor.type(operator.inputs[1]) == Type.FLOAT32 or source[-1:] != weights[-1:]:
        return editor.keep(operator)
    operator.builtinOptions.keepNumDims = True
    return _keep_with_shape(editor, operator, [*source[:-1], weights[0]])


def _constant_second(editor: GraphEditor, operator: LiteOp) -> None:
    """BATCH_MATMUL(constant, x) becomes the transpose of BATCH_MATMUL(x transposed, constant transposed)."""
    (first, second), options = operator.inputs, operator.builtinOptions
    is_small = editor.type(first) == Type.FLOAT32 and editor.graph.tensors[first].size <= _LARGEST_COPY
    if not (editor.is_constant(first) and is_small) or editor.is_constant(second):
        return _expand_batches(editor, operator)

    def swapped(shape: list[int]) -> list[int]:
        return [*shape[:-2], shape[-1], shape[-2]]

    def transpose(index: int, result: int) -> int:
        order = swapped(list(range(len(editor.shape(index)))))
        return editor.op(Operator.TRANSPOSE, [index, editor.constant(order)], result)

    [result] = operator.outputs
    values = editor.lite.contents(editor.graph.tensors[first], np.float32).reshape(editor.shape(first))
    values = values if options.adjX else values.swapaxes(-1, -2)
    values = np.broadcast_to(values, (*editor.shape(result)[:-2], *values.shape[-2:]))
    left = second if options.adjY else transpose(second, editor.tensor(swapped(editor.shape(second))))
    operands = [left, editor.constant(values, np.float32, streamed=True)]
    product = editor.tensor(swapped(editor.shape(result)))
    transpose(editor.op(Operator.BATCH_MATMUL, operands, product, schema.BatchMatMulOptionsT()), result)
    return None


def _expand_batches(editor: GraphEditor, operator: LiteOp) -> None:
    """Tile an operand of a BATCH_MATMUL that is shared among the heads, as Mamba2's is."""
    batches = editor.shape(operator.outputs[0])[:-2]
    for position, index in enumerate(operator.inputs):
        shape = editor.shape(index)
        if not editor.is_constant(index) and math.prod(shape[:-2]) < math.prod(batches):
            operator.inputs[position] = _expanded(editor, index, editor.tensor([*batches, *shape[-2:]]))
    editor.keep(operator)


def _gather_by_vector(editor: GraphEditor, operator: LiteOp) -> None:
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


def _look_up_computed_ids(editor: GraphEditor, operator: LiteOp) -> None:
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


def _expand_choices(editor: GraphEditor, operator: LiteOp) -> None:
    """Give each choice of a SELECT_V2 the result's shape. A single number stays one, without axes."""
    shape = editor.shape(operator.outputs[0])
    for position in (1, 2):
        choice = operator.inputs[position]
        if editor.is_constant(choice) and math.prod(editor.shape(choice)) == 1:
            operator.inputs[position] = _reshaped(editor, choice, [])
        elif editor.shape(choice) != shape:
            operator.inputs[position] = _expanded(editor, choice, editor.tensor(shape, editor.type(choice)))
    editor.keep(operator)


def _tile_for_broadcast(editor: GraphEditor, operator: LiteOp) -> None:
    _expanded(editor, operator.inputs[0], operator.outputs[0])


def _expanded(editor: GraphEditor, source: int, result: int) -> int:
    """Broadcast `source` into `result`."""
    shape, wanted, kind = editor.shape(source), editor.shape(result), editor.type(source)
    shape = [*[1] * (len(wanted) - len(shape)), *shape]
    source = _reshaped(editor, source, shape)
    counts = [new if old == 1 else 1 for old, new in zip(shape, wanted, strict=True)]
    if editor.is_constant(source) and math.prod(wanted) <= _LARGEST_COPY and result not in editor.graph.outputs:
        values = editor.lite.contents(editor.graph.tensors[source], np.int8).reshape(*shape, -1)
        editor.graph.tensors[result].buffer = editor.lite.add_array(np.tile(values, [*counts, 1]).view(np.uint8))
        return result
    repeats = editor.constant(counts)
    if kind != Type.BOOL:
        return editor.op(Operator.TILE, [source, repeats], result)
    numbers = editor.op(Operator.CAST, [source], editor.tensor(shape))
    return editor.op(Operator.CAST, [editor.op(Operator.TILE, [numbers, repeats], editor.tensor(wanted))], result)


def _scan_by_doubling(editor: GraphEditor, operator: LiteOp) -> None:
    """Sum integers by adding copies that are shifted by 1, 2, 4... CUMSUM takes floats, which are exact up to 2048."""
    (total, axis), options = operator.inputs, operator.builtinOptions
    if editor.type(total) != Type.INT32 or not editor.is_constant(axis):
        return editor.keep(operator)
    given = editor.shape(total)
    axis = _integers(editor, axis)[0] % len(given)
    length = given[axis]
    shape = [1, math.prod(given[:axis]), length, math.prod(given[axis + 1 :])]
    total = editor.reshape(total, shape)

    def shifted(values: int, distance: int) -> int:
        places = np.arange(length) + (distance if options.reverse else -distance)
        inside = ((places >= 0) & (places < length)).reshape(1, 1, length, 1)
        gather = record(schema.GatherOptionsT, axis=2)  # its PAD of integers makes a shader that does not compile
        moved = editor.op(Operator.GATHER, [values, editor.constant(places % length)], editor.like(values), gather)
        return editor.elementwise(Operator.MUL, moved, editor.constant(inside))

    if options.exclusive:
        total = shifted(total, 1)
    for step in range(max(length - 1, 0).bit_length()):
        total = editor.elementwise(Operator.ADD, total, shifted(total, 1 << step))
    editor.op(Operator.RESHAPE, [total, editor.constant(given)], operator.outputs[0])
    return None


def _separate_operands(editor: GraphEditor, operator: LiteOp) -> None:
    """op(x, x), as in x times its transpose or a test for NaN, becomes op(x, NEG(NEG(x)))."""
    for position, index in enumerate(operator.inputs if operator.kind not in _MAY_READ_TWICE else ()):
        is_repeated = index >= 0 and index in operator.inputs[:position] and not editor.is_constant(index)
        if is_repeated and editor.type(index) in (Type.FLOAT32, Type.INT32):
            operator.inputs[position] = editor.elementwise(Operator.NEG, editor.elementwise(Operator.NEG, index))


def _integers_second(editor: GraphEditor, operator: LiteOp) -> None:
    """Move a constant of integers to the second place. In the first, the accelerator swaps the operands."""
    (first, second), [result] = operator.inputs, operator.outputs
    if editor.type(first) != Type.INT32 or not editor.is_constant(first) or math.prod(editor.shape(first)) == 1:
        editor.keep(operator)
    elif operator.kind == Operator.SUB:
        editor.op(Operator.ADD, [editor.elementwise(Operator.NEG, second), first], result)
    else:
        editor.op(_MIRRORED[operator.kind], [second, first], result)


def _integers(editor: GraphEditor, index: int) -> list[int]:
    return list(map(int, editor.lite.contents(editor.graph.tensors[index], np.int32)))


def _transpose_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    shape, order = editor.shape(operator.inputs[0]), _integers(editor, operator.inputs[1])
    kept = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    order = [axis for axis in order if axis in kept]
    source = _reshaped(editor, operator.inputs[0], [shape[axis] for axis in kept])
    operator.inputs = [source, editor.constant([kept.index(axis) for axis in order])]
    _keep_with_shape(editor, operator, [shape[axis] for axis in order])


def _gather_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    shape, options = editor.shape(operator.inputs[0]), operator.builtinOptions
    if options.batchDims:
        return editor.keep(operator)
    axis = options.axis % len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    operator.inputs[0], options.axis = _reshaped(editor, operator.inputs[0], [1, before, shape[axis], after]), 2
    return _keep_with_shape(editor, operator, [1, before, *editor.shape(operator.inputs[1]), after])


def _by_axis_on_fewer_axes(editor: GraphEditor, operator: LiteOp) -> None:
    """For SLICE and TILE, whose further operands have a number for each axis."""
    (source, *settings), result = operator.inputs, editor.shape(operator.outputs[0])
    if not all(editor.is_constant(index) and editor.type(index) == Type.INT32 for index in settings):
        return editor.keep(operator)
    shape = editor.shape(source)
    kept = [axis for axis in range(len(shape)) if (shape[axis], result[axis]) != (1, 1)] or [0]
    numbers = [editor.constant(np.take(_integers(editor, index), kept)) for index in settings]
    operator.inputs = [_reshaped(editor, source, [shape[axis] for axis in kept]), *numbers]
    return _keep_with_shape(editor, operator, [result[axis] for axis in kept])


_DROPS_AXES: Mapping[int, Callable[[GraphEditor, LiteOp], None]] = {
    Operator.TRANSPOSE: _transpose_fewer_axes,
    Operator.GATHER: _gather_fewer_axes,
    Operator.SLICE: _by_axis_on_fewer_axes,
    Operator.TILE: _by_axis_on_fewer_axes,
}
_REWRITES: Mapping[int, Callable[[GraphEditor, LiteOp], None]] = {
    **dict.fromkeys([Operator.SUB, *_MIRRORED], _integers_second),
    Operator.RESHAPE: _fold_reshape,
    Operator.FULLY_CONNECTED: _keep_leading_dims,
    Operator.BATCH_MATMUL: _constant_second,
    Operator.GATHER: _gather_by_vector,
    Operator.EMBEDDING_LOOKUP: _look_up_computed_ids,
    Operator.SELECT_V2: _expand_choices,
    Operator.BROADCAST_TO: _tile_for_broadcast,
    Operator.CUMSUM: _scan_by_doubling,
}
