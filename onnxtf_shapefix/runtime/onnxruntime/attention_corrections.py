"""What onnxruntime's attention kernels lack or get wrong. Where they can, the same kernels give the right answers."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from ...ir.builder import Builder, Value
from ...ir.model import operand, set_operands
from ...ir.operators import MICROSOFT
from .definitions import floats, leading_dims, rms_norm_in_groups

# Inputs of GroupQueryAttention.
_LAST, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = range(5, 12)
_QUERY_GAIN, _KEY_GAIN = 14, 15
# Inputs of ONNX's Attention.
_MASK, _KEY_COUNTS = 3, 6
_TWO_TOKENS = """
    <ir_version: 8, opset_import: ["" : 14, "com.microsoft" : 1]>
    g (float[1, 2, 48] qkv) => (float[1, 2, 16] y, float[1, 1, 2, 16] key, float[1, 1, 2, 16] value)
    <int32[1] last = {1}, int32 total = {2}> {
        y, key, value = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, local_window_size = 1>
            (qkv, "", "", "", "", last, total)
    }"""


def _take_output(b: Builder, node: gs.Node, index: int) -> tuple[Value, gs.Variable]:
    """Give the node a new tensor at this output. Return it, and the old one, which something else must now produce."""
    old = node.outputs[index]
    node.outputs[index] = new = b.model.variable(f"{b.prefix}/kernel")
    return b.value(new), old


def _token_counts(b: Builder, node: gs.Node) -> tuple[Value, Value, Value]:
    """Return the number of new tokens, and each sequence's length after and before them, as [batch, 1, 1, 1]."""
    new = b.size(node.inputs[0], 1)
    after = b.call("Reshape", b.cast(node.inputs[_LAST], np.int64) + 1, [-1, 1, 1, 1])
    return new, after, b.maximum(after - new, 0)


def _separate_inputs(b: Builder, node: gs.Node) -> None:
    """Split a packed input into the query, the key and the value."""
    if operand(node, 1) is None:
        heads = np.array([node.attrs["num_heads"], node.attrs["kv_num_heads"], node.attrs["kv_num_heads"]])
        widths = b.size(node.inputs[0], 2) // int(heads.sum()) * heads
        set_operands(node, 0, [part.tensor for part in b.results("Split", 3, node.inputs[0], widths, axis=2)])


def has_norms(node: gs.Node) -> bool:
    return any(operand(node, index) for index in (_QUERY_GAIN, _KEY_GAIN))


def normalise_apart(b: Builder, node: gs.Node) -> None:
    """Normalise the query and the key in nodes of their own. Only GPU kernels do it themselves."""
    _separate_inputs(b, node)
    for index, (letter, gain_index) in enumerate([("q", _QUERY_GAIN), ("k", _KEY_GAIN)]):
        x, gain = floats(b, node, index, gain_index)
        if gain is not None:
            epsilon = node.attrs.get(f"{letter}_norm_epsilon", node.attrs.get("qk_norm_epsilon", 1e-6))
            node.inputs[index] = b.op("CastLike", rms_norm_in_groups(b, x, gain, epsilon), node.inputs[index])
            node.inputs[gain_index] = gs.Variable.empty()


def attend_both_ways(b: Builder, node: gs.Node) -> None:
    """Compute causal=0 by definition, on the keys and values that the causal kernel puts in its cache."""
    _separate_inputs(b, node)
    attrs, (new, after, before) = node.attrs, _token_counts(b, node)
    heads = attrs["num_heads"]
    query, cos, sin, bias, sinks = floats(b, node, 0, _COS, _SIN, _BIAS, _SINKS)
    query = _by_heads(b, query, heads)
    if attrs.get("do_rotary"):
        positions = b.call("Reshape", before, [-1, 1]) + b.positions(new)
        if given := operand(node, _POSITIONS):  # in a prompt, only the first of them counts
            is_prompt = b.op("Equal", new, b.reshape(b.cast(node.inputs[_TOTAL], np.int64), []))
            positions = b.where(is_prompt, positions + b.call("Gather", b.op("Reshape", given, [-1]), 0), given)
        table = node.inputs[_COS]
        settings = {"num_heads": heads, "rotary_embedding_dim": 2 * table.shape[1]} if table.shape else {}
        settings["interleaved"] = attrs.get("rotary_interleaved", 0)
        [query] = b.results("RotaryEmbedding", 1, query, positions, cos, sin, domain=MICROSOFT, **settings)
    attrs["causal"] = 1
    while len(node.outputs) < 3:
        node.outputs.append(gs.Variable.empty())
    node.outputs = [tensor if tensor.name else b.model.variable(b.prefix) for tensor in node.outputs]
    _, result = _take_output(b, node, 0)
    b.keep(node)
    key, value = (_for_each_head(b, b.cast(present, np.float32), heads) for present in node.outputs[1:3])
    scores = _capped(b, _scores(b, b.value(query, np.float32), key, attrs.get("scale") or None), attrs)
    scores = b.where(b.positions(b.size(key, 2)) < after, scores if bias is None else scores + bias, -np.inf)
    largest = b.reduce("ReduceMax", scores, [3])
    weights = b.call("Exp", scores - largest)
    total = b.reduce("ReduceSum", weights, [3])
    if sinks is not None or attrs.get("smooth_softmax") == 1:
        total += b.call("Exp", (0.0 if sinks is None else b.unsqueeze(sinks, 1, 2)) - largest)
    output = _like_query(b, b.call("MatMul", weights / total, value), node.inputs[0])
    b.op("CastLike", output, node.inputs[0], out=result)


def unroll_window(b: Builder, node: gs.Node) -> None:
    """Give the kernel a cache of the full length, and cut the window out of what it gives back.

    Older kernels have no sliding_window_cache, and newer ones leave its unused rows unwritten.
    """
    window = node.attrs["local_window_size"]
    node.attrs["sliding_window_cache"] = 0
    new, after, before = _token_counts(b, node)
    capacity = b.maximum(b.size(node.inputs[3], 2), window)

    def first_resident(length: Value) -> Value:
        """The schema's rule: a cache that overflows falls back to one window, and then fills again."""
        resident = b.where(length > capacity, window + (length - capacity - 1) % (capacity - window + 1), length)
        return length - resident

    def rows(cache: Any, wanted: Value, is_real: Value, out: gs.Variable | None = None) -> gs.Tensor:
        """Gather rows of a cache, and zeros where a row is not real."""
        shifted = b.op("Pad", cache, [0, 0, 1, 0, 0, 0, 0, 0])
        spread = b.call("Shape", cache) * [1, 1, 0, 1] + [0, 0, 1, 0]
        return b.op("GatherElements", shifted, b.op("Expand", b.where(is_real, wanted + 1, 0), spread), axis=2, out=out)

    places = b.positions(b.reshape(b.cast(node.inputs[_TOTAL], np.int64), []) - new, trailing=1)
    first = first_resident(before)
    set_operands(
        node, 3, [rows(past, places - first, (places >= first) & (places < before)) for past in node.inputs[3:5]]
    )
    b.keep(node)
    kept = b.positions(capacity, trailing=1) + first_resident(after)
    for index in range(1, min(len(node.outputs), 3)):
        unrolled, present = _take_output(b, node, index)
        rows(unrolled, kept, kept < before + new, present)


def hide_padding(b: Builder, node: gs.Node) -> None:
    """Tell the kernel that no prompt is padded, and hide the padding by a bias instead.

    Before onnxruntime 1.32, a padded query's softmax takes in scores that were never computed.
    """
    query, last, (new, after, _) = node.inputs[0], node.inputs[_LAST], _token_counts(b, node)
    queries, places = b.positions(new, trailing=1), b.positions(b.reshape(b.cast(node.inputs[_TOTAL], np.int64), []))
    is_real = b.call("Expand", places < after, b.vector([new, 1]))  # [batch, 1, queries, places]
    bias = b.op("CastLike", b.where(is_real, 0.0, -np.inf), query)
    set_operands(node, _BIAS, [b.op("Add", bias, given) if (given := operand(node, _BIAS)) else bias])
    set_operands(node, _LAST, [b.op("Max", last, b.op("CastLike", new - 1, last))])
    b.keep(node)
    if (window := node.attrs.get("local_window_size", -1)) > 0:  # a window that holds only padding gives zeros
        attended, result = _take_output(b, node, 0)
        reaches = queries - window + 1 < b.call("Reshape", after, [-1, 1, 1])
        b.op("Where", reaches, attended, b.op("CastLike", 0.0, query), out=result)


@cache
def window_is_too_wide() -> bool:
    """Whether the second of two tokens sees the first through a window of one, as it does in onnxruntime 1.23."""
    import onnxruntime  # few models need it in the main process

    session = onnxruntime.InferenceSession(onnx.parser.parse_model(_TWO_TOKENS).SerializeToString())
    tokens = np.zeros((1, 2, 48), np.float32)
    tokens[0, 0] = 1
    return bool(session.run(["y"], {"qkv": tokens})[0][0, 1].any())


def narrow_window(b: Builder, node: gs.Node) -> None:
    node.attrs["local_window_size"] -= 1


def departs_from_definition(node: gs.Node) -> bool:
    """Whether the kernel of ONNX's Attention may be wrong here for more than its queries that see no key."""
    mask, is_causal = operand(node, _MASK), node.attrs.get("is_causal")
    if mask and is_causal:  # a query whose keys all have the lowest float sees the later keys too
        return True
    shows_stage = len(node.outputs) > 3 and node.outputs[3].name and node.attrs.get("qk_matmul_output_mode")
    has_window = max(node.attrs.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    return bool(
        ((mask or is_causal) and node.attrs.get("softcap")) or shows_stage or has_window or operand(node, _KEY_COUNTS)
    )


def has_mask(node: gs.Node) -> bool:
    return operand(node, _MASK) is not None


def standard_attention(b: Builder, node: gs.Node) -> None:
    """Compute ONNX's Attention as onnx 1.24 defines it."""
    attrs = node.attrs
    query, key, value, past_key, past_value = floats(b, node, 0, 1, 2, 4, 5)
    query = _by_heads(b, query, attrs.get("q_num_heads", 1))
    key, value = (_by_heads(b, x, attrs.get("kv_num_heads", 1)) for x in (key, value))
    if past_key is not None:
        key, value = b.call("Concat", past_key, key, axis=2), b.call("Concat", past_value, value, axis=2)
    heads = b.size(query, 1)
    raw = _scores(b, query, _for_each_head(b, key, heads), attrs.get("scale"))
    capped, bias = _capped(b, raw, attrs), _standard_bias(b, node)
    weights = b.where(_sees_a_key(b, bias), b.call("Softmax", capped + bias, axis=3), 0.0)
    output = _like_query(b, b.call("MatMul", weights, _for_each_head(b, value, heads)), node.inputs[0])
    shown = [raw, capped, capped + bias, weights][attrs.get("qk_matmul_output_mode", 0)]
    like = [node.inputs[index] for index in (0, 1, 2, 0)]
    b.replace(node, [b.op("CastLike", *pair) for pair in zip([output, key, value, shown], like, strict=True)])


def zero_blind_queries(b: Builder, node: gs.Node) -> None:
    """Keep the kernel's result, but for the queries that see no key."""
    sees = _sees_a_key(b, _standard_bias(b, node))
    b.keep(node)
    attended, result = _take_output(b, node, 0)
    by_heads = _by_heads(b, b.cast(attended, np.float32), node.attrs.get("q_num_heads", 1))
    b.op("CastLike", _like_query(b, b.where(sees, by_heads, 0.0), node.inputs[0]), node.inputs[0], out=result)


def _standard_bias(b: Builder, node: gs.Node) -> Value:
    """Return what ONNX's Attention adds to its scores: -inf for a key that is not seen."""
    past, counts, mask = operand(node, 4), operand(node, _KEY_COUNTS), operand(node, _MASK)
    offset = b.value(0) if past is None else b.size(past, 2)
    length, total = b.size(node.inputs[0], -2), b.size(node.inputs[1], -2) + offset
    keys = b.positions(total)
    bias = b.full(b.vector([length, total]), 0, np.float32)
    if mask is not None:
        numbers = b.cast(mask, np.float32)
        is_boolean = b.cast(b.op("CastLike", 0.5, mask), np.float32) > 0.5  # only a boolean makes 1 of it
        numbers = b.where(is_boolean, b.call("Log", numbers), numbers)
        if b.model.opset >= 24:  # a short mask hides the keys that it leaves out
            missing = b.op("Concat", leading_dims(b, mask, 1), b.vector([total - b.size(mask, -1)]), axis=0)
            numbers = b.call("Concat", numbers, b.full(missing, -np.inf, np.float32), axis=-1)
        bias += numbers
    if counts is not None:
        ends = b.unsqueeze(b.value(counts, np.int64), 1, 2, 3)
        bias, offset = b.where(keys >= ends, -np.inf, bias), ends - length
    own = b.positions(length, trailing=1) + offset
    if node.attrs.get("is_causal"):
        bias = b.where(keys > own, -np.inf, bias)
    if (left := node.attrs.get("left_window_size", -1)) >= 0:
        bias = b.where(keys < own - left, -np.inf, bias)
    if (right := node.attrs.get("right_window_size", -1)) >= 0:
        bias = b.where(keys > own + right, -np.inf, bias)
    return bias


def _sees_a_key(b: Builder, bias: Value) -> Value:
    return b.reduce("ReduceSum", b.cast(~(bias <= -np.inf), np.float32), [-1]) > 0


def _by_heads(b: Builder, x: Value, packed_heads: int) -> Value:
    """Return [batch, heads, length, depth], whether `x` is that already or is [batch, length, heads * depth]."""
    is_packed = b.call("Size", b.op("Shape", x)) < 4
    outer, inner = b.where(is_packed, 1, b.size(x, 1)), b.where(is_packed, packed_heads, 1)
    batch, length, depth = b.size(x, 0), b.size(x, -2), b.size(x, -1) // inner
    moved = b.transpose(b.reshape(x, [batch, outer, length, inner, depth]), [0, 1, 3, 2, 4])
    return b.reshape(moved, [batch, outer * inner, length, depth])


def _like_query(b: Builder, x: Value, query: gs.Tensor) -> Value:
    """Undo `_by_heads`, to the layout of the query."""
    batch, heads, length, depth = (b.size(x, axis) for axis in range(4))
    inner = b.where(b.call("Size", b.op("Shape", query)) < 4, heads, 1)
    moved = b.transpose(b.reshape(x, [batch, heads // inner, inner, length, depth]), [0, 1, 3, 2, 4])
    sizes = b.op("Concat", leading_dims(b, query, 1), b.vector([inner * depth]), axis=0)
    return b.call("Reshape", moved, sizes, allowzero=1)


def _for_each_head(b: Builder, x: Value, heads: Any) -> Value:
    """Repeat each head of keys or values for the query heads that share it."""
    return b.call("Gather", x, b.positions(heads) * b.size(x, 1) // heads, axis=1)


def _scores(b: Builder, query: Value, key: Value, scale: float | None) -> Value:
    products = b.call("MatMul", query, b.transpose(key, [0, 1, 3, 2]))
    return products / b.call("Sqrt", b.cast(b.size(query, 3), np.float32)) if scale is None else products * scale


def _capped(b: Builder, scores: Value, attrs: dict[str, Any]) -> Value:
    cap = attrs.get("softcap", 0.0)
    return cap * b.call("Tanh", scores / cap) if cap > 0 else scores
