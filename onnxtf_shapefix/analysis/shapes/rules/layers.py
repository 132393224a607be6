"""Matrix products, normalisations, recurrences and quantisation."""

from __future__ import annotations

import numpy as np

from ....ir.model import numpy_type
from ..context import NodeContext, Result, UnknownError, require, rule
from ..expr import Dim
from ..info import Info


@rule("MatMul", "MatMulInteger")
def matmul(context: NodeContext) -> Result:
    left, right = context.shape(), context.shape(1)
    require(left and right, "an operand is a scalar")
    context.facts.unify(left[-1], right[-2 if len(right) > 1 else 0])
    return (*context.broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


@rule("Gemm")
def gemm(context: NodeContext) -> Result:
    rows, inner = context.shape(rank=2)[:: -1 if context.attr("transA") else 1]
    depth, columns = context.shape(1, rank=2)[:: -1 if context.attr("transB") else 1]
    context.facts.unify(inner, depth)
    if context.has(2):
        context.broadcast((rows, columns), context.shape(2))
    return rows, columns


def einsum_labels(context: NodeContext) -> tuple[list[str], str]:
    """The equation's terms, with `...` spelled out in letters that it does not use."""
    equation = context.attr("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    require(len(terms) == len(context.inputs), "its equation has not one term for each operand")
    spare = "".join(letter for letter in "ZYXWVUTSRQPONMLKzyxwvutsrqponmlk" if letter not in equation)
    counts = [
        len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, context.shapes(), strict=True)
    ]
    batch = spare[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelled = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts, strict=True)]
    return spelled, result.replace("...", batch)


@rule("Einsum")
def einsum(context: NodeContext) -> Result:
    terms, result = einsum_labels(context)
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, context.shapes(), strict=True):
        require(len(term) == len(shape), f"the term {term!r} is for an operand of rank {len(shape)}")
        for letter, dim in zip(term, shape, strict=True):
            sizes[letter] = context.facts.broadcast(sizes.get(letter, 1), dim)
    require(set(result) <= set(sizes), "its result has a label that no operand has")
    return tuple(sizes[letter] for letter in result)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(context: NodeContext) -> Result:
    shape, axis = context.shape(), context.axis(-1)
    context.broadcast(*context.shapes())
    statistics = Info(np.dtype(np.float32), (*shape[:axis], *[1] * (len(shape) - axis)))
    return [shape, statistics, statistics]


@rule("BatchNormalization", "InstanceNormalization")
def channel_norm(context: NodeContext) -> Result:
    context.facts.unify(context.shape(min_rank=2)[1], context.shape(1, min_rank=1)[0])
    return [context.shape(), context.shape(1), context.shape(1)]


@rule("GroupNormalization", "LRN", "MeanVarianceNormalization", "Dropout")
def same_shape(context: NodeContext) -> Result:
    return context.shape()


@rule("LSTM", "GRU", "RNN")
def recurrent(context: NodeContext) -> Result:
    if context.attr("hidden_size") is None and context.info(2).shape is None:
        raise UnknownError
    batch_first = context.attr("layout", 0)
    length, batch = context.shape(rank=3)[:2][:: -1 if batch_first else 1]
    context.facts.unify(context.shape()[2], context.shape(1, rank=3)[2])
    directions, hidden = context.shape(1)[0], context.attr("hidden_size") or context.shape(2, rank=3)[2]
    for index, axis in ((4, 0), (5, 1 - batch_first), (6, 1 - batch_first)):
        if context.has(index) and context.info(index).shape is not None:
            batch = context.facts.unify(batch, context.shape(index, min_rank=axis + 1)[axis])
    if batch_first:
        return [(batch, length, directions, hidden), *[(batch, directions, hidden)] * 2]
    return [(length, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


@rule("QuantizeLinear")
def quantize(context: NodeContext) -> Result:
    dtype = context.info(2).dtype if context.has(2) else numpy_type(context.attr("output_dtype") or 2)
    return Info(dtype, context.info().shape)


@rule("DequantizeLinear")
def dequantize(context: NodeContext) -> Result:
    dtype = numpy_type(context.attr("output_dtype")) if context.attr("output_dtype") else context.info(1).dtype
    return Info(dtype, context.info().shape)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(context: NodeContext) -> Result:
    return [Info(shape=context.info().shape), (), ()]
