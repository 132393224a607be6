"""Layer normalisations, alone and fused with the sum before them.

before   SkipLayerNormalization(x, skip, gain, shift, bias)
after    Add(x, skip, bias) -> LayerNormalization(gain, shift)
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .expansion import Expansion, RefusedError, Tensor, expands

_EPSILON = 1e-12
SUMMED_MASK = "the model reads only the sum of {}: pad on the right, never on the left"


def root_mean_square(e: Expansion, x: Tensor, epsilon: float, axes: list[int] | None = None) -> Tensor:
    return e.op("Sqrt", e.op("Add", e.op("ReduceMean", e.op("Mul", x, x), axes or [-1]), float(epsilon)))


def rms_normalised(e: Expansion, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return e.op("Mul", e.op("Div", x, root_mean_square(e, x, epsilon)), e.wide(gain))


def _normalised(e: Expansion, x: Tensor, gain: Tensor, shift: Tensor | None, epsilon: float) -> Tensor:
    settings = [e.wide(tensor) for tensor in (gain, shift) if tensor is not None]
    return e.op("LayerNormalization", x, *settings, axis=-1, epsilon=float(epsilon))


def _sum(e: Expansion, *terms: Tensor | None) -> Tensor:
    return e.add(*(e.wide(term) for term in terms if term is not None))


@expands("SimplifiedLayerNormalization", domain="")
def simplified(
    e: Expansion, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    first = axis if axis < 0 else axis - e.rank(x)
    size = root_mean_square(e, e.wide(x), epsilon, list(range(first, 0)))
    return [e.like(e.op("Mul", e.op("Div", e.wide(x), size), e.wide(scale)), scale), e.op("Reciprocal", size)]


@expands("SkipSimplifiedLayerNormalization")
def skip_simplified(
    e: Expansion, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None, *, epsilon: float = _EPSILON
) -> list[Tensor | None]:
    total = _sum(e, x, skip, bias)
    return [e.like(rms_normalised(e, total, gamma, epsilon), x), None, None, e.like(total, x)]


@expands("SkipLayerNormalization")
def skip_layer(
    e: Expansion,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor | None]:
    total = _sum(e, x, skip, bias)
    return [e.like(_normalised(e, total, gamma, beta, epsilon), x), None, None, e.like(total, x)]


@expands("EmbedLayerNormalization")
def embed_layer(
    e: Expansion,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    tables = [word_embedding, position_embedding, segment_embedding]
    total = _embedded(e, [input_ids, position_ids, segment_ids], tables, lambda kind, ids: e.rows(tables[kind], ids))
    output = _normalised(e, total, gamma, beta, epsilon)
    return [e.like(output, gamma), _lengths(e, input_ids, mask), e.like(total, gamma)]


@expands("QEmbedLayerNormalization")
def quantised_embed_layer(
    e: Expansion,
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero_point: Tensor,
    position_zero_point: Tensor,
    segment_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    tables, scales = [words, positions, segments], [word_scale, position_scale, segment_scale]
    zero_points = [word_zero_point, position_zero_point, segment_zero_point]

    def rows(kind: int, ids: Tensor) -> Tensor:
        return e.op("DequantizeLinear", e.op("Gather", tables[kind], ids), scales[kind], zero_points[kind])

    total = _embedded(e, [input_ids, None, segment_ids], tables, rows)
    gain = e.op("DequantizeLinear", gamma, gamma_scale, gamma_zero_point)
    shift = e.op("DequantizeLinear", beta, beta_scale, beta_zero_point)
    return [e.op("LayerNormalization", total, gain, shift, axis=-1, epsilon=epsilon), _lengths(e, input_ids, mask)]


def _embedded(
    e: Expansion, ids: list[Tensor | None], tables: list[Tensor | None], rows: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """The sum of the rows for words, positions and segments, which are the three kinds."""
    words, positions, segments = ids
    if (segments is None) != (tables[2] is None):
        raise RefusedError("with only one of segment_ids and segment_embedding")
    positions = positions or e.count(e.length(words, 1))
    return e.add(rows(0, words), rows(1, positions), segments and rows(2, segments))


def _lengths(e: Expansion, input_ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return e.op("Expand", np.int32(0), e.vector(e.length(input_ids, 0)))
    if e.wants(1) and e.node.outputs[1].outputs:
        e.notes.append(SUMMED_MASK.format("its mask"))
    return e.op("ReduceSum", e.cast(e.op("Equal", mask, np.int32(1)), np.int32), [1], keepdims=0)
