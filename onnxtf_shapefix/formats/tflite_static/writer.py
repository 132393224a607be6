"""Convert each signature by itself, and write them as one file beside their manifest."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...ir.model import Model
from ...ir.signature import Signature
from ...onnx_io.exporter import pack, unpack
from ...passes.specialise.check_value import add_check_value
from ...passes.specialise.convention import Convention
from ...passes.specialise.fixed_shapes import refusal
from ...tflite.filled_cache import attend_to_filled_part
from ...tflite.flatbuffer import LiteModel, read_with_shared_scales
from ...tflite.merge_signatures import Merger
from ...tflite.outputs import copy_inputs
from ...tflite.passes import STATIC_PASSES, run_passes
from ..job import Artifact, Job
from ..tflite.converter import convert_with_weights
from ..tflite.precisions import model_at, static_precision
from ..tflite.storage import write_at_width
from ..tracing import Trace, trace
from . import CAPABILITIES, FOLDER
from .gpu import fit_for_gpu, nodes_by_tensor, user_samples
from .manifest import MODEL_FILE, Check
from .signatures import specialise


def write(job: Job) -> list[Artifact]:
    return [write_folder(job, "tflite_static", job.folder / FOLDER, Convention())]


def write_for_gpu_delegate(job: Job) -> list[Artifact]:
    """The delegate takes fixed shapes only, so -ofgd and -cgdc ask for a static file, unless there is one."""
    is_written = "litertjs" in job.options.to or "tflite_static" in job.options.to or (job.folder / FOLDER).exists()
    return [] if is_written else write(job)


def write_folder(job: Job, format: str, folder: Path, convention: Convention) -> Artifact:
    """Write model.tflite and manifest.json."""
    source = unpack(job.model)
    precision = static_precision(source, job.options, convention.for_browser)
    folder.mkdir(exist_ok=True)
    model = model_at(source, precision)
    check = Check(*map(model.tensor_names.claim, ("check_in", "check_out"))) if convention.has_check else None
    specialised = specialise(job, model, precision, convention)
    manifest, merger, nodes = replace(specialised.manifest, check=check, weights=precision), Merger(), {}
    for key, signature in specialised.signatures:
        if check:
            add_check_value(signature, check.input, check.output)
        traced = _trace(job, signature)
        converted = _convert(traced)
        if convention.updates_in_place and manifest.decoder:
            copy_inputs(converted, [at for at, name in enumerate(traced.inputs) if name in manifest.decoder.states])
        nodes[key] = nodes_by_tensor(converted, traced.model)
        lite = merger.add(converted, key, list(traced.inputs), list(traced.outputs))
    path = folder / MODEL_FILE
    stored = write_at_width(job, lite, precision, path)
    summary, *notes = specialised.notes
    notes += stored.notes
    if job.options.gpu != "off" or convention.attends_to_filled_part:
        finished = read_with_shared_scales(path)
        notes += fit_for_gpu(finished, manifest, job.options, user_samples(job), nodes)
        if convention.attends_to_filled_part and (decoding := manifest.decoder):
            decoding.transposed_caches = attend_to_filled_part(finished, decoding.caches, decoding.cache_length)
        finished.drop_unused_buffers()
        finished.replace_file(path)
    manifest.bytes = path.stat().st_size
    files = (path, manifest.write(folder))
    return replace(stored, format=format, path=folder, files=files, notes=(f"{summary}; {precision} weights", *notes))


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
    if any(-1 in tensor.dims for graph in lite.subgraphs for tensor in graph.tensors):
        raise refusal("the size of a tensor, in a loop, a branch or an operator's lowering, depends on the data")
    run_passes(lite, STATIC_PASSES)
    return lite
