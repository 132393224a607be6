"""Layer normalisations, alone and fused with the sum before them.

before   SkipLayerNormalization(x, skip, gain, shift, bias)
after    Add(x, skip, bias) -> LayerNormalization(gain, shift)
"""

from __future__ import annotations

import numpy as np

from ...ir.builder import Value
from .activations import swish
from .expansion import Expansion, RefusedError, expands

_EPSILON = 1e-12
SUMMED_MASK = "the model reads only the sum of {}: pad on the right, never on the left"


def _root_mean_square(e: Expansion, x: Value, epsilon: float, axes: list[int] | None = None) -> Value:
    return e.call("Sqrt", e.call("ReduceMean", x * x, axes or [-1]) + epsilon)


def rms_normalise(e: Expansion, x: Value, gain: Value, epsilon: float) -> Value:
    return x / _root_mean_square(e, x, epsilon) * e.float32(gain)


def _layer_normalise(e: Expansion, x: Value, gain: Value, shift: Value | None, epsilon: float) -> Value:
    settings = [e.float32(tensor) for tensor in (gain, shift) if tensor is not None]
    return e.call("LayerNormalization", x, *settings, axis=-1, epsilon=float(epsilon))


def _sum(e: Expansion, *terms: Value | None) -> Value:
    return e.sum(*(e.float32(term) for term in terms if term is not None))


@expands("SimplifiedLayerNormalization", domain="")
def simplified(
    e: Expansion, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    first = axis if axis < 0 else axis - e.rank(x)
    size = _root_mean_square(e, e.float32(x), epsilon, list(range(first, 0)))
    return [e.cast(e.float32(x) / size * e.float32(scale), scale.dtype), e.call("Reciprocal", size)]


@expands("SkipSimplifiedLayerNormalization")
def skip_simplified(
    e: Expansion, x: Value, skip: Value, gamma: Value, bias: Value | None, *, epsilon: float = _EPSILON
) -> list[Value | None]:
    total = _sum(e, x, skip, bias)
    return [e.cast(rms_normalise(e, total, gamma, epsilon), x.dtype), None, None, e.cast(total, x.dtype)]


@expands("GatedRMSNorm")
def gated_rms_norm(
    e: Expansion, x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    e.require(activation in ("silu", "swish", "sigmoid"), f"it has the unknown activation {activation!r}")
    depth = e.static_dim(scale)
    e.require(depth and e.static_dim(x) % depth == 0, "its scale does not fit its input")
    groups = e.call("Reshape", e.float32(x), [*[0] * (e.rank(x) - 1), e.static_dim(x) // depth, depth])
    normalised = e.call("Reshape", rms_normalise(e, groups, scale, epsilon), [*[0] * (e.rank(x) - 1), e.static_dim(x)])
    gate = e.float32(gate)
    return e.cast(normalised * (e.call("Sigmoid", gate) if activation == "sigmoid" else swish(e, gate)), x.dtype)


@expands("SkipLayerNormalization")
def skip_layer(
    e: Expansion,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None,
    bias: Value | None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value | None]:
    total = _sum(e, x, skip, bias)
    return [e.cast(_layer_normalise(e, total, gamma, beta, epsilon), x.dtype), None, None, e.cast(total, x.dtype)]


@expands("EmbedLayerNormalization")
def embed_layer(
    e: Expansion,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    position_ids: Value | None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    _require_both(segment_ids, segment_embedding)
    total = e.rows(word_embedding, input_ids)
    total += e.rows(position_embedding, position_ids or e.positions(e.length(input_ids, 1)))
    if segment_ids and segment_embedding:
        total += e.rows(segment_embedding, segment_ids)
    output = _layer_normalise(e, total, gamma, beta, epsilon)
    return [e.cast(output, gamma.dtype), _lengths(e, input_ids, mask), e.cast(total, gamma.dtype)]


@expands("QEmbedLayerNormalization")
def quantised_embed_layer(
    e: Expansion,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero_point: Value,
    position_zero_point: Value,
    segment_zero_point: Value | None,
    gamma_zero_point: Value,
    beta_zero_point: Value,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    def rows(table: Value, ids: Value, scale: Value | None, zero_point: Value | None) -> Value:
        return e.call("DequantizeLinear", e.call("Gather", table, ids), scale, zero_point)

    _require_both(segment_ids, segments)
    total = rows(words, input_ids, word_scale, word_zero_point)
    total += rows(positions, e.positions(e.length(input_ids, 1)), position_scale, position_zero_point)
    if segment_ids and segments:
        total += rows(segments, segment_ids, segment_scale, segment_zero_point)
    gain = e.call("DequantizeLinear", gamma, gamma_scale, gamma_zero_point)
    shift = e.call("DequantizeLinear", beta, beta_scale, beta_zero_point)
    return [e.call("LayerNormalization", total, gain, shift, axis=-1, epsilon=epsilon), _lengths(e, input_ids, mask)]


def _require_both(segment_ids: Value | None, segment_embedding: Value | None) -> None:
    if (segment_ids is None) != (segment_embedding is None):
        raise RefusedError("with only one of segment_ids and segment_embedding")


def _lengths(e: Expansion, input_ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return e.call("Expand", np.int32(0), e.vector([e.length(input_ids, 0)]))
    if e.has_output(1) and e.node.outputs[1].outputs:
        e.notes.append(SUMMED_MASK.format("its mask"))
    return e.reduce("ReduceSum", e.cast(e.combine("Equal", mask, 1), np.int32), [1], keep=False)
