"""How a TF.js model stores its weights."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def reduced_weights(path: Path) -> Iterator[np.ndarray]:
    for group in json.loads((path / "model.json").read_bytes())["weightsManifest"]:
        if not any("quantization" in entry and entry["dtype"] == "float32" for entry in group["weights"]):
            continue
        content, offset = b"".join((path / name).read_bytes() for name in group["paths"]), 0
        for entry in group["weights"]:
            dtype, count = np.dtype(entry.get("quantization", entry)["dtype"]), math.prod(entry["shape"])
            is_exact = entry.get("quantization", {}).get("exact")  # the model's own integers
            if entry["dtype"] == "float32" and dtype in (np.float16, np.uint8) and not is_exact:
                yield np.frombuffer(content, dtype, count, offset)
            offset += count * dtype.itemsize
