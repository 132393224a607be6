"""Quantised operators in float arithmetic. onnx2tf knows no blocks, and takes an axis for a channel.

before   DequantizeLinear(q, scale, zero)     QuantizeLinear(x, scale, zero)
after    (q - zero) * scale                   Cast(Clip(Round(x / scale) + zero))

Quantised weights become float32 constants, so the result is as large as the unquantised model.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...analysis.shapes.analysis import Analysis
from ...ir.model import all_nodes
from ...results import Change
from ..integer_operators import is_integer_operator, spell_out
from .rule import Rules, Site, Term

RULES = Rules("quantised operators")


def expand_integer_operators(analysis: Analysis) -> list[Change]:
    found = filter(is_integer_operator, all_nodes(analysis.model.graph))
    changes = [Change(RULES.step, node.name, "computes in floats") for node in found]
    spell_out(analysis)
    return changes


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


def _spread_constant(site: Site, values: np.ndarray) -> Any:
    if values.size == 1:
        return values.astype(np.float32).reshape([])
    axis = site.context.axis(1)
    if block := site.attr("block_size"):
        return np.take(values.astype(np.float32), np.arange(site.node.inputs[0].shape[axis]) // block, axis)
    return values.astype(np.float32).reshape(-1, *[1] * (site.rank() - axis - 1))


@RULES.on("DequantizeLinear")
def dequantise(site: Site) -> Any:
    stored, scale, dtype = site.constant(0), site.constant(1), site.term(site.node.outputs[0]).dtype
    zero = site.constant(2) if site.has(2) else np.zeros([])
    if stored is not None and scale is not None and zero is not None:
        steps = stored.astype(np.float32) - _spread_constant(site, zero)
        return np.asarray(steps * _spread_constant(site, scale), dtype)
    return site.cast((site.cast(site.input(), np.float32) - _spread(site, 2)) * _spread(site, 1), dtype)


@RULES.on("MatMulInteger", "ConvInteger")
def integer_product(site: Site) -> Any:
    """In float32, as LiteRT has no such product in int32."""

    def centred(index: int, trailing: int) -> Term:
        x = site.cast(site.input(index), np.float32) if site.constant(index) is None else _as_floats(site, index)
        if not site.has(index + 2):
            return x
        zero = site.cast(site.input(index + 2), np.float32)
        return x - (site.unsqueeze(zero, *range(1, trailing + 1)) if site.rank(index + 2) == 1 else zero)

    if site.node.op == "MatMulInteger":
        result = site.op("MatMul", centred(0, 1), centred(1, 0))
    else:
        result = site.op("Conv", centred(0, 0), centred(1, site.rank(1) - 1), **site.node.attrs)
    return site.cast(site.op("Round", result), np.int32)


def _as_floats(site: Site, index: int) -> Term:
    """The analysis folds no Cast that makes a weight larger."""
    return site.op("Identity", site.cast(site.constant(index), np.float32))


@RULES.on("QuantizeLinear")
def quantise(site: Site) -> Any:
    dtype = site.term(site.node.outputs[0]).dtype
    if dtype.kind not in "iu":
        raise site.refusal(f"TensorFlow cannot compute in {dtype.name}")
    steps = site.op("Round", site.cast(site.input(), np.float32) / _spread(site, 1)) + _spread(site, 2)
    return site.cast(site.minimum(site.maximum(steps, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)
