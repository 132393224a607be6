"""onnxruntime's Attention, QAttention, MultiHeadAttention and RotaryEmbedding.

before   Attention(x, weights, bias, lengths)
after    MatMul -> Add -> heads -> Softmax(q k' * scale + mask) v -> joined heads
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .expansion import Expansion, RefusedError, Tensor, expands, refuse_any
from .heads import LOWEST, Heads, hiding, join_heads, rotated, split_heads, within_table
from .quantised import integer_product

_FILTER = -10000.0


@expands("Attention")
def attention(
    e: Expansion,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    past_sequence_length: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Tensor | None]:
    refuse_any(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    projected = e.add(e.op("MatMul", x, weights), bias)
    projected = projected if e.dtype(x) == np.float32 else e.cast(projected, np.float32)
    widths = qkv_hidden_sizes or [e.width(weights) // 3] * 3
    masking = Masking(mask_index, attention_bias, unidirectional, mask_filter_value)
    return _self_attention(e, x, projected, widths, num_heads, scale, past, masking, x)


@expands("QAttention")
def quantised_attention(
    e: Expansion,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None,
    input_zero_point: Tensor | None,
    weight_zero_point: Tensor | None,
    past: Tensor | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> list[Tensor | None]:
    refuse_any(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    scales = e.wide(input_scale), e.wide(weight_scale)
    projected = integer_product(e, x, weight, *scales, input_zero_point, weight_zero_point, e.wide(bias))
    masking = Masking(mask_index, None, unidirectional, mask_filter_value)
    return _self_attention(e, x, projected, [e.width(weight) // 3] * 3, num_heads, scale, past, masking, bias)


@expands("MultiHeadAttention")
def multi_head_attention(
    e: Expansion,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    bias: Tensor | None,
    key_padding_mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_sequence_length: Tensor | None,
    cache_indirection: Tensor | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> list[Tensor]:
    refuse_any(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise RefusedError("with packed keys and values")  # a form for GPUs, which onnxruntime cannot run here
    e.require((past_key is None) == (past_value is None), "it has only half of a cache")
    widths = [e.width(x) * (num_heads if e.rank(x) == 4 else 1) for x in (query, key, value)]
    e.require(num_heads > 0 and not any(width % num_heads for width in widths), "its heads do not fit its inputs")
    shifts = [None] * 3 if bias is None else e.pieces(e.wide(bias), 0, widths)
    # A key or a value that comes in heads is an encoder's, from an earlier step: it has its bias already.
    q, k, v = (
        e.wide(x) if e.rank(x) == 4 else split_heads(e, e.add(e.wide(x), shift), num_heads, width // num_heads)
        for x, shift, width in zip((query, key, value), shifts, widths, strict=True)
    )
    held, length = e.tensor(0), e.length(query, 1)
    total = e.length(key, e.rank(key) - 2)
    if past_key is not None:
        for past, width in ((past_key, widths[1]), (past_value, widths[2])):
            e.pin(past, {1: num_heads, 3: width // num_heads})
        k, v = (e.op("Concat", e.wide(past), new, axis=2) for past, new in ((past_key, k), (past_value, v)))
        held = e.length(past_key, 2)
        total = e.op("Add", held, total)
    heads = Heads(e, num_heads, num_heads, length)
    scores = heads.scores(q, k, scale or (widths[0] // num_heads) ** -0.5)
    masking = Masking(key_padding_mask, attention_bias, unidirectional, mask_filter_value)
    scores = masking.apply(e, scores, query, held, total)
    output = join_heads(e, heads.mix(e.op("Softmax", scores, axis=-1), v), widths[2])
    return [e.like(result, query) for result in (output, k, v, scores)]


@expands("RotaryEmbedding")
def rotary_embedding(
    e: Expansion,
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse_any(scale=scale != 1)
    half, in_heads = e.width(cos_cache), e.rank(x) == 4
    if rotary_embedding_dim not in (0, 2 * half):
        raise RefusedError("with tables that are wider than rotary_embedding_dim")
    e.require(in_heads or num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    depth = e.width(x) if in_heads else e.width(x) // num_heads if rotary_embedding_dim else 2 * half
    positions = e.cast(position_ids, np.int64)
    if e.rank(position_ids) < 2:  # where the first token is
        positions = e.op("Add", e.op("Reshape", positions, [1, 1]), e.count(e.length(x, e.rank(x) - 2)))
    if not is_packed_batching:
        positions = within_table(e, positions, e.length(x, -2), cos_cache)
    positions = e.op("Unsqueeze", positions, [1 if in_heads else 2])
    cos, sin = (e.rows(table, positions) for table in (cos_cache, sin_cache))
    if in_heads:
        return e.like(rotated(e, e.wide(x), cos, sin, half, depth, interleaved), x)
    by_heads = e.op("Reshape", e.wide(x), [0, 0, e.width(x) // depth, depth])
    return e.like(e.op("Reshape", rotated(e, by_heads, cos, sin, half, depth, interleaved), [0, 0, e.width(x)]), x)


@dataclass(frozen=True)
class Masking:
    """The mask, the bias and the causal rule, as these operators' kernels add them to the scores."""

    mask: Tensor | None
    bias: Tensor | None
    is_causal: int
    value: float  # for a key that the mask hides

    def apply(self, e: Expansion, scores: Tensor, query: Tensor, held: Tensor, total: Tensor) -> Tensor:
        added = None if self.mask is None else hiding(e, self._kept(e, self.mask, query, total), self.value)
        if self.is_causal:
            length = e.length(query, 1)
            queries = e.op("Unsqueeze", e.count(length), [1])
            # The last query sees every key, even where there are more keys than queries.
            newest = e.op("Where", e.op("Equal", queries, e.op("Sub", length, 1)), total, e.op("Add", queries, held))
            added = e.op("Where", e.op("LessOrEqual", e.count(total), newest), added or 0.0, LOWEST)
        if self.bias is not None:
            added = e.add(e.wide(self.bias), added)
        return e.add(scores, added)

    @staticmethod
    def _kept(e: Expansion, mask: Tensor, query: Tensor, total: Tensor) -> Tensor:
        """[batch, 1, queries or 1, keys]"""
        if e.rank(mask) in (2, 3):
            kept = e.op("Greater", mask, np.zeros([], e.dtype(mask)))
            if e.shape(mask)[1:] == (1,):  # one value for all keys hides none of them
                kept = e.op("Or", kept, np.bool_(True))
            return e.op("Unsqueeze", kept, [1, 2] if e.rank(mask) == 2 else [1])
        if e.rank(mask) != 1:
            raise RefusedError(f"with a mask of {e.rank(mask)} axes")
        count, batch, places = e.shape(mask)[0], e.shape(query)[0], e.count(total)
        if count == 3 * batch + 2:
            raise RefusedError("with a mask of cumulative lengths")
        bounds = e.cast(mask, np.int64)
        if count == batch:
            return e.op("Less", places, e.op("Unsqueeze", bounds, [1, 2, 3]))
        # Each sequence's end, and then perhaps each one's start.
        size = e.length(query, 0)
        both = e.op("Concat", bounds, e.op("Expand", 0, e.vector(size)), axis=0)
        rows = e.op("Unsqueeze", e.count(size), [1, 2, 3])
        ends, starts = e.op("Gather", both, rows), e.op("Gather", both, e.op("Add", rows, size))
        return e.op("And", e.op("Less", places, ends), e.op("GreaterOrEqual", places, starts))


def _self_attention(
    e: Expansion,
    x: Tensor,
    projected: Tensor,
    widths: Sequence[int],
    count: int,
    scale: float,
    past: Tensor | None,
    masking: Masking,
    typed: Tensor,
) -> list[Tensor | None]:
    """Keys and values share one cache, [2, batch, heads, length, depth]. The results get the type of `typed`."""
    e.require(len(widths) == 3 and count > 0 and not any(w % count for w in widths), "its heads do not fit its weights")
    parts = zip(e.pieces(projected, 2, widths), widths, strict=True)
    q, k, v = (split_heads(e, part, count, width // count) for part, width in parts)
    held, length, present = e.tensor(0), e.length(x, 1), None
    if past is not None or e.wants(1):
        present = e.op("Concat", *(e.op("Unsqueeze", new, [0]) for new in (k, v)), axis=0)
    if past is not None:
        e.pin(past, {0: 2, 2: count, 4: widths[1] // count})
        present, held = e.op("Concat", e.wide(past), present, axis=3), e.length(past, 3)
        k, v = (e.op("Gather", present, index) for index in (0, 1))
    heads = Heads(e, count, count, length)
    scores = heads.scores(q, k, scale or (widths[0] // count) ** -0.5)
    scores = masking.apply(e, scores, x, held, e.op("Add", held, length))
    output = join_heads(e, heads.mix(e.op("Softmax", scores, axis=-1), v), widths[2])
    return [e.like(output, typed), present and e.like(present, typed)]
