"""ONNX's own Attention, of opsets 23 to 25.

The soft cap comes before the mask, and a query that may see no key gives zeros, as onnx 1.24 defines it.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

import numpy as np

from ...ir.builder import Size, Value
from .expansion import Expansion, expands
from .heads import Heads, additive_mask, join_heads, sees_any, soft_cap, split_heads


@expands("Attention", domain="")
def attention(
    e: Expansion,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    nonpad_kv_seqlen: Value | None,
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
) -> list[Value]:
    e.require((past_key is None) == (past_value is None), "it has only half of a cache")
    e.require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode is not 0, 1, 2 or 3")
    q, count, depth = _by_heads(e, query, q_num_heads)
    k, groups, _ = _by_heads(e, key, kv_num_heads)
    v, _, value_depth = _by_heads(e, value, kv_num_heads)
    if past_key and past_value:
        k, v = (e.call("Concat", e.float32(past), new, axis=2) for past, new in ((past_key, k), (past_value, v)))
    window = left_window_size, 0 if is_causal else right_window_size
    visible, added = _visible_keys(e, query, key, attn_mask, past_key, nonpad_kv_seqlen, window)

    heads = Heads(e, count, groups, e.length(query, -2))
    if scale is not None:
        raw = heads.scores(q, k, scale)
    elif isinstance(depth, int):
        raw = heads.scores(q, k, depth**-0.5)
    else:
        raw = heads.scores(q / e.call("Sqrt", e.cast(depth, np.float32)), k, 1.0)
    shown = masked = limited = soft_cap(e, raw, softcap)
    if visible is not None:
        masked = limited + (additive_mask(e, visible) if added is None else _bias(e, visible, added))
        shown = e.where(visible, masked, -math.inf)
    weights = e.call("Softmax", masked, axis=-1)
    mixed = heads.matmul(weights, v)
    if visible and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        weights, mixed = (x * sees_any(e, visible) for x in (weights, mixed))
    output = mixed if e.rank(query) == 4 else join_heads(e, mixed, count * value_depth)
    scores = [raw, limited, shown, weights][qk_matmul_output_mode]
    return [e.cast(output, query.dtype), e.cast(k, key.dtype), e.cast(v, value.dtype), e.cast(scores, query.dtype)]


def _visible_keys(
    e: Expansion,
    query: Value,
    key: Value,
    mask: Value | None,
    past_key: Value | None,
    lengths: Value | None,
    window: tuple[int, int],
) -> tuple[Value | None, Value | None]:
    """Return which keys each query sees (None for all), and the mask if it is additive.

    The window is how far a query sees back and ahead; -1 is no limit.
    """
    length, total = e.length(query, -2), e.length(key, -2)
    first = e.value(0)
    if past_key is not None:
        first = e.length(past_key, 2)
        total = first + total
    places = e.positions(total)
    rules = []
    added = None
    if lengths is not None:
        ends = e.call("Reshape", lengths, [-1, 1, 1, 1])
        rules.append(places < ends)
        first = ends - length
    ahead = places - (e.positions(length, trailing=1) + first)
    if window[0] >= 0:
        rules.append(ahead >= -window[0])
    if window[1] >= 0:
        rules.append(ahead <= window[1])
    if mask is not None and mask.dtype == np.bool_:
        rules.append(_pad_mask(e, mask, total, lengths))
    elif mask is not None:
        added = _pad_mask(e, mask, total, lengths)
        rules.append(~e.call("IsInf", added, detect_positive=0))
    return reduce(operator.and_, rules) if rules else None, added


def _by_heads(e: Expansion, x: Value, count: int) -> tuple[Value, Size, Size]:
    """Return the input as [batch, heads, length, depth], with its heads and its depth."""
    if e.rank(x) == 4:
        return e.float32(x), e.dim(x, 1), e.dim(x, 3)
    e.require(e.rank(x) == 3 and count > 0, "an input of three axes needs a number of heads")
    depth = e.dim(x, 2) // count
    return split_heads(e, e.float32(x), count, depth), count, depth


def _pad_mask(e: Expansion, mask: Value, total: Value, lengths: Value | None) -> Value:
    """Return the mask as booleans or float32. From opset 24 it may be short, and hides the keys that it leaves out.

    onnxruntime takes a short one only with the keys' lengths. Without them, a dynamic mask must cover every key.
    """
    is_boolean = mask.dtype == np.bool_
    values = mask if is_boolean else e.cast(mask, np.float32)
    if e.model.opset < 24 or not e.rank(mask):
        return values
    if lengths is None and not isinstance(e.shape(mask)[-1], int):
        return e.reshape(values, [*(e.dim(mask, axis) for axis in range(e.rank(mask) - 1)), total])
    missing = total - e.size(mask, -1)
    return e.call("Pad", values, e.vector([0, missing]), np.bool_(False) if is_boolean else -math.inf, [-1])


def _bias(e: Expansion, visible: Value, mask: Value) -> Value:
    """Hide keys by -inf, as the mask may hold the lowest float itself. A row with no visible key stays finite."""
    return e.where(visible, mask, e.where(sees_any(e, visible) > 0, -math.inf, 0.0))
