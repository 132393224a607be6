"""Arithmetic that onnx2tf's handlers compute otherwise than ONNX defines it.

before   Mod<fmod=1>(a, b)                 Div(a, b), on integers
after    Sign(a) * Mod(|a|, |b|)           a quotient in float32, corrected by its remainder

before   Cast(x, to=double)                the handler ignores it, and the types no longer agree
after    every float inside the model is a float32
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Value
from ...ir.model import all_graphs, is_float, numpy_type
from ...results import Change
from ..rules import RewriteContext, Rules

RULES = Rules("arithmetic")
_CORRECTIONS = 2  # each adds float32's 24 bits


def magnitude(ctx: RewriteContext, x: Value) -> Value:
    """LiteRT has no Abs for int64."""
    return ctx.maximum(x, 0 - x)


def _with_sign(ctx: RewriteContext, negative: Value, x: Value) -> Value:
    return ctx.where(negative, 0 - x, x)


@RULES.on("Mod")
def remainder(ctx: RewriteContext) -> Any:
    a, b = ctx.inputs()
    if not ctx.attr("fmod") or a.dtype.kind == "u":
        return None
    size = ctx.call("Mod", magnitude(ctx, a), magnitude(ctx, b), fmod=1)
    return _with_sign(ctx, a < 0, size)


@RULES.on("Div")
def integer_quotient(ctx: RewriteContext) -> Any:
    """The handler divides in float32. That is exact for sizes, but not for data."""
    a, b = ctx.inputs()
    if a.dtype.kind != "i" or a.dtype.itemsize < 4 or ctx.known.info().is_symbolic:
        return None
    dividend, divisor = magnitude(ctx, a), magnitude(ctx, b)
    quotient = dividend / divisor
    for _ in range(_CORRECTIONS):
        quotient = quotient + (dividend - quotient * divisor) / divisor
    rest = dividend - quotient * divisor
    quotient = quotient + ctx.cast(rest >= divisor, a.dtype) - ctx.cast(rest < 0, a.dtype)
    return _with_sign(ctx, a < 0, _with_sign(ctx, b < 0, quotient))


@RULES.on("Pow")
def power(ctx: RewriteContext) -> Any:
    base, exponent = ctx.inputs()
    return None if base.dtype == exponent.dtype else ctx.again(base, ctx.cast(exponent, base.dtype))


def compute_in_float32(analysis: Analysis) -> list[Change]:
    model, changes, narrowed = analysis.model, [], dict[str, gs.Constant]()

    def is_other_float(dtype: Any) -> bool:
        return is_float(dtype) and dtype != np.float32

    def narrow(constant: gs.Constant) -> gs.Constant:
        if constant.name not in narrowed:
            values, limit = constant.values.astype(np.float64), np.finfo(np.float32).max
            values = np.where(np.isfinite(values), values.clip(-limit, limit), values)
            narrowed[constant.name] = model.constant(values, np.float32, constant.name)
        return narrowed[constant.name]

    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            for index, tensor in enumerate(node.inputs):
                if isinstance(tensor, gs.Constant) and is_other_float(tensor.dtype):
                    node.inputs[index] = narrow(tensor)
            for name, value in node.attrs.items():
                if isinstance(value, gs.Constant) and is_other_float(value.dtype):
                    node.attrs[name] = gs.Constant(value.name, value.values.astype(np.float32))
                elif name in ("to", "dtype") and is_other_float(numpy_type(value)):
                    node.attrs[name] = onnx.TensorProto.FLOAT
            if any(is_other_float(analysis.info(tensor).dtype) for tensor in node.outputs):
                changes.append(Change("float32", node.name, "computes in float32"))
        for tensor in (*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)):
            if is_other_float(tensor.dtype):
                tensor.dtype = np.dtype(np.float32)
    return changes
