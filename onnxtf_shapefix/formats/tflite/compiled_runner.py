"""LiteRT's CompiledModel, called as docs/compiled-model.md tells its users to."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.tensor_buffer import TensorBuffer

from ...options import Options
from ...runtime.runner import NotInstalledError, Tensors
from .runner import TfliteRunner

_BUFFER_TYPES = {"bool", "float16", "float32", "int8", "int32", "int64", "uint8"}


class CompiledRunner(TfliteRunner):
    """The Interpreter runs first, to learn the outputs' shapes: CompiledModel writes past a buffer that is short."""

    def __init__(self, path: Path, options: Options) -> None:
        if not hasattr(CompiledModel, "resize_input_tensor_by_name"):
            raise NotInstalledError(f"it cannot resize its inputs in ai-edge-litert {ai_edge_litert.__version__}")
        super().__init__(path, options)
        types = {np.dtype(detail["dtype"]).name for detail in (*self.inputs.values(), *self.outputs.values())}
        if lacking := sorted(types - _BUFFER_TYPES):
            raise NotInstalledError(f"it has no buffers of {lacking[0]}")
        self.model = CompiledModel.from_file(str(path))
        self.key = next(iter(self.model.get_signature_list()))

    def _invoke(self, feed: Tensors) -> Tensors:
        try:
            shapes = {name: np.shape(values) for name, values in super()._invoke(feed).items()}
        except (RuntimeError, ValueError):
            self._run_compiled(feed, {})  # this should refuse too
            return {}
        return self._run_compiled(feed, shapes)

    def _run_compiled(self, feed: Tensors, shapes: dict[str, tuple[int, ...]]) -> Tensors:
        model, key = self.model, self.key
        for name, values in feed.items():
            if values.ndim:
                model.resize_input_tensor_by_name(key, name, values.shape)
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in feed}
        for name, values in feed.items():
            inputs[name].write(values)
        outputs = {name: self._output_buffer(name, shapes.get(name)) for name in self.outputs}
        model.run_by_name(key, inputs, outputs)
        return {
            name: outputs[name].read(math.prod(shape), self.outputs[name]["dtype"]).reshape(shape)
            for name, shape in shapes.items()
        }

    def _output_buffer(self, name: str, shape: tuple[int, ...] | None) -> Any:
        """One whose size is known only late is offered at the size of the last run."""
        offered = self.model.create_output_buffer_by_name(self.key, name)
        if shape is None or math.prod(offered.get_tensor_details()["shape"]) >= math.prod(shape):
            return offered
        return TensorBuffer.create_from_host_memory(np.zeros(shape, self.outputs[name]["dtype"]))
