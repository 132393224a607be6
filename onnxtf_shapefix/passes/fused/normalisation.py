"""Layer normalisations, alone and fused with the sum before them.

before   SkipLayerNormalization(x, skip, gain, shift, bias)
after    Add(x, skip, bias) -> LayerNormalization(gain, shift)
"""

from __future__ import annotations

import numpy as np

from .expansion import Expansion, RefusedError, Tensor, expands

_EPSILON = 1e-12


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
    if (segment_ids is None) != (segment_embedding is None):
        raise RefusedError("with only one of segment_ids and segment_embedding")

    positions = e.count(e.size(input_ids, 1)) if position_ids is None else position_ids
    total = e.add(e.rows(word_embedding, input_ids), e.rows(position_embedding, positions))
    if segment_embedding is not None:
        total = e.add(total, e.rows(segment_embedding, segment_ids))
    if mask is None:
        lengths = e.op("Expand", np.int32(0), e.vector(e.size(input_ids, 0)))
    else:
        lengths = e.op("ReduceSum", e.cast(e.op("Equal", mask, np.int32(1)), np.int32), [1], keepdims=0)
    return [e.like(_normalised(e, total, gamma, beta, epsilon), gamma), lengths, e.like(total, gamma)]
