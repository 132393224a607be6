"""Fourier transforms. The last axis of each result holds the real and the imaginary part."""

from __future__ import annotations

from ..context import NodeContext, Result, positive_axis, require, rule, with_dim


def dft_axis(context: NodeContext) -> int:
    axis = context.static_ints(2)[0] if context.has(2) else context.attr("axis", 1 if context.opset < 20 else -2)
    return positive_axis(axis, len(context.shape()))


@rule("DFT")
def dft(context: NodeContext) -> Result:
    shape, axis = context.shape(), dft_axis(context)
    length = context.size(1) if context.has(1) else shape[axis]
    if context.attr("onesided"):
        length = context.unknown() if context.attr("inverse") else length // 2 + 1
    return *with_dim(shape[:-1], axis, length), 2


@rule("STFT")
def stft(context: NodeContext) -> Result:
    batch, samples = context.shape(min_rank=2)[:2]
    step = context.size(1)
    require(step != 0, "its frame step is 0")
    length = context.size(3) if context.has(3) else context.shape(2, rank=1)[0]
    context.facts.require_at_least(samples, length)
    return batch, (samples - length) // step + 1, length // 2 + 1 if context.attr("onesided", 1) else length, 2
