"""TensorFlow's converter, given the traced graph as it is, with the shapes that the analysis found."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..tracing import Trace


class TracedConverter(tf.lite.TFLiteConverter):
    """The usual route copies the graph to freeze its variables, of which there are none.

    The copy is slow, and it drops every static dim that TensorFlow cannot infer by itself. After a slice of
    run-time length the channels would be unknown, and no convolution would convert.
    """

    def __init__(self, traced: Trace) -> None:
        super().__init__([traced.function])
        self._traced = traced

    def _freeze_concrete_function(self) -> tuple[Any, list[tf.Tensor], list[tf.Tensor], Any]:
        traced, graph = self._traced, self._traced.function.graph
        weights = [graph.get_tensor_by_name(f"{name}:0") for name in traced.weights]
        inputs, outputs = [*traced.inputs.values(), *weights], list(traced.outputs.values())
        return graph.as_graph_def(add_shapes=True), inputs, outputs, traced.function
