"""Write a .tflite model with its weights at one precision. A weight that subgraphs share is stored once."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.limits import WEIGHT_BYTES
from ...ir.packed import PackedWeight
from ...ir.weights import release_pages
from ...onnx_io.exporter import unpack
from ...passes.activation_rounding import rounds_activations
from ...passes.integer_weights import own_width
from ...quantise.integers import SMALLEST_SCALE
from ...quantise.plan import IntegerPlan
from ...quantise.precision import contiguous, fingerprint, is_reducible, underflows_float16
from ...tflite.flatbuffer import LiteModel
from ...tflite.float16_weights import store_as_float16
from ...tflite.integer_weights import use_integer_kernels
from ...tflite.outliers import transform_inputs
from ...tflite.passes import XNNPACK_PASSES, run_passes
from ...tflite.weight_selection import QuantisedWeights, select_weights
from ..job import Artifact, Job, Precision
from .precisions import INTEGER_BITS

# By buffer: a function that gives the floats which it stands for.
Sources = Mapping[int, Callable[[], Any]]
_MOST_NAMES = 4


def write_at_width(job: Job, lite: LiteModel, precision: str, path: Path) -> Artifact:
    """Write a finished float32 model, traced from `job_for_width(job, precision)`. It is left as it is."""
    lite = lite.copy()
    sources: Sources = {}
    notes: tuple[str, ...] = ()
    kind = Precision.EXACT
    if precision == "float16":
        sources, notes = _store_float16(job, lite)
        kind = Precision.ROUNDED_WEIGHTS
    elif precision in INTEGER_BITS:
        model = unpack(job.model)
        sources, notes = _store_integers(job, lite, precision, own_width(model) is not None)
        # Even with no integers, a file without the model's own rounding must be compared with an oracle without it.
        kind = Precision.INTEGER_WEIGHTS if sources or rounds_activations(model) else Precision.EXACT
    is_needed = job.options.validate and (sources or kind is Precision.INTEGER_WEIGHTS)
    folder = _save_sources(job, sources) if is_needed else None
    lite.drop_unused_buffers()
    lite.write(path)
    width = precision if kind is Precision.INTEGER_WEIGHTS else None
    return Artifact("tflite", path, (path,), source_weights=folder, notes=notes, precision=kind, integer_width=width)


def _store_float16(job: Job, lite: LiteModel) -> tuple[Sources, tuple[str, ...]]:
    """Cast the weights that the oracle can round in the same way. It cannot do that to weights in blocks.

    The validator needs their sources only if TensorFlow's converter saw one, which it may have folded into a bias.
    """
    allowed = job.reducible - set(job.plan.harmed_by_float16.values())
    inexact, seen_by_converter = [], []

    def wanted(buffer: int, values: Any) -> bool:
        if not isinstance(values, PackedWeight):
            if is_allowed := fingerprint(values) in allowed:
                seen_by_converter.append(values.ndim > 2 or values.nbytes < WEIGHT_BYTES)
            return is_allowed
        floats = np.asarray(values)
        with np.errstate(over="ignore"):
            is_exact = np.abs(floats.astype(np.float16) - floats).max() <= SMALLEST_SCALE
        inexact.append(not is_exact or underflows_float16(floats))
        return not inexact[-1]

    sources, notes = store_as_float16(lite, wanted), []
    if harmed := list(job.plan.harmed_by_float16):
        notes.append(f"these weights stay float32, as float16 would change the outputs: {_listing(harmed)}")
    if any(inexact):
        notes.append(f"{sum(inexact)} weights in blocks stay float32, as float16 would round them again")
    return sources if any(seen_by_converter) else {}, tuple(notes)


def _store_integers(job: Job, lite: LiteModel, precision: str, was_quantised: bool) -> tuple[Sources, tuple[str, ...]]:
    plan = job.plan.integers.get(precision, IntegerPlan())
    selection = select_weights(lite, INTEGER_BITS[precision], was_quantised, plan)
    exact = transform_inputs(lite, selection.transformed)
    sources = {buffer: weight.read_floats for buffer, weight in use_integer_kernels(lite, selection.weights).items()}

    def wanted(buffer: int, values: Any) -> bool:
        if plan.widened_to == "float32" or buffer in exact or values.nbytes < WEIGHT_BYTES:
            return False
        floats = np.asarray(values)
        return is_reducible(floats) and not underflows_float16(floats)

    sources |= store_as_float16(lite, wanted)
    run_passes(lite, XNNPACK_PASSES)  # a lookup now ends in a Reshape, which XNNPACK takes
    return sources, tuple(_describe(selection, plan, INTEGER_BITS[precision]))


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def source_file(folder: Path, buffer: int) -> Path:
    return folder / f"{buffer}.npy"


def _save_sources(job: Job, sources: Sources) -> Path:
    """Save the floats that the weights were rounded from, for the validator."""
    folder = Path(tempfile.mkdtemp(dir=job.folder))
    for buffer, read in sources.items():
        np.save(source_file(folder, buffer), contiguous(read()))
        release_pages()
    return folder


def _describe(selection: QuantisedWeights, plan: IntegerPlan, bits: int) -> Iterator[str]:
    count = len(selection.weights)
    if plan.problem:
        yield f"its weights were quantised without a look at its activations, as onnxruntime failed: {plan.problem}"
    if not count and not selection.widened:
        yield "it has no weight that LiteRT's integer kernels can take"
    if wider := sum(weight.bits > bits for weight in selection.weights.values()):
        yield f"{wider} of {count} weights are int8: 4 bits do not fit them, or cost too much"
    if kinds := Counter(weight.transform.kind for weight in selection.transformed.values()):
        listing = ", ".join(f"{number} {kind}" for kind, number in sorted(kinds.items()))
        yield f"the inputs of {kinds.total()} of {count} weights have outlier channels: {listing}"
    if selection.widened:
        names = [name for name, entry in plan.weights.items() if entry.widened_to]
        yield f"these weights are not integers, to keep the loss within its limit: {_listing(names)}"
    if selection.with_outliers:
        yield f"{selection.with_outliers} weights are not integers: their outliers would cost too much even in 8 bits"
    if selection.rounded_again:
        yield (
            f"{selection.rounded_again} weights of this quantised model are rounded (again): LiteRT's kernels take 8 "
            "bits with a scale for each channel, and for matmuls and lookups 4 bits in blocks of a multiple of 32"
        )
    if selection.rounded_scales:
        yield f"{selection.rounded_scales} weights keep their integers, with scales rounded to float16"
