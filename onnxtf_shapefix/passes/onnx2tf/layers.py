"""Layers in plain arithmetic. onnx2tf's handlers for them assume channels-last data, or static shapes.

before   LayerNormalization(x, scale, bias)
after    d = x - ReduceMean(x);  d / Sqrt(ReduceMean(d * d) + epsilon) * scale + bias

before   Einsum<"bqd,bkd->bqk">(q, k)
after    MatMul(q, Transpose(k))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ...ir.builder import Size, Value, product
from ...ir.model import onnx_type
from ..function_bodies import function_nodes
from ..rules import RewriteContext, Rules
from .refusal import refusal

RULES = Rules("layers")


@RULES.on("Gemm")
def gemm(ctx: RewriteContext) -> Any:
    a, b = (
        ctx.transpose(ctx.input(i), [1, 0] if ctx.attr(flag) else []) for i, flag in enumerate(["transA", "transB"])
    )
    result = ctx.call("MatMul", a, b) * ctx.attr("alpha", 1)
    return result + ctx.input(2) * ctx.attr("beta", 1) if ctx.has(2) else result


def _standardised(ctx: RewriteContext, x: Value, axes: Sequence[int], centred: bool = True) -> Value:
    deviation = x - ctx.reduce("ReduceMean", x, axes) if centred else x
    variance = ctx.reduce("ReduceMean", deviation * deviation, axes)
    return deviation / ctx.call("Sqrt", variance + ctx.attr("epsilon", 1e-5))


def _per_channel(ctx: RewriteContext, index: int) -> Value:
    return ctx.unsqueeze(ctx.input(index), *range(1, ctx.rank() - 1))


@RULES.on("LayerNormalization", "RMSNormalization")
def layer_normalisation(ctx: RewriteContext) -> Any:
    if any(tensor.outputs for tensor in ctx.node.outputs[1:]):
        return by_definition(ctx)
    axes = range(ctx.known.axis(-1), ctx.rank())
    scaled = _standardised(ctx, ctx.input(), axes, ctx.node.op == "LayerNormalization") * ctx.input(1)
    return scaled + ctx.input(2) if ctx.has(2) else scaled


@RULES.on("InstanceNormalization")
def instance_normalisation(ctx: RewriteContext) -> Any:
    return _standardised(ctx, ctx.input(), range(2, ctx.rank())) * _per_channel(ctx, 1) + _per_channel(ctx, 2)


@RULES.on("BatchNormalization")
def batch_normalisation(ctx: RewriteContext) -> Any:
    if ctx.attr("training_mode"):
        raise refusal(ctx.node, "it is in training mode")
    scale, bias, mean, variance = (_per_channel(ctx, index) for index in range(1, 5))
    factor = scale / ctx.call("Sqrt", variance + ctx.attr("epsilon", 1e-5))
    return ctx.input() * factor + (bias - mean * factor)


@RULES.on("LpNormalization")
def lp_normalisation(ctx: RewriteContext) -> Any:
    norm = ctx.reduce(f"ReduceL{ctx.attr('p', 2)}", ctx.input(), [ctx.known.axis(-1)])
    return ctx.input() / ctx.maximum(norm, np.finfo(np.float32).tiny)


@RULES.on("GlobalAveragePool", "GlobalMaxPool")
def global_pool(ctx: RewriteContext) -> Any:
    op = "ReduceMean" if ctx.node.op == "GlobalAveragePool" else "ReduceMax"
    return ctx.reduce(op, ctx.input(), range(2, ctx.rank()))


@RULES.on("PRelu")
def prelu(ctx: RewriteContext) -> Any:
    return ctx.maximum(ctx.input(), 0) + ctx.minimum(ctx.input(), 0) * ctx.input(1)


@RULES.on("Clip")
def clip(ctx: RewriteContext) -> Any:
    x = ctx.maximum(ctx.input(), ctx.input(1)) if ctx.has(1) else ctx.input()
    return ctx.minimum(x, ctx.input(2)) if ctx.has(2) else x


@RULES.on("Gelu")
def gelu(ctx: RewriteContext) -> Any:
    x = ctx.input()
    if ctx.attr("approximate") == "tanh":
        return x * 0.5 * (ctx.call("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (ctx.call("Erf", x * math.sqrt(0.5)) + 1)


@RULES.on("Softplus")
def softplus(ctx: RewriteContext) -> Any:
    """Use the form that does not overflow."""
    x = ctx.input()
    return ctx.maximum(x, 0) + ctx.call("Log", ctx.call("Exp", 0 - ctx.call("Abs", x)) + 1)


@RULES.on("Sum", "Mean")
def variadic(ctx: RewriteContext) -> Any:
    total = reduce(lambda a, b: a + b, ctx.inputs())
    return total / len(ctx.node.inputs) if ctx.node.op == "Mean" else total


@RULES.on("CastLike")
def cast_like(ctx: RewriteContext) -> Any:
    return ctx.call("Cast", ctx.input(), to=onnx_type(ctx.input(1).dtype))


@RULES.on(
    *"""AffineGrid Attention BlackmanWindow Celu CenterCropPad DynamicQuantizeLinear Elu GroupNormalization
    HammingWindow HannWindow HardSigmoid HardSwish LogSoftmax MeanVarianceNormalization Mish
    NegativeLogLikelihoodLoss ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare RotaryEmbedding Selu Shrink
    SoftmaxCrossEntropyLoss Softsign Swish ThresholdedRelu""".split()
)
def by_definition(ctx: RewriteContext) -> Any:
    nodes, results = function_nodes(ctx.analysis, ctx.node)
    ctx.keep(*nodes)
    return [results.get(tensor.name) for tensor in ctx.node.outputs]


@RULES.on("Einsum")
def einsum(ctx: RewriteContext) -> Any:
    """One MatMul for each further operand. A diagonal, as in "ii->i", is left to onnx2tf."""
    subscripts, wanted = _subscripts(ctx)
    if any(len(set(letters)) < len(letters) for letters in subscripts):
        return None
    x, letters = ctx.input(), subscripts[0]
    sizes = dict(zip(letters, ctx.dims(), strict=True))
    for index, others in enumerate(subscripts[1:], 1):
        other_sizes = dict(zip(others, ctx.dims(index), strict=True))
        needed = set(wanted).union(*subscripts[index + 1 :])
        batch = [letter for letter in letters if letter in others and letter in needed]
        summed = [letter for letter in letters if letter in others and letter not in needed]
        rows = [letter for letter in letters if letter not in others]
        columns = [letter for letter in others if letter not in letters]
        left = _as_matrices(ctx, x, letters, sizes, batch, rows, summed)
        x = ctx.call("MatMul", left, _as_matrices(ctx, ctx.input(index), others, other_sizes, batch, summed, columns))
        sizes = sizes | other_sizes | {letter: ctx.size(x, axis) for axis, letter in enumerate(batch)}
        letters = [*batch, *rows, *columns]
        if len(rows) != 1 or len(columns) != 1:
            x = ctx.reshape(x, [sizes[letter] for letter in letters])
    if unwanted := [axis for axis, letter in enumerate(letters) if letter not in wanted]:
        x, letters = ctx.reduce("ReduceSum", x, unwanted, keep=False), [k for k in letters if k in wanted]
    return ctx.transpose(x, [letters.index(letter) for letter in wanted])


def _as_matrices(
    ctx: RewriteContext, x: Value, letters: list[str], sizes: dict[str, Size], batch: list[str], *groups: list[str]
) -> Value:
    """Reshape to the batch axes, then one axis for each group of letters."""
    x = ctx.transpose(x, [letters.index(letter) for group in (batch, *groups) for letter in group])
    if all(len(group) == 1 for group in groups):
        return x
    merged = [product([sizes[letter] for letter in group]) for group in groups]
    return ctx.reshape(x, [*(sizes[letter] for letter in batch), *merged])


def _subscripts(ctx: RewriteContext) -> tuple[list[list[str]], list[str]]:
    """Return the letters of each operand and of the result. Axes under "..." are numbered from the right."""
    given, arrow, result = ctx.attr("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [ctx.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def letters(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(map(str, range(count, 0, -1)) if dots else ()), *after]

    return [letters(term, count) for term, count in zip(terms, hidden, strict=True)], letters(result, max(hidden))
