"""The GELU family, and products with a transpose, a factor or an activation fused in.

before   FastGelu(x, bias)                       FusedMatMul<transB=1, alpha=a>(x, y)
after    Add -> Gelu<approximate="tanh">         MatMul(x, Transpose(y)) * a
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .expansion import Expansion, RefusedError, Tensor, expands

# activation: the attributes that its parameters become
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _gelu(e: Expansion, x: Tensor, bias: Tensor | None, approximate: str) -> Tensor:
    return e.like(e.op("Gelu", e.add(e.wide(x), bias and e.wide(bias)), approximate=approximate), x)


@expands("Gelu", "BiasGelu")
def gelu(e: Expansion, x: Tensor, bias: Tensor | None) -> Tensor:
    return _gelu(e, x, bias, "none")


@expands("FastGelu")
def fast_gelu(e: Expansion, x: Tensor, bias: Tensor | None) -> Tensor:
    return _gelu(e, x, bias, "tanh")


@expands("QuickGelu")
def quick_gelu(e: Expansion, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    scaled = e.wide(x) if alpha == 1 else e.op("Mul", e.wide(x), alpha)
    return e.like(e.op("Mul", e.wide(x), e.op("Sigmoid", scaled)), x)


@expands("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    e: Expansion,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Tensor:
    def arranged(x: Tensor, swaps: int, rows_first: int) -> Tensor:
        if not (swaps or rows_first) or e.rank(x) < 2:
            return x
        *leading, columns = range(e.rank(x))
        *batch, rows = [*leading[1:], 0] if rows_first else leading
        return e.op("Transpose", x, perm=[*batch, *((columns, rows) if swaps else (rows, columns))])

    product = e.op("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else e.op("Mul", product, np.array(alpha, e.dtype(a)))


def _activated(e: Expansion, x: Tensor, activation: str, parameters: Sequence[float], dtype: np.dtype) -> Tensor:
    if activation == "Clip":
        return e.op("Clip", x, *(np.array(bound, dtype) for bound in parameters))
    if activation and activation not in _PARAMETERS:
        raise RefusedError(f"with the activation {activation}")
    return e.op(activation, x, **dict(zip(_PARAMETERS[activation], parameters, strict=False))) if activation else x


@expands("FusedConv")
def fused_conv(
    e: Expansion,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **standard: Any,
) -> Tensor:
    result = e.op("Conv", *filter(None, (x, weights, bias)), **e.attributes_of("Conv", standard))
    return _activated(e, e.add(result, skip), activation, activation_params, e.dtype(x))


@expands("FusedGemm")
def fused_gemm(
    e: Expansion,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **standard: Any,
) -> Tensor:
    result = e.op("Gemm", *filter(None, (a, b, c)), **e.attributes_of("Gemm", standard))
    parameters = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activated(e, result, activation, parameters, e.dtype(a))
