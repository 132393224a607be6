"""What fewer bits lose, measured on the inputs that say most about it. It is reported apart from the verdict."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from ...errors import WorkerError, brief
from ...results import Objection, Quality
from ...runtime.runner import RemoteRunner
from ..comparison import Result
from ..context import Context
from ..io_mapping import InterfaceError
from ..probes.feeds import sizes_of
from ..verdict import failure
from .quality import OutputPair, measure_quality
from .samples import choose_samples

_LARGE_DIVERGENCE = 0.1  # about a tenth more perplexity
_LOW_COSINE = 0.98
_NO_DIVERGENCE = 1e-4  # as with float16: not worth the time that it takes a decoder to write a text
_MOST_ROWS = 512


def check_loss(context: Context) -> list[Result]:
    """Measure the loss on real inputs if there are any, and hold it to --min-agreement."""
    if not context.comparison.exact:
        return []
    quality, notes = context.main.quality, list[str]()
    try:
        quality = _on_samples(context) or quality
    except (WorkerError, InterfaceError) as error:
        notes.append(f"its quality could only be measured on the probes: {brief(error)}")
    if quality and quality is not context.main.quality and _is_large(quality):
        notes.append("warning: it loses much of the original's quality. Consider more bits")
    floor, objections = context.options.min_agreement, list[Objection]()
    if floor and quality and quality.top1_agreement < floor:
        reason = f"its top-1 agreement is {quality.top1_agreement:.1%}, under --min-agreement {floor:g}"
        objections.append(failure("quality", reason))
    return [Result("loss of quality", objections, notes, quality=quality)]


def _on_samples(context: Context) -> Quality | None:
    oracle, on_probes = context.oracle(), context.main.quality
    may_write = on_probes is None or on_probes.kl_divergence > _NO_DIVERGENCE

    def original(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return oracle.answer(feed, sizes_of(context.baseline.analysis, {name: v.shape for name, v in feed.items()}))

    ports = context.expectations.outputs
    if not (name := next((name for name, port in ports.items() if port.dtype.startswith("float")), None)):
        return None
    with contextlib.closing(oracle):
        samples = choose_samples(context, original if may_write else None)
        if not samples.items:
            return None
        context.say(f"measuring its quality on {samples.source}")
        answers = [original(sample.feed)[name] for sample in samples.items]
    runner = context.candidate.open(context.expectations)
    if context.format.open_decoder and isinstance(runner.runner, RemoteRunner):
        runner.runner.call("give_every_position")  # for its probes, a static decoder gives only the last
    pairs = (
        OutputPair(runner.run(sample.feed)[name], answer, sample.next_tokens)
        for sample, answer in zip(samples.items, answers, strict=True)
    )
    quality = measure_quality(name, pairs, samples.gives_logits, _MOST_ROWS)
    return quality and replace(quality, measured_on=samples.source)


def _is_large(quality: Quality) -> bool:
    if quality.cosine_similarity is None:
        return quality.kl_divergence > _LARGE_DIVERGENCE
    return quality.cosine_similarity < _LOW_COSINE
