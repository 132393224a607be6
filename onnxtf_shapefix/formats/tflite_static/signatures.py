"""Choose a static file's signatures, and specialise the model to each."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...ir.decoder import DecoderSpec
from ...ir.model import Model
from ...ir.padding import Padding
from ...onnx_io.exporter import save
from ...options import Options
from ...passes.expand.dense_experts import compute_every_expert, count_expert_weights
from ...passes.specialise.convention import Convention
from ...passes.specialise.decoder import FixedCacheDecoder
from ...passes.specialise.encoder import DEFAULT_LENGTHS, Encoder, Sizes
from ...passes.specialise.step import FRESH, PAST
from ...runtime.onnxruntime.runner import OnnxRunner
from ...runtime.runner import Tensors
from ..job import Job
from .heap import HEAP_BYTES, WeightCounts, count_weights, heap_needed, too_large
from .manifest import Manifest
from .manifest_builder import describe_decoder, describe_encoder

# A text costs as much as the length that it is padded to, so more signatures are faster, while their copies of the
# weights are small. Each row: the lengths, and the most bytes for one copy.
_TIGHTER_LENGTHS = (((8, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512), 16 << 20), ((16, 32, 64, 128, 512), 64 << 20))
_LEAST_WEIGHTS_TO_TUNE = 1 << 20  # below this, a call takes well under a millisecond


@dataclass(frozen=True)
class Specialised:
    manifest: Manifest
    signatures: Iterator[tuple[str, Model]]  # each key with its model, made when it is asked for
    notes: list[str]  # the first lists the signatures


def specialise(job: Job, model: Model, precision: str, convention: Convention) -> Specialised:
    options = job.options
    # The GPU accelerator has no branches, so it needs every expert computed.
    is_for_gpu = options.gpu in ("float16", "float32") or options.gpu_delegate
    if is_for_gpu or (options.gpu is None and count_expert_weights(model) < _LEAST_WEIGHTS_TO_TUNE):
        compute_every_expert(model)
    if job.decoder and job.decoder.has_state:
        return _specialise_decoder(job, job.decoder, model, precision, convention)
    return _specialise_encoder(job, model, precision, convention)


def _specialise_decoder(
    job: Job, spec: DecoderSpec, model: Model, precision: str, convention: Convention
) -> Specialised:
    options, opener = job.options, partial(_in_onnxruntime, job.folder)
    decoder = FixedCacheDecoder(model, spec, options.static_lengths, options.cache_length, opener, convention)
    if convention.for_browser:
        analysis, weights = decoder.step.analysis, count_weights(decoder.step.analysis)
        sizes = [{str(PAST): decoder.cache_length, str(FRESH): chunk} for chunk in (1, *decoder.chunks.values())]
        if not options.static_lengths and heap_needed(analysis, weights, precision, sizes) > HEAP_BYTES:
            decoder.chunks, sizes = {}, sizes[:1]
            decoder.notes.append("it reads a prompt by single steps: LiteRT.js has no room for a prefill signature")
        if (needed := heap_needed(analysis, weights, precision, sizes)) > HEAP_BYTES:
            raise too_large(needed, precision, ["a smaller --cache-length", *["--static-lengths 1"][: len(sizes) - 1]])
    manifest = describe_decoder(decoder, job.signature, options.last_token_logits)
    summary = f"signatures {', '.join(manifest.signatures)}, over a cache of {decoder.cache_length} tokens"
    return Specialised(manifest, decoder.signatures(), [summary, *decoder.notes])


def _specialise_encoder(job: Job, model: Model, precision: str, convention: Convention) -> Specialised:
    asked = job.options.static_lengths
    encoder = Encoder(model, bool(asked))
    weights = count_weights(encoder.analysis)
    sizes = encoder.choose_sizes(asked or _default_lengths(encoder, job.padding, weights, precision))
    needed = partial(heap_needed, encoder.analysis, weights, precision)
    # Where the shorter inputs may be padded to a longer signature, leaving one out costs only time.
    is_optional = not asked and set(job.padding.dims) == set(encoder.lengths)
    while convention.for_browser and (total := needed(list(sizes.values()))) > HEAP_BYTES:
        if len(sizes) == 1 or not is_optional:
            raise too_large(total, precision, ["fewer or shorter --static-lengths"] if encoder.lengths else [])
        del sizes[next(iter(sizes))]
    notes = [f"signatures {', '.join(sizes)}", *_describe_padding(encoder, job.padding, list(sizes.values()))]
    for wanted in asked if encoder.lengths else ():
        if broken := encoder.broken_rules(encoder.sizes_at(wanted)):
            found = encoder.nearest_length(wanted)
            notes.append(f"length {found} takes the place of {wanted}, as the model requires that {broken}")
    if job.options.cache_length:
        notes.append("--cache-length was not used: the model is not a decoder with a cache")
    manifest = describe_encoder(encoder, sizes, job.padding, job.signature)
    for name, purpose in job.decoder.purposes.items() if job.decoder else ():  # it generates by reading all again
        manifest.inputs[job.signature.inputs[name]].purpose = purpose
    return Specialised(manifest, ((key, encoder.signature(own)) for key, own in sizes.items()), notes)


def _default_lengths(encoder: Encoder, padding: Padding, weights: WeightCounts, precision: str) -> Sequence[int]:
    reads_text = len(encoder.lengths) == 1 and any(encoder.limits.values())
    if not (reads_text and padding.dims) or weights.packed < _LEAST_WEIGHTS_TO_TUNE:
        return DEFAULT_LENGTHS
    return next((own for own, most in _TIGHTER_LENGTHS if weights.copy_bytes(precision) <= most), DEFAULT_LENGTHS)


def _describe_padding(encoder: Encoder, padding: Padding, signatures: list[Sizes]) -> list[str]:
    notes = []
    for dim in encoder.lengths:
        sizes = [own[dim] for own in signatures]
        if dim in padding.dims:
            notes.append(f"it takes any {dim} up to {sizes[-1]}: padding does not change the results")
        else:
            reason = f", as {padding.reasons[dim]}" if dim in padding.reasons else ""
            exact = ", ".join(map(str, sizes))
            notes.append(
                f"it takes only the exact sizes {dim} = {exact}{reason}. --static-lengths and -ois choose them"
            )
    if padding.required:
        notes.append(
            "a text with padding of its own is taken at a signature's size only: more would change its results"
        )
    if encoder.batch and not padding.batch:
        reason = f", as {padding.reasons[encoder.batch]}" if encoder.batch in padding.reasons else ""
        notes.append(f"it takes only {encoder.batch} = 1{reason}. -b fixes another size")
    return notes


def _in_onnxruntime(scratch: Path, model: Model) -> Callable[[Tensors], Tensors]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        runner = OnnxRunner(save(model, Path(folder, "positions.onnx"))[-1], Options())

    def run(feed: Tensors) -> Tensors:
        try:
            return runner.run(feed)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise RuntimeError(str(error)) from error

    return run
