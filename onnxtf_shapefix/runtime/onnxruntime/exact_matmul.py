"""Keep onnxruntime's integer products exact.

On x86 without VNNI its uint8 x int8 kernel saturates at 16 bits, and its own remedy is an optimiser pass, which the
oracle does not run. Adding 128 to the weights and to their zero point gives the same product from an exact kernel.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import analyse
from ...ir.model import Model, operand, set_operands
from ...ir.operators import MICROSOFT, key_of

# operator: the positions of its weights and of their zero point
PRODUCTS = {
    ("", "MatMulInteger"): (1, 3),
    ("", "ConvInteger"): (1, 3),
    ("", "QLinearMatMul"): (3, 5),
    ("", "QLinearConv"): (3, 5),
    (MICROSOFT, "QGemm"): (3, 5),
    (MICROSOFT, "QAttention"): (1, 7),
    (MICROSOFT, "DynamicQuantizeMatMul"): (1, 3),
    (MICROSOFT, "MatMulIntegerToFloat"): (1, 5),
}


def may_saturate(node: gs.Node) -> bool:
    weights = operand(node, PRODUCTS[key_of(node)][0])
    return not isinstance(weights, gs.Constant) or weights.values.dtype == np.int8


def make_weights_unsigned(model: Model, nodes: list[gs.Node]) -> None:
    analysis = analyse(model)
    for node in nodes:
        positions = PRODUCTS[key_of(node)]
        tensors = [operand(node, position) for position in positions]
        weights, zero = (np.zeros([], np.int8) if t is None else analysis.info(t).constant for t in tensors)
        is_unsigned = node.op == "DynamicQuantizeMatMul" or analysis.info(node.inputs[0]).dtype == np.uint8
        if weights is None or zero is None or not is_unsigned or weights.dtype != np.int8:
            continue
        for position, values in zip(positions, (weights, zero), strict=True):
            set_operands(node, position, [model.constant(values.view(np.uint8) ^ np.uint8(128))])
