"""Write a .tflite model with its weights at one width. A weight that subgraphs share is stored once."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.limits import WEIGHT_BYTES
from ...ir.packed import PackedWeight
from ...ir.weights import release_pages
from ...quantise.integers import SMALLEST_SCALE
from ...quantise.precision import contiguous, fingerprint, is_reducible
from ...tflite.flatbuffer import LiteModel
from ...tflite.float16_weights import store_as_float16
from ...tflite.integer_weights import use_integer_kernels
from ...tflite.passes import XNNPACK_PASSES, run_passes
from ...tflite.weight_selection import Choice, choose
from ..job import Artifact, Job, Precision
from .precisions import INTEGER_BITS, quantised_width

# By buffer: a function that gives the floats which it stands for.
Sources = Mapping[int, Callable[[], Any]]


def write_at_width(job: Job, lite: LiteModel, width: str, path: Path) -> Artifact:
    """`lite` is a finished float32 model, traced from `job_for_width(job, width)`. It is left as it is."""
    lite, notes, folder = lite.copy(), list[str](), None
    precision = Precision.EXACT
    if width == "float16":
        precision = Precision.ROUNDED_WEIGHTS
        notes = _store_float16(job, lite)
    elif width in INTEGER_BITS:
        choice = choose(lite, INTEGER_BITS[width], bool(quantised_width(job)))
        sources = {index: weight.read_floats for index, weight in use_integer_kernels(lite, choice.weights).items()}
        sources |= store_as_float16(
            lite, lambda values: values.nbytes >= WEIGHT_BYTES and is_reducible(np.asarray(values))
        )
        run_passes(lite, XNNPACK_PASSES)  # a lookup now ends in a Reshape, which XNNPACK takes
        notes = _describe(choice, width)
        precision = Precision.INTEGER_WEIGHTS if sources else Precision.EXACT
        folder = _save_sources(job, sources) if sources and job.options.validate else None
    lite.drop_unused_buffers()
    lite.write(path)
    return Artifact("tflite", path, (path,), source_weights=folder, notes=tuple(notes), precision=precision)


def _store_float16(job: Job, lite: LiteModel) -> list[str]:
    """The oracle rounds the original's float weights in the same way. It cannot do that to weights in blocks."""
    inexact = []

    def wanted(values: Any) -> bool:
        if not isinstance(values, PackedWeight):
            return fingerprint(values) in job.reducible
        floats = np.asarray(values)
        with np.errstate(over="ignore"):
            inexact.append(not np.abs(floats.astype(np.float16) - floats).max() <= SMALLEST_SCALE)
        return not inexact[-1]

    store_as_float16(lite, wanted)
    return [f"{sum(inexact)} weights in blocks stay float32, as float16 would round them again"] * any(inexact)


def source_file(folder: Path, buffer: int) -> Path:
    return folder / f"{buffer}.npy"


def _save_sources(job: Job, sources: Sources) -> Path:
    """For the validator only."""
    folder = Path(tempfile.mkdtemp(dir=job.folder))
    for buffer, read in sources.items():
        np.save(source_file(folder, buffer), contiguous(read()))
        release_pages()
    return folder


def _describe(choice: Choice, width: str) -> list[str]:
    notes, wider = [], sum(weight.bits > INTEGER_BITS[width] for weight in choice.weights.values())
    if not choice.weights:
        notes.append("it has no weight that LiteRT's integer kernels can take")
    if wider:
        notes.append(f"{wider} of {len(choice.weights)} weights are int8: 4 bits do not fit them, or cost too much")
    if choice.halved:
        notes.append(f"{choice.halved} weights are not integers: their outliers would cost too much even in 8 bits")
    if choice.rounded_again:
        notes.append(
            f"{choice.rounded_again} weights of this quantised model are rounded (again): LiteRT's kernels take 8 bits "
            "with a scale for each channel, and for products and lookups 4 bits in blocks of a multiple of 32"
        )
    if choice.rounded_scales:
        notes.append(f"{choice.rounded_scales} weights keep their integers, with scales rounded to float16")
    return notes
