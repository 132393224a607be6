"""The ONNX file that onnx2tf is given, by this package or by its user."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from ..errors import ConversionError
from ..formats.job import Artifact, Job
from ..ir.model import Model
from ..onnx_io.exporter import unpack, weight_bytes
from ..passes.onnx2tf import rewrite_for_onnx2tf
from ..passes.onnx2tf.keras_config import LARGE_BYTES
from ..passes.onnx2tf.model_file import save_for_onnx2tf
from ..results import Change
from .onnx2tf_route import TOO_OLD, is_too_old

_MOST_BYTES = 2**31 - 2**26  # leaves room for the graph


def write(job: Job) -> list[Artifact]:
    """Write the file that `fix --for` asks for."""
    path, model = job.folder / (job.file_name or f"{job.stem}_fixed.onnx"), unpack(job.model)
    notes = [rewrite_into(path, model, job.options.for_converter == "onnx2tf:tflite")]
    if scalars := [tensor.name for tensor in model.graph.inputs if not tensor.shape]:
        notes.append(f"onnx2tf will declare {', '.join(scalars)} as a vector: pass it one element")
    if weight_bytes(model) >= LARGE_BYTES:
        notes.append("for Keras files (-oh5, -okv3) of a model this large, use --converter onnx2tf instead")
    if is_too_old():
        notes.append(TOO_OLD)
    return [Artifact("onnx", path, (path,), notes=tuple(notes))]


def rewrite(model: Model, for_litert: bool, for_keras_files: bool = False) -> list[Change]:
    """Rewrite a model in place for onnx2tf, or refuse it."""
    _require_protobuf_size(model)  # at once, as the rewrite seldom makes a model smaller
    changes = rewrite_for_onnx2tf(model, for_litert, keras_config=for_keras_files or weight_bytes(model) < LARGE_BYTES)
    _require_protobuf_size(model)
    return changes


def _require_protobuf_size(model: Model) -> None:
    if weight_bytes(model) > _MOST_BYTES:
        raise ConversionError("onnx2tf passes the weights through a protobuf, which holds 2 GB.")


def rewrite_into(path: Path, model: Model, for_litert: bool, for_keras_files: bool = False) -> str:
    """Rewrite a model and save it. Return a summary of what was done."""
    counts = Counter(change.step for change in rewrite(model, for_litert, for_keras_files))
    save_for_onnx2tf(model, path)
    return "nodes rewritten for onnx2tf: " + ", ".join(f"{step} {count}" for step, count in counts.items())
