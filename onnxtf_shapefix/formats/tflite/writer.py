"""LiteRT files with built-in operators only.

TensorFlow's converter sees the large weights as inputs, which makes it fast and keeps tied weights
tied. They become constants in its result, from which the files of fewer bits are derived too.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...onnx_io.exporter import unpack
from ...tflite.flatbuffer import LiteModel
from ..job import Artifact, Job
from ..tracing import trace
from . import CAPABILITIES
from .calibrated import write_calibrated
from .converter import convert_with_weights, finish_dynamic
from .precisions import dynamic_files, job_for_width
from .storage import write_at_width


def write(job: Job) -> list[Artifact]:
    return _write_files(job, dynamic_files(unpack(job.model), job.options))


def write_float32(job: Job) -> list[Artifact]:
    return _write_files(job, {"float32": "float32"})


def write_dynamic_range(job: Job) -> list[Artifact]:
    """Where `write` runs too, it has made this file from the graph that it had."""
    return [] if "tflite" in job.options.to else write(job)


def _write_files(job: Job, precisions: Mapping[str, str]) -> list[Artifact]:
    """Write a file for each precision, which is given by the ending of its name."""
    converted: dict[bytes, LiteModel] = {}
    artifacts = []
    for ending, precision in precisions.items():
        own = job_for_width(job, precision)
        if own.model not in converted:
            converted[own.model] = _float_model(own)
        path = job.folder / f"{job.stem}_{ending}.tflite"
        artifacts.append(write_at_width(job, converted[own.model], precision, path))
    return artifacts


def write_integer(job: Job) -> list[Artifact]:
    is_written = "tflite" in job.options.to or job.options.dynamic_range_quant
    return [*([] if is_written else write_dynamic_range(job)), *write_calibrated(job)]


def _float_model(job: Job) -> LiteModel:
    traced = trace(job, CAPABILITIES)
    return finish_dynamic(convert_with_weights(traced), traced)
