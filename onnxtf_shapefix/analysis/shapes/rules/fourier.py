"""Fourier transforms. The last axis holds the real part and, for complex numbers, the imaginary one."""

from __future__ import annotations

from ..context import NodeContext, Result, positive_axis, require, rule, with_dim

# The lowering's limit, up to which its indices fit 32 bits. It is reported and guarded as a bound.
LONGEST_TRANSFORM = 1 << 26


def dft_axis(context: NodeContext) -> int:
    axis = context.static_ints(2)[0] if context.has(2) else context.attr("axis", 1 if context.opset < 20 else -2)
    return positive_axis(axis, len(context.shape()))


def is_inverse_real(context: NodeContext) -> bool:
    """Whether a DFT takes half a spectrum and gives a real signal, as irfft does."""
    return bool(context.attr("inverse") and context.attr("onesided"))


@rule("DFT")
def dft(context: NodeContext) -> Result:
    shape, axis = context.shape(min_rank=2), dft_axis(context)
    gives_reals = is_inverse_real(context)
    length = context.size(1) if context.has(1) else 2 * (shape[axis] - 1) if gives_reals else shape[axis]
    context.facts.require_at_least(length, 1)
    context.facts.require_at_least(LONGEST_TRANSFORM, length)
    if gives_reals:
        return *with_dim(shape[:-1], axis, length), 1
    return *with_dim(shape[:-1], axis, length // 2 + 1 if context.attr("onesided") else length), 2


@rule("STFT")
def stft(context: NodeContext) -> Result:
    batch, samples = context.shape(min_rank=2)[:2]
    step = context.size(1)
    require(step != 0, "its frame step is 0")
    length = context.size(3) if context.has(3) else context.shape(2, rank=1)[0]
    context.facts.require_at_least(samples, length)
    return batch, (samples - length) // step + 1, length // 2 + 1 if context.attr("onesided", 1) else length, 2
