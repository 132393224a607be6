"""The oracle's own forms of operators that onnxruntime lacks, rounds or gets wrong.

They share nothing with the converter's expansions, so that a mistake in either shows as a mismatch. Each follows the
schema in the plainest way, whatever that costs in speed, and reads every shape at run time.
`scripts/test_newest_onnxruntime` compares them with the newest kernels.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import TO_THE_END, Builder, Value
from ...ir.model import operand
from ...ir.operators import MICROSOFT


def floats(b: Builder, node: gs.Node, *indices: int) -> list[Any]:
    """Return these inputs of a node in float32, or None for one that is left out."""
    return [None if (tensor := operand(node, index)) is None else b.cast(tensor, np.float32) for index in indices]


def replace_with_floats(b: Builder, node: gs.Node, *results: Value | None) -> None:
    """Replace a node by results in float32, cast to the type of its first input."""
    b.replace(node, [result and b.op("CastLike", result, node.inputs[0]) for result in results])


def unpack(b: Builder, packed: Any, places: Any, bits: int) -> Value:
    """Return, as floats, the numbers at these places of a stream of bits that runs along the last axis."""
    start = b.value(places) * bits
    stream = b.cast(packed, np.int32)
    last = b.size(stream, -1) - 1
    low, high = (b.call("Gather", stream, b.minimum(start // 8 + extra, last), axis=-1) for extra in (0, 1))
    divisors = b.call("Gather", 2 ** np.arange(8, dtype=np.int32), start % 8)
    return b.cast((low + high * 256) // divisors % 2**bits, np.float32)


def leading_dims(b: Builder, x: Any, dropped: int) -> Value:
    return b.slice(b.op("Shape", x), 0, 0, -dropped)


def rms_norm_in_groups(b: Builder, x: Value, gain: Value, epsilon: float) -> Value:
    """Run onnxruntime's RMS norm on each stretch of `x` that is as long as the gain."""
    rows = b.op("Reshape", x, b.vector([-1, b.size(gain, 0)]))
    normalised = b.op("SimplifiedLayerNormalization", rows, gain, axis=-1, epsilon=epsilon)
    return b.value(b.op("Reshape", normalised, b.op("Shape", x), allowzero=1), np.float32)


def gated_rms_norm(b: Builder, node: gs.Node) -> None:
    x, gain, gate = floats(b, node, 0, 1, 2)
    opening = 1 / (1 + b.call("Exp", -gate))
    if node.attrs.get("activation") != "sigmoid":
        opening *= gate
    replace_with_floats(b, node, rms_norm_in_groups(b, x, gain, node.attrs.get("epsilon", 1e-5)) * opening)


def gated_add(b: Builder, node: gs.Node) -> None:
    x, y, gate = node.inputs[:3]
    b.replace(node, b.op("Sum", b.op("Mul", gate, y), x))


def linear_attention_gate(b: Builder, node: gs.Node) -> None:
    a, bias, factor, rate = floats(b, node, 0, 1, 2, 3)
    beta = rate and 1 / (1 + b.call("Exp", -rate))
    replace_with_floats(b, node, factor * b.call("Softplus", bias + a), beta)


def multimodal_rotary_embedding(b: Builder, node: gs.Node) -> None:
    """Run onnxruntime's RotaryEmbedding once for each row of positions, with no angle for the other rows' pairs."""
    attrs, sections = node.attrs, node.attrs["mrope_section"]
    owners = [row for row, count in enumerate(sections) for _ in range(count)]
    if attrs.get("mrope_layout"):
        owners = [0] * len(owners)
        for row in (1, 2):
            for pair in range(row, min(3 * sections[row], len(owners)), 3):
                owners[pair] = row
    x, cos, sin = floats(b, node, 0, 2, 3)
    cos, sin = (b.slice(table, 1, 0, len(owners)) * attrs.get("scale", 1.0) for table in (cos, sin))
    settings = {name: attrs[name] for name in ("interleaved", "num_heads", "rotary_embedding_dim") if name in attrs}
    for row in range(3):
        is_own = np.array(owners) == row
        operands = x, b.op("Gather", node.inputs[1], row), b.where(is_own, cos, 1.0), b.where(is_own, sin, 0.0)
        [x] = b.results("RotaryEmbedding", 1, *operands, domain=MICROSOFT, is_packed_batching=1, **settings)
    replace_with_floats(b, node, x)


def causal_conv(b: Builder, node: gs.Node) -> None:
    """Add up one shifted copy of the input for each tap."""
    x, weight, bias, past = floats(b, node, 0, 1, 2, 3)
    dilation, is_last = node.attrs.get("dilation", 1), node.attrs.get("channels_last", 0)
    shape, channels, taps = b.op("Shape", x), b.size(weight, 0), b.size(weight, 2)
    history = (taps - 1) * dilation

    def by_time(tensor: Value) -> Value:
        if is_last:
            return b.reshape(tensor, [b.size(tensor, 0), b.size(tensor, 1), channels])
        return b.transpose(tensor, [0, 2, 1])

    def as_given(tensor: Value) -> Value:
        if is_last:
            sizes = b.op("Concat", leading_dims(b, tensor, 1), b.slice(shape, 0, 2, TO_THE_END), axis=0)
            return b.call("Reshape", tensor, sizes, allowzero=1)
        return b.transpose(tensor, [0, 2, 1])

    x = by_time(x)
    length = b.size(x, 1)
    past = b.full(b.vector([b.size(x, 0), history, channels]), 0, np.float32) if past is None else by_time(past)
    joined = b.call("Concat", past, x, axis=1)
    windows = b.op("Gather", joined, b.positions(length, trailing=1) + b.positions(taps) * dilation, axis=1)
    y = b.reduce("ReduceSum", b.call("Mul", windows, b.transpose(weight, [1, 2, 0])), [2], keep=False)
    y = y if bias is None else y + bias
    if node.attrs.get("activation", "none") != "none":
        y = y / (1 + b.call("Exp", -y))
    replace_with_floats(b, node, as_given(y), as_given(b.slice(joined, 1, length, TO_THE_END)))


def linear_attention(b: Builder, node: gs.Node) -> None:
    """Run the recurrence one token at a time."""
    query, key, value, past, decay, beta = floats(b, node, *range(6))
    rule, heads = node.attrs.get("update_rule", "gated_delta"), node.attrs["kv_num_heads"]
    readers = max(node.attrs["q_num_heads"], heads)
    batch, depth = b.size(query, 0), b.size(query, 2) // node.attrs["q_num_heads"]
    value_depth = b.size(value, 2) // heads
    scale = node.attrs.get("scale") or 1 / b.call("Sqrt", b.cast(depth, np.float32))

    def step(time: Value, state: Value) -> list[Value]:
        def columns(x: Value, size: Any, count: int) -> Value:
            """This token's vectors as [batch, count, size, 1]. Where there are fewer, each serves adjacent heads."""
            given = b.size(x, 2) // size
            vectors = b.reshape(b.op("Gather", x, time, axis=1), [batch, given, size, 1])
            return b.call("Gather", vectors, b.positions(count) * given // count, axis=1)

        k, written = columns(key, depth, heads), b.transpose(columns(value, value_depth, heads), [0, 1, 3, 2])
        if "gated" in rule:
            state *= b.call("Exp", columns(decay, b.size(decay, 2) // heads, heads))
        if "delta" in rule:
            written = columns(beta, 1, heads) * (written - b.reduce("ReduceSum", k * state, [2]))
        state += k * written
        seen = b.call("Gather", state, np.arange(readers) * heads // readers, axis=1)
        return [state, b.reduce("ReduceSum", columns(query, depth, readers) * seen, [2], keep=False) * scale]

    initial = past or b.full(b.vector([batch, heads, depth, value_depth]), 0, np.float32)
    state, rows = b.loop(b.size(query, 1), [initial], step)
    output = b.reshape(b.transpose(rows, [1, 0, 2, 3]), [batch, b.size(query, 1), readers * value_depth])
    replace_with_floats(b, node, output, state)


def inverse_real_dft(b: Builder, node: gs.Node) -> None:
    """Mirror the half spectrum into a whole one, run the complex inverse, and keep the real part."""
    x, given_axis = node.inputs[0], operand(node, 2)
    if given_axis is None:
        axis = node.attrs.get("axis", 1 if b.model.opset < 20 else -2)
    elif isinstance(given_axis, gs.Constant):
        axis = int(given_axis.values.item())
    else:
        raise NotImplementedError("the oracle has no inverse real DFT along an axis that is computed")
    bins, given_length = b.size(x, axis), operand(node, 1)
    length = 2 * (bins - 1) if given_length is None else b.reshape(b.cast(given_length, np.int64), [])
    places = b.positions(length)
    conjugates = b.op("Mul", x, b.op("CastLike", [1.0, -1.0], x))
    zeros = b.op("CastLike", b.full(b.op("Shape", x), 0, np.float32), x)
    mirrored = b.minimum(places, length - places)
    sources = b.where(mirrored >= bins, 2 * bins, b.where(mirrored < places, mirrored + bins, mirrored))
    whole = b.op("Gather", b.op("Concat", x, conjugates, zeros, axis=axis), sources, axis=axis)
    if b.model.opset < 20:
        signal = b.op("DFT", whole, inverse=1, axis=axis)
    else:
        signal = b.op("DFT", whole, None, axis, inverse=1)
    b.replace(node, b.slice(signal, -1, 0, 1))


def quantised_lstm(b: Builder, node: gs.Node) -> None:
    """Run ONNX's LSTM on the dequantised weights, which are stored as [directions, inputs, gates]."""

    def matrices(index: int, parameters: int) -> Value:
        integers, scale, zero_point = floats(b, node, index, parameters, parameters + 1)
        by_gate = b.transpose(integers, [0, 2, 1])
        scale, zero_point = (b.unsqueeze(b.op("Flatten", part, axis=1), 2) for part in (scale, zero_point))
        return scale * (by_gate - zero_point)

    operands = node.inputs[0], matrices(1, 8), matrices(2, 10), *node.inputs[3:8]
    b.replace(node, b.results("LSTM", 3, *operands, **node.attrs))


def quantised_softmax(b: Builder, node: gs.Node) -> None:
    integers, scale, zero_point, result_scale, result_zero_point = (operand(node, index) for index in range(5))
    x, axis = b.op("DequantizeLinear", integers, scale, zero_point), node.attrs.get("axis", -1)
    if node.attrs.get("opset", 13) < 13:  # it is then taken over all axes from this one on
        weights = b.op("Reshape", b.op("Softmax", b.op("Flatten", x, axis=axis), axis=1), b.op("Shape", x), allowzero=1)
    else:
        weights = b.op("Softmax", x, axis=axis)
    zero = result_zero_point or b.op("CastLike", 0, integers)
    b.replace(node, b.op("QuantizeLinear", weights, result_scale, zero))


def gather_block_quantized(b: Builder, node: gs.Node) -> None:
    """Gather rows of bytes, and unpack those. Packed bytes are always gathered by row, with blocks on the last axis."""
    table, indices, *parameters = node.inputs
    packed, scales, zero_points = (b.op("Gather", tensor, indices) for tensor in (table, *parameters))
    bits = node.attrs.get("bits", 4)
    columns = b.positions(b.size(table, -1) * 8 // bits)
    blocks = columns // node.attrs.get("block_size", 128)
    centred = unpack(b, packed, columns, bits) - unpack(b, zero_points, blocks, bits)
    rows = centred * b.cast(b.op("Gather", scales, blocks, axis=-1), np.float32)
    b.replace(node, b.op("CastLike", rows, scales))
