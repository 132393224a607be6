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
from .gpu_constants import drop_unread_constants, fold
from .graph import LiteOp, Operator, Type, operators_named, record, swap_last_two

_MOST_FUSED_TERMS = 7  # two such chains together stay within the 16 textures that WebGPU promises
_LARGEST_COPY = 1 << 16  # in elements, of a constant that each signature then has for itself
_MAY_READ_TWICE = operators_named("ADD MUL CONCATENATION IF WHILE")
_MIRRORED = {
    Operator.LESS: Operator.GREATER,
    Operator.GREATER: Operator.LESS,
    Operator.LESS_EQUAL: Operator.GREATER_EQUAL,
    Operator.GREATER_EQUAL: Operator.LESS_EQUAL,
}


def replace_refused_forms(lite: LiteModel) -> None:
    for editor in editors(lite):
        for operator in editor.take_operators():
            if not fold(editor, operator):
                _separate_operands(editor, operator)
                _REWRITES.get(operator.kind, GraphEditor.keep)(editor, operator)
        drop_unread_constants(editor)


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


def _keep_leading_dims(editor: GraphEditor, operator: LiteOp) -> None:
    """FULLY_CONNECTED [1, 8, 32] -> [8, 64] becomes -> [1, 8, 64] -> RESHAPE.

    With integer weights, the accelerator does not reshape the result, and writes only its first row.
    """
    source, weights = (editor.shape(index) for index in operator.inputs[:2])
    if editor.type(operator.inputs[1]) == Type.FLOAT32 or source[-1:] != weights[-1:]:
        return editor.keep(operator)
    operator.builtinOptions.keepNumDims = True
    return editor.keep_with_shape(operator, [*source[:-1], weights[0]])


def _constant_second(editor: GraphEditor, operator: LiteOp) -> None:
    """BATCH_MATMUL(constant, x) becomes the transpose of BATCH_MATMUL(x transposed, constant transposed)."""
    (first, second), options = operator.inputs, operator.builtinOptions
    is_small = editor.type(first) == Type.FLOAT32 and editor.graph.tensors[first].size <= _LARGEST_COPY
    if not (editor.is_constant(first) and is_small) or editor.is_constant(second):
        return _expand_batches(editor, operator)

    def transpose(index: int, result: int) -> int:
        order = swap_last_two(list(range(len(editor.shape(index)))))
        return editor.op(Operator.TRANSPOSE, [index, editor.constant(order)], result)

    [result] = operator.outputs
    values = editor.lite.contents(editor.graph.tensors[first], np.float32).reshape(editor.shape(first))
    values = values if options.adjX else values.swapaxes(-1, -2)
    values = np.broadcast_to(values, (*editor.shape(result)[:-2], *values.shape[-2:]))
    left = second if options.adjY else transpose(second, editor.tensor(swap_last_two(editor.shape(second))))
    operands = [left, editor.constant(values, np.float32, streamed=True)]
    product = editor.tensor(swap_last_two(editor.shape(result)))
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
        operator.inputs[1] = indices = editor.reshape_or_view(indices, [count])
    if editor.is_constant(table):
        operator.inputs[1] = _computed(editor, indices)
    return editor.keep_with_shape(operator, shape)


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
    total = editor.elementwise(Operator.ADD, editor.reshape_or_view(ids, [1, *editor.shape(ids)]), zero)
    return editor.reshape(total, editor.shape(ids))


def _expand_choices(editor: GraphEditor, operator: LiteOp) -> None:
    """Give each choice of a SELECT_V2 the result's shape. A single number stays one, without axes."""
    shape = editor.shape(operator.outputs[0])
    for position in (1, 2):
        choice = operator.inputs[position]
        if editor.is_constant(choice) and math.prod(editor.shape(choice)) == 1:
            operator.inputs[position] = editor.reshape_or_view(choice, [])
        elif editor.shape(choice) != shape:
            operator.inputs[position] = _expanded(editor, choice, editor.tensor(shape, editor.type(choice)))
    editor.keep(operator)


def _tile_for_broadcast(editor: GraphEditor, operator: LiteOp) -> None:
    _expanded(editor, operator.inputs[0], operator.outputs[0])


def _expanded(editor: GraphEditor, source: int, result: int) -> int:
    """Broadcast `source` into `result`."""
    shape, wanted, kind = editor.shape(source), editor.shape(result), editor.type(source)
    shape = [*[1] * (len(wanted) - len(shape)), *shape]
    source = editor.reshape_or_view(source, shape)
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
    axis = editor.integers(axis)[0] % len(given)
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


_REWRITES: Mapping[int, Callable[[GraphEditor, LiteOp], None]] = {
    **dict.fromkeys([Operator.SUB, *_MIRRORED], _integers_second),
    Operator.FULLY_CONNECTED: _keep_leading_dims,
    Operator.BATCH_MATMUL: _constant_second,
    Operator.GATHER: _gather_by_vector,
    Operator.EMBEDDING_LOOKUP: _look_up_computed_ids,
    Operator.SELECT_V2: _expand_choices,
    Operator.BROADCAST_TO: _tile_for_broadcast,
    Operator.CUMSUM: _scan_by_doubling,
}
