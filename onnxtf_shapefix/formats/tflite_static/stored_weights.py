"""How the file in a static folder stores its weights."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..tflite import stored_weights
from .manifest import MODEL_FILE


def has_quantised_tensors(folder: Path) -> bool:
    return stored_weights.has_quantised_tensors(folder / MODEL_FILE)


def halved_weights(folder: Path) -> Iterator[np.ndarray]:
    return stored_weights.halved_weights(folder / MODEL_FILE)
