"""What onnxruntime's quantiser makes of a model that was optimised first.

before   DynamicQuantizeMatMul(x, w, scale, zero, bias)
after    DynamicQuantizeLinear(x) -> MatMulInteger(w) -> Cast -> Mul(both scales) -> Add(bias)
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder, Value
from ...ir.model import Model, operand
from ...ir.operators import MICROSOFT, key_of
from ...ir.rewrite import rewrite_nodes
from .expansion import Expansion, expands, standard_attributes


def expose_quantisers(model: Model) -> None:
    """Split each DynamicQuantizeMatMul into the two operators that onnxruntime fused into it.

    This is done to the original too: its quantised activations can then be compared with an artifact's, by name.
    """

    def split(builder: Builder, node: gs.Node) -> None:
        if key_of(node) == (MICROSOFT, "DynamicQuantizeMatMul") and 3 <= len(node.inputs) <= 5:
            x, weights, scale, zero, bias = (operand(node, index) for index in range(5))
            quantised, x_scale, x_zero = builder.results("DynamicQuantizeLinear", 3, x)
            node.op = "MatMulIntegerToFloat"
            node.inputs = [builder.tensor(item) for item in (quantised, weights, x_scale, scale, x_zero, zero, bias)]

    rewrite_nodes(model, split)


def integer_matmul(
    e: Expansion,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None,
    b_zero_point: Value | None,
    bias: Value | None,
) -> Value:
    """Multiply in integers, then scale the result. The scales and the bias are float32."""
    product = e.cast(e.call("MatMulInteger", a, b, a_zero_point, b_zero_point), np.float32)
    return e.sum(product * (a_scale * b_scale), bias)


@expands("MatMulIntegerToFloat")
def matmul_integer_to_float(
    e: Expansion,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None,
    b_zero_point: Value | None,
    bias: Value | None,
) -> Value:
    scales = e.float32(a_scale), e.float32(b_scale)
    return e.cast(integer_matmul(e, a, b, *scales, a_zero_point, b_zero_point, bias and e.float32(bias)), a_scale.dtype)


@expands("DynamicQuantizeLSTM")
def quantised_lstm(
    e: Expansion,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    **standard: Any,
) -> list[Value]:
    """Run an LSTM on the same 8-bit weights. onnxruntime's kernel also rounds its input and each state."""

    def dequantise(weights: Value, scale: Value, zero_point: Value) -> Value:
        # [directions, inputs, gates], with a scale for each direction, or for each direction and gate
        scale, zero_point = (e.call("Reshape", e.cast(part, np.float32), [0, 1, -1]) for part in (scale, zero_point))
        return e.transpose((e.cast(weights, np.float32) - zero_point) * scale, [0, 2, 1])

    matrices = dequantise(w, w_scale, w_zero_point), dequantise(r, r_scale, r_zero_point)
    operands = x, *matrices, bias, sequence_lens, initial_h, initial_c, peepholes
    return e.results("LSTM", 3, *operands, **standard_attributes("LSTM", standard))


@expands("QuantizeLinear", "DequantizeLinear")
def linear(e: Expansion, x: Value, scale: Value, zero_point: Value | None, *, axis: int = 1) -> Value:
    """Use the standard operator: ONNX has since taken up the 4- and 16-bit types that these were for."""
    return e.call(e.node.op, *filter(None, (x, scale, zero_point)), axis=axis)
