"""GroupQueryAttention: rotary positions, a cache, and causal attention, in one node.

It sees no mask, only each sequence's length, `seqlens_k + 1`. Its new tokens are the last of those, or, in a prompt,
they start at 0 and the rest is padding.
"""

from __future__ import annotations

import numpy as np

from ...ir.builder import Value
from ...ir.model import producer
from . import cache
from .expansion import Expansion, RefusedError, expands, refuse_any
from .heads import Heads, additive_mask, join_heads, sees_any, soft_cap, split_heads
from .normalisation import SUMMED_MASK, rms_normalise
from .rotary import rotate

_NO_BUFFER = "the cache must hold the past tokens and no more: a preallocated one raises"


@expands("GroupQueryAttention")
def group_query_attention(
    e: Expansion,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None,
    sin_cache: Value | None,
    position_ids: Value | None,
    attention_bias: Value | None,
    head_sink: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    q_norm_weight: Value | None,
    k_norm_weight: Value | None,
    query_seqlens: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value | None]:
    refuse_any(query_seqlens=query_seqlens)
    if sliding_window_cache:
        e.require(local_window_size > 0 and past_key is not None, "sliding_window_cache needs a window and a cache")
        if attention_bias is not None or qk_output:
            raise RefusedError("with sliding_window_cache, and with attention_bias or qk_output")
    refuse_any(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse_any(k_scale=k_scale, v_scale=v_scale)
    e.require(kv_num_heads > 0 and num_heads > 0 and num_heads % kv_num_heads == 0, "its heads do not form groups")
    e.require((past_key is None) == (past_value is None), "it has only half of a cache")
    q, k, v, depth = _by_heads(e, query, key, value, num_heads, kv_num_heads)
    for past in filter(None, (past_key, past_value)):
        e.declare_sizes(past, {1: kv_num_heads, 3: depth})
    if q_norm_weight is not None:
        q = rms_normalise(e, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = rms_normalise(e, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    total = e.call("Reshape", e.cast(total_sequence_length, np.int64), [])
    lengths = e.call("Reshape", e.cast(seqlens_k, np.int64) + 1, [-1, 1, 1])
    mask = _summed_input(e, seqlens_k)
    is_buffer = past_key is not None and not sliding_window_cache and _is_buffer(e, past_key)
    layout = _layout(e, query, past_key, lengths, kv_num_heads, depth, is_buffer)
    positions = layout.start + e.positions(layout.new_length)  # [batch, 1, new tokens]
    places = rows = kept = e.positions(layout.present_length)
    if sliding_window_cache:
        layout, first, kept = cache.sliding_window(e, layout, lengths, local_window_size)
        places = e.unsqueeze(rows + first, 1)
    elif not is_buffer:
        places = _check_length(e, rows, _as_long_as_total(e, total_sequence_length, total, mask))
        if past_key:
            e.notes.append(_NO_BUFFER)
    e.require(not do_rotary or (cos_cache and sin_cache), "it rotates, but has no table of angles")
    if do_rotary and cos_cache and sin_cache:
        at = positions if position_ids is None else _given_positions(e, position_ids, layout.new_length, total)
        cos, sin = (_angles(e, table, at, None if position_ids else total) for table in (cos_cache, sin_cache))
        q, k = (rotate(e, x, cos, sin, e.static_dim(cos_cache), depth, rotary_interleaved) for x in (q, k))
    attended = presents = [e.cast(k, query.dtype), e.cast(v, query.dtype)]
    if past_key and past_value:
        pairs = list(zip((past_key, past_value), presents, strict=True))
        attended, presents = (
            [cache.updated_rows(e, past, new, layout, wanted) for past, new in pairs] for wanted in (rows, kept)
        )
    k, v = (e.cast(x, np.float32) for x in attended)

    heads = Heads(e, num_heads, kv_num_heads, layout.new_length)
    scores = soft_cap(e, heads.scores(q, k, scale or depth**-0.5), softcap)
    if attention_bias is not None:
        scores += e.float32(attention_bias)
    visible = _visible(e, places, positions, lengths, causal, local_window_size)
    scores += additive_mask(e, visible)
    if head_sink is not None or smooth_softmax == 1:
        weights = _softmax_with_sink(e, scores, head_sink, num_heads, layout)
    else:
        weights = e.call("Softmax", scores, axis=-1)
    mixed = heads.matmul(weights, v)
    if local_window_size >= 0:  # far into the padding, the window holds no token
        weights, mixed = (x * sees_any(e, visible) for x in (weights, mixed))
    output = e.cast(join_heads(e, mixed, num_heads * depth), query.dtype)
    return [output, *presents, e.cast(weights, query.dtype) if qk_output == 2 else None]


def _by_heads(
    e: Expansion, query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> tuple[Value, Value, Value, int]:
    counts = [heads, groups, groups]
    depth, rest = divmod(e.static_dim(query), sum(counts) if key is None else heads)
    e.require(not rest and e.rank(query) == 3 and (key is None) == (value is None), "its heads do not fit its inputs")
    if key is None or value is None:
        q, k, v = e.split(split_heads(e, e.float32(query), sum(counts), depth), 1, counts)
    elif e.shape(key)[1:2] == (0,):
        raise RefusedError("on another layer's cache, with no new keys")
    else:
        q, k, v = (split_heads(e, e.float32(x), n, depth) for x, n in zip((query, key, value), counts, strict=True))
    return q, k, v, depth


def _summed_input(e: Expansion, lengths: Value) -> Value | None:
    """Return the mask whose sum the lengths are, if there is one."""
    tensor = lengths.tensor
    is_summed = False
    while node := producer(tensor, "Cast", "Sub", "Squeeze", "Reshape", "ReduceSum"):
        tensor = node.inputs[0]
        is_summed |= node.op == "ReduceSum"
    if not is_summed:
        return None
    e.notes.append(SUMMED_MASK.format(tensor.name))
    return e.value(tensor)


def _as_long_as_total(e: Expansion, given: Value, total: Value, mask: Value | None) -> Value:
    """Return rows of that length. The mask serves best: no rewrite can compute its shape from other dims."""
    if mask is not None and e.rank(mask) == 2 and [e.shape(mask)[1]] == e.analysis.info(given.tensor).elements():
        return e.cast(mask, np.int64)
    return e.unsqueeze(e.positions(total), 0)


def _layout(
    e: Expansion, query: Value, past: Value | None, lengths: Value, groups: int, depth: int, is_buffer: bool
) -> cache.CacheLayout:
    new_length = e.length(query, 1)
    past_length = e.value(0) if past is None else e.length(past, 2)
    present_length = past_length if is_buffer else past_length + new_length
    start = e.maximum(lengths - new_length, 0)
    return cache.CacheLayout(e.length(query, 0), groups, depth, past_length, new_length, present_length, start)


def _check_length(e: Expansion, places: Value, rows: Value) -> Value:
    """Return the same vector, through a Concat that fails unless the rows are just as long."""
    return e.call("Gather", e.call("Concat", e.unsqueeze(places, 0), rows, axis=0), 0)


def _is_buffer(e: Expansion, past: Value) -> bool:
    """Whether the file declares a cache that is written in place, and does not grow."""
    present = e.node.outputs[:2][-1]
    before, after = (x.shape[2] if x.shape and len(x.shape) == 4 else None for x in (past.tensor, present))
    return before is not None and before == after


def _given_positions(e: Expansion, position_ids: Value, new_length: Value, total: Value) -> Value:
    """Return the positions to rotate by. A prompt, which has no past, counts on from the first that is given."""
    given = e.unsqueeze(e.cast(position_ids, np.int64), 1)
    counted = e.call("Gather", e.call("Reshape", given, [-1]), 0) + e.positions(new_length)
    return e.where(e.call("Equal", new_length, total), counted, given)


def _angles(e: Expansion, table: Value, positions: Value, total: Value | None) -> Value:
    # Taking the rows up to the total first shows the analysis that the table bounds it.
    return e.rows(table, positions) if total is None else e.call("Gather", e.rows(table, e.positions(total)), positions)


def _visible(e: Expansion, places: Value, positions: Value, lengths: Value, causal: int, window: int) -> Value:
    """Return which places each new token sees, as [batch, 1, new tokens, places]."""
    here, last = e.unsqueeze(positions, 3), e.unsqueeze(lengths - 1, 3)
    visible = places <= (e.combine("Min", here, last) if causal else last)
    return visible & (places > here - window) if window >= 0 else visible


def _softmax_with_sink(
    e: Expansion, scores: Value, sinks: Value | None, heads: int, layout: cache.CacheLayout
) -> Value:
    """Take a softmax with one more score in each row, whose weight goes to no value."""
    sink = 0.0 if sinks is None else e.reshape(e.float32(sinks), [heads, 1, 1])
    column = e.call("Expand", sink, e.vector([layout.batch, heads, layout.new_length, 1]))
    return e.slice(e.call("Softmax", e.call("Concat", scores, column, axis=3), axis=-1), 3, 0, -1)
