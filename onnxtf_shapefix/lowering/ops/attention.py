"""Attention and RotaryEmbedding, as opset 23 defines them."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from ...ir.capabilities import Can
from .. import portable, sizes
from ..op import Op, UnsupportedError, lowers
from ..sizes import dims_of

_HEADS_FIRST = (0, 2, 1, 3)


def _by_heads(op: Op, index: int, heads: str) -> tf.Tensor:
    if op.rank(index) == 4:
        return op.input(index)
    batch, length, width = op.dims(index)
    return tf.transpose(
        portable.reshape(op.input(index), [batch, length, op.attr(heads), width // op.attr(heads)]), _HEADS_FIRST
    )


@lowers("Attention")
def attention(op: Op) -> Any:
    if op.has(6):
        raise UnsupportedError("nonpad_kv_seqlen belongs to opset 24")
    target, query = op.target, _by_heads(op, 0, "q_num_heads")
    key, value = _by_heads(op, 1, "kv_num_heads"), _by_heads(op, 2, "kv_num_heads")
    past = op.dims(4)[2] if op.has(4) else 0
    if op.has(4):
        key, value = portable.concat(target, [op.input(4), key], 2), portable.concat(target, [op.input(5), value], 2)
    (batch, heads, queries, depth), (_, groups, total, value_depth) = dims_of(query), dims_of(value)
    scale = op.attr("scale") or tf.math.rsqrt(tf.cast(depth, query.dtype))
    # The heads that share a key are stacked as extra rows, so keys and values are not repeated.
    rows = heads // groups * queries
    product = portable.matmul(target, portable.reshape(query * scale, [batch, groups, rows, depth]), key, True, True)
    stages = [portable.reshape(product, [batch, heads, queries, total])]
    stages.append(_masked(op, stages[0], past))
    cap = op.attr("softcap", 0.0)
    stages.append(tf.tanh(stages[1] / cap) * cap if cap else stages[1])
    stages.append(tf.nn.softmax(stages[2]))
    result = portable.matmul(target, portable.reshape(stages[3], [batch, groups, rows, total]), value, aligned=True)
    result = portable.reshape(result, [batch, heads, queries, value_depth])
    if op.rank() == 3:
        result = portable.reshape(tf.transpose(result, _HEADS_FIRST), [batch, queries, heads * value_depth])
    return [result, key, value, stages[op.attr("qk_matmul_output_mode", 0)]]


def _masked(op: Op, scores: tf.Tensor, past: sizes.Size) -> tf.Tensor:
    _, _, queries, total = dims_of(scores)
    # A finite floor keeps a fully masked row finite, as in onnxruntime.
    floor = -1e9 if not op.target.can(Can.LOWEST_FLOAT_MASKS) else scores.dtype.min
    if op.has(3):
        mask = op.input(3)
        scores = scores + (
            tf.where(mask, tf.zeros([], scores.dtype), floor) if mask.dtype == tf.bool else tf.cast(mask, scores.dtype)
        )
    if op.attr("is_causal"):
        visible = portable.positions(total, 1, 2) <= portable.positions(queries, 0, 2) + past
        scores = tf.where(visible, scores, -math.inf)
    return scores


@lowers("RotaryEmbedding")
def rotary_embedding(op: Op) -> Any:
    x, dims, target = op.input(), op.dims(), op.target
    if len(dims) == 3:
        x = portable.reshape(x, [*dims[:2], op.attr("num_heads"), dims[2] // op.attr("num_heads")])
    width = dims_of(x)[3]
    half = (op.attr("rotary_embedding_dim") or width) // 2

    def angles(index: int) -> tf.Tensor:
        table = op.input(index)
        if op.has(3):
            positions = portable.cast(op.input(3), tf.int32)
            outside = (positions < 0) | (positions >= op.dims(index)[0])
            table = portable.gather(target, table, positions + portable.zero_unless_any(outside), 0)
        return tf.expand_dims(portable.cut(target, table, 2, 0, half), 1 if len(dims) == 4 else 2)

    cos, sin, interleaved = angles(1), angles(2), op.attr("interleaved", 0)
    first, second = (
        portable.cut(target, x, 3, part * (1 if interleaved else half), half, 1 + interleaved) for part in (0, 1)
    )
    result = portable.concat(target, [cos * first - sin * second, sin * first + cos * second], 3)
    if interleaved:
        columns = tf.range(2 * half)
        result = portable.gather(target, result, columns // 2 + columns % 2 * half, 3)
    if op.attr("rotary_embedding_dim"):
        result = portable.concat(target, [result, portable.cut(target, x, 3, 2 * half, width - 2 * half)], 3)
    return portable.reshape(result, dims)
