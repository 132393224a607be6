"""Variables whose values go straight from their source to the checkpoint, a shard at a time.

TensorFlow saves variables that are all in memory. These hold a scalar while it does; the checkpoint is then replaced.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import fingerprinting_utils

from ...ir.packed import PackedWeight
from ...ir.weights import release_pages
from ...quantise.precision import contiguous
from .paths import without_wildcards

_SHARD_BYTES = 1 << 26
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class LateWeights:
    def __init__(self) -> None:
        self.module = tf.Module()
        self.module.weights = []
        self._variables: dict[str, tf.Variable] = {}
        self._sources: list[np.ndarray | PackedWeight] = []

    def bind(self, name: str, values: np.ndarray | PackedWeight) -> tf.Tensor:
        if name not in self._variables:
            with tf.init_scope(), tf.name_scope(""):
                # Pages that are never touched cost nothing.
                shaped = tf.raw_ops.Empty(shape=values.shape, dtype=values.dtype)
                variable = tf.Variable(shaped, trainable=False, name=f"weight_{len(self._sources)}")
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([], values.dtype))
            self._variables[name] = variable
            self._sources.append(values)
            self.module.weights.append(variable)
        # Gathering straight from a variable would make every later read of it a copy.
        return tf.convert_to_tensor(self._variables[name])

    def write(self, folder: Path) -> None:
        """Into the SavedModel that `module` was saved as."""
        if not self._sources:
            return
        prefix = folder / "variables" / "variables"
        with without_wildcards(prefix.parent) as readable:
            shard = {_OBJECT_GRAPH: tf.constant(tf.train.load_variable(f"{readable}/{prefix.name}", _OBJECT_GRAPH))}
        for file in prefix.parent.iterdir():
            file.unlink()
        parts, size = list[str](), 0
        for number, values in enumerate(self._sources):
            shard[f"weights/{number}/.ATTRIBUTES/VARIABLE_VALUE"] = tf.constant(contiguous(values))
            release_pages()
            size += values.nbytes
            if size >= _SHARD_BYTES or number == len(self._sources) - 1:
                parts.append(f"{prefix}_part{len(parts)}")
                tf.raw_ops.SaveV2(
                    prefix=parts[-1], tensor_names=list(shard), shape_and_slices=[""] * len(shard),
                    tensors=list(shard.values()),
                )  # fmt: skip
                shard, size = {}, 0
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False)
        with without_wildcards(folder) as readable:
            fingerprinting_utils.write_fingerprint(readable)
