"""The lines of a static folder's code to paste that load it on a GPU."""

from __future__ import annotations

from pathlib import Path

from .manifest import read_manifest

GPU_USAGE = """
# On a GPU, with ai-edge-litert 2.4 or later$gpu_remark:
# from ai_edge_litert.compiled_model import CompiledModel
# from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options
# options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=$in_float32))
# model = CompiledModel.from_file($path + "/model.tflite", options=options)
"""
_REMARKS = {"float16": "", "float32": ". It must not run in float16", "unchecked": ". It was not made fit for one"}


def gpu_words(folder: Path) -> dict[str, str]:
    precision = read_manifest(folder).gpu
    return {"gpu_remark": _REMARKS[precision], "in_float32": str(precision != "float16")}
