"""Measure what fewer bits lose against the exact original, on the inputs that say most about it, and limit it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...errors import WorkerError, brief
from ...formats.job import Precision
from ...formats.tflite.precisions import is_our_choice
from ...results import Objection, Quality
from ...runtime.runner import RemoteRunner
from ..comparison import Result
from ..context import Context
from ..io_mapping import InterfaceError
from ..probes.feeds import sizes_of
from ..verdict import failure, inconclusive
from .integer_file import has_fixed_ranges, loss_reference
from .quality import OutputPair, measure_quality, with_metric
from .samples import SampleUse, choose_samples, gives_logits

# KL divergence, or 1 - cosine. The first is for a precision that we chose: about 1% in perplexity.
DEFAULT_LIMIT = 0.01
# For one that the user named. Four bits cost a small decoder up to about 0.3, so these stop only a broken model: they
# are 65% more perplexity, and an error of nearly half of the output.
_NAMED_LIMITS = {"KL divergence": 0.5, "1 - cosine": 0.1}
_NO_DIVERGENCE = 1e-4  # as with float16: not worth the time that it takes a decoder to write a text
MOST_ROWS = 512


def check_loss(context: Context) -> list[Result]:
    """Measure the loss on real inputs if there are any, and else on the probes."""
    if not context.comparison.exact:
        return []
    are_logits, notes = gives_logits(context.baseline), list[str]()
    try:
        on_samples = _on_samples(context, are_logits)
    except (WorkerError, InterfaceError) as error:
        on_samples = None
        notes.append(f"its quality could only be measured on the probes: {brief(error)}")
    if (quality := on_samples or context.main.quality) is None:
        return [Result("loss of quality", notes=notes)]
    quality = with_metric(quality, are_logits)
    quality = replace(quality, limit=_limit(context, quality, is_random=on_samples is None))
    return [Result("loss of quality", list(_objections(context, quality, on_samples is None)), notes, quality=quality)]


def _limit(context: Context, quality: Quality, is_random: bool) -> float | None:
    """Return the limit on the loss. Random inputs are unlike real ones, so they have to show only a broken file."""
    options, precision = context.options, context.artifact.precision
    if precision is Precision.EXACT:  # the rounding is the model's own
        return None
    if options.max_loss is not None:
        return options.max_loss
    is_chosen = (
        precision is Precision.INTEGER_WEIGHTS
        and context.conversion is not None
        and is_our_choice(context.conversion.fixed, options)
    )
    if is_chosen and not is_random and not has_fixed_ranges(context):
        return DEFAULT_LIMIT
    return None if options.min_agreement is not None else _NAMED_LIMITS[quality.metric]


def _objections(context: Context, quality: Quality, is_random: bool) -> Iterator[Objection]:
    if (floor := context.options.min_agreement) and quality.top1_agreement < floor:
        reason = f"its top-1 agreement is {quality.top1_agreement:.1%}, under --min-agreement {floor:g}"
        yield failure("quality", reason)
    if quality.limit is None or quality.loss <= quality.limit:
        return
    reason = f"fewer bits lose too much: {quality}. Choose more bits with --weights, or accept the loss with --max-loss"
    if is_random and context.options.max_loss is None:
        yield inconclusive("quality", f"{reason}. Real inputs may fare better: give some with --feed or --text.")
    else:
        yield failure("quality", f"{reason}.")


def _on_samples(context: Context, are_logits: bool) -> Quality | None:
    ports, on_probes = context.comparison.expectations.outputs, context.main.quality
    if not (name := next((name for name, port in ports.items() if port.dtype.startswith("float")), None)):
        return None
    is_integer = context.artifact.precision is Precision.INTEGER_WEIGHTS
    may_write = is_integer or on_probes is None or on_probes.kl_divergence > _NO_DIVERGENCE
    samples = choose_samples(context.baseline, SampleUse.MEASUREMENT, may_write)
    if not samples.items:
        return None
    context.say(f"measuring its quality on {samples.source}")
    answers = []
    with contextlib.closing(context.once(loss_reference).oracle()) as oracle:
        for sample in samples.items:
            shapes = {key: values.shape for key, values in sample.feed.items()}
            answers.append(oracle.answer(sample.feed, sizes_of(context.baseline.analysis, shapes))[name])
    runner = context.candidate.open(context.comparison.expectations)
    if context.format.open_decoder and isinstance(runner.runner, RemoteRunner):
        runner.runner.call("give_every_position")  # for its probes, a static decoder gives only the last
    pairs = (
        OutputPair(runner.run(sample.feed)[name], answer, sample.next_tokens)
        for sample, answer in zip(samples.items, answers, strict=True)
    )
    quality = measure_quality(name, pairs, are_logits, MOST_ROWS)
    return quality and replace(quality, measured_on=samples.source)
