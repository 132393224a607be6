"""Round the original's weights exactly as an artifact stores them, so that the two can be compared tightly."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from ai_edge_litert import schema_py_generated as schema

from ...formats.precision import Fingerprint, Storage, decode, encode, fingerprint
from ...ir.model import is_float
from ...ir.weights import map_file, release_pages
from ..reference.oracle import Rounding


def find_rounding(kind: str, path: Path) -> Rounding | None:
    """None if the artifact keeps its weights whole, or cannot be read; its runner reports the latter."""
    reader = {"tflite": _halved_in_tflite, "tfjs": _reduced_in_tfjs}.get(kind)
    stored: dict[Fingerprint, Storage] = {}
    try:
        for values in reader(path) if reader else ():
            stored[fingerprint(values)] = "uint8" if values.dtype == np.uint8 else "float16"
            release_pages()
    except Exception:
        return None
    candidates = {(size, storage) for (size, _, _), storage in stored.items()}

    def rounded(constant: gs.Constant) -> np.ndarray:
        values = constant.values
        for storage in sorted(
            {storage for size, storage in candidates if size == values.size and is_float(values.dtype)}
        ):
            with np.errstate(all="ignore"):
                if fingerprint(encoded := encode(values, storage)) in stored:
                    return decode(encoded, values)
        return values

    return rounded if stored else None


def is_quantised_file(kind: str, path: Path) -> bool:
    """Whether it is a .tflite file with integer kernels, which round activations too."""
    with contextlib.suppress(Exception):  # its runner reports a file that cannot be read
        tensors = _lite_tensors(schema.Model.GetRootAs(map_file(path), 0)) if kind == "tflite" else ()
        return any(tensor.Quantization() and tensor.Quantization().ScaleLength() for tensor in tensors)
    return False


def _lite_tensors(model: Any) -> Iterator[Any]:
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        yield from map(graph.Tensors, range(graph.TensorsLength()))


def _halved_in_tflite(path: Path) -> Iterator[np.ndarray]:
    content = map_file(path)
    model = schema.Model.GetRootAs(content, 0)
    for tensor in _lite_tensors(model):
        if tensor.Type() == schema.TensorType.FLOAT16:
            buffer = model.Buffers(tensor.Buffer())
            if buffer.Offset() > 1:
                yield np.frombuffer(content, np.float16, buffer.Size() // 2, buffer.Offset())
            elif buffer.DataLength():
                yield buffer.DataAsNumpy().view(np.float16)


def _reduced_in_tfjs(path: Path) -> Iterator[np.ndarray]:
    for group in json.loads((path / "model.json").read_bytes())["weightsManifest"]:
        if not any("quantization" in entry and entry["dtype"] == "float32" for entry in group["weights"]):
            continue
        content, offset = b"".join((path / name).read_bytes() for name in group["paths"]), 0
        for entry in group["weights"]:
            dtype, count = np.dtype(entry.get("quantization", entry)["dtype"]), math.prod(entry["shape"])
            if entry["dtype"] == "float32" and dtype in (np.float16, np.uint8):
                yield np.frombuffer(content, dtype, count, offset)
            offset += count * dtype.itemsize
