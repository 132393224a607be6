"""The files that --feed names: an array for each input and, optionally, the true answers under the outputs' names."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInputError, brief
from ..ir.model import Model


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
    """Checks names and types. Whether the shapes fit depends on which dims are freed, so it is left to the caller."""
    stored = read_arrays(path)
    inputs = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
    outputs = {tensor.name: tensor.dtype for tensor in model.graph.outputs if tensor.name not in inputs}
    if not set(inputs) <= set(stored) <= {*inputs, *outputs}:
        raise BadInputError(
            f"the feed {path} holds {sorted(stored)}, but the model's inputs are {sorted(inputs)}. "
            f"It may also hold the true answers, named after the outputs: {sorted(outputs)}."
        )
    for name, values in stored.items():
        if values.dtype.kind not in "fiub":
            raise BadInputError(f"in the feed {path}, {name!r} is {values.dtype}; it must hold numbers.")

    def typed(dtypes: dict[str, np.dtype | None]) -> dict[str, np.ndarray]:
        return {name: np.asarray(stored[name], dtype, order="C") for name, dtype in dtypes.items() if name in stored}

    return FeedFile(path, typed(inputs), typed(outputs))
