"""A Keras file, loaded by tf_keras, with which onnx2tf writes it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

from ...options import Options
from ...runtime.runner import Interface, Tensors
from ..saved_model.runner import ports


class KerasRunner:
    def __init__(self, path: Path, options: Options) -> None:
        self.model = model = tf_keras.models.load_model(str(path), compile=False)
        inputs = dict(zip(model.input_names, model.inputs, strict=True))
        self.interface = Interface(ports(inputs), ports(dict(zip(model.output_names, model.outputs, strict=True))))
        # Traced once for any size; run eagerly, each layer costs a millisecond.
        self.function = tf.function(model, [[tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]], autograph=False)

    def run(self, feed: Tensors) -> Tensors:
        results = self.function([np.atleast_1d(feed[name]) for name in self.model.input_names])
        return dict(zip(self.model.output_names, map(np.asarray, tf.nest.flatten(results)), strict=True))
