"""Convert each signature by itself, and write them as one file beside their manifest."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...errors import BadInputError
from ...ir.model import Model, all_constants
from ...ir.signature import Signature
from ...onnx_io.exporter import pack, save, unpack
from ...options import Options
from ...passes.specialise.check_value import add_check_value
from ...passes.specialise.convention import Convention
from ...passes.specialise.decoder import Decoder
from ...passes.specialise.encoder import Encoder
from ...passes.specialise.fixed_shapes import refusal
from ...passes.specialise.gpu_forms import use_gpu_forms
from ...runtime.onnxruntime.runner import Runner as Onnxruntime
from ...runtime.runner import Tensors
from ...tflite.flatbuffer import LiteModel, Operator, declared_shape
from ...tflite.gpu_workarounds import equalise_ranks
from ...tflite.merge_signatures import Merger
from ..job import Artifact, Job
from ..tflite.converter import convert_with_weights
from ..tflite.precisions import job_for_width, quantised_width
from ..tflite.storage import write_at_width
from ..tracing import trace
from . import CAPABILITIES, FOLDER
from .gpu_report import gpu_notes
from .manifest import MODEL_FILE, Check, Manifest
from .manifest_builder import describe_decoder, describe_encoder

_MOST_WIDENED_ELEMENTS = 1 << 25


def write(job: Job) -> list[Artifact]:
    return [write_folder(job, "tflite_static", job.folder / FOLDER, Convention())]


def write_for_gpu_delegate(job: Job) -> list[Artifact]:
    """The delegate takes fixed shapes only, so -ofgd and -cgdc ask for a static file, unless there is one."""
    is_written = "litertjs" in job.options.to or "tflite_static" in job.options.to or (job.folder / FOLDER).exists()
    return [] if is_written else write(job)


def write_folder(
    job: Job, format: str, folder: Path, convention: Convention | None = None, **earlier: object
) -> Artifact:
    """Write model.tflite and manifest.json."""
    convention = convention or Convention(for_browser=True)
    for_gpu = convention.for_browser or job.options.gpu_delegate
    width = _width(job, "int8" if convention.for_browser else None)
    folder.mkdir(exist_ok=True)
    manifest, signatures, notes = _plan(job_for_width(job, width), convention)
    merger = Merger()
    for key, model in signatures:
        if manifest.check:
            add_check_value(model, manifest.check.input, manifest.check.output)
        lite = merger.add(*_converted(job, key, model, for_gpu))
    path = folder / MODEL_FILE
    stored = write_at_width(job, lite, width, path)
    manifest.weights, manifest.bytes = width, path.stat().st_size
    notes[0] += f"; {width} weights"
    notes += [*stored.notes, *gpu_notes(LiteModel.read(path), job.options.check_gpu_delegate)]
    return replace(stored, format=format, path=folder, files=(path, manifest.write(folder)), notes=tuple(notes))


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


def _plan(job: Job, convention: Convention) -> tuple[Manifest, Iterator[tuple[str, Model]], list[str]]:
    """The manifest, each signature's model, and notes for the user."""
    model = unpack(job.model)
    check = Check(*map(model.tensor_names.claim, ("check_in", "check_out"))) if convention.has_check else None
    manifest, signatures, notes = _specialise(job, model, convention)
    return replace(manifest, check=check), signatures, notes


def _specialise(
    job: Job, model: Model, convention: Convention
) -> tuple[Manifest, Iterator[tuple[str, Model]], list[str]]:
    options = job.options
    if job.decoder and job.decoder.has_state:
        opener = partial(_in_onnxruntime, job.folder)
        decoder = Decoder(model, job.decoder, options.static_lengths, options.cache_length, opener, convention)
        manifest = describe_decoder(decoder, job.signature, options.last_token_logits)
        notes = [f"signatures {', '.join(manifest.signatures)}, over a cache of {decoder.cache_length} tokens"]
        return manifest, decoder.signatures(), [*notes, *decoder.notes]
    encoder = Encoder(model, options.static_lengths)
    notes = [f"signatures {', '.join(encoder.sizes)}", *encoder.notes]
    if options.cache_length:
        notes.append("--cache-length was not used: the model is not a decoder with a cache")
    if not options.validate and any(encoder.sizes.values()):
        notes.append("it serves the signatures' exact sizes only: padding is allowed where validation shows it right")
    return describe_encoder(encoder, job.signature), encoder.signatures(), notes


def _in_onnxruntime(scratch: Path, model: Model) -> Callable[[Tensors], Tensors]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        runner = Onnxruntime(save(model, Path(folder, "positions.onnx"))[-1], Options())

    def run(feed: Tensors) -> Tensors:
        try:
            return runner.run(feed)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise RuntimeError(str(error)) from error

    return run


def _converted(job: Job, key: str, model: Model, for_gpu: bool) -> tuple[LiteModel, str, list[str], list[str]]:
    if for_gpu:
        use_gpu_forms(model)
    names = job.signature
    signature = Signature(
        {tensor.name: names.inputs.get(tensor.name, tensor.name) for tensor in model.graph.inputs},
        {tensor.name: names.outputs.get(tensor.name, tensor.name) for tensor in model.graph.outputs},
        names.channels_last,
    )
    traced = trace(replace(job, model=pack(model), signature=signature), CAPABILITIES)
    lite = convert_with_weights(traced)
    if for_gpu:
        equalise_ranks(lite)
    main = lite.model.subgraphs[0]
    if any(-1 in declared_shape(tensor) for graph in lite.model.subgraphs for tensor in graph.tensors):
        raise refusal("the size of a tensor, in a loop, a branch or an operator's lowering, depends on the data")
    for position, index in enumerate(main.outputs):  # each output needs a buffer of its own, which an operator fills
        if index in (*main.inputs, *main.outputs[:position]) or lite.is_constant(main.tensors[index]):
            main.outputs[position] = lite.copy_tensor(main, index, Operator.CAST)
    return lite, key, list(traced.inputs), list(traced.outputs)
