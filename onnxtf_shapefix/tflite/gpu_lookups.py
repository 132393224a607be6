"""Look up narrow tables in forms that LiteRT's GPU accelerator takes. It aborts on one and refuses the other.

    before   EMBEDDING_LOOKUP(ids, table with a scale for each block)
    after    EMBEDDING_LOOKUP(ids, the same bytes with a scale of 1) * GATHER(scales, ids)

    before   GATHER(DEQUANTIZE(float16 table), ids)
    after    CAST(GATHER(float16 table, ids))

The bytes stay shared with the matmul that gives the logits.
"""

from __future__ import annotations

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor, editors
from .flatbuffer import LiteModel, SharedQuantization
from .graph import LiteOp, Operator, Tensor, Type, record


def scale_blocks_after_lookups(lite: LiteModel) -> None:
    unit_scales: dict[int, SharedQuantization] = {}  # by the number of rows
    for editor in editors(lite):
        for operator in editor.take_operators():
            if operator.kind == Operator.EMBEDDING_LOOKUP and _has_blocks(editor.graph.tensors[operator.inputs[1]]):
                rows = editor.shape(operator.inputs[1])[0]
                ones = record(SharedQuantization, scale=np.ones(rows, np.float32), zeroPoint=np.zeros(rows, np.int64))
                _look_up(editor, operator, unit_scales.setdefault(rows, ones))
            else:
                editor.keep(operator)


def widen_after_gathers(lite: LiteModel) -> None:
    for editor in editors(lite):
        producers = editor.graph.producers()
        for operator in editor.take_operators():
            editor.keep(operator)
            widening = producers.get(operator.inputs[0]) if operator.kind == Operator.GATHER else None
            if widening and widening.kind == Operator.DEQUANTIZE and editor.type(widening.inputs[0]) == Type.FLOAT16:
                [result], operator.inputs[0] = operator.outputs, widening.inputs[0]
                operator.outputs = [editor.tensor(editor.shape(result), Type.FLOAT16)]
                editor.op(Operator.CAST, operator.outputs, result)


def restore_block_lookups(lite: LiteModel) -> None:
    """Undo both rewrites, so that each narrow tensor says again what its values are, and may be given another type."""
    for editor in editors(lite):
        graph = editor.graph
        in_blocks = {tensor.buffer: index for index, tensor in enumerate(graph.tensors) if _has_blocks(tensor)}
        consumers = graph.consumers()
        for lookup in [operator for operator in graph.operators if operator.kind == Operator.EMBEDDING_LOOKUP]:
            table = graph.tensors[lookup.inputs[1]]
            if table.buffer in in_blocks and not _has_blocks(table):
                [into_blocks] = consumers[lookup.outputs[0]]
                [scaling] = consumers[into_blocks.outputs[0]]
                lookup.inputs[1] = in_blocks[table.buffer]
                into_blocks.outputs, scaling.outputs = scaling.outputs, []
                table.type, table.buffer, table.quantization = Type.FLOAT32, 0, None
                editor.drop_unused_operators()
        for operator in editor.take_operators():
            if operator.kind == Operator.GATHER and editor.type(narrow := operator.inputs[0]) == Type.FLOAT16:
                wide = editor.tensor(editor.shape(narrow))
                operator.inputs[0] = editor.op(Operator.DEQUANTIZE, [narrow], wide, version=3)
                graph.tensors[operator.outputs[0]].type = Type.FLOAT32
            editor.keep(operator)


def _has_blocks(tensor: Tensor) -> bool:
    return tensor.type == Type.INT4 and tensor.quantization.details is not None


def _look_up(editor: GraphEditor, operator: LiteOp, unit_scales: SharedQuantization) -> None:
    (ids, index), [result] = operator.inputs, operator.outputs
    table = editor.graph.tensors[index]
    blocks, (count, columns) = table.quantization.details, editor.shape(result)
    operator.inputs[1] = editor.tensor(table.dims, Type.INT4, table.buffer)
    editor.graph.tensors[operator.inputs[1]].quantization = unit_scales
    operator.outputs = [editor.like(result)]
    editor.keep(operator)
    per_row = columns // blocks.blockSize
    scales = editor.tensor([count, per_row], Type.FLOAT16)
    editor.op(Operator.GATHER, [blocks.scales, ids], scales, schema.GatherOptionsT())
    scales = editor.reshape(editor.op(Operator.CAST, [scales], editor.tensor([count, per_row])), [count, per_row, 1])
    values = editor.reshape(operator.outputs[0], [count, per_row, blocks.blockSize])
    editor.op(
        Operator.RESHAPE, [editor.elementwise(Operator.MUL, values, scales), editor.constant([count, columns])], result
    )
