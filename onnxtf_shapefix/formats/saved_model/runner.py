"""A SavedModel, through its serving signature."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.signature import keyword
from ...options import Options
from ...runtime.runner import Interface, Port, Tensors
from .paths import without_wildcards


class SavedModelRunner:
    def __init__(self, path: Path, options: Options) -> None:
        with without_wildcards(path) as readable:
            self.loaded = tf.saved_model.load(readable)
        if "serving_default" not in self.loaded.signatures:
            raise ValueError("it has no serving_default signature")
        self.function = self.loaded.signatures["serving_default"]
        # The keys are Python keywords; each spec has the name that the signature gives to a server.
        specs = self.function.structured_input_signature[1]
        inputs = {spec.name if keyword(spec.name or "") == key else key: spec for key, spec in specs.items()}
        self.interface = Interface(ports(inputs), ports(self.function.structured_outputs))

    def run(self, feed: Tensors) -> Tensors:
        results = self.function(**{keyword(name): tf.constant(value) for name, value in feed.items()})
        return {name: np.asarray(value) for name, value in results.items()}


def ports(specs: dict[str, Any]) -> dict[str, Port]:
    return {
        name: Port(s.dtype.name, None if s.shape.rank is None else tuple(s.shape.as_list()))
        for name, s in specs.items()
    }
