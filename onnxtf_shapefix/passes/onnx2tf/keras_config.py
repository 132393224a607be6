"""Keep Keras from writing a large model's weights as JSON, which onnx2tf's TFLite conversions ask for and never read.

    before   x
    after    x + Cast((n - n) / 2), where n is a size of x

For GPT-2 that text takes more than a quarter of an hour and 18 GB. The handler of an integer Div passes Keras an
argument that JSON cannot hold; Keras then gives the text up, and TensorFlow goes on without. Layers are written from
the deepest on, so the Div goes before all others. Keras cannot save such a model as .h5 or .keras.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from ...ir.builder import Builder
from ...ir.model import Model, onnx_type
from ...ir.rewrite import redirect
from ...results import Change

LARGE_BYTES = 1 << 24


def forgo_keras_config(model: Model) -> list[Change]:
    graph, depths = model.graph, Counter[str]()
    for node in reversed(graph.nodes):
        depth = 1 + max(depths[tensor.name] for tensor in node.outputs)
        depths |= {tensor.name: depth for tensor in node.inputs}
    numbers = [tensor for tensor in graph.inputs if tensor.shape and tensor.dtype in (np.float32, np.int32, np.int64)]
    if not numbers:
        return []
    first, builder = max(numbers, key=lambda tensor: depths[tensor.name]), Builder(model, "no_config")
    size = builder.op("Gather", builder.op("Shape", first), 0)
    zero = builder.op("Cast", builder.op("Div", builder.op("Sub", size, size), 2), to=onnx_type(first.dtype))
    redirect(model, {first.name: builder.op("Add", first, zero)})
    graph.nodes = [*builder.nodes, *graph.nodes]
    return [Change("Keras's configuration", builder.nodes[-1].name, "keeps the weights from being written as JSON")]
