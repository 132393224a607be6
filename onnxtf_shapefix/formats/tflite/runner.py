"""LiteRT with its default delegate and no Flex, in one interpreter across all sizes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ...ir.weights import release_file, release_pages
from ...options import Options
from ...runtime.runner import Interface, Port, Tensors
from ...system.resources import usable_cpus

_LARGE_FEED = 1 << 27


class TfliteRunner:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.is_packed = path, False
        self.interpreter = Interpreter(model_path=str(path), num_threads=min(usable_cpus(), 8))
        self.has_signature = bool(self.interpreter.get_signature_list())
        if self.has_signature:
            signature = self.interpreter.get_signature_runner()
            self.inputs, self.outputs = signature.get_input_details(), signature.get_output_details()
        else:  # onnx2tf writes no signature unless asked
            self.inputs = {detail["name"]: detail for detail in self.interpreter.get_input_details()}
            self.outputs = {detail["name"]: detail for detail in self.interpreter.get_output_details()}
        first = {(detail["name"], detail["index"]) for detail in self.interpreter.get_input_details()}
        self.is_first_graph = first == {(detail["name"], detail["index"]) for detail in self.inputs.values()}
        self.interface = Interface(
            *({name: _port(d) for name, d in side.items()} for side in (self.inputs, self.outputs))
        )

    def run(self, feed: Tensors) -> Tensors:
        feed = {name: _quantised(value, self.inputs[name]) for name, value in feed.items()}
        outputs = self._invoke(feed)
        if not self.is_packed:  # XNNPACK has its own copy of the weights now
            release_file(self.path)
            self.is_packed = True
        return {name: _real(np.asarray(value), self.outputs[name]) for name, value in outputs.items()}

    def _invoke(self, feed: Tensors) -> Tensors:
        if self.has_signature and not (self.is_first_graph and sum(v.nbytes for v in feed.values()) > _LARGE_FEED):
            return dict(self.interpreter.get_signature_runner()(**feed))  # one that is kept locks the interpreter
        for name, value in feed.items():
            self.interpreter.resize_tensor_input(self.inputs[name]["index"], value.shape)
        self.interpreter.allocate_tensors()
        for name, value in feed.items():
            self.interpreter.set_tensor(self.inputs[name]["index"], value)
        release_pages()  # a signature runner makes these same calls, but would leave a large feed in memory twice
        self.interpreter.invoke()
        return {name: self.interpreter.get_tensor(detail["index"]) for name, detail in self.outputs.items()}


def _port(detail: dict[str, Any]) -> Port:
    dtype = "float32" if detail["quantization"][0] else np.dtype(detail["dtype"]).name
    return Port(dtype, tuple(None if dim < 0 else int(dim) for dim in detail["shape_signature"]))


def _quantised(value: np.ndarray, detail: dict[str, Any]) -> np.ndarray:
    scale, zero = detail["quantization"]
    if not scale:
        return value
    limits = np.iinfo(detail["dtype"])
    return np.asarray(np.clip(np.rint(value / scale) + zero, limits.min, limits.max), detail["dtype"])


def _real(value: np.ndarray, detail: dict[str, Any]) -> np.ndarray:
    scale, zero = detail["quantization"]
    return np.asarray((value.astype(np.float32) - zero) * scale, np.float32) if scale else value
