"""For a .tflite file: what LiteRT has no built-in operator for, or gets wrong when sizes change.

before   Erf(x)            [batch, seq, n] * [batch, 1, n]
after    a polynomial      [batch, seq, n] * Gather([batch, 1, n], [0], axis=1)

before   Transpose -> Reshape -> Transpose
after    Transpose -> Unsqueeze -> Squeeze -> Reshape -> Transpose
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder, Value
from ...ir.model import all_nodes, producer
from ...ir.rewrite import rewrite_nodes, wrap_output
from ...results import Change
from ..rules import RewriteContext, Rules
from .numbers import magnitude

RULES = Rules("LiteRT's operators")
BROADCASTS = Rules("LiteRT's broadcasts")
COPIES = Rules("LiteRT's copies")
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
_ERF_SCALE, _ERF_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@RULES.on("Erf")
def erf(ctx: RewriteContext) -> Any:
    x = ctx.input()
    t = 1 / (ctx.call("Abs", x) * _ERF_SCALE + 1)
    polynomial: Any = 0
    for coefficient in _ERF_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    return ctx.call("Sign", x) * (1 - polynomial * ctx.call("Exp", ctx.call("Neg", x * x)))


@RULES.on("Abs")
def absolute(ctx: RewriteContext) -> Any:
    return magnitude(ctx, ctx.input()) if ctx.input().dtype.kind == "i" else None


@RULES.on("Sign")
def sign(ctx: RewriteContext) -> Any:
    x = ctx.input()
    return ctx.cast(x > 0, x.dtype) - ctx.cast(x < 0, x.dtype) if x.dtype.kind == "i" else None


@RULES.on("Tan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
def by_identity(ctx: RewriteContext) -> Any:
    x, op = ctx.input(), ctx.call
    forms = {
        "Tan": lambda: op("Sin", x) / op("Cos", x),
        "Sinh": lambda: op("Tanh", x) * (op("Exp", x) + op("Exp", 0 - x)) / 2,
        "Cosh": lambda: (op("Exp", x) + op("Exp", 0 - x)) / 2,
        "Asinh": lambda: op("Sign", x) * op("Log", op("Abs", x) + op("Sqrt", x * x + 1)),
        "Acosh": lambda: op("Log", x + op("Sqrt", x * x - 1)),
        "Atanh": lambda: op("Log", (1 + x) / (1 - x)) / 2,
    }
    return forms[ctx.node.op]()


@RULES.on("Squeeze")
def squeeze(ctx: RewriteContext) -> Any:
    """After a Transpose, the converter may reject a Squeeze for its `squeeze_dims`."""
    if not (axes := ctx.known.axes(1, ctx.rank())) or not producer(ctx.node.inputs[0], "Transpose"):
        return None
    return reduce(lambda x, axis: ctx.call("Gather", x, 0, axis=axis), sorted(axes, reverse=True), ctx.input())


@RULES.on("ScatterElements")
def scatter(ctx: RewriteContext) -> Any:
    """The converter clears old values by multiplying, which fails on an infinity, and sums repeated updates."""
    if ctx.attr("reduction", "none") != "none":
        return None
    data, places, updates = ctx.inputs()
    dtype = np.dtype(np.int32) if data.dtype == bool else data.dtype

    def filled(like: Value, value: int) -> Value:
        return ctx.full(ctx.call("Shape", like), value, dtype)

    [counts], [sums] = (ctx.again(filled(data, 0), places, x) for x in (filled(updates, 1), ctx.cast(updates, dtype)))
    return ctx.cast(ctx.where(counts > 0, sums / ctx.maximum(counts, 1), ctx.cast(data, dtype)), data.dtype)


def separate_transposes(analysis: Analysis) -> list[Change]:
    """Keep the converter from folding a Reshape between two transposes into a static one, which it then rejects."""
    transposes = (node for node in all_nodes(analysis.model.graph) if node.op in ("Transpose", "Conv"))
    between = {reshape.name for node in transposes if (reshape := _reshape_after_transpose(analysis, node.inputs[0]))}

    def separate(builder: Builder, node: gs.Node) -> Change | None:
        if node.name not in between:
            return None
        node.inputs[0] = builder.op("Squeeze", builder.unsqueeze(node.inputs[0], 0), [0])
        return Change("separated transposes", node.name, "is kept from being folded")

    return rewrite_nodes(analysis.model, separate, "parting")


def _reshape_after_transpose(analysis: Analysis, tensor: gs.Tensor) -> gs.Node | None:
    rank, first = len(analysis.info(tensor).shape or ()), None
    while node := producer(tensor, "Reshape", "Identity"):
        tensor, first = node.inputs[0], node if node.op == "Reshape" else first
    return first if producer(tensor, "Transpose") and len(analysis.info(tensor).shape or ()) == rank else None


@BROADCASTS.on("Add", "Sub", "Mul", "Div", "Max", "Min")
def broadcast(ctx: RewriteContext) -> Any:
    """XNNPACK plans to compute the product in the smaller operand's memory if it first sees a `seq` of 1.

    It keeps that plan for longer inputs, which come out wrong. It never reuses what a Gather made.
    """
    result, operands, changed = ctx.result_shape(), ctx.inputs(), False
    for index, x in enumerate(operands):
        shape = ctx.known.info(index).static_shape
        if shape is None or x.dtype != np.float32 or ctx.constant(index) is not None:
            continue
        missing = len(result) - len(shape)
        spread = {
            axis: result[axis] for axis, dim in enumerate([1] * missing + shape) if dim == 1 and result[axis] != 1
        }
        if spread and set(spread.values()) == {None}:
            operands[index] = ctx.call("Gather", ctx.unsqueeze(x, *range(missing)), [0], axis=min(spread))
            changed = True
    return ctx.again(*operands) if changed else None


@COPIES.on("Concat")
def concatenation(ctx: RewriteContext) -> Any:
    """Copy the result, or XNNPACK may leave a part out when sizes grow; `tflite/copies.py` says why."""
    if ctx.input().dtype != np.float32 or None not in ctx.result_shape():
        return None
    [joined] = ctx.again(*ctx.inputs())
    return ctx.call("Max", joined, joined)


def copy_outputs(analysis: Analysis) -> list[Change]:
    """End each output that may be empty in a Max. The Interpreter fails to read it otherwise."""
    changes = []
    for position, tensor in enumerate(analysis.model.graph.outputs):
        info = analysis.info(tensor)
        may_be_empty = not all(analysis.facts.at_least(dim, 1) for dim in info.shape or ())
        if may_be_empty and tensor.inputs and info.dtype in (np.float32, np.int32, np.int64):
            changes.append(Change("copied outputs", tensor.name, "can be read when it is empty"))
            wrap_output(analysis.model, "copy", position, "Max", tensor)
    return changes
