"""Matrix products, normalisations, attention, recurrences and quantisation."""

from __future__ import annotations

import numpy as np

from ...ir.model import numpy_type
from ..context import Result, Site, UnknownError, rule
from ..expr import Dim
from ..facts import ContradictionError
from ..info import Info, Shape


@rule("MatMul", "MatMulInteger")
def matmul(site: Site) -> Result:
    left, right = site.shape(), site.shape(1)
    if not left or not right:
        raise ContradictionError("an operand is a scalar")
    site.facts.unify(left[-1], right[-2 if len(right) > 1 else 0])
    return (*site.broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


@rule("Gemm")
def gemm(site: Site) -> Result:
    rows, inner = site.shape()[:: -1 if site.attr("transA") else 1]
    depth, columns = site.shape(1)[:: -1 if site.attr("transB") else 1]
    site.facts.unify(inner, depth)
    if site.has(2):
        site.broadcast((rows, columns), site.shape(2))
    return rows, columns


def einsum_labels(site: Site) -> tuple[list[str], str]:
    """The equation's terms, with `...` spelled out in letters that it does not use."""
    equation = site.attr("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in "ZYXWVUTSRQPONMLKzyxwvutsrqponmlk" if letter not in equation)
    counts = [
        len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, site.shapes(), strict=True)
    ]
    batch = spare[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelled = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts, strict=True)]
    return spelled, result.replace("...", batch)


@rule("Einsum")
def einsum(site: Site) -> Result:
    terms, result = einsum_labels(site)
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, site.shapes(), strict=True):
        for letter, dim in zip(term, shape, strict=True):
            sizes[letter] = site.facts.broadcast(sizes.get(letter, 1), dim)
    return tuple(sizes[letter] for letter in result)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(site: Site) -> Result:
    shape, axis = site.shape(), site.axis(-1)
    site.broadcast(*site.shapes())
    statistics = Info(np.dtype(np.float32), (*shape[:axis], *[1] * (len(shape) - axis)))
    return [shape, statistics, statistics]


@rule("BatchNormalization", "InstanceNormalization")
def channel_norm(site: Site) -> Result:
    site.facts.unify(site.shape()[1], site.shape(1)[0])
    return [site.shape(), site.shape(1), site.shape(1)]


@rule("GroupNormalization", "LRN", "MeanVarianceNormalization", "Dropout")
def same_shape(site: Site) -> Result:
    return site.shape()


@rule("RotaryEmbedding")
def rotary_embedding(site: Site) -> Result:
    shape = site.shape()
    for given, expected in zip(site.shape(3 if site.has(3) else 1), (shape[0], shape[-2]), strict=False):
        site.facts.broadcast(given, expected)
    if site.has(3) and (extremes := site.info(3).extremes()):
        site.facts.require_at_least(site.shape(1)[0], extremes[1] + 1)
    return shape


def _by_heads(site: Site, index: int, attribute: str) -> Shape:
    shape = site.shape(index)
    if len(shape) == 4:
        return shape
    return shape[0], site.attr(attribute), shape[1], shape[2] // site.attr(attribute)


@rule("Attention")
def attention(site: Site) -> Result:
    batch, heads, queries, depth = _by_heads(site, 0, "q_num_heads")
    key, value = _by_heads(site, 1, "kv_num_heads"), _by_heads(site, 2, "kv_num_heads")
    unify = site.facts.unify
    batch, total = unify(unify(batch, key[0]), value[0]), unify(key[2], value[2])
    unify(depth, key[3])
    if site.has(4):
        unify(unify(batch, site.shape(4)[0]), site.shape(5)[0])
        total = total + unify(site.shape(4)[2], site.shape(5)[2])
    scores = (batch, heads, queries, total)
    if site.has(3) and site.opset < 24:  # later, a short mask is padded
        site.broadcast(scores, site.shape(3))
    output = (batch, heads, queries, value[3]) if len(site.shape()) == 4 else (batch, queries, heads * value[3])
    return [output, (batch, key[1], total, depth), (batch, value[1], total, value[3]), scores]


@rule("LSTM", "GRU", "RNN")
def recurrent(site: Site) -> Result:
    if site.attr("hidden_size") is None and site.info(2).shape is None:
        raise UnknownError
    batch_first = site.attr("layout", 0)
    length, batch = site.shape()[:2][:: -1 if batch_first else 1]
    site.facts.unify(site.shape()[2], site.shape(1)[2])
    directions, hidden = site.shape(1)[0], site.attr("hidden_size") or site.shape(2)[2]
    for index, axis in ((4, 0), (5, 1 - batch_first), (6, 1 - batch_first)):
        if site.has(index) and site.info(index).shape is not None:
            batch = site.facts.unify(batch, site.shape(index)[axis])
    if batch_first:
        return [(batch, length, directions, hidden), *[(batch, directions, hidden)] * 2]
    return [(length, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


@rule("QuantizeLinear")
def quantize(site: Site) -> Result:
    dtype = site.info(2).dtype if site.has(2) else numpy_type(site.attr("output_dtype") or 2)
    return Info(dtype, site.info().shape)


@rule("DequantizeLinear")
def dequantize(site: Site) -> Result:
    dtype = numpy_type(site.attr("output_dtype")) if site.attr("output_dtype") else site.info(1).dtype
    return Info(dtype, site.info().shape)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(site: Site) -> Result:
    return [Info(shape=site.info().shape), (), ()]
