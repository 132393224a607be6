"""Build a model's graph for one runtime, with its large weights left out as placeholders."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..ir.capabilities import Can
from ..ir.model import Model
from ..ir.packed import PackedWeight
from ..lowering.model_function import GraphBuilder
from ..lowering.target import Target
from ..onnx_io.exporter import unpack
from .job import Job


@dataclass
class Trace:
    model: Model
    function: Any  # its graph holds the inputs, the outputs and the weights' placeholders
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]
    weights: dict[str, Any]  # arrays and PackedWeights, by the name of their placeholder
    nonempty_axes: list[tuple[int, int]]  # (position of an input, axis)


def trace(job: Job, capabilities: Can, inline_weights: bool = False, quantised: bool = False) -> Trace:
    inputs, outputs, weights = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    placeholders: dict[str, tf.Tensor] = {}
    graphs: list[tf.Graph] = []

    def bind(name: str, values: np.ndarray | PackedWeight) -> tf.Tensor:
        if name not in placeholders:
            with graphs[0].as_default(), graphs[0].name_scope(None):  # even when asked from inside a branch
                placeholders[name] = tf.compat.v1.placeholder(values.dtype, values.shape, f"weight_{len(weights)}")
            weights[placeholders[name].op.name] = values
        return placeholders[name]

    target = Target(capabilities, None if inline_weights else bind, dict(job.options.handler_options), quantised)
    builder = GraphBuilder(unpack(job.model), job.signature, target)

    def build() -> None:
        graphs.append(tf.compat.v1.get_default_graph())
        for name, spec in builder.input_specs().items():
            inputs[name] = tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
        outputs.update({name: tf.identity(result, name) for name, result in builder(inputs).items()})

    function = tf.compat.v1.wrap_function(build, [])
    return Trace(builder.analysis.model, function, inputs, outputs, weights, builder.nonempty_axes())
