"""QLinearConv and its kin, spelled out as their definition: dequantise, compute in floats, quantise.

before   QLinearConv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero)
after    DequantizeLinear(x), DequantizeLinear(w) -> Conv -> QuantizeLinear
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..errors import ConversionError
from ..ir.model import Builder, describe, detach, operand
from ..shapes.analysis import Analysis

# operator: (its float form, where its quantised operands are, where the result's scale is, where a bias is).
# A scale follows each quantised operand, and a zero point each scale. Most of these are onnxruntime's own.
_FORMS = {
    **{f"QLinear{op}": (op, slice(0, 6), 6, None) for op in ("Add", "Mul", "MatMul")},
    **{f"QLinear{op}": (op, slice(0, 3), 3, None) for op in ("Sigmoid", "LeakyRelu", "AveragePool")},
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(0, 3), 3, None),
    "QLinearConcat": ("Concat", slice(2, None), 0, None),
    "QLinearConv": ("Conv", slice(0, 6), 6, 8),
    "QGemm": ("Gemm", slice(0, 6), 7, 6),
}


def is_integer_operator(node: gs.Node) -> bool:
    return node.op in _FORMS and (node.domain or "") in ("", "com.microsoft")


def in_floats(analysis: Analysis, node: gs.Node) -> list[gs.Node]:
    kind, operands, scale_at, bias_at = _FORMS[node.op]
    builder, attrs, result = Builder(analysis.model, node.name), dict(node.attrs), node.outputs[0]
    if attrs.pop("channels_last", 0):
        raise ConversionError(f"{describe(node)} is channels-last. Export the model before onnxruntime optimises it.")

    def real(position: int) -> gs.Tensor:
        return builder.op("Cast", node.inputs[position], to=onnx.TensorProto.FLOAT)

    # The axes along which scales may vary.
    axes = {"Conv": (1, 0), "MatMul": (-2, -1), "Gemm": (0, 1 - attrs.get("transB", 0))}.get(kind)
    starts, floats = range(len(node.inputs))[operands][::3], list[gs.Tensor]()
    for number, start in enumerate(starts):
        zero, axis = filter(None, [operand(node, start + 2)]), axes[number] if axes else 0
        floats.append(builder.op("DequantizeLinear", node.inputs[start], real(start + 1), *zero, axis=axis))
    if bias_at is not None and operand(node, bias_at):
        floats.append(builder.op("Mul", real(bias_at), builder.op("Mul", real(1), real(4))))
        attrs |= {"beta": attrs.get("alpha", 1.0)} if kind == "Gemm" else {}
    computed = builder.op(kind, *floats, **attrs)
    scale = real(scale_at) if operand(node, scale_at) else None
    offset = operand(node, scale_at + 1) or builder.tensor(np.zeros([], analysis.info(node.inputs[starts[0]]).dtype))
    detach(node)
    builder.op(*(("QuantizeLinear", computed, scale, offset) if scale else ("Identity", computed)), out=result)
    return builder.nodes
