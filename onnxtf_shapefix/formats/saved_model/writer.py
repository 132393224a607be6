"""A SavedModel whose large weights are variables, so that they never pass through a GraphDef."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...lowering.model_function import GraphBuilder
from ...lowering.target import Target
from ...onnx_io.exporter import unpack
from ..job import Artifact, Job
from . import CAPABILITIES
from .checkpoint import LateWeights


def write(job: Job) -> list[Artifact]:
    weights = LateWeights()
    target = Target(CAPABILITIES, weights.bind, dict(job.options.handler_options))
    builder = GraphBuilder(unpack(job.model), job.signature, target)
    specs = builder.input_specs()

    @tf.function(autograph=False, input_signature=list(specs.values()))
    def serve(*tensors: Any) -> dict[str, tf.Tensor]:
        return builder(dict(zip(specs, tensors, strict=True)))

    signature = serve.get_concrete_function()
    weights.module.serve = weights.module.serving_default = _keras_endpoint(serve, specs)
    folder = job.folder
    tf.saved_model.save(
        weights.module,
        str(folder),
        {"serving_default": signature},
        tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )
    weights.write(folder)
    extras = [path for path in (folder / "fingerprint.pb",) if path.exists()]
    return [
        Artifact("saved_model", folder, (*sorted((folder / "variables").iterdir()), *extras, folder / "saved_model.pb"))
    ]


def _keras_endpoint(serve: Any, specs: dict[str, tf.TensorSpec]) -> Any:
    """Wrap the model for Keras 3's TFSMLayer, which passes all inputs as one argument: a dict, a list or a tensor.

    The layer looks for an attribute with the name of its endpoint before it looks among the signatures.
    """

    @tf.function(autograph=False)
    def endpoint(inputs: Any) -> dict[str, tf.Tensor]:
        return serve(*([inputs[name] for name in specs] if isinstance(inputs, dict) else tf.nest.flatten(inputs)))

    in_order = list(specs.values())
    for form in (specs, in_order[0] if len(specs) == 1 else in_order):
        endpoint.get_concrete_function(form)
    return endpoint
