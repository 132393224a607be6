"""Put matmuls with a weight on LiteRT's fastest kernel.

before   BATCH_MATMUL(x, weight, adj_y)      after   FULLY_CONNECTED(x, weight)
"""

from __future__ import annotations

from ai_edge_litert import schema_py_generated as schema

from .flatbuffer import LiteModel
from .graph import Operator, record


def use_fully_connected(lite: LiteModel) -> None:
    """Do what the converter would have done, had it known that the weights are constant."""
    for graph in lite.subgraphs:
        for operator in graph.operators:
            if operator.kind != Operator.BATCH_MATMUL:
                continue
            weights, options = graph.tensors[operator.inputs[1]], operator.builtinOptions
            if weights.buffer in lite.streamed and len(weights.dims) == 2 and options.adjY and not options.adjX:
                lite.set_kind(operator, Operator.FULLY_CONNECTED, 6)
                operator.set_options(record(schema.FullyConnectedOptionsT, keepNumDims=True))
                operator.inputs.append(-1)
