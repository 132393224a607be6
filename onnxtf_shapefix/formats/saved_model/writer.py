"""A SavedModel whose large weights are variables, so that they never pass through a GraphDef."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.packed import PackedWeight
from ...ir.weights import release_pages
from ...lowering.building import GraphBuilder
from ...lowering.target import Target
from ...onnx_io.exporting import unpack
from ..job import Artifact, Job
from ..precision import contiguous
from . import CAPABILITIES


def write(job: Job) -> list[Artifact]:
    variables: dict[str, tf.Variable] = {}

    def bind(name: str, values: np.ndarray | PackedWeight) -> tf.Tensor:
        if name not in variables:
            with tf.init_scope(), tf.name_scope(""):
                variables[name] = tf.Variable(contiguous(values), trainable=False, name=f"weight_{len(variables)}")
            release_pages()
        # Gathering straight from a variable would make every later read of it a copy.
        return tf.convert_to_tensor(variables[name])

    builder = GraphBuilder(
        unpack(job.model), job.signature, Target(CAPABILITIES, bind, dict(job.options.handler_options))
    )
    specs = builder.input_specs()

    @tf.function(autograph=False, input_signature=list(specs.values()))
    def serve(*tensors: Any) -> dict[str, tf.Tensor]:
        return builder(dict(zip(specs, tensors, strict=True)))

    signature = serve.get_concrete_function()
    module = tf.Module()
    module.weights = list(variables.values())
    folder = job.folder
    tf.saved_model.save(
        module,
        str(folder),
        {"serving_default": signature},
        tf.saved_model.SaveOptions(experimental_custom_gradients=False),
    )
    for variable in variables.values():  # the traced function outlives this call, and would keep the memory
        tf.raw_ops.DestroyResourceOp(resource=variable.handle)
    extras = [path for path in (folder / "fingerprint.pb",) if path.exists()]
    return [
        Artifact("saved_model", folder, (*sorted((folder / "variables").iterdir()), *extras, folder / "saved_model.pb"))
    ]
