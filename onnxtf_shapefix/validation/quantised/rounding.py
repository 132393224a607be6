"""Round the original's weights exactly as an artifact stores them, so that the two can be compared tightly."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ...formats.precision import Fingerprint, Storage, decode, encode, fingerprint
from ...formats.record import Format
from ...ir.model import is_float
from ...ir.weights import release_pages
from ..reference.oracle import Rounding


def find_rounding(format: Format, path: Path) -> Rounding | None:
    """None if the artifact keeps its weights whole, or cannot be read; its runner reports the latter."""
    stored: dict[Fingerprint, Storage] = {}
    try:
        for values in format.rounded_weights(path) if format.rounded_weights else ():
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


def is_quantised_file(format: Format, path: Path) -> bool:
    """Whether it has integer kernels, which round activations too."""
    with contextlib.suppress(Exception):  # its runner reports a file that cannot be read
        return bool(format.has_integer_kernels and format.has_integer_kernels(path))
    return False
