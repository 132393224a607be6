"""What fewer bits lose, measured on the inputs that say most about it. It is reported apart from the verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import zip_longest

import numpy as np

from ...errors import WorkerError, brief
from ...results import Quality
from ...runtime.runner import RemoteRunner
from ..context import Trial
from ..io_mapping import InterfaceError
from ..probes.feeds import sizes_of
from .samples import Sample, choose_samples

_LARGE_DIVERGENCE = 0.1  # about a tenth more perplexity
_LOW_COSINE = 0.98
_NO_DIVERGENCE = 1e-4  # as with float16: not worth the time that it takes a decoder to write a text
_MOST_ROWS = 512


def measure_loss(trial: Trial) -> None:
    """Replaces the quality that was measured on the probes, if there are better inputs."""
    oracle, on_probes = trial.oracle(), trial.check.quality
    may_write = on_probes is None or on_probes.kl_divergence > _NO_DIVERGENCE

    def original(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        sizes = sizes_of(trial.validator.analysis, {name: values.shape for name, values in feed.items()})
        return oracle.as_delivered(oracle.run(feed, oracle.source_for(sizes)))

    ports = trial.expectations.outputs
    if not (name := next((name for name, port in ports.items() if port.dtype.startswith("float")), None)):
        return
    try:
        samples = choose_samples(trial, original if may_write else None)
        if not samples.items:
            return
        trial.say(f"measuring its quality on {samples.source}")
        answers = [original(sample.feed)[name] for sample in samples.items]
        oracle.close()
        runner = trial.candidate.open(trial.expectations)
        if trial.format.open_decoder and isinstance(runner.runner, RemoteRunner):
            runner.runner.call("give_every_position")  # for its probes, a static decoder gives only the last
        results = (runner.run(sample.feed)[name] for sample in samples.items)
        quality = compare_rows(name, zip(samples.items, results, answers, strict=True), samples.gives_logits)
    except (WorkerError, InterfaceError) as error:
        trial.check.notes.append(f"its quality could only be measured on the probes: {brief(error)}")
        return
    finally:
        oracle.close()
    if quality:
        quality.measured_on, trial.check.quality = samples.source, quality
        if _is_large(quality):
            trial.check.notes.append("warning: it loses much of the original's quality. Consider a greater width")


def _is_large(quality: Quality) -> bool:
    if quality.cosine_similarity is None:
        return quality.kl_divergence > _LARGE_DIVERGENCE
    return quality.cosine_similarity < _LOW_COSINE


def compare_rows(name: str, runs: Iterable[tuple[Sample, np.ndarray, np.ndarray]], are_logits: bool) -> Quality | None:
    """Each run is a sample, the artifact's output and the original's. A row is the last axis."""
    agreed, divergences, cosines, surprises, worst = [], [], [], [], 0.0
    for sample, actual, expected in runs:
        if actual.shape != expected.shape or not expected.size or not expected.ndim:
            continue
        have, want = (array.reshape(-1, array.shape[-1])[-_MOST_ROWS:] for array in (actual, expected))
        # A model with a fixed batch has the same text in each row, so the last row stands for all.
        count = min(len(sample.next_tokens) or len(want), len(want))
        have, want, targets = have[-count:], want[-count:], sample.next_tokens[-count:]
        for own, true, target in zip_longest(have, want, targets):
            finite = np.isfinite(true)  # logits may rule a token out with -inf
            own, true = (
                np.where(finite, own, -1e30).astype(np.float64),
                np.where(finite, true, -1e30).astype(np.float64),
            )
            own_log, true_log = _log_softmax(own), _log_softmax(true)
            agreed.append(own.argmax() == true.argmax())
            divergences.append(np.exp(true_log) @ (true_log - own_log))
            lengths = np.linalg.norm(own[finite]) * np.linalg.norm(true[finite])
            cosines.append(own[finite] @ true[finite] / lengths if lengths else float(np.array_equal(own, true)))
            worst = max(worst, float(np.abs(own - true).max()))
            if target is not None:
                surprises.append((-own_log[target], -true_log[target]))
    if not agreed:
        return None
    quality = Quality(name, float(np.mean(agreed)), float(np.mean(divergences)), worst)
    quality.cosine_similarity = None if are_logits else float(np.mean(cosines))
    if surprises:
        quality.perplexity, quality.reference_perplexity = (math.exp(min(m, 700)) for m in np.mean(surprises, 0))
    return quality


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
