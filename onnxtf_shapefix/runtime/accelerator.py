"""A .tflite file with fixed shapes on LiteRT's GPU accelerator, called as docs/gpu.md tells its users to."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np

from .native_log import native_log
from .runner import NotInstalledError, Tensors

_HAS_DEVICE = "Created a WebGPU environment"
_ADAPTER = re.compile(r"Selected adapter: (.*?), arch=")
_REFUSALS = re.compile(r"not supported by GPU delegate:\n(.*?)\n[^\n]*?(\d+) operations will run on the CPU", re.DOTALL)


@dataclass(frozen=True)
class Placement:
    """Where the accelerator put a file's operators."""

    adapter: str
    left_on_cpu: int  # the refused operators, and those outside the largest part between them
    reasons: tuple[str, ...]


def missing_accelerator() -> str | None:
    """Why this installation cannot be asked. Whether it has a driver shows only when a file is loaded."""
    if importlib.util.find_spec("ai_edge_litert.gpu_options"):
        return None
    return f"ai-edge-litert {ai_edge_litert.__version__} cannot choose the GPU's precision, as 2.4 can"


class AcceleratedFile:
    def __init__(self, path: Path, in_float32: bool) -> None:
        if reason := missing_accelerator():
            raise NotInstalledError(reason)
        from ai_edge_litert import options as litert
        from ai_edge_litert.compiled_model import CompiledModel

        devices = litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU
        options = litert.Options(devices, gpu_options=litert.GpuOptions(enforce_f32=in_float32))
        try:
            with native_log() as log:
                self.model: Any = CompiledModel.from_file(str(path), options=options)
        except RuntimeError as error:
            if _HAS_DEVICE not in log.text:
                raise NotInstalledError("LiteRT found no Vulkan driver that it can use") from None
            raise RuntimeError(log.first_error or str(error)) from None
        refusals, adapter = _REFUSALS.findall(log.text), _ADAPTER.search(log.text)
        reasons = dict.fromkeys(line for lines, _ in refusals for line in lines.splitlines())
        count = sum(int(count) for _, count in refusals)
        self.placement = Placement(adapter[1] if adapter else "a GPU", count, tuple(reasons))

    def input_shapes(self, key: str) -> Mapping[str, Sequence[int]]:
        return {name: list(port["shape"]) for name, port in self.model.get_input_tensor_details(key).items()}

    def call(self, key: str, feed: Tensors) -> Tensors:
        model, ports = self.model, self.model.get_output_tensor_details(key)
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in feed}
        for name, values in feed.items():
            inputs[name].write(np.ascontiguousarray(values))
        outputs = {name: model.create_output_buffer_by_name(key, name) for name in ports}
        model.run_by_name(key, inputs, outputs)
        return {
            name: outputs[name].read(math.prod(port["shape"]), np.dtype(port["dtype"]).type).reshape(port["shape"])
            for name, port in ports.items()
        }
