"""Check an encoder and its decoder together, by generating as their users will."""

from __future__ import annotations

from pathlib import Path

from ..errors import BadInputError, WorkerError, brief
from ..inference.generator import decoder_inputs
from ..ir.decoder import DecoderSpec
from ..runtime.runner import RemoteRunner, Tensors
from ..system.deferred import Deferred
from ..system.javascript import MODULE_FILE
from .comparison import Result
from .context import Context
from .generation import ProbedDecoder, judge_tokens, result_of
from .probes.plan import Probe
from .static.decoding import STEPS, reference_of
from .static.names import signature_in
from .text_module import compare_text_module
from .verdict import failure, inconclusive

_NAME = "the encoder and the decoder together"
_IN_PYTHON = Deferred("inference.generator:generate_with_pair")
_USUAL_LENGTH = 12


def check_pair(encoder: Context, decoder: Context, folder: Path, start: int | None = None) -> list[Result]:
    """Generate with both artifacts, which have passed their own checks, and ask the references about each token.

    `folder` holds encoder/ and decoder/, and for JavaScript the pair's model.mjs. `start` is the first token.
    """
    probes = [probe for probe in encoder.expectations.probes if _is_one_plain_row(encoder, probe)]
    if not probes:
        return [Result(_NAME, [inconclusive("decoding", "no probe of the encoder has a single row to decode from.")])]
    probe = min(probes, key=lambda probe: abs(max(probe.sizes.values(), default=0) - _USUAL_LENGTH))
    original = ProbedDecoder(decoder.baseline.scenarios)
    prompt = [start or 0]
    steps = original.steps_after(len(prompt), STEPS)
    decoder.say(f"decoding {steps} tokens from the encoder's states")
    try:
        tokens = _generate(encoder, decoder, folder, probe.feed, original.plan, prompt, steps)
        with reference_of(encoder) as encode:
            given = decoder_inputs(original.plan.purposes, probe.feed, encode(probe.feed, probe.sizes))
        with reference_of(decoder) as decode:
            # The decoder's errors add to the encoder's.
            tolerance = max(encoder.comparison.tolerance, decoder.comparison.tolerance, key=lambda t: t.atol_fraction)
            generation = judge_tokens(original.reader(decode, given), prompt, tokens, tolerance)
        return [result_of(_NAME, generation), *compare_text_module(folder, decoder.options.timeout)]
    except (WorkerError, BadInputError) as error:
        return [Result(_NAME, [failure("decoding", f"the pair failed while decoding: {brief(error)}")])]
    finally:
        encoder.worker.stop()
        decoder.worker.stop()


def _is_one_plain_row(encoder: Context, probe: Probe) -> bool:
    masks = [name for name, role in encoder.baseline.scenarios[0].roles.items() if role.kind == "mask"]
    is_one_row = all(values.shape[:1] == (1,) for values in probe.feed.values())
    return bool(probe.expected) and is_one_row and all(probe.feed[name].all() for name in masks)


def _generate(
    encoder: Context, decoder: Context, folder: Path, feed: Tensors, spec: DecoderSpec, prompt: list[int], steps: int
) -> list[int]:
    if decoder.format.capabilities is not None:  # it has names of its own
        feed = {signature_in(encoder).inputs[name]: values for name, values in feed.items()}
        spec = spec.renamed(signature_in(decoder).inputs, signature_in(decoder).outputs)
    if (folder / MODULE_FILE).is_file():
        runner = RemoteRunner(decoder.worker, decoder.format.runner, folder, decoder.options)
        return list(runner.call("generate", prompt, feed, steps, None))
    paths = decoder.artifact.path.absolute(), encoder.artifact.path.absolute()
    return list(decoder.worker.call(_IN_PYTHON, *paths, spec, prompt, feed, steps, timeout=decoder.options.timeout))
