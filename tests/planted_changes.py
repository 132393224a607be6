"""Changes to a decoder that a golden file must catch. Each edits an ONNX model whose first output is the logits."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_LONGEST = 4096


def _scale_a_matrix(model, factor):
    matrices = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]
    tensor = matrices[len(matrices) // 2]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name))


def _scale_logits(model, positions):
    """Multiply the logits at these positions of the input by 1.01."""
    logits, factors = model.graph.output[0].name, np.ones((_LONGEST, 1), np.float32)
    factors[positions] = 1.01
    for node in model.graph.node:
        node.output[:] = ["planted/logits" if name == logits else name for name in node.output]
    constants = {"planted/factors": factors, "planted/zero": np.array([0]), "planted/one": np.array([1])}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    model.graph.node.extend(
        [
            helper.make_node("Shape", ["planted/logits"], ["planted/shape"]),
            helper.make_node("Gather", ["planted/shape", "planted/one"], ["planted/length"]),
            helper.make_node("Slice", ["planted/factors", "planted/zero", "planted/length"], ["planted/gain"]),
            helper.make_node("Mul", ["planted/logits", "planted/gain"], [logits]),
        ]
    )


CHANGES = {
    "a zeroed matrix": lambda model: _scale_a_matrix(model, 0),
    "a 1% gain in one matrix": lambda model: _scale_a_matrix(model, 1.01),
    "a 1% gain at one position": lambda model: _scale_logits(model, 300),
    "a 1% gain past length 512": lambda model: _scale_logits(model, slice(512, None)),
}


def plant(change, source, target):
    model = onnx.load(source)
    CHANGES[change](model)
    onnx.save(model, target)
    return target
