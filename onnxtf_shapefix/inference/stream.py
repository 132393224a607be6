"""Run a streaming model, such as a denoiser, chunk by chunk."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadInputError
from ..formats.tflite_static.dispatch import read_sizes
from ..formats.tflite_static.manifest import evaluate, read_manifest
from ..options import PathLike
from ..runtime.runner import Tensors
from .artifacts import find_artifact, open_runner


class Stream:
    """Loads a static folder into this process, and carries the model's state from each call to the next."""

    def __init__(self, folder: PathLike) -> None:
        format, path = find_artifact(Path(folder))
        if not (format.has_fixed_shapes and read_manifest(path).states):
            raise BadInputError(
                f"{folder} is not a streaming model of fixed shapes. Convert one whose state is an input and an "
                "output of like names, with --to tflite_static."
            )
        self._manifest, self._runner = read_manifest(path), open_runner(path)
        self.state: Tensors = {}  # by the names of its inputs; what is missing starts as zeros

    def run(self, inputs: Mapping[str, Any]) -> Tensors:
        """The outputs for the next chunk, without the state."""
        manifest = self._manifest
        feed = self.state | {name: np.asarray(values) for name, values in inputs.items()}
        sizes = read_sizes(manifest, feed)
        for name in manifest.states.keys() - feed.keys():
            feed[name] = np.zeros([evaluate(dim, sizes) for dim in manifest.inputs[name].shape or ()], np.float32)
        try:
            outputs = self._runner.run(feed)
        except RuntimeError as error:
            raise BadInputError(str(error)) from None
        self.state = {name: outputs[source] for name, source in manifest.states.items()}
        return {name: values for name, values in outputs.items() if name not in manifest.states.values()}
