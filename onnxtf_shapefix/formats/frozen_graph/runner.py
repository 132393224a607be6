"""A TensorFlow 1 GraphDef. Its outputs are the Identity nodes that nothing reads."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tensorflow as tf

from ...options import Options
from ...runtime.runner import Interface, Tensors
from ..saved_model.runner import ports


class FrozenGraphRunner:
    def __init__(self, path: Path, options: Options) -> None:
        graph = tf.Graph()
        with graph.as_default():
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        operations = graph.get_operations()
        self.inputs = {op.name: op.outputs[0] for op in operations if op.type == "Placeholder"}
        ends = [
            op for op in operations if op.type == "Identity" and "/" not in op.name and not op.outputs[0].consumers()
        ]
        self.outputs = {op.name: op.outputs[0] for op in ends}
        self.session = tf.compat.v1.Session(graph=graph)
        self.interface = Interface(ports(self.inputs), ports(self.outputs))

    def run(self, feed: Tensors) -> Tensors:
        results = self.session.run(self.outputs, {self.inputs[name]: value for name, value in feed.items()})
        return {name: np.asarray(value) for name, value in results.items()}
