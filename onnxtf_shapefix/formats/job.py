"""What the writers are asked to do. It crosses to the process that has TensorFlow loaded."""

from __future__ import annotations

import ctypes
import gc
import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..ir.signature import Signature
from .precision import Fingerprint, Storage


@dataclass(frozen=True)
class Job:
    model: bytes  # the fixed model, packed
    signature: Signature
    folder: Path
    stem: str
    handler_options: dict[str, Any] = field(default_factory=dict)
    reducible: frozenset[Fingerprint] = frozenset()
    tfjs_storage: Storage = "float32"
    calibration: tuple[dict[str, np.ndarray], ...] = ()


@dataclass(frozen=True)
class Artifact:
    format: str
    path: Path  # what a user loads
    files: tuple[Path, ...]  # the file that names the others comes last
    unquantised: Path | None = None  # for a file whose activations are rounded too: the same graph before that


def write_all(job: Job, writers: list[str]) -> list[Artifact]:
    """Runs in the worker, one format after another, without waiting for the caller."""
    artifacts = []
    for writer in writers:
        module, name = writer.split(":")
        artifacts += getattr(importlib.import_module(f"..{module}", __package__), name)(job)
        _return_memory()
    return artifacts


def _return_memory() -> None:
    """glibc keeps freed weights for reuse, but the next format has no use for blocks of those sizes."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


# format: the function that writes it
WRITERS = {
    "saved_model": "formats.saved_model.writer:write",
    "tflite": "formats.tflite.writer:write",
    "tflite_float32": "formats.tflite.writer:write_float32",
    "tfjs": "formats.tfjs.writer:write",
    "frozen_graph": "formats.frozen_graph.writer:write",
    "dynamic_range_quant": "formats.tflite.writer:write_dynamic_range",
    "integer_quant": "formats.tflite.writer:write_integer",
}
