"""Layers that carry a state of fixed size: a short causal convolution, and linear attention with its gates.

Linear attention is defined token by token, on a matrix S of [key depth, value depth] for each head:

    S = exp(decay) S;    S += k' u, where u = v, or by the delta rule u = beta (v - k S);    output = q S

It is computed a chunk of tokens at a time, by matmuls. A token of zeros leaves S as it is, so zeros pad the last chunk.
The form is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (arXiv 2412.06464).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...ir.builder import TO_THE_END, Value
from .activations import swish
from .expansion import Expansion, expands, refuse_any
from .heads import join_heads, split_heads

CHUNK = 32
# exp of this is 0 in float32 already. Without a floor, a decay of -inf times a mask's 0 would be NaN.
_STRONGEST_DECAY = -200.0
_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


@expands("CausalConvWithState")
def causal_conv(
    e: Expansion,
    x: Value,
    weight: Value,
    bias: Value | None,
    past_state: Value | None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    # These and ndim > 1 are for CUDA. No CPU kernel takes them.
    state_window: int = 0,
    state_update_capacity: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    input_channel_offset: int = 0,
    input_channels: int = 0,
) -> list[Value]:
    refuse_any(ndim=ndim != 1, state_window=state_window, state_update_capacity=state_update_capacity)
    refuse_any(state_channels_last=state_channels_last != -1, state_length=state_length)
    refuse_any(input_channel_offset=input_channel_offset, input_channels=input_channels)
    e.require(activation in ("none", "silu", "swish"), f"it has the unknown activation {activation!r}")
    e.require(dilation > 0 and e.rank(weight) == 3, "it needs a positive dilation, and a weight of three axes")
    channels, taps = e.static_dim(weight, 0), e.static_dim(weight)
    history, axis = (taps - 1) * dilation, 1 if channels_last else 2
    sizes = [history, *(e.static_dim(x, i) for i in range(2, e.rank(x)))] if channels_last else [channels, history]
    joined = e.call("Concat", _initial_state(e, past_state, x, sizes), e.float32(x), axis=axis)
    present = e.slice(joined, axis, -history, TO_THE_END if history else 0)
    if channels_last:
        joined = e.transpose(e.call("Reshape", joined, [0, 0, channels]), [0, 2, 1])
    settings = [e.float32(tensor) for tensor in (weight, bias) if tensor is not None]
    y = e.call("Conv", joined, *settings, group=channels, dilations=[dilation], kernel_shape=[taps])
    y = y if activation == "none" else swish(e, y)
    if channels_last:
        y = e.call("Reshape", e.transpose(y, [0, 2, 1]), [0, 0, *sizes[1:]])
    return [e.cast(y, x.dtype), e.cast(present, x.dtype)]


def _initial_state(e: Expansion, past: Value | None, x: Value, sizes: list[int]) -> Value:
    """Return the given state or zeros, as float32 of [batch, *sizes]."""
    if past is None:
        return e.full(e.vector([e.length(x, 0), *sizes]), 0, np.float32)
    e.declare_sizes(past, dict(enumerate(sizes, 1)))
    fits = all(own == size or not isinstance(own, int) for own, size in zip(e.shape(past)[1:], sizes, strict=False))
    e.require(fits and e.rank(past) == 1 + len(sizes), f"its state is not [batch, {', '.join(map(str, sizes))}]")
    return e.reshape(e.float32(past), [e.length(x, 0), *sizes])


@expands("LinearAttentionGate")
def linear_attention_gate(
    e: Expansion, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None
) -> list[Value | None]:
    decay = e.call("Softplus", e.float32(a) + dt_bias) * decay_scale
    return [e.cast(decay, a.dtype), b and e.cast(e.call("Sigmoid", e.float32(b)), a.dtype)]


@expands("LinearAttention")
def linear_attention(
    e: Expansion,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None,
    decay: Value | None,
    beta: Value | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint, which changes no result
    state_window: int = 0,
) -> list[Value]:
    refuse_any(state_window=state_window)
    e.require(update_rule in _UPDATE_RULES, f"it has the unknown update_rule {update_rule!r}")
    e.require(decay or "gated" not in update_rule, "it lacks the input decay")
    e.require(beta or "delta" not in update_rule, "it lacks the input beta")
    e.require(min(q_num_heads, kv_num_heads) > 0, "its numbers of heads must be positive")
    heads, readers = kv_num_heads, max(q_num_heads, kv_num_heads)
    key_depth, value_depth = e.static_dim(query) // q_num_heads, e.static_dim(value) // heads
    key_heads = e.static_dim(key) // max(key_depth, 1)
    widths = [e.static_dim(x) for x in (query, key, value)]
    fits = all(widths) and widths == [q_num_heads * key_depth, key_heads * key_depth, heads * value_depth]
    e.require(fits and not (readers % heads or readers % q_num_heads or heads % key_heads), "its heads do not fit")

    length, batch = e.length(query, 1), e.length(query, 0)
    size, count = e.maximum(e.minimum(length, CHUNK), 1), (length + (CHUNK - 1)) // CHUNK
    padding = e.vector([0, 0, 0, 0, count * size - length, 0])

    def in_chunks(x: Value, own_heads: int, wanted_heads: int = heads) -> Callable[[Value], Value]:
        """Return a function that gives a chunk of `x` by its index, as [batch, heads, chunk, depth]."""
        width = e.static_dim(x)
        chunks = e.reshape(e.call("Pad", e.float32(x), padding), [batch, count, size, width])

        def chunk(index: Value) -> Value:
            by_heads = split_heads(e, e.call("Gather", chunks, index, axis=1), own_heads, width // own_heads)
            if own_heads == wanted_heads:
                return by_heads
            return e.call("Gather", by_heads, np.arange(wanted_heads) * own_heads // wanted_heads, axis=1)

        return chunk

    queries, keys, values = in_chunks(query, q_num_heads, readers), in_chunks(key, key_heads), in_chunks(value, heads)
    decays = betas = None
    decay_depth = 1
    if decay and "gated" in update_rule:
        e.require(e.static_dim(decay) in (heads, heads * key_depth), "its decay does not fit its heads")
        decays, decay_depth = in_chunks(decay, heads), e.static_dim(decay) // heads
    if beta and "delta" in update_rule:
        e.require(e.static_dim(beta) in (1, heads), "its beta does not fit its heads")
        betas = in_chunks(beta, e.static_dim(beta))
    chunk = _Chunk(e, batch, heads, size, decay_depth)
    members = readers // heads  # the query heads that read one state
    depth = members * value_depth

    def step(index: Value, state: Value) -> list[Value]:
        q = queries(index) * (scale or key_depth**-0.5)
        groups = [q] if members == 1 else [e.slice(q, 1, first, readers, members) for first in range(members)]
        state, outputs = chunk.advance(
            state, groups, keys(index), values(index), decays and decays(index), betas and betas(index)
        )
        output = outputs[0] if members == 1 else e.call("Concat", *outputs, axis=3)
        return [state, e.reshape(output, [batch * heads, size, depth])]

    state, outputs = e.loop(count, [_initial_state(e, past_state, query, [heads, key_depth, value_depth])], step)
    padded = e.reshape(e.transpose(outputs, [1, 0, 2, 3]), [batch, heads, count * size, depth])
    # The Reshape tells the analysis what it cannot prove: that the chunks cover the tokens.
    output = join_heads(e, e.reshape(e.slice(padded, 2, 0, length), [batch, heads, length, depth]), heads * depth)
    return [e.cast(output, query.dtype), e.cast(state, (past_state or query).dtype)]


class _Chunk:
    """The recurrence over `size` tokens at once. Tensors are [batch, heads, size, depth].

    No matmul takes one tensor twice, on which LiteRT's GPU accelerator ends the process.
    """

    def __init__(self, e: Expansion, batch: Value, heads: int, size: Value, decay_depth: int) -> None:
        self.e, self.batch, self.heads, self.size, self.decay_depth = e, batch, heads, size, decay_depth
        row, column = np.ogrid[:CHUNK, :CHUNK]
        self.diagonal, self.up_to, self.before = (self._mask(m) for m in (column == row, column <= row, column < row))
        # For each power of two: the lower left quarter of each block on the diagonal that is twice that size.
        halves = [2**level for level in range(int(math.log2(CHUNK)))]
        self.corners = [self._mask((row // half == column // half + 1) & (row // half % 2 == 1)) for half in halves]

    def _mask(self, pattern: np.ndarray) -> Value:
        return self.e.call("Slice", pattern.astype(np.float32), [0, 0], self.e.vector([self.size, self.size]))

    def advance(
        self, state: Value, queries: list[Value], key: Value, value: Value, decay: Value | None, beta: Value | None
    ) -> tuple[Value, list[Value]]:
        """Return the state after the chunk, and the output for each of `queries`."""
        e = self.e
        since_start = between = None
        last_keys, last_state = _swap(e, key), state
        if decay is not None:
            decay, by_column = (e.maximum(x, _STRONGEST_DECAY) for x in (decay, _swap(e, decay)))
            since_start = e.call("Exp", e.call("MatMul", self.up_to, decay))
            between = self._decay_between(decay)
            last_keys = last_keys * e.call("Exp", e.call("MatMul", by_column, self.before))
            last_state = state * e.call("Exp", e.reduce("ReduceSum", by_column, [3]))

        def read_state(rows: Value) -> Value:
            return e.call("MatMul", rows if since_start is None else rows * since_start, state)

        updates = value
        if beta is not None:
            # Each token's update depends on those before it, which makes a triangular system.
            inverse = self._invert(self._overlaps(key * beta, key, between))
            updates = e.call("MatMul", inverse, (value - read_state(key)) * beta)
        outputs = [
            read_state(q) + e.call("MatMul", self._overlaps(q, key, between) * self.up_to, updates) for q in queries
        ]
        return last_state + e.call("MatMul", last_keys, updates), outputs

    def _decay_between(self, decay: Value) -> Value:
        """Return how much of token j is left at token i, as [batch, heads, i, j] or [batch * heads, i, j, depth].

        Each entry is a sum of its own. A difference of two running sums would lose digits after a strong decay.
        """
        e, size, depth = self.e, self.size, self.decay_depth
        if depth == 1:
            return e.call("Exp", e.call("MatMul", self.up_to, decay * self.before))
        count = self.batch * self.heads
        terms = e.reshape(decay, [count, size, 1, depth]) * e.unsqueeze(self.before, 2)
        sums = e.call("MatMul", self.up_to, e.reshape(terms, [count, size, size * depth]))
        return e.reshape(e.call("Exp", sums), [count, size, size, depth])

    def _overlaps(self, rows: Value, key: Value, between: Value | None) -> Value:
        """Multiply row i by key j as it has decayed by token i. Only entries with j <= i mean anything."""
        e, size, depth = self.e, self.size, self.decay_depth
        if between is None or depth == 1:
            products = e.call("MatMul", rows, _swap(e, key))
            return products if between is None else products * between
        count = self.batch * self.heads
        decayed = between * e.reshape(key, [count, 1, size, depth])
        products = e.call("MatMul", decayed, e.reshape(rows, [count, size, depth, 1]))
        return e.reshape(products, [self.batch, self.heads, size, size])

    def _invert(self, matrix: Value) -> Value:
        """Invert the identity plus the part of `matrix` below its diagonal, in blocks that double in size.

        The power series takes as few matmuls, but its terms reach 1e8 and cancel when a token repeats.
        """
        e = self.e
        inverse = self.diagonal - matrix * self.corners[0]
        for corner in self.corners[1:]:
            inverse -= e.call("MatMul", e.call("MatMul", inverse, matrix * corner), inverse)
        return inverse


def _swap(e: Expansion, x: Value) -> Value:
    return e.transpose(x, [0, 1, 3, 2])
