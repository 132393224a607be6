"""QLinearConv and its kin, spelled out as their definition: dequantise, compute in floats, quantise.

before   QLinearConv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero)
after    DequantizeLinear(x), DequantizeLinear(w) -> Conv -> QuantizeLinear
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..errors import ConversionError
from ..ir.builder import Builder
from ..ir.model import all_graphs, describe, detach, operand
from ..ir.operators import operator_of
from .opsets import over_flattened_axes


def is_integer_operator(node: gs.Node) -> bool:
    return operator_of(node).float_form is not None


def spell_out(analysis: Analysis, is_chosen: Callable[[gs.Node], bool] = is_integer_operator) -> None:
    for graph in all_graphs(analysis.model.graph):
        parts = (in_floats(analysis, node) if is_chosen(node) else [node] for node in list(graph.nodes))
        graph.nodes = [node for part in parts for node in part]


def in_floats(analysis: Analysis, node: gs.Node) -> list[gs.Node]:
    form = operator_of(node).float_form
    assert form
    kind, scale_at, bias_at = form.op, form.result_scale, form.bias
    builder, attrs, result = Builder(analysis.model, node.name), dict(node.attrs), node.outputs[0]
    if attrs.pop("channels_last", 0):
        raise ConversionError(f"{describe(node)} is channels-last. Export the model before onnxruntime optimises it.")

    def real(position: int) -> gs.Tensor:
        return builder.op("Cast", node.inputs[position], to=onnx.TensorProto.FLOAT)

    # The axes along which scales may vary.
    axes = {"Conv": (1, 0), "MatMul": (-2, -1), "Gemm": (0, 1 - attrs.get("transB", 0))}.get(kind)
    starts, floats = form.quantised_operands(len(node.inputs)), list(node.inputs[: form.plain])
    for number, start in enumerate(starts):
        zero, axis = filter(None, [operand(node, start + 2)]), axes[number] if axes else 0
        floats.append(builder.op("DequantizeLinear", node.inputs[start], real(start + 1), *zero, axis=axis))
    if bias_at is not None and operand(node, bias_at):
        floats.append(builder.op("Mul", real(bias_at), builder.op("Mul", real(1), real(4))))
        attrs |= {"beta": attrs.get("alpha", 1.0)} if kind == "Gemm" else {}
    if attrs.pop("opset", 13) < 13:  # of the Softmax that it stands for
        computed = over_flattened_axes(builder, kind, floats[0], attrs.get("axis", -1))
    else:
        computed = builder.op(kind, *floats, **attrs)
    scale = real(scale_at) if operand(node, scale_at) else None
    offset = operand(node, scale_at + 1) or builder.tensor(np.zeros([], analysis.info(node.inputs[starts[0]]).dtype))
    detach(node)
    builder.op(*(("QuantizeLinear", computed, scale, offset) if scale else ("Identity", computed)), out=result)
    return builder.nodes
