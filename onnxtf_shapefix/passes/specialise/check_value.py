"""Let a caller see that a call ran to its end, in a runtime that reports no failure.

    check_out = check_in + Cast(Tanh(the first element of each final output) < -2)

The added term is 0 for any value, NaN too. It only makes the runtime compute the check after all else.
Without the Tanh, the lowering would take the comparison for a reason to compute the outputs to the last bit, slowly.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, uncopied

# A GPU fuses a chain of additions into one shader, which may read only 16 tensors. A reduction ends the fusing.
_TERMS_PER_SUM = 6


def add_check_value(model: Model, input_name: str, output_name: str) -> None:
    """Add the input and the output to a model whose outputs are declared with fixed shapes."""
    graph, builder = model.graph, Builder(model, "check")
    given, result = (gs.Variable(name, np.dtype(np.float32), [1]) for name in (input_name, output_name))
    terms = []
    for tensor in list(filter(_is_final, graph.outputs)):
        rank = len(tensor.shape or ())
        corner = builder.op("Slice", tensor, [0] * rank, [1] * rank) if rank else tensor
        squashed = builder.call("Tanh", builder.cast(builder.reshape(corner, [1]), np.float32))
        terms.append(builder.cast(squashed < -2.0, np.float32))
    total = builder.value(given, np.float32)
    for start in range(0, len(terms), _TERMS_PER_SUM):
        joined = builder.call("Concat", total, *terms[start : start + _TERMS_PER_SUM], axis=0)
        total = builder.reduce("ReduceSum", joined, [0])
    builder.op("Identity", total, out=result)
    graph.nodes = [*graph.nodes, *builder.nodes]
    graph.inputs = [*graph.inputs, given]
    graph.outputs = [*graph.outputs, result]


def _is_final(output: gs.Tensor) -> bool:
    """Whether the output is computed, has elements, and is not used, nor a copy of what is used, for another."""
    source = uncopied(output)
    is_used = any(node.op != "Identity" for node in (*source.outputs, *output.outputs))
    return bool(source.inputs) and not is_used and 0 not in (output.shape or ())
