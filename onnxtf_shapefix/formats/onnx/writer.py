"""One .onnx file, with its weights beside it past protobuf's 2 GB."""

from __future__ import annotations

from ...onnx_io.exporter import save, unpack
from ...passes.exact_blocks import keep_blocks_exact
from ...passes.expand.experts import guard_empty_routers
from ..job import Artifact, Job

_EXACT_BUT_SLOW = "its products with blocked weights stay exact in onnxruntime, and so are slower than the original's"


def write(job: Job) -> list[Artifact]:
    path = job.folder / (job.file_name or f"{job.stem}_fixed.onnx")
    model = unpack(job.model)
    guard_empty_routers(model)
    notes = (_EXACT_BUT_SLOW,) if keep_blocks_exact(model) else ()
    return [Artifact("onnx", path, tuple(save(model, path)), notes=notes)]
