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

from ...ir.model import onnx_type
from ..function_bodies import function_nodes
from .rule import Rules, Site, Size, Term, product

RULES = Rules("layers")


@RULES.on("Gemm")
def gemm(site: Site) -> Any:
    a, b = (
        site.transpose(site.input(i), [1, 0] if site.attr(flag) else []) for i, flag in enumerate(["transA", "transB"])
    )
    result = site.op("MatMul", a, b) * site.attr("alpha", 1)
    return result + site.input(2) * site.attr("beta", 1) if site.has(2) else result


def _standardised(site: Site, x: Term, axes: Sequence[int], centred: bool = True) -> Term:
    deviation = x - site.reduce("ReduceMean", x, axes) if centred else x
    variance = site.reduce("ReduceMean", deviation * deviation, axes)
    return deviation / site.op("Sqrt", variance + site.attr("epsilon", 1e-5))


def _per_channel(site: Site, index: int) -> Term:
    return site.unsqueeze(site.input(index), *range(1, site.rank() - 1))


@RULES.on("LayerNormalization", "RMSNormalization")
def layer_normalisation(site: Site) -> Any:
    if any(tensor.outputs for tensor in site.node.outputs[1:]):
        return by_definition(site)
    axes = range(site.context.axis(-1), site.rank())
    scaled = _standardised(site, site.input(), axes, site.node.op == "LayerNormalization") * site.input(1)
    return scaled + site.input(2) if site.has(2) else scaled


@RULES.on("InstanceNormalization")
def instance_normalisation(site: Site) -> Any:
    return _standardised(site, site.input(), range(2, site.rank())) * _per_channel(site, 1) + _per_channel(site, 2)


@RULES.on("BatchNormalization")
def batch_normalisation(site: Site) -> Any:
    if site.attr("training_mode"):
        raise site.refusal("it is in training mode")
    scale, bias, mean, variance = (_per_channel(site, index) for index in range(1, 5))
    factor = scale / site.op("Sqrt", variance + site.attr("epsilon", 1e-5))
    return site.input() * factor + (bias - mean * factor)


@RULES.on("LpNormalization")
def lp_normalisation(site: Site) -> Any:
    norm = site.reduce(f"ReduceL{site.attr('p', 2)}", site.input(), [site.context.axis(-1)])
    return site.input() / site.maximum(norm, np.finfo(np.float32).tiny)


@RULES.on("GlobalAveragePool", "GlobalMaxPool")
def global_pool(site: Site) -> Any:
    op = "ReduceMean" if site.node.op == "GlobalAveragePool" else "ReduceMax"
    return site.reduce(op, site.input(), range(2, site.rank()))


@RULES.on("PRelu")
def prelu(site: Site) -> Any:
    return site.maximum(site.input(), 0) + site.minimum(site.input(), 0) * site.input(1)


@RULES.on("Clip")
def clip(site: Site) -> Any:
    x = site.maximum(site.input(), site.input(1)) if site.has(1) else site.input()
    return site.minimum(x, site.input(2)) if site.has(2) else x


@RULES.on("Gelu")
def gelu(site: Site) -> Any:
    x = site.input()
    if site.attr("approximate") == "tanh":
        return x * 0.5 * (site.op("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (site.op("Erf", x * math.sqrt(0.5)) + 1)


@RULES.on("Softplus")
def softplus(site: Site) -> Any:
    """In the form that does not overflow."""
    x = site.input()
    return site.maximum(x, 0) + site.op("Log", site.op("Exp", 0 - site.op("Abs", x)) + 1)


@RULES.on("Sum", "Mean")
def variadic(site: Site) -> Any:
    total = reduce(lambda a, b: a + b, site.inputs())
    return total / len(site.node.inputs) if site.node.op == "Mean" else total


@RULES.on("CastLike")
def cast_like(site: Site) -> Any:
    return site.op("Cast", site.input(), to=onnx_type(site.input(1).dtype))


@RULES.on(
    *"""AffineGrid Attention BlackmanWindow Celu CenterCropPad DynamicQuantizeLinear Elu GroupNormalization
    HammingWindow HannWindow HardSigmoid HardSwish LogSoftmax MeanVarianceNormalization Mish
    NegativeLogLikelihoodLoss ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare RotaryEmbedding Selu Shrink
    SoftmaxCrossEntropyLoss Softsign Swish ThresholdedRelu""".split()
)
def by_definition(site: Site) -> Any:
    nodes, results = function_nodes(site.analysis, site.node)
    site.builder.nodes += nodes
    return [results.get(tensor.name) for tensor in site.node.outputs]


@RULES.on("Einsum")
def einsum(site: Site) -> Any:
    """One MatMul for each further operand. A diagonal, as in "ii->i", is left to onnx2tf."""
    spellings, wanted = _spelled_out(site)
    if any(len(set(letters)) < len(letters) for letters in spellings):
        return None
    x, letters = site.input(), spellings[0]
    sizes = dict(zip(letters, site.dims(), strict=True))
    for index, others in enumerate(spellings[1:], 1):
        other_sizes = dict(zip(others, site.dims(index), strict=True))
        needed = set(wanted).union(*spellings[index + 1 :])
        batch = [letter for letter in letters if letter in others and letter in needed]
        summed = [letter for letter in letters if letter in others and letter not in needed]
        rows = [letter for letter in letters if letter not in others]
        columns = [letter for letter in others if letter not in letters]
        left = _as_matrices(site, x, letters, sizes, batch, rows, summed)
        x = site.op("MatMul", left, _as_matrices(site, site.input(index), others, other_sizes, batch, summed, columns))
        sizes = sizes | other_sizes | {letter: site.measure(x, axis) for axis, letter in enumerate(batch)}
        letters = [*batch, *rows, *columns]
        if len(rows) != 1 or len(columns) != 1:
            x = site.reshape(x, [sizes[letter] for letter in letters])
    if unwanted := [axis for axis, letter in enumerate(letters) if letter not in wanted]:
        x, letters = site.reduce("ReduceSum", x, unwanted, keep=False), [k for k in letters if k in wanted]
    return site.transpose(x, [letters.index(letter) for letter in wanted])


def _as_matrices(
    site: Site, x: Term, letters: list[str], sizes: dict[str, Size], batch: list[str], *groups: list[str]
) -> Term:
    """The batch axes, then one axis for each group of letters."""
    x = site.transpose(x, [letters.index(letter) for group in (batch, *groups) for letter in group])
    if all(len(group) == 1 for group in groups):
        return x
    merged = [product([sizes[letter] for letter in group]) for group in groups]
    return site.reshape(x, [*(sizes[letter] for letter in batch), *merged])


def _spelled_out(site: Site) -> tuple[list[list[str]], list[str]]:
    """The letters of each operand and of the result. Axes under "..." are numbered from the right."""
    given, arrow, result = site.attr("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [site.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def letters(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(map(str, range(count, 0, -1)) if dots else ()), *after]

    return [letters(term, count) for term, count in zip(terms, hidden, strict=True)], letters(result, max(hidden))
