"""Keep onnxruntime's default optimiser from rounding the activations of a product with blocked weights.

before   MatMul(x, DequantizeLinear(codes))            it fuses these to a MatMulNBits with accuracy_level=4
after    MatMul(x, Reshape(DequantizeLinear(codes)))   it leaves these, as it would not leave an Identity
"""

from __future__ import annotations

from ..ir.model import Builder, Model, all_graphs, producer


def keep_blocks_exact(model: Model) -> bool:
    """Whether there was such a product."""
    found = False
    for graph in all_graphs(model.graph):
        nodes = []
        for node in graph.nodes:
            source = producer(node.inputs[1], "DequantizeLinear") if node.op in ("MatMul", "Gemm") else None
            if source and source.attrs.get("block_size") and source.inputs[0].shape:
                builder, found = Builder(model, node.name), True
                node.inputs[1] = builder.op("Reshape", node.inputs[1], list(source.inputs[0].shape))
                nodes += builder.nodes
            nodes.append(node)
        graph.nodes = nodes
    return found
