"""Turn sequences into plain tensors, which is all that LiteRT and TF.js handle well.

SplitToSequence -> SequenceAt(1)                 becomes   Slice
SequenceConstruct -> SequenceInsert -> Concat    becomes   Concat
a Loop that appends to an empty sequence         becomes   a Loop with a scan output
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.model import Builder, all_graphs, operand, producer
from ..results import Change

_END = 2**63 - 1


def unroll_sequences(analysis: Analysis) -> list[Change]:
    changes = []
    for graph in all_graphs(analysis.model.graph):
        nodes = []
        for node in graph.nodes:
            builder = Builder(analysis.model, node.name)
            rewrite = {"SequenceAt": _take, "ConcatFromSequence": _join, "SequenceLength": _count}.get(node.op)
            if rewrite and rewrite(analysis, builder, node):
                changes.append(Change("sequences", node.name, "works on plain tensors"))
                node.inputs.clear()
            nodes += builder.nodes or [node]
        graph.nodes = nodes
    return changes


def _items(analysis: Analysis, sequence: gs.Tensor) -> list[gs.Tensor] | None:
    edits = []
    while node := producer(sequence, "SequenceInsert", "SequenceErase", "Identity"):
        edits += [] if node.op == "Identity" else [node]
        sequence = node.inputs[0]
    if not (start := producer(sequence, "SequenceConstruct", "SequenceEmpty")):
        return None
    items = list(start.inputs)
    for node in reversed(edits):
        inserts = node.op == "SequenceInsert"
        given, last = (operand(node, 2), len(items)) if inserts else (operand(node, 1), -1)
        position = last if given is None else analysis.info(given).constant
        if position is None or not -len(items) <= position < len(items) + inserts:
            return None
        if inserts:
            items.insert(int(position), node.inputs[1])
        else:
            del items[int(position)]
    return items


def _count(analysis: Analysis, builder: Builder, node: gs.Node) -> bool:
    items = _items(analysis, node.inputs[0])
    return items is not None and bool(builder.op("Identity", len(items), out=node.outputs[0]))


def _take(analysis: Analysis, builder: Builder, node: gs.Node) -> bool:
    position, result = analysis.info(node.inputs[1]).constant, node.outputs[0]
    if position is not None and (items := _items(analysis, node.inputs[0])):
        return bool(builder.op("Identity", items[int(position)], out=result))
    if not (split := producer(node.inputs[0], "SplitToSequence")):
        return False
    source, sizes, axis = split.inputs[0], operand(split, 1), split.attrs.get("axis", 0)
    if sizes is None:
        index = builder.op("Unsqueeze", node.inputs[1], [0]) if split.attrs.get("keepdims", 1) else node.inputs[1]
        return bool(builder.op("Gather", source, index, axis=axis, out=result))
    shape = analysis.info(sizes).shape
    if position is None or position < 0 or shape is None:
        return False
    sizes, index = builder.op("Cast", sizes, to=7), int(position)
    if shape:
        length = builder.op("Gather", sizes, [index])
        start = builder.op("ReduceSum", builder.op("Slice", sizes, [0], [index])) if index else builder.tensor([0])
    else:
        length = builder.op("Unsqueeze", sizes, [0])
        start = builder.op("Mul", length, [index])
    return bool(builder.op("Slice", source, start, builder.op("Add", start, length), [axis], out=result))


def _join(analysis: Analysis, builder: Builder, node: gs.Node) -> bool:
    axis, stacking = node.attrs["axis"], node.attrs.get("new_axis", 0)
    if items := _items(analysis, node.inputs[0]):
        parts = [builder.op("Unsqueeze", item, [axis]) for item in items] if stacking else items
        return bool(builder.op("Concat", *parts, axis=axis, out=node.outputs[0]))
    if not (
        stacked := _split_in_rows(analysis, builder, node.inputs[0]) or _appended_in_loop(analysis, node.inputs[0])
    ):
        return False
    stack, rank = stacked
    axis %= rank + stacking
    order = list(range(1, rank + 1))
    order.insert(axis, 0)
    moved = builder.op("Transpose", stack, perm=order, out=node.outputs[0] if stacking else None)
    if not stacking:
        shape = builder.op("Shape", moved)
        merged = builder.op("Mul", builder.op("Gather", shape, [axis]), builder.op("Gather", shape, [axis + 1]))
        parts = [builder.op("Slice", shape, [0], [axis]), merged, builder.op("Slice", shape, [axis + 2], [_END])]
        builder.op("Reshape", moved, builder.op("Concat", *parts, axis=0), allowzero=1, out=node.outputs[0])
    return True


def _split_in_rows(analysis: Analysis, builder: Builder, sequence: gs.Tensor) -> tuple[gs.Tensor, int] | None:
    """If the items are a tensor's single slices along an axis, gives them stacked, and an item's rank."""
    split = producer(sequence, "SplitToSequence")
    if not split or operand(split, 1) or not (shape := analysis.info(split.inputs[0]).shape):
        return None
    rank = len(shape)
    axis = split.attrs.get("axis", 0) % rank
    stack = builder.op("Transpose", split.inputs[0], perm=[axis, *(other for other in range(rank) if other != axis)])
    return (builder.op("Unsqueeze", stack, [axis + 1]), rank) if split.attrs.get("keepdims", 1) else (stack, rank - 1)


def _appended_in_loop(analysis: Analysis, sequence: gs.Tensor) -> tuple[gs.Tensor, int] | None:
    """If a Loop only appends to this sequence, make it stack the items instead. Gives the stack and an item's rank."""
    if not (loop := producer(sequence, "Loop")) or len(sequence.outputs) != 1:
        return None
    index, body = [tensor.name for tensor in loop.outputs].index(sequence.name), loop.attrs["body"]
    insert = producer(body.outputs[index + 1], "SequenceInsert")
    if not insert or operand(insert, 2) or _items(analysis, loop.inputs[index + 2]) != []:
        return None
    carried, item = body.inputs[index + 2], analysis.info(insert.inputs[1])
    if insert.inputs[0] is not carried or len(carried.outputs) != 1 or insert.outputs[0].outputs or item.shape is None:
        return None
    inner = Builder(analysis.model, insert.name)
    row = inner.op("Identity", insert.inputs[1])
    row.dtype = item.dtype
    body.nodes = [*body.nodes, *inner.nodes]
    body.outputs = [*body.outputs[: index + 1], *body.outputs[index + 2 :], row]
    del body.inputs[index + 2], loop.inputs[index + 2], loop.outputs[index]
    loop.outputs.append(analysis.model.variable(f"{loop.name}/stack"))
    return loop.outputs[-1], len(item.shape)
