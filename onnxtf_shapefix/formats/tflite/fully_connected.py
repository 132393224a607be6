"""Products with a weight, on LiteRT's fastest kernel.

before   BATCH_MATMUL(x, weight, adj_y)      after   FULLY_CONNECTED(x, weight)
"""

from __future__ import annotations

from ai_edge_litert import schema_py_generated as schema

from ...tflite.flatbuffer import LiteModel, Operator


def use_fully_connected(lite: LiteModel) -> None:
    """The converter would have chosen it, had it known that the weights are constant."""
    for graph in lite.model.subgraphs:
        for operator in graph.operators:
            if lite.kind(operator) != Operator.BATCH_MATMUL:
                continue
            weights, options = graph.tensors[operator.inputs[1]], operator.builtinOptions
            if weights.buffer in lite.streamed and len(weights.shape) == 2 and options.adjY and not options.adjX:
                operator.opcodeIndex = lite.opcode(Operator.FULLY_CONNECTED, 6)
                operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
                operator.builtinOptions = schema.FullyConnectedOptionsT()
                operator.builtinOptions.keepNumDims = True
                operator.inputs.append(-1)
