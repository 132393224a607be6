"""Rotary position embeddings: onnxruntime's operators, and ONNX's own.

Each number becomes itself * cos + its partner * sin. The sign is in the table of sines, which all layers share.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.builder import Value
from .expansion import Expansion, RefusedError, expands, refuse_any


def rotate(e: Expansion, x: Value, cos: Value, sin: Value, half: int, depth: int, interleaved: int) -> Value:
    """Rotate the first `half` pairs of each head. `x` has four axes, and the angles broadcast against them."""
    rotating = x if 2 * half == depth else e.slice(x, 3, 0, 2 * half)
    cos = e.call("Concat", cos, cos, axis=3)
    sin = e.call("Concat", -sin, sin, axis=3)
    if interleaved:
        columns = np.arange(2 * half)
        cos, sin = (e.call("Gather", table, columns // 2 + columns % 2 * half, axis=3) for table in (cos, sin))
        partners = e.call("Gather", rotating, columns ^ 1, axis=3)
    else:
        partners = e.call("Concat", *e.split(rotating, 3, [half, half])[::-1], axis=3)
    rotated = rotating * cos + partners * sin
    return rotated if 2 * half == depth else e.call("Concat", rotated, e.slice(x, 3, 2 * half, depth), axis=3)


def _rotate_input(e: Expansion, x: Value, cos: Value, sin: Value, half: int, depth: int, interleaved: int) -> Value:
    """Rotate [batch, heads, length, depth] or [batch, length, heads * depth] by angles of [batch, length, half]."""
    in_heads = e.rank(x) == 4
    cos, sin = (e.unsqueeze(table, 1 if in_heads else 2) for table in (cos, sin))
    if in_heads:
        return e.cast(rotate(e, e.float32(x), cos, sin, half, depth, interleaved), x.dtype)
    by_heads = e.call("Reshape", e.float32(x), [0, 0, e.static_dim(x) // depth, depth])
    rotated = rotate(e, by_heads, cos, sin, half, depth, interleaved)
    return e.cast(e.call("Reshape", rotated, [0, 0, e.static_dim(x)]), x.dtype)


def _check_length(e: Expansion, positions: Value, x: Value, table: Value) -> Value:
    """Return the positions, through a Gather that fails if `x` is longer than the table, as onnxruntime does."""
    zeros = e.call("Expand", 0, e.vector([e.dim(table, 0)]))
    return positions + e.call("Gather", zeros, e.positions(e.length(x, -2)))


def _head_size(e: Expansion, x: Value, half: int, num_heads: int, rotary_embedding_dim: int) -> int:
    """Find the size of a head as onnxruntime's own operators do. `half` is the width of their tables."""
    if rotary_embedding_dim not in (0, 2 * half):
        raise RefusedError("with tables that are wider than rotary_embedding_dim")
    if e.rank(x) == 4:
        return e.static_dim(x)
    e.require(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    return e.static_dim(x) // num_heads if rotary_embedding_dim else 2 * half


@expands("RotaryEmbedding")
def rotary_embedding(
    e: Expansion,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse_any(scale=scale != 1)
    half = e.static_dim(cos_cache)
    depth = _head_size(e, x, half, num_heads, rotary_embedding_dim)
    positions = e.cast(position_ids, np.int64)
    if e.rank(position_ids) < 2:  # the position of the first token
        positions = e.call("Reshape", positions, [1, 1]) + e.positions(e.length(x, -2))
    if not is_packed_batching:
        positions = _check_length(e, positions, x, cos_cache)
    return _rotate_input(e, x, e.rows(cos_cache, positions), e.rows(sin_cache, positions), half, depth, interleaved)


@expands("MRotaryEmbedding")
def multimodal_rotary_embedding(
    e: Expansion,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Rotate each pair by one of three positions: the token's time, its row or its column."""
    e.require(e.rank(x) == 4 or num_heads > 0, "an input of three axes needs a number of heads")
    depth = e.static_dim(x) // (1 if e.rank(x) == 4 else num_heads)
    half = (rotary_embedding_dim or depth) // 2
    fits = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == half
    e.require(fits and mrope_layout in (0, 1), f"its mrope_section or mrope_layout does not divide {half} pairs")
    pairs = np.arange(half)
    streams = np.repeat([0, 1, 2], mrope_section)
    if mrope_layout == 1:
        streams = np.where(pairs < 3 * np.array(mrope_section)[pairs % 3], pairs % 3, 0)

    def angles(table: Value) -> Value:
        rows = e.slice(e.rows(table, position_ids), 3, 0, half)  # [3, batch, length, half]
        return e.sum(*(e.call("Gather", rows, stream) * (streams == stream) for stream in range(3))) * scale

    return _rotate_input(e, x, angles(cos_cache), angles(sin_cache), half, depth, interleaved)


@expands("RotaryEmbedding", domain="")
def standard_rotary_embedding(
    e: Expansion,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    e.require(e.rank(x) == 4 or num_heads > 0, "an input of three axes needs a number of heads")
    depth = e.static_dim(x) // (1 if e.rank(x) == 4 else num_heads)
    half = (rotary_embedding_dim or depth) // 2
    positions = position_ids and _check_length(e, position_ids, x, cos_cache)

    def angles(table: Value) -> Value:
        rows = e.float32(table) if positions is None else e.rows(table, positions)
        return rows if e.shape(table)[-1] == half else e.slice(rows, 2, 0, half)

    return _rotate_input(e, x, angles(cos_cache), angles(sin_cache), half, depth, interleaved)
