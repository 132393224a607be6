"""onnxruntime's Attention, QAttention and MultiHeadAttention.

before   Attention(x, weights, bias, lengths)
after    MatMul -> Add -> heads -> Softmax(q k' * scale + mask) v -> joined heads
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.builder import Value
from .expansion import Expansion, RefusedError, expands, refuse_any
from .heads import LOWEST, Heads, additive_mask, join_heads, split_heads
from .quantised import integer_matmul

_MASK_FILTER_VALUE = -10000.0


@expands("Attention")
def attention(
    e: Expansion,
    x: Value,
    weights: Value,
    bias: Value | None,
    mask_index: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    past_sequence_length: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value | None]:
    refuse_any(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    projected = e.cast(e.sum(e.call("MatMul", x, weights), bias), np.float32)
    widths = qkv_hidden_sizes or [e.static_dim(weights) // 3] * 3
    masking = Masking(mask_index, attention_bias, unidirectional, mask_filter_value)
    return _self_attention(e, x, projected, widths, num_heads, scale, past, masking, x.dtype)


@expands("QAttention")
def quantised_attention(
    e: Expansion,
    x: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None,
    input_zero_point: Value | None,
    weight_zero_point: Value | None,
    past: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Value | None]:
    refuse_any(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    scales = e.float32(input_scale), e.float32(weight_scale)
    projected = integer_matmul(e, x, weight, *scales, input_zero_point, weight_zero_point, e.float32(bias))
    masking = Masking(mask_index, None, unidirectional, mask_filter_value)
    return _self_attention(
        e, x, projected, [e.static_dim(weight) // 3] * 3, num_heads, scale, past, masking, bias.dtype
    )


@expands("MultiHeadAttention")
def multi_head_attention(
    e: Expansion,
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    key_padding_mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_sequence_length: Value | None,
    cache_indirection: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
) -> list[Value]:
    refuse_any(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise RefusedError("with packed keys and values")  # a form for GPUs, which onnxruntime cannot run here
    e.require((past_key is None) == (past_value is None), "it has only half of a cache")
    widths = [e.static_dim(x) * (num_heads if e.rank(x) == 4 else 1) for x in (query, key, value)]
    e.require(num_heads > 0 and not any(width % num_heads for width in widths), "its heads do not fit its inputs")
    shifts = [None] * 3 if bias is None else e.split(e.float32(bias), 0, widths)
    # A key or a value that comes in heads is an encoder's, from an earlier step: it has its bias already.
    q, k, v = (
        e.float32(x) if e.rank(x) == 4 else split_heads(e, e.sum(e.float32(x), shift), num_heads, width // num_heads)
        for x, shift, width in zip((query, key, value), shifts, widths, strict=True)
    )
    past_length = e.value(0)
    length = e.length(query, 1)
    total = e.length(key, e.rank(key) - 2)
    if past_key and past_value:
        for past, width in ((past_key, widths[1]), (past_value, widths[2])):
            e.declare_sizes(past, {1: num_heads, 3: width // num_heads})
        k, v = (e.call("Concat", e.float32(past), new, axis=2) for past, new in ((past_key, k), (past_value, v)))
        past_length = e.length(past_key, 2)
        total = past_length + total
    heads = Heads(e, num_heads, num_heads, length)
    scores = heads.scores(q, k, scale or (widths[0] // num_heads) ** -0.5)
    masking = Masking(key_padding_mask, attention_bias, unidirectional, mask_filter_value)
    scores = masking.apply(e, scores, query, past_length, total)
    output = join_heads(e, heads.matmul(e.call("Softmax", scores, axis=-1), v), widths[2])
    return [e.cast(result, query.dtype) for result in (output, k, v, scores)]


@dataclass(frozen=True)
class Masking:
    """The mask, the bias and the causal rule, as these operators' kernels add them to the scores."""

    mask: Value | None
    bias: Value | None
    is_causal: int
    value: float  # for a key that the mask hides

    def apply(self, e: Expansion, scores: Value, query: Value, past_length: Value, total: Value) -> Value:
        added = None if self.mask is None else additive_mask(e, self._kept(e, self.mask, query, total), self.value)
        if self.is_causal:
            length = e.length(query, 1)
            queries = e.positions(length, trailing=1)
            # The last query sees every key, even where there are more keys than queries.
            newest = e.where(e.call("Equal", queries, length - 1), total, queries + past_length)
            added = e.where(e.positions(total) <= newest, added or 0.0, LOWEST)
        if self.bias is not None:
            added = e.sum(e.float32(self.bias), added)
        return e.sum(scores, added)

    @staticmethod
    def _kept(e: Expansion, mask: Value, query: Value, total: Value) -> Value:
        """Return the keys that the mask keeps, as [batch, 1, queries or 1, keys]."""
        if e.rank(mask) in (2, 3):
            kept = mask > 0
            if e.shape(mask)[1:] == (1,):  # one value for all keys hides none of them
                kept = kept | np.bool_(True)
            return e.call("Unsqueeze", kept, [1, 2] if e.rank(mask) == 2 else [1])
        if e.rank(mask) != 1:
            raise RefusedError(f"with a mask of {e.rank(mask)} axes")
        count, batch = e.shape(mask)[0], e.shape(query)[0]
        places = e.positions(total)
        if count == 3 * batch + 2:
            raise RefusedError("with a mask of cumulative lengths")
        bounds = e.cast(mask, np.int64)
        if count == batch:
            return places < e.call("Unsqueeze", bounds, [1, 2, 3])
        # Each sequence's end, and then perhaps each one's start.
        size = e.length(query, 0)
        both = e.call("Concat", bounds, e.call("Expand", 0, e.vector([size])), axis=0)
        rows = e.call("Unsqueeze", e.positions(size), [1, 2, 3])
        ends, starts = e.call("Gather", both, rows), e.call("Gather", both, rows + size)
        return (places < ends) & (places >= starts)


def _self_attention(
    e: Expansion,
    x: Value,
    projected: Value,
    widths: Sequence[int],
    count: int,
    scale: float,
    past: Value | None,
    masking: Masking,
    dtype: np.dtype,
) -> list[Value | None]:
    """Attend from the projected input to itself. Keys and values share a cache, [2, batch, heads, length, depth]."""
    e.require(len(widths) == 3 and count > 0 and not any(w % count for w in widths), "its heads do not fit its weights")
    parts = zip(e.split(projected, 2, widths), widths, strict=True)
    q, k, v = (split_heads(e, part, count, width // count) for part, width in parts)
    past_length = e.value(0)
    length = e.length(x, 1)
    present = None
    if past is not None or e.has_output(1):
        present = e.call("Concat", *(e.unsqueeze(new, 0) for new in (k, v)), axis=0)
    if past is not None:
        e.declare_sizes(past, {0: 2, 2: count, 4: widths[1] // count})
        present = e.call("Concat", e.float32(past), present, axis=3)
        past_length = e.length(past, 3)
        k, v = (e.call("Gather", present, index) for index in (0, 1))
    heads = Heads(e, count, count, length)
    scores = heads.scores(q, k, scale or (widths[0] // count) ** -0.5)
    scores = masking.apply(e, scores, x, past_length, past_length + length)
    output = join_heads(e, heads.matmul(e.call("Softmax", scores, axis=-1), v), widths[2])
    return [e.cast(output, dtype), present and e.cast(present, dtype)]
