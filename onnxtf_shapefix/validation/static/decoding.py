"""Let a decoder generate through the driver that its users call, and ask the reference about each token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...analysis.decoder import find_decoder
from ...errors import WorkerError, brief
from ...formats.tflite_static.manifest import Manifest, read_manifest
from ...generation.session import can_start
from ...ir.decoder import Purpose
from ...runtime.runner import RemoteRunner, Tensors
from ...system.javascript import MODULE_FILE
from ..comparison import Result, Runnable
from ..context import Context
from ..generation import PastTheBoundError, ProbedDecoder, Run, judge_tokens, result_of
from ..verdict import failure, inconclusive
from .names import in_onnx_terms, signature_in
from .probes import decoder_probe

_NAME = "decoding in a loop"
STEPS = 12


def check_decoding(context: Context) -> list[Result]:
    if context.format.has_fixed_shapes:
        return _check_static(context)
    if not (context.artifact.path / MODULE_FILE).is_file():
        return []
    scenario = context.baseline.scenarios[-1]
    if find_decoder(scenario.analysis, scenario.roles) is None:
        return []
    decoder = ProbedDecoder(context.baseline.scenarios)
    if not can_start(decoder.plan):
        return []
    feed = decoder.start()
    given = {name: feed[name] for name in decoder.plan.names(Purpose.ENCODER_STATES, Purpose.ENCODER_MASK)}
    prompt = decoder.prompt_in(feed)
    steps = decoder.steps_after(len(prompt), STEPS)
    result = _decode(context, decoder, prompt, given, steps)
    if result.objections and not _original_can_decode(context, decoder, prompt, given, steps):
        return []  # it needs inputs that no loop makes up, so model.mjs is right to raise
    return [result]


def _original_can_decode(
    context: Context, decoder: ProbedDecoder, prompt: list[int], given: Tensors, steps: int
) -> bool:
    try:
        with reference_of(context) as reference:
            tokens, logits = decoder.generate(reference, given, prompt, steps)
    except WorkerError:
        return False
    return len(tokens) == steps and not np.isnan(logits).any()


def _check_static(context: Context) -> list[Result]:
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    if manifest.decoder is None:
        return []
    decoder = ProbedDecoder(context.baseline.scenarios)
    steps = min(STEPS, manifest.decoder.cache_length // 2)
    if not (feed := _first_feed(decoder, manifest, manifest.decoder.cache_length - steps)):
        reason = "the original takes no prompt without a cache, so no text could be decoded."
        return [Result(_NAME, [inconclusive("decoding", reason)])]
    purposes = [Purpose.ENCODER_STATES, Purpose.ENCODER_MASK, Purpose.OTHER]
    purposes += [] if manifest.decoder.encoder_caches else [Purpose.ENCODER_CACHE]
    given = {name: feed[name] for name in decoder.plan.names(*purposes) if manifest.inputs[name].usual is None}
    return [_decode(context, decoder, decoder.prompt_in(feed), given, steps)]


def _first_feed(decoder: ProbedDecoder, manifest: Manifest, room: int) -> Tensors | None:
    """A probe whose prompt takes a whole chunk and a padded one."""
    sizes = {"batch": 1, "past": 0, "fresh": min(manifest.chunks[0] + 6 if manifest.chunks else 1, room)}
    sizes["context"] = min(7, manifest.signatures["decode"].get("context", 0))
    return next((probe.feed for probe in decoder_probe(decoder.first, manifest, sizes, "")), None)


def _decode(context: Context, decoder: ProbedDecoder, prompt: list[int], given: Tensors, steps: int) -> Result:
    context.say(f"decoding {steps} tokens after a prompt of {len(prompt)}")
    names = signature_in(context).inputs
    try:
        artifact = context.candidate.open(context.expectations)
        assert isinstance(artifact.runner, RemoteRunner)
        renamed = {names[name]: values for name, values in given.items()}
        tokens = artifact.runner.call("generate", prompt, renamed, steps, decoder.table)
        with reference_of(context, artifact) as reference:
            generation = judge_tokens(decoder.reader(reference, given), prompt, tokens, context.comparison.tolerance)
    except (WorkerError, PastTheBoundError) as error:
        return Result(_NAME, [failure("decoding", f"it failed while decoding: {brief(error)}")])
    result = result_of(_NAME, generation)
    if context.comparison.oracle:
        return result
    return replace(result, generation=None, notes=[f"it generates the same {steps} tokens in a loop as call by call"])


@contextlib.contextmanager
def reference_of(context: Context, loaded: Runnable | None = None) -> Iterator[Run]:
    """The original. Integer kernels choose tokens of their own, so for them it is the artifact's checked calls."""
    if oracle := context.comparison.oracle:
        with contextlib.closing(oracle):
            yield lambda feed, sizes: oracle.run(feed, oracle.source_for(sizes))
    else:
        runner = loaded or context.candidate.open(context.expectations)
        yield lambda feed, sizes: runner.run(feed)
