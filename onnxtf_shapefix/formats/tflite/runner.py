"""LiteRT with its default delegate and no Flex, in one interpreter across all sizes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ...options import Options
from ...system.resources import usable_cpus
from ..running import Interface, Port, Tensors


class Runner:
    def __init__(self, path: Path, options: Options) -> None:
        self.interpreter = Interpreter(model_path=str(path), num_threads=min(usable_cpus(), 8))
        self.signature = self.interpreter.get_signature_runner() if self.interpreter.get_signature_list() else None
        if self.signature:
            self.inputs, self.outputs = self.signature.get_input_details(), self.signature.get_output_details()
        else:  # onnx2tf writes no signature unless asked
            self.inputs = {detail["name"]: detail for detail in self.interpreter.get_input_details()}
            self.outputs = {detail["name"]: detail for detail in self.interpreter.get_output_details()}
        self.interface = Interface(
            *({name: _port(d) for name, d in side.items()} for side in (self.inputs, self.outputs))
        )

    def run(self, feed: Tensors) -> Tensors:
        feed = {name: _quantised(value, self.inputs[name]) for name, value in feed.items()}
        return {name: _real(np.asarray(value), self.outputs[name]) for name, value in self._invoke(feed).items()}

    def _invoke(self, feed: Tensors) -> Tensors:
        if self.signature:
            return dict(self.signature(**feed))
        for name, value in feed.items():
            self.interpreter.resize_tensor_input(self.inputs[name]["index"], value.shape)
        self.interpreter.allocate_tensors()
        for name, value in feed.items():
            self.interpreter.set_tensor(self.inputs[name]["index"], value)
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
