"""What onnxruntime's quantiser makes of a model that was optimised first.

before   DynamicQuantizeMatMul(x, w, scale, zero, bias)
after    DynamicQuantizeLinear(x) -> MatMulInteger(w) -> Cast -> Mul(both scales) -> Add(bias)
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.model import Model, all_graphs, operand
from ...ir.operators import MICROSOFT, key_of
from .expansion import Expansion, Tensor, expands


def expose_quantisers(model: Model) -> None:
    """DynamicQuantizeMatMul becomes the two operators that onnxruntime fused into it.

    This is done to the original too: its quantised activations can then be compared with an artifact's, by name.
    """
    for graph in all_graphs(model.graph):
        nodes = []
        for node in graph.nodes:
            if key_of(node) == (MICROSOFT, "DynamicQuantizeMatMul") and 3 <= len(node.inputs) <= 5:
                x, weights, scale, zero, bias = (operand(node, index) or gs.Variable.empty() for index in range(5))
                made = [model.variable(f"{node.name}/{part}") for part in ("quantised", "scale", "zero_point")]
                name = model.node_names.claim(f"{node.name}/DynamicQuantizeLinear")
                nodes.append(gs.Node("DynamicQuantizeLinear", name, {}, [x], made))
                node.op, node.inputs = "MatMulIntegerToFloat", [made[0], weights, made[1], scale, made[2], zero, bias]
            nodes.append(node)
        graph.nodes = nodes


def integer_product(
    e: Expansion,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None,
    b_zero_point: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The scales and the bias are float32."""
    product = e.cast(e.op("MatMulInteger", a, b, a_zero_point, b_zero_point), np.float32)
    return e.add(e.op("Mul", product, e.op("Mul", a_scale, b_scale)), bias)


@expands("MatMulIntegerToFloat")
def matmul_integer_to_float(
    e: Expansion,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None,
    b_zero_point: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    scales = e.wide(a_scale), e.wide(b_scale)
    return e.like(integer_product(e, a, b, *scales, a_zero_point, b_zero_point, bias and e.wide(bias)), a_scale)


@expands("DynamicQuantizeLSTM")
def quantised_lstm(
    e: Expansion,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    **standard: Any,
) -> list[Tensor]:
    """An LSTM on the same 8-bit weights. onnxruntime's kernel also rounds its input, and its state at each step."""

    def real(weights: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        # [directions, inputs, gates], with a scale for each direction, or for each direction and gate
        step, zero = (e.op("Reshape", e.cast(part, np.float32), [0, 1, -1]) for part in (scale, zero_point))
        return e.op("Transpose", e.op("Mul", e.op("Sub", e.cast(weights, np.float32), zero), step), perm=[0, 2, 1])

    matrices = real(w, w_scale, w_zero_point), real(r, r_scale, r_zero_point)
    operands = x, *matrices, bias, sequence_lens, initial_h, initial_c, peepholes
    return e.results("LSTM", 3, *operands, **e.attributes_of("LSTM", standard))


@expands("QuantizeLinear", "DequantizeLinear")
def linear(e: Expansion, x: Tensor, scale: Tensor, zero_point: Tensor | None, *, axis: int = 1) -> Tensor:
    """onnxruntime's own, for the 4- and 16-bit types that ONNX took up later."""
    return e.op(e.node.op, *filter(None, (x, scale, zero_point)), axis=axis)
