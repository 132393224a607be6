"""Let a static decoder write by itself, as its users will, and ask the reference about each token that it chose."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...errors import WorkerError, brief
from ...formats.tflite_static.manifest import read_manifest
from ...generation.session import GrowingSession
from ...results import Generation
from ...runtime.runner import RemoteRunner, Tensors
from ..comparison import Result
from ..context import Context
from ..generation import Decoder
from ..metrics import typical_magnitude
from ..probes.feeds import sizes_of
from ..verdict import failure, inconclusive
from .names import in_onnx_terms, signature_in
from .probes import decoder_probe

_NAME = "decoding in a loop"
_STEPS = 12
_OF_THE_ENCODER = ("encoder_states", "encoder_mask", "encoder_cache", "other")


def check_decoding(context: Context) -> list[Result]:
    if not context.format.has_fixed_shapes:
        return []
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    if manifest.decoder is None:
        return []
    decoder, length = Decoder(context.baseline.scenarios), manifest.decoder.cache_length
    chunks = [sizes["fresh"] for sizes in manifest.signatures.values() if sizes.get("fresh", 1) > 1]
    steps = min(_STEPS, length // 2)
    sizes = {"batch": 1, "past": 0, "fresh": min(chunks[0] + 6 if chunks else 1, length - steps)}
    sizes["context"] = min(7, manifest.signatures["decode"].get("context", 0))
    if not (starts := decoder_probe(decoder.first, manifest, sizes, "")):
        reason = "the original takes no prompt without a cache, so no text could be decoded."
        return [Result(_NAME, [inconclusive("decoding", reason)])]
    signature = signature_in(context)
    feed, started = starts[0].feed, bool(manifest.decoder.encoder_caches)
    prompt = feed[decoder.plan.names("tokens")[0]][0].tolist()
    given = {
        name: feed[name]
        for name, port in manifest.inputs.items()
        if port.purpose in _OF_THE_ENCODER and port.usual is None and not (started and port.purpose == "encoder_cache")
    }
    context.say(f"decoding {steps} tokens after a prompt of {len(prompt)}")
    oracle = context.comparison.oracle

    def run_original(feed: Tensors) -> Tensors:
        assert oracle
        return oracle.run(
            feed, oracle.source_for(sizes_of(decoder.later.analysis, {n: v.shape for n, v in feed.items()}))
        )

    try:
        runner = context.candidate.open(context.expectations)
        assert isinstance(runner.runner, RemoteRunner)
        renamed = {signature.inputs[name]: values for name, values in given.items()}
        tokens = runner.runner.call("generate", prompt, renamed, steps)
        # Integer kernels choose tokens of their own. Their single runs were checked, so the loop is held to those.
        session = GrowingSession(decoder.plan, decoder.ports, run_original if oracle else runner.run, given)
        generation = _judged(context, session.read, prompt, tokens)
    except WorkerError as error:
        return [Result(_NAME, [failure("decoding", f"it failed while decoding: {brief(error)}")])]
    finally:
        if oracle:
            oracle.close()
    objections = [failure("decoding", generation.message)] if generation.outcome == "fault" else []
    if oracle:
        return [Result(_NAME, objections, generation=generation)]
    return [Result(_NAME, objections, [f"it generates the same {steps} tokens in a loop as in separate calls"])]


def _judged(
    context: Context, read: Callable[[list[int]], np.ndarray], prompt: list[int], tokens: list[int]
) -> Generation:
    tolerance, generation = context.comparison.tolerance, Generation(len(tokens), tokens, "same")
    for step, token in enumerate(tokens):
        logits = read([tokens[step - 1]] if step else prompt)
        if (best := int(logits.argmax())) == token:
            continue
        gap = logits[best] - logits[token]
        message = f"step {step} gives token {token}, not {best}; the reference has them {gap:.2g} apart"
        atol = tolerance.atol_fraction * (typical_magnitude(logits) or 0) if tolerance.atol is None else tolerance.atol
        if not gap <= 2 * (atol + tolerance.rtol * abs(logits[best])):
            return Generation(len(tokens), tokens, "fault", step, message)
        if generation.outcome == "same":
            generation = Generation(len(tokens), tokens, "near tie", step, message)
    return generation
