"""Decompose onnxruntime's fused and block-quantised operators into standard ONNX.

    before   SkipSimplifiedLayerNormalization(x, skip, gain)    MatMulNBits(x, bytes, scales)
    after    Add -> Mul, ReduceMean, Sqrt, Div -> Mul           MatMul(x, Transpose(DequantizeLinear(uint4, scales)))

This runs before everything else, so no later stage knows these operators. Each is one function under `@expands`.
"""

# Importing the expansions registers them.
from . import (  # noqa: F401
    activations,
    attention,
    experts,
    grouped_attention,
    normalisation,
    recurrence,
    rotary,
    standard_attention,
    weights,
)
from .driver import Expanded, expand_fused
from .quantised import expose_quantisers

__all__ = ["Expanded", "expand_fused", "expose_quantisers"]
