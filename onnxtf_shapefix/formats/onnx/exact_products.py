"""Keep onnxruntime's integer products exact.

On x86 without VNNI its uint8 x int8 kernel saturates at 16 bits, and its own remedy is an optimiser pass, which the
oracle does not run. Adding 128 to the weights and to their zero point gives the same product from an exact kernel.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.model import all_nodes, operand
from ...ir.weights import map_file
from ...onnx_io.exporting import save
from ...onnx_io.importing import proto_graphs
from ...onnx_io.reading import load
from ...onnx_io.skeleton import parse_skeleton
from ...shapes.analysis import analyse

# operator: the positions of its weights and of their zero point
_PRODUCTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
}


def with_exact_products(path: Path) -> Path:
    """The file itself, or a temporary copy with unsigned weights."""
    graphs = proto_graphs(parse_skeleton(memoryview(map_file(path))).graph)
    if not any(node.op_type in _PRODUCTS for graph in graphs for node in graph.node):
        return path
    model = load(path)
    analysis = analyse(model)
    for node in [node for node in all_nodes(model.graph) if node.op in _PRODUCTS]:
        positions = _PRODUCTS[node.op]
        tensors = [operand(node, position) for position in positions]
        weights, zero = (np.zeros([], np.int8) if t is None else analysis.info(t).constant for t in tensors)
        if weights is None or zero is None or (analysis.info(node.inputs[0]).dtype, weights.dtype) != ("u1", "i1"):
            continue
        node.inputs.extend([gs.Variable.empty() for _ in range(positions[1] + 1 - len(node.inputs))])
        for position, values in zip(positions, (weights, zero), strict=True):
            node.inputs[position] = model.constant(values.view(np.uint8) ^ np.uint8(128))
    copy = Path(tempfile.mkdtemp()) / "model.onnx"
    save(model, copy, external=True)
    return copy
