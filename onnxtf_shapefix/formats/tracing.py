"""Build a model's graph for one runtime, with its large weights left out as placeholders."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..ir.model import Model
from ..lowering.building import GraphBuilder
from ..lowering.target import Runtime, Target
from ..onnx_io.exporting import unpack
from .job import Job


@dataclass
class Trace:
    model: Model
    function: Any  # takes the inputs, then the weights
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]
    weights: dict[str, np.ndarray]  # by the name of their placeholder


def trace(job: Job, runtime: Runtime, inline_weights: bool = False) -> Trace:
    inputs, outputs, weights = dict[str, Any](), dict[str, Any](), dict[str, np.ndarray]()
    placeholders: dict[str, tf.Tensor] = {}
    graphs: list[tf.Graph] = []

    def bind(name: str, values: np.ndarray) -> tf.Tensor:
        if name not in placeholders:
            with graphs[0].as_default(), graphs[0].name_scope(None):  # even when asked from inside a branch
                placeholders[name] = tf.compat.v1.placeholder(values.dtype, values.shape, f"weight_{len(weights)}")
            weights[placeholders[name].op.name] = values
        return placeholders[name]

    target = Target(runtime, None if inline_weights else bind, job.handler_options)
    builder = GraphBuilder(unpack(job.model), job.signature, target)

    def build() -> None:
        graphs.append(tf.compat.v1.get_default_graph())
        for name, spec in builder.input_specs().items():
            inputs[name] = tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
        outputs.update({name: tf.identity(result, name) for name, result in builder(inputs).items()})

    whole = tf.compat.v1.wrap_function(build, [])
    function = whole.prune([*inputs.values(), *placeholders.values()], list(outputs.values()))
    return Trace(builder.analysis.model, function, inputs, outputs, weights)
