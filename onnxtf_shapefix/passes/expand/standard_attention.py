"""ONNX's own Attention and RotaryEmbedding, of opsets 23 to 25.

The soft cap comes before the mask, and a query that may see no key gives zeros, as onnx 1.24 defines it.
"""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from .expansion import Expansion, Size, Tensor, expands
from .heads import Heads, capped, hiding, join_heads, rotated, sees_any, split_heads, within_table


@expands("Attention", domain="")
def attention(
    e: Expansion,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    nonpad_kv_seqlen: Tensor | None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,  # float32 is as good as any of them, within their own rounding
) -> list[Tensor]:
    e.require((past_key is None) == (past_value is None), "it has only half of a cache")
    e.require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode is not 0, 1, 2 or 3")
    q, count, depth = _by_heads(e, query, q_num_heads)
    k, groups, _ = _by_heads(e, key, kv_num_heads)
    v, _, value_depth = _by_heads(e, value, kv_num_heads)
    if past_key is not None:
        k, v = (e.op("Concat", e.wide(past), new, axis=2) for past, new in ((past_key, k), (past_value, v)))
    window = left_window_size, 0 if is_causal else right_window_size
    visible, added = visible_keys(e, query, key, attn_mask, past_key, nonpad_kv_seqlen, window)

    heads = Heads(e, count, groups, e.length(query, -2))
    if scale is None and not isinstance(depth, int):
        q, scale = e.op("Div", q, e.op("Sqrt", e.cast(depth, np.float32))), 1.0
    raw = heads.scores(q, k, depth**-0.5 if scale is None else scale)
    shown = masked = limited = capped(e, raw, softcap)
    if visible is not None:
        masked = e.op("Add", limited, hiding(e, visible) if added is None else _bias(e, visible, added))
        shown = e.op("Where", visible, masked, -math.inf)
    weights = e.op("Softmax", masked, axis=-1)
    mixed = heads.mix(weights, v)
    if attn_mask is not None or nonpad_kv_seqlen is not None or left_window_size >= 0:
        weights, mixed = (e.op("Mul", x, sees_any(e, visible)) for x in (weights, mixed))
    output = mixed if e.rank(query) == 4 else join_heads(e, mixed, e.times(count, value_depth))
    scores = [raw, limited, shown, weights][qk_matmul_output_mode]
    return [e.like(output, query), e.like(k, key), e.like(v, value), e.like(scores, query)]


def visible_keys(
    e: Expansion,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    lengths: Tensor | None,
    window: tuple[int, int],
) -> tuple[Tensor | None, Tensor | None]:
    """Which keys each query sees, unless it is all, and the mask, if it is one that is added.

    The window is how far a query sees back and ahead; -1 is no limit.
    """
    length, total, first = e.length(query, -2), e.length(key, -2), e.tensor(0)
    if past_key is not None:
        first = e.length(past_key, 2)
        total = e.op("Add", first, total)
    rules, places, added = [], e.count(total), None
    if lengths is not None:
        ends = e.op("Reshape", lengths, [-1, 1, 1, 1])
        rules, first = [e.op("Less", places, ends)], e.op("Sub", ends, length)
    ahead = e.op("Sub", places, e.op("Add", e.op("Unsqueeze", e.count(length), [1]), first))
    if window[0] >= 0:
        rules.append(e.op("GreaterOrEqual", ahead, -window[0]))
    if window[1] >= 0:
        rules.append(e.op("LessOrEqual", ahead, window[1]))
    if mask is not None and e.dtype(mask) == np.bool_:
        rules.append(_whole(e, mask, total))
    elif mask is not None:
        added = _whole(e, mask, total)
        rules.append(e.op("Not", e.op("IsInf", added, detect_positive=0)))
    return reduce(lambda a, b: e.op("And", a, b), rules) if rules else None, added


def _by_heads(e: Expansion, x: Tensor, count: int) -> tuple[Tensor, Size, Size]:
    """The input as [batch, heads, length, depth], with its heads and its depth."""
    if e.rank(x) == 4:
        return e.wide(x), e.dim(x, 1), e.dim(x, 3)
    e.require(e.rank(x) == 3 and count > 0, "an input of three axes needs a number of heads")
    depth = e.over(e.dim(x, 2), count)
    return split_heads(e, e.wide(x), count, depth), count, depth


def _whole(e: Expansion, mask: Tensor, total: Tensor) -> Tensor:
    """The mask as booleans or float32. From opset 24 it may be too short, and hides the keys that it leaves out."""
    is_boolean = e.dtype(mask) == np.bool_
    values = mask if is_boolean else e.cast(mask, np.float32)
    if e.analysis.model.opset < 24 or not e.rank(mask):
        return values
    missing = e.op("Sub", total, e.size(mask, -1))
    return e.op("Pad", values, e.vector(0, missing), np.bool_(False) if is_boolean else -math.inf, [-1])


def _bias(e: Expansion, visible: Tensor, mask: Tensor) -> Tensor:
    """The mask may hold the lowest float itself, and a hidden key must stay below that. No row may be all infinite."""
    return e.op("Where", visible, mask, e.op("Where", e.op("Greater", sees_any(e, visible), 0.0), -math.inf, 0.0))


@expands("RotaryEmbedding", domain="")
def rotary_embedding(
    e: Expansion,
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    in_heads = e.rank(x) == 4
    e.require(in_heads or num_heads > 0, "an input of three axes needs a number of heads")
    depth = e.width(x) // (1 if in_heads else num_heads)
    half = (rotary_embedding_dim or depth) // 2
    positions = position_ids and within_table(e, position_ids, e.length(x, -2), cos_cache)

    def angles(table: Tensor) -> Tensor:
        rows = e.wide(table) if positions is None else e.rows(table, positions)
        rows = rows if e.shape(table)[-1] == half else e.cut(rows, 2, 0, half)
        return e.op("Unsqueeze", rows, [1 if in_heads else 2])

    by_heads = e.wide(x) if in_heads else e.op("Reshape", e.wide(x), [0, 0, num_heads, depth])
    turned = rotated(e, by_heads, angles(cos_cache), angles(sin_cache), half, depth, interleaved)
    return e.like(turned if in_heads else e.op("Reshape", turned, [0, 0, e.width(x)]), x)
