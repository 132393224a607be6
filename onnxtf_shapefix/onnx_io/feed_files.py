"""The files that --feed names: an array for each input and, optionally, the true answers under the outputs' names."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInputError, brief
from ..ir.model import Model, is_float


@dataclass(frozen=True)
class FeedFile:
    path: Path
    inputs: dict[str, np.ndarray]  # in the model's types
    answers: dict[str, np.ndarray]  # for any number of the outputs, in their declared types


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as archive:
            return {name: archive[name] for name in archive.files}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInputError(f"cannot read the feed {path}: {brief(error)}. Write it with numpy.savez.") from None


def read_feed_file(path: Path, model: Model) -> FeedFile:
    """Read a feed, and check its names and values. The caller checks the shapes, as it knows which dims are freed."""
    stored = read_arrays(path)
    inputs = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
    outputs = {tensor.name: tensor.dtype for tensor in model.graph.outputs if tensor.name not in inputs}
    if not set(inputs) <= set(stored) <= {*inputs, *outputs}:
        raise BadInputError(
            f"the feed {path} holds {sorted(stored)}, but the model's inputs are {sorted(inputs)}. "
            f"It may also hold the true answers, named after the outputs: {sorted(outputs)}."
        )

    def typed(dtypes: dict[str, np.dtype | None]) -> dict[str, np.ndarray]:
        return {
            name: cast_safely(stored[name], dtype, f"in the feed {path}, {name!r}")
            for name, dtype in dtypes.items()
            if name in stored
        }

    return FeedFile(path, typed(inputs), typed(outputs))


def cast_safely(values: np.ndarray, dtype: np.dtype | None, subject: str) -> np.ndarray:
    """Cast a user's array. A float may be rounded; any other change of a value is refused, naming `subject`."""
    if values.dtype.kind not in "fiub":
        raise BadInputError(f"{subject} is {values.dtype}; it must hold numbers.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.asarray(values, dtype, order="C")
    changed = np.isfinite(values) & ~np.isfinite(cast) if is_float(cast.dtype) else cast != values
    if changed.any():
        raise BadInputError(
            f"{subject} holds {values[changed].flat[0]!s}, which the model's type for it, {cast.dtype}, cannot hold. "
            "Correct the value."
        )
    return cast
