"""Faults of onnxruntime's attention kernels, and how to get the right answers from those same kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from ...ir.model import Builder, Model, all_graphs, operand, set_operands
from ...passes.expand.cache import evicted
from ...passes.expand.driver import expand_with
from ...passes.expand.expansion import Expansion, Tensor
from ...passes.expand.heads import join_heads, sees_any, split_heads
from ...passes.expand.standard_attention import visible_keys
from ...passes.opsets import raise_opset

_LAST, _TOTAL, _BIAS = 5, 6, 10  # inputs of GroupQueryAttention
_TWO_TOKENS = """
    <ir_version: 8, opset_import: ["" : 14, "com.microsoft" : 1]>
    g (float[1, 2, 48] qkv) => (float[1, 2, 16] y, float[1, 1, 2, 16] key, float[1, 1, 2, 16] value)
    <int32[1] last = {1}, int32 total = {2}> {
        y, key, value = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, local_window_size = 1>
            (qkv, "", "", "", "", last, total)
    }"""


def hide_padding(model: Model, nodes: list[gs.Node]) -> None:
    """Before onnxruntime 1.32, a padded query's softmax takes in scores that were never computed.

    The kernel is told that no prompt is padded, and the padding is hidden by a bias instead.
    """
    _surround(model, nodes, _hide_padding)


def unroll_windows(model: Model, nodes: list[gs.Node]) -> None:
    """Older kernels have no sliding_window_cache, and newer ones leave its unused rows unwritten.

    The kernel gets a cache of the full length, and the window is cut out of what it gives back.
    """
    _surround(model, nodes, _unroll_window)


def _surround(model: Model, nodes: list[gs.Node], rewrite: Callable[[Builder, gs.Node], None]) -> None:
    raise_opset(model, 15)
    names = {node.name for node in nodes}
    for graph in all_graphs(model.graph):
        builder = Builder(model, "oracle")
        for node in graph.nodes:
            if node.name in names:
                rewrite(builder, node)
            else:
                builder.nodes.append(node)
        graph.nodes = builder.nodes


def _unroll_window(builder: Builder, node: gs.Node) -> None:
    op, window = builder.op, node.attrs["local_window_size"]
    del node.attrs["sliding_window_cache"]
    total, last = (op("Cast", node.inputs[index], to=onnx.TensorProto.INT64) for index in (_TOTAL, _LAST))
    total, lengths = op("Reshape", total, []), op("Reshape", op("Add", last, 1), [-1, 1, 1, 1])
    fresh, held = (op("Gather", op("Shape", node.inputs[index]), axis) for index, axis in ((0, 1), (3, 2)))
    capacity, start = op("Max", held, window), op("Max", op("Sub", lengths, fresh), 0)

    def places(count: Tensor) -> Tensor:
        return op("Unsqueeze", op("Range", 0, count, 1), [1])

    def rows(cache: Tensor, wanted: Tensor, is_real: Tensor, out: gs.Variable | None = None) -> Tensor:
        """Zeros where a row is not real."""
        shifted = op("Pad", cache, [0, 0, 1, 0, 0, 0, 0, 0])
        spread = op("Mul", op("Shape", cache), [1, 1, 0, 1])
        indices = op("Expand", op("Where", is_real, op("Add", wanted, 1), 0), op("Add", spread, [0, 0, 1, 0]))
        return op("GatherElements", shifted, indices, axis=2, out=out)

    before, first = places(op("Sub", total, fresh)), evicted(op, start, capacity, window)
    is_resident = op("And", op("GreaterOrEqual", before, first), op("Less", before, start))
    set_operands(node, 3, [rows(past, op("Sub", before, first), is_resident) for past in node.inputs[3:5]])
    builder.nodes.append(node)
    after = op("Add", places(capacity), evicted(op, lengths, capacity, window))
    for index in range(1, min(len(node.outputs), 3)):
        present, node.outputs[index] = node.outputs[index], builder.model.variable("oracle/unrolled")
        rows(node.outputs[index], after, op("Less", after, op("Add", start, fresh)), present)


def _hide_padding(builder: Builder, node: gs.Node) -> None:
    op, query, last = builder.op, node.inputs[0], node.inputs[_LAST]
    zero, one = np.int32(0), np.int32(1)
    length = op("CastLike", op("Gather", op("Shape", query), 1), last)
    places = op("Range", zero, op("Reshape", node.inputs[_TOTAL], []), one)
    queries, ends = op("Unsqueeze", op("Range", zero, length, one), [1]), op("Reshape", last, [-1, 1, 1, 1])
    is_real = op("LessOrEqual", op("Add", places, op("Mul", queries, zero)), ends)  # [batch, 1, queries, places]
    bias = op("CastLike", op("Where", is_real, np.float32(0), np.float32(-np.inf)), query)
    set_operands(node, _BIAS, [op("Add", bias, given) if (given := operand(node, _BIAS)) else bias])
    set_operands(node, _LAST, [op("Max", last, op("Sub", length, one))])
    builder.nodes.append(node)
    if (window := node.attrs.get("local_window_size", -1)) > 0:  # a window that holds only padding gives zeros
        result, node.outputs[0] = node.outputs[0], builder.model.variable("oracle/attended")
        reaches = op("Less", op("Sub", queries, np.int32(window)), op("Reshape", last, [-1, 1, 1]))
        op("Where", reaches, node.outputs[0], op("CastLike", np.float32(0), query), out=result)


@cache
def window_is_too_wide() -> bool:
    """Whether the second of two tokens sees the first through a window of one, as it does in onnxruntime 1.23."""
    import onnxruntime  # few models need it in the main process

    session = onnxruntime.InferenceSession(onnx.parser.parse_model(_TWO_TOKENS).SerializeToString())
    tokens = np.zeros((1, 2, 48), np.float32)
    tokens[0, 0] = 1
    return bool(session.run(["y"], {"qkv": tokens})[0][0, 1].any())


def narrow_windows(model: Model, nodes: list[gs.Node]) -> None:
    for node in nodes:
        node.attrs["local_window_size"] -= 1


def has_mask(node: gs.Node) -> bool:
    return operand(node, 3) is not None


def needs_definition(node: gs.Node) -> bool:
    """Whether the kernel may be wrong for more of this standard Attention than its fully masked rows."""
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 26):  # it mixes up grouped heads
        return True
    is_masked = has_mask(node) or node.attrs.get("is_causal")
    shows_stage = len(node.outputs) > 3 and node.outputs[3].name and node.attrs.get("qk_matmul_output_mode")
    return bool((is_masked and node.attrs.get("softcap")) or shows_stage or operand(node, 6))


def zero_blind_queries(model: Model, nodes: list[gs.Node]) -> None:
    names = {node.name for node in nodes}
    expand_with(model, lambda node: _with_zeros if node.name in names else None)


def _with_zeros(
    e: Expansion,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    past_key: Tensor | None,
    past_value: Tensor | None,
    **attrs: Any,
) -> list[Tensor]:
    window = attrs.get("left_window_size", -1), 0 if attrs.get("is_causal") else attrs.get("right_window_size", -1)
    visible, _ = visible_keys(e, query, key, mask, past_key, None, window)
    output, *others = e.results("Attention", len(e.node.outputs), *e.node.inputs, **attrs)
    sees, zero = e.op("Greater", sees_any(e, visible), 0.0), np.zeros([], e.dtype(query))
    if e.rank(query) == 4:
        return [e.op("Where", sees, output, zero), *others]
    by_heads = split_heads(e, output, attrs["q_num_heads"], -1)
    return [join_heads(e, e.op("Where", sees, by_heads, zero), -1), *others]
