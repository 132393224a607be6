"""GroupQueryAttention: rotary positions, a cache, and causal attention, in one node.

It sees no mask, only each sequence's length, `seqlens_k + 1`. Its new tokens are the last of those, or, in a prompt,
they start at 0 and the rest is padding.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.model import producer
from . import cache
from .expansion import Expansion, RefusedError, Tensor, expands, refuse_any
from .heads import Heads, capped, hiding, join_heads, rotated, sees_any, split_heads
from .normalisation import SUMMED_MASK, rms_normalised

_NO_BUFFER = "the cache must hold the past tokens and no more: a preallocated one raises"


@expands("GroupQueryAttention")
def group_query_attention(
    e: Expansion,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None,
    sin_cache: Tensor | None,
    position_ids: Tensor | None,
    attention_bias: Tensor | None,
    head_sink: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    query_seqlens: Tensor | None,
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
) -> list[Tensor | None]:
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
        e.pin(past, {1: kv_num_heads, 3: depth})
    if q_norm_weight is not None:
        q = rms_normalised(e, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = rms_normalised(e, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    total = e.op("Reshape", e.cast(total_sequence_length, np.int64), [])
    lengths = e.op("Reshape", e.op("Add", e.cast(seqlens_k, np.int64), 1), [-1, 1, 1])
    mask = _summed_input(e, seqlens_k)
    is_buffer = past_key is not None and not sliding_window_cache and _is_buffer(e, past_key)
    layout = _layout(e, query, past_key, lengths, kv_num_heads, depth, is_buffer)
    positions = e.op("Add", layout.start, e.count(layout.fresh))  # [batch, 1, fresh]
    places = rows = kept = e.count(layout.length)
    if sliding_window_cache:
        layout, first, kept = cache.sliding(e, layout, lengths, local_window_size)
        places = e.op("Unsqueeze", e.op("Add", rows, first), [1])
    elif not is_buffer:
        places = _tied(e, rows, _as_long_as_total(e, total_sequence_length, total, mask))
        e.notes += [_NO_BUFFER] * (past_key is not None)
    if do_rotary:
        e.require(cos_cache is not None and sin_cache is not None, "it rotates, but has no table of angles")
        at = positions if position_ids is None else _given_positions(e, position_ids, layout.fresh, total)
        cos, sin = (_angles(e, table, at, None if position_ids else total) for table in (cos_cache, sin_cache))
        q, k = (rotated(e, x, cos, sin, e.width(cos_cache), depth, rotary_interleaved) for x in (q, k))
    attended = presents = [e.like(k, query), e.like(v, query)]
    if past_key is not None:
        pairs = list(zip((past_key, past_value), presents, strict=True))
        attended, presents = (
            [cache.updated(e, past, new, layout, wanted, e.dtype(query)) for past, new in pairs]
            for wanted in (rows, kept)
        )
    k, v = attended if e.dtype(query) == np.float32 else (e.cast(x, np.float32) for x in attended)

    heads = Heads(e, num_heads, kv_num_heads, layout.fresh)
    scores = capped(e, heads.scores(q, k, scale or depth**-0.5), softcap)
    if attention_bias is not None:
        scores = e.op("Add", scores, e.wide(attention_bias))
    visible = _visible(e, places, positions, lengths, causal, local_window_size)
    scores = e.op("Add", scores, hiding(e, visible))
    if head_sink is not None or smooth_softmax == 1:
        weights = _softmax_with_sink(e, scores, head_sink, num_heads, layout)
    else:
        weights = e.op("Softmax", scores, axis=-1)
    mixed = heads.mix(weights, v)
    if local_window_size >= 0:  # far into the padding, the window holds no token
        weights, mixed = (e.op("Mul", x, sees_any(e, visible)) for x in (weights, mixed))
    output = e.like(join_heads(e, mixed, num_heads * depth), query)
    return [output, *presents, e.like(weights, query) if qk_output == 2 else None]


def _by_heads(
    e: Expansion, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> tuple[Tensor, Tensor, Tensor, int]:
    counts = [heads, groups, groups]
    depth, rest = divmod(e.width(query), sum(counts) if key is None else heads)
    e.require(not rest and e.rank(query) == 3 and (key is None) == (value is None), "its heads do not fit its inputs")
    if key is None:
        q, k, v = e.pieces(split_heads(e, e.wide(query), sum(counts), depth), 1, counts)
    elif e.shape(key)[1:2] == (0,):
        raise RefusedError("on another layer's cache, with no new keys")
    else:
        q, k, v = (split_heads(e, e.wide(x), n, depth) for x, n in zip((query, key, value), counts, strict=True))
    return q, k, v, depth


def _summed_input(e: Expansion, lengths: Tensor) -> Tensor | None:
    """The mask from which the lengths are counted, if they are."""
    is_summed = False
    while node := producer(lengths, "Cast", "Sub", "Squeeze", "Reshape", "ReduceSum"):
        lengths, is_summed = node.inputs[0], is_summed or node.op == "ReduceSum"
    if is_summed:
        e.notes.append(SUMMED_MASK.format(lengths.name))
    return lengths if is_summed else None


def _as_long_as_total(e: Expansion, given: Tensor, total: Tensor, mask: Tensor | None) -> Tensor:
    """Rows of that length. The mask serves best: no rewrite can compute its shape from other dims."""
    if mask is not None and e.rank(mask) == 2 and [e.shape(mask)[1]] == e.analysis.info(given).elements():
        return e.cast(mask, np.int64)
    return e.op("Unsqueeze", e.count(total), [0])


def _layout(
    e: Expansion, query: Tensor, past: Tensor | None, lengths: Tensor, groups: int, depth: int, is_buffer: bool
) -> cache.Layout:
    fresh, held = e.length(query, 1), e.tensor(0) if past is None else e.length(past, 2)
    length, start = held if is_buffer else e.op("Add", held, fresh), e.op("Max", e.op("Sub", lengths, fresh), 0)
    return cache.Layout(e.length(query, 0), groups, depth, held, fresh, length, start)


def _tied(e: Expansion, places: Tensor, witness: Tensor) -> Tensor:
    """The same vector, through a Concat that fails unless the witness's rows are just as long."""
    return e.op("Gather", e.op("Concat", e.op("Unsqueeze", places, [0]), witness, axis=0), 0)


def _is_buffer(e: Expansion, past: gs.Variable) -> bool:
    """Whether the file declares a cache that is written in place, and does not grow."""
    before, after = (x.shape[2] if x.shape and len(x.shape) == 4 else None for x in (past, e.node.outputs[:2][-1]))
    return before is not None and before == after


def _given_positions(e: Expansion, position_ids: Tensor, fresh: Tensor, total: Tensor) -> Tensor:
    """A prompt, which has no past, counts on from the first of them."""
    given = e.op("Unsqueeze", e.cast(position_ids, np.int64), [1])
    counted = e.op("Add", e.op("Gather", e.op("Reshape", given, [-1]), 0), e.count(fresh))
    return e.op("Where", e.op("Equal", fresh, total), counted, given)


def _angles(e: Expansion, table: Tensor, positions: Tensor, total: Tensor | None) -> Tensor:
    # Taking the rows up to the total first shows the analysis that the table bounds it.
    return e.rows(table, positions) if total is None else e.op("Gather", e.rows(table, e.count(total)), positions)


def _visible(e: Expansion, places: Tensor, positions: Tensor, lengths: Tensor, causal: int, window: int) -> Tensor:
    """[batch, 1, fresh, places]"""
    here, last = e.op("Unsqueeze", positions, [3]), e.op("Unsqueeze", e.op("Sub", lengths, 1), [3])
    visible = e.op("LessOrEqual", places, e.op("Min", here, last) if causal else last)
    return e.op("And", visible, e.op("Greater", places, e.op("Sub", here, window))) if window >= 0 else visible


def _softmax_with_sink(e: Expansion, scores: Tensor, sinks: Tensor | None, heads: int, layout: cache.Layout) -> Tensor:
    """A sink is one more score in each row, whose weight goes to no value."""
    sink = 0.0 if sinks is None else e.reshape(e.wide(sinks), heads, 1, 1)
    column = e.op("Expand", sink, e.vector(layout.batch, heads, layout.fresh, 1))
    return e.cut(e.op("Softmax", e.op("Concat", scores, column, axis=3), axis=-1), 3, 0, -1)
