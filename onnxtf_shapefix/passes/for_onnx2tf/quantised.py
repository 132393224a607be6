"""Quantised operators in float arithmetic. onnx2tf knows no blocks, and takes an axis for a channel.

before   DequantizeLinear(q, scale, zero)     QuantizeLinear(x, scale, zero)
after    (q - zero) * scale                   Cast(Clip(Round(x / scale) + zero))

Quantised weights become float32 constants, so the result is as large as the unquantised model.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .rewriting import Rules, Site

RULES = Rules("quantised operators")


def _spread(site: Site, index: int) -> Any:
    """A scale or a zero point, as floats that broadcast over the data."""
    if not site.has(index):
        return 0
    constant = site.constant(index)
    values = site.cast(site.input(index) if constant is None else constant, np.float32)
    if all(dim == 1 for dim in site.context.shape(index)):
        return site.reshape(values, [])
    axis = site.context.axis(1)
    if block := site.attr("block_size"):
        return site.op("Gather", values, site.positions(site.dim(axis)) // block, axis=axis)
    return site.unsqueeze(values, *range(1, site.rank() - axis))


def _spread_constant(site: Site, values: np.ndarray) -> np.ndarray:
    if values.size == 1:
        return values.astype(np.float32).reshape([])
    axis = site.context.axis(1)
    if block := site.attr("block_size"):
        return values.astype(np.float32).take(np.arange(site.dim(axis)) // block, axis)
    return values.astype(np.float32).reshape(-1, *[1] * (site.rank() - axis - 1))


@RULES.on("DequantizeLinear")
def dequantise(site: Site) -> Any:
    stored, scale, dtype = site.constant(0), site.constant(1), site.term(site.node.outputs[0]).dtype
    zero = site.constant(2) if site.has(2) else np.zeros([])
    if stored is not None and scale is not None and zero is not None:
        return ((stored.astype(np.float32) - _spread_constant(site, zero)) * _spread_constant(site, scale)).astype(
            dtype
        )
    return site.cast((site.cast(site.input(), np.float32) - _spread(site, 2)) * _spread(site, 1), dtype)


@RULES.on("QuantizeLinear")
def quantise(site: Site) -> Any:
    dtype = site.term(site.node.outputs[0]).dtype
    if dtype.kind not in "iu":
        raise site.refusal(f"TensorFlow cannot compute in {dtype.name}")
    steps = site.op("Round", site.cast(site.input(), np.float32) / _spread(site, 1)) + _spread(site, 2)
    return site.cast(site.minimum(site.maximum(steps, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)
