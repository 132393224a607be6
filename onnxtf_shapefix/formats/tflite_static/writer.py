"""Convert each signature by itself, and write them as one file beside their manifest."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...errors import BadInputError
from ...ir.model import Model, all_constants, all_nodes, describe
from ...ir.signature import Signature
from ...onnx_io.exporter import pack, unpack
from ...passes.specialise.check_value import add_check_value
from ...passes.specialise.convention import Convention
from ...passes.specialise.fixed_shapes import refusal
from ...tflite.flatbuffer import LiteModel, Operator, declared_shape
from ...tflite.merge_signatures import Merger
from ..job import Artifact, Job
from ..tflite.converter import convert_with_weights
from ..tflite.precisions import job_for_width, quantised_width
from ..tflite.storage import write_at_width
from ..tracing import Trace, trace
from . import CAPABILITIES, FOLDER
from .gpu import fit_for_gpu
from .manifest import MODEL_FILE, Check
from .signatures import specialise

_MOST_WIDENED_ELEMENTS = 1 << 25


def write(job: Job) -> list[Artifact]:
    return [write_folder(job, "tflite_static", job.folder / FOLDER, Convention())]


def write_for_gpu_delegate(job: Job) -> list[Artifact]:
    """The delegate takes fixed shapes only, so -ofgd and -cgdc ask for a static file, unless there is one."""
    is_written = "litertjs" in job.options.to or "tflite_static" in job.options.to or (job.folder / FOLDER).exists()
    return [] if is_written else write(job)


def write_folder(job: Job, format: str, folder: Path, convention: Convention) -> Artifact:
    """Write model.tflite and manifest.json."""
    precision = _width(job, "int8" if convention.for_browser else None)
    folder.mkdir(exist_ok=True)
    model = unpack(job_for_width(job, precision).model)
    check = Check(*map(model.tensor_names.claim, ("check_in", "check_out"))) if convention.has_check else None
    specialised = specialise(job, model, precision, convention)
    manifest, merger, nodes = replace(specialised.manifest, check=check, weights=precision), Merger(), {}
    for key, signature in specialised.signatures:
        if check:
            add_check_value(signature, check.input, check.output)
        traced = _trace(job, signature)
        nodes[key] = [describe(node) for node in all_nodes(traced.model.graph)]
        lite = merger.add(_convert(traced), key, list(traced.inputs), list(traced.outputs))
    path = folder / MODEL_FILE
    stored = write_at_width(job, lite, precision, path)
    summary, *notes = specialised.notes
    notes += [*stored.notes, *fit_for_gpu(path, manifest, job.options, job.calibration, nodes)]
    manifest.bytes = path.stat().st_size
    files = (path, manifest.write(folder))
    return replace(stored, format=format, path=folder, files=files, notes=(f"{summary}; {precision} weights", *notes))


def _width(job: Job, fastest: str | None) -> str:
    """float32 is exact, so it is the default until a quantised model would swell to a size that nobody ships."""
    asked = job.options.weights
    if len(set(asked)) > 1 and "tflite" not in job.options.to:
        raise BadInputError(f"a static format takes one width, and --weights gives {len(set(asked))}. Choose one.")
    if asked:
        return asked[0]
    elements = sum(constant.values.size for constant in all_constants(unpack(job.model).graph))
    own = quantised_width(job) if elements > _MOST_WIDENED_ELEMENTS else None
    return (fastest or own) if own else "float32"


def _trace(job: Job, model: Model) -> Trace:
    names = job.signature
    signature = Signature(
        {tensor.name: names.inputs.get(tensor.name, tensor.name) for tensor in model.graph.inputs},
        {tensor.name: names.outputs.get(tensor.name, tensor.name) for tensor in model.graph.outputs},
        names.channels_last,
    )
    return trace(replace(job, model=pack(model), signature=signature), CAPABILITIES)


def _convert(traced: Trace) -> LiteModel:
    lite = convert_with_weights(traced)
    main = lite.model.subgraphs[0]
    if any(-1 in declared_shape(tensor) for graph in lite.model.subgraphs for tensor in graph.tensors):
        raise refusal("the size of a tensor, in a loop, a branch or an operator's lowering, depends on the data")
    for position, index in enumerate(main.outputs):  # each output needs a buffer of its own, which an operator fills
        if index in (*main.inputs, *main.outputs[:position]) or lite.is_constant(main.tensors[index]):
            main.outputs[position] = lite.copy_tensor(main, index, Operator.CAST)
    return lite
