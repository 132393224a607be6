"""Quantised operators in float arithmetic. onnx2tf knows no blocks, and takes an axis for a channel.

before   DequantizeLinear(q, scale, zero)     QuantizeLinear(x, scale, zero)
after    (q - zero) * scale                   Cast(Clip(Round(x / scale) + zero))

Quantised weights become float32 constants, so the result is as large as the unquantised model.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Value
from ...ir.model import all_nodes
from ...results import Change
from ..integer_operators import is_integer_operator, spell_out
from ..rules import RewriteContext, Rules
from .refusal import refusal

RULES = Rules("quantised operators")


def expand_integer_operators(analysis: Analysis) -> list[Change]:
    found = filter(is_integer_operator, all_nodes(analysis.model.graph))
    changes = [Change(RULES.name, node.name, "computes in floats") for node in found]
    spell_out(analysis)
    return changes


def _spread(ctx: RewriteContext, index: int) -> Any:
    """Return a scale or a zero point, as floats that broadcast over the data."""
    if not ctx.has(index):
        return 0
    constant = ctx.constant(index)
    values = ctx.cast(ctx.input(index) if constant is None else constant, np.float32)
    if all(dim == 1 for dim in ctx.known.shape(index)):
        return ctx.reshape(values, [])
    axis = ctx.known.axis(1)
    if block := ctx.attr("block_size"):
        return ctx.call("Gather", values, ctx.positions(ctx.dim(axis)) // block, axis=axis)
    return ctx.unsqueeze(values, *range(1, ctx.rank() - axis))


def _spread_constant(ctx: RewriteContext, values: np.ndarray) -> Any:
    if values.size == 1:
        return values.astype(np.float32).reshape([])
    axis = ctx.known.axis(1)
    if block := ctx.attr("block_size"):
        return np.take(values.astype(np.float32), np.arange(ctx.node.inputs[0].shape[axis]) // block, axis)
    return values.astype(np.float32).reshape(-1, *[1] * (ctx.rank() - axis - 1))


@RULES.on("DequantizeLinear")
def dequantise(ctx: RewriteContext) -> Any:
    stored, scale, dtype = ctx.constant(0), ctx.constant(1), ctx.value(ctx.node.outputs[0]).dtype
    zero = ctx.constant(2) if ctx.has(2) else np.zeros([])
    if stored is not None and scale is not None and zero is not None:
        steps = stored.astype(np.float32) - _spread_constant(ctx, zero)
        return np.asarray(steps * _spread_constant(ctx, scale), dtype)
    return ctx.cast((ctx.cast(ctx.input(), np.float32) - _spread(ctx, 2)) * _spread(ctx, 1), dtype)


@RULES.on("MatMulInteger", "ConvInteger")
def integer_product(ctx: RewriteContext) -> Any:
    """Multiply in float32, as LiteRT has no such product in int32."""

    def centred(index: int, trailing: int) -> Value:
        x = ctx.cast(ctx.input(index), np.float32) if ctx.constant(index) is None else _as_floats(ctx, index)
        if not ctx.has(index + 2):
            return x
        zero = ctx.cast(ctx.input(index + 2), np.float32)
        return x - (ctx.unsqueeze(zero, *range(1, trailing + 1)) if ctx.rank(index + 2) == 1 else zero)

    if ctx.node.op == "MatMulInteger":
        result = ctx.call("MatMul", centred(0, 1), centred(1, 0))
    else:
        result = ctx.call("Conv", centred(0, 0), centred(1, ctx.rank(1) - 1), **ctx.node.attrs)
    return ctx.cast(ctx.call("Round", result), np.int32)


def _as_floats(ctx: RewriteContext, index: int) -> Value:
    """Cast a weight here, since the analysis folds no Cast that makes a weight larger."""
    return ctx.call("Identity", ctx.cast(ctx.constant(index), np.float32))


@RULES.on("QuantizeLinear")
def quantise(ctx: RewriteContext) -> Any:
    dtype = ctx.value(ctx.node.outputs[0]).dtype
    if dtype.kind not in "iu":
        raise refusal(ctx.node, f"TensorFlow cannot compute in {dtype.name}")
    steps = ctx.call("Round", ctx.cast(ctx.input(), np.float32) / _spread(ctx, 1)) + _spread(ctx, 2)
    return ctx.cast(ctx.minimum(ctx.maximum(steps, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)
