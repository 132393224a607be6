"""One .onnx file, with its weights beside it past protobuf's 2 GB."""

from __future__ import annotations

from ...onnx_io.exporting import save, unpack
from ..job import Artifact, Job


def write(job: Job) -> list[Artifact]:
    path = job.folder / (job.file_name or f"{job.stem}_fixed.onnx")
    return [Artifact("onnx", path, tuple(save(unpack(job.model), path)))]
