"""Let a caller see that a call ran to its end, in a runtime that reports no failure.

    check_out = check_in + Cast(Abs(the first element of each output) < -1)

The added term is 0 for any value, NaN too. It only makes the runtime compute the check after all the outputs.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...analysis.shapes.analysis import analyse
from ...ir.builder import Builder
from ...ir.model import Model


def add_check_value(model: Model, input_name: str, output_name: str) -> None:
    """Add the input and the output to a model of fixed shapes."""
    analysis, graph, builder = analyse(model), model.graph, Builder(model, "check")
    given, result = (gs.Variable(name, np.dtype(np.float32), [1]) for name in (input_name, output_name))
    computed = [t for t in graph.outputs if t.inputs and 0 not in (analysis.info(t).shape or ())]
    earlier = Flow(analysis).upstream([operand for tensor in computed for operand in tensor.inputs[0].inputs])
    total = builder.value(given, np.float32)
    for tensor in (tensor for tensor in computed if tensor.name not in earlier):
        rank = len(analysis.info(tensor).shape or ())
        corner = builder.op("Slice", tensor, [0] * rank, [1] * rank) if rank else tensor
        size = builder.call("Abs", builder.cast(builder.reshape(corner, [1]), np.float32))
        total = total + builder.cast(size < -1.0, np.float32)
    builder.op("Identity", total, out=result)
    graph.nodes = [*graph.nodes, *builder.nodes]
    graph.inputs = [*graph.inputs, given]
    graph.outputs = [*graph.outputs, result]
