"""The GELU family, and matmuls and convolutions with a transpose, a factor or an activation fused in.

before   FastGelu(x, bias)                       FusedMatMul<transB=1, alpha=a>(x, y)
after    Add -> Gelu<approximate="tanh">         MatMul(x, Transpose(y)) * a
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.builder import Value
from .expansion import Expansion, RefusedError, expands, refuse_any, standard_attributes

# activation: the attributes that its parameters become
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def swish(e: Expansion, x: Value, alpha: float = 1.0) -> Value:
    return x * e.call("Sigmoid", x * alpha)


def _gelu(e: Expansion, x: Value, bias: Value | None, approximate: str) -> Value:
    return e.cast(e.call("Gelu", e.sum(e.float32(x), bias and e.float32(bias)), approximate=approximate), x.dtype)


@expands("Gelu", "BiasGelu")
def gelu(e: Expansion, x: Value, bias: Value | None) -> Value:
    return _gelu(e, x, bias, "none")


@expands("FastGelu")
def fast_gelu(e: Expansion, x: Value, bias: Value | None) -> Value:
    return _gelu(e, x, bias, "tanh")


@expands("QuickGelu")
def quick_gelu(e: Expansion, x: Value, *, alpha: float = 1.702) -> Value:
    return e.cast(swish(e, e.float32(x), alpha), x.dtype)


@expands("GatedAdd")
def gated_add(e: Expansion, x: Value, y: Value, gate: Value, gate_weight: Value | None) -> Value:
    refuse_any(gate_weight=gate_weight)  # defined only in bfloat16, and only CUDA runs it
    return x + y * gate


@expands("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    e: Expansion,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Value:
    def arranged(x: Value, swaps: int, rows_first: int) -> Value:
        if not (swaps or rows_first) or e.rank(x) < 2:
            return x
        *leading, columns = range(e.rank(x))
        *batch, rows = [*leading[1:], 0] if rows_first else leading
        return e.transpose(x, [*batch, *((columns, rows) if swaps else (rows, columns))])

    return e.call("MatMul", arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


def _activate(e: Expansion, x: Value, activation: str, parameters: Sequence[float]) -> Value:
    if activation == "Clip":
        return e.call("Clip", x, *(np.array(bound, x.dtype) for bound in parameters))
    if activation and activation not in _PARAMETERS:
        raise RefusedError(f"with the activation {activation}")
    return e.call(activation, x, **dict(zip(_PARAMETERS[activation], parameters, strict=False))) if activation else x


@expands("FusedConv")
def fused_conv(
    e: Expansion,
    x: Value,
    weights: Value,
    bias: Value | None,
    skip: Value | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **standard: Any,
) -> Value:
    result = e.call("Conv", *filter(None, (x, weights, bias)), **standard_attributes("Conv", standard))
    return _activate(e, e.sum(result, skip), activation, activation_params)


@expands("FusedGemm")
def fused_gemm(
    e: Expansion,
    a: Value,
    b: Value,
    c: Value | None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **standard: Any,
) -> Value:
    result = e.call("Gemm", *filter(None, (a, b, c)), **standard_attributes("Gemm", standard))
    parameters = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activate(e, result, activation, parameters)
