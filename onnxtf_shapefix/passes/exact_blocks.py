"""Keep onnxruntime's default optimiser from rounding the activations of a matmul with blocked weights.

before   MatMul(x, DequantizeLinear(integers))            it fuses these to a MatMulNBits with accuracy_level=4
after    MatMul(x, Reshape(DequantizeLinear(integers)))   it leaves these, as it would not leave an Identity
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..ir.builder import Builder
from ..ir.model import Model, producer
from ..ir.rewrite import rewrite_nodes


def keep_blocks_exact(model: Model) -> bool:
    """Put a Reshape before each such matmul. Return whether there was any."""
    return any(rewrite_nodes(model, _add_reshape))


def _add_reshape(builder: Builder, node: gs.Node) -> bool:
    source = producer(node.inputs[1], "DequantizeLinear") if node.op in ("MatMul", "Gemm") else None
    if not (source and source.attrs.get("block_size") and source.inputs[0].shape):
        return False
    node.inputs[1] = builder.op("Reshape", node.inputs[1], list(source.inputs[0].shape))
    return True
