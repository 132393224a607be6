"""What the writers are asked to do. It crosses to the process that has TensorFlow loaded."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import numpy as np

from ..generation.settings import TextSettings
from ..ir.decoder import DecoderSpec
from ..ir.padding import Padding
from ..ir.signature import Signature
from ..options import Options
from ..quantise.plan import Plan
from ..quantise.precision import Fingerprint
from ..system.deferred import Deferred
from ..system.resources import return_freed_memory


@dataclass(frozen=True)
class Job:
    model: bytes  # the fixed model, packed
    signature: Signature
    folder: Path
    stem: str
    options: Options = field(default_factory=Options)
    reducible: frozenset[Fingerprint] = frozenset()
    calibration: tuple[dict[str, np.ndarray], ...] = ()
    file_name: str | None = None  # the user's choice, where the artifact is one file
    decoder: DecoderSpec | None = None
    states: Mapping[str, str] = field(default_factory=dict)  # a streaming model's, as find_streaming_states gives them
    plan: Plan = field(default_factory=Plan)
    padding: Padding = field(default_factory=Padding)
    text: TextSettings | None = None  # None without a tokenizer, and for one graph of a pair


class Precision(Enum):
    """How an artifact's numbers differ from the ONNX model's. It selects the validation strategy."""

    EXACT = auto()
    ROUNDED_WEIGHTS = auto()  # stored in fewer bits, and computed with in floats
    INTEGER_WEIGHTS = auto()  # on kernels that round activations as they run
    CALIBRATED = auto()  # activations are integers too, with fixed ranges
    UNKNOWN_INTEGERS = auto()  # integer kernels in a file that this run did not write


@dataclass(frozen=True)
class Artifact:
    format: str
    path: Path  # what a user loads
    files: tuple[Path, ...]  # the file that names the others comes last
    unquantised: Path | None = None  # for a file whose activations are rounded too: the same graph before that
    source_weights: Path | None = None  # for a file with integer weights: a folder of the floats that they stand for
    notes: tuple[str, ...] = ()  # what the writer has to tell the user
    precision: Precision = Precision.EXACT
    integer_width: str | None = None  # "int8" or "int4", if its graph has the transforms that were planned for them


def write_all(job: Job, writers: list[Deferred]) -> list[Artifact]:
    """Runs in the worker, one format after another, without waiting for the caller."""
    artifacts = []
    for writer in writers:
        artifacts += writer(job)
        gc.collect()
        return_freed_memory()  # the next format has no use for blocks of those sizes
    return artifacts
