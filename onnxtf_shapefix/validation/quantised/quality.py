"""Measure how far an output is from the exact original's: KL divergence, top-1 agreement, cosine and perplexity."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...results import Quality

_ROWS_AT_ONCE = 16


class OutputPair(NamedTuple):
    actual: np.ndarray
    expected: np.ndarray
    next_tokens: Sequence[int] = ()  # of a real text, for the perplexity


def measure_quality(name: str, pairs: Iterable[OutputPair], are_logits: bool, most_rows: int) -> Quality | None:
    """Average over the last `most_rows` rows of each pair. A row is the last axis. None if there are no rows."""
    measures, surprises = list[np.ndarray](), list[np.ndarray]()
    for actual, expected, next_tokens in pairs:
        if actual.shape != expected.shape or not expected.size or not expected.ndim:
            continue
        # A model with a fixed batch has the same text in each row, so the last row stands for all.
        count = min(len(next_tokens) or most_rows, most_rows, expected.size // expected.shape[-1])
        have, want = (array.reshape(-1, array.shape[-1])[-count:] for array in (actual, expected))
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values, log_probabilities = _measure_rows(have[rows], want[rows])
            measures.append(values)
            if targets := list(next_tokens[-count:][rows]):
                surprises.append(-log_probabilities[:, np.arange(len(targets)), targets])
    if not measures:
        return None
    agreed, divergences, cosines, errors = np.concatenate(measures, axis=1)
    quality = Quality(name, float(agreed.mean()), float(divergences.mean()), float(errors.max()))
    quality.cosine_similarity = None if are_logits else float(cosines.mean())
    if surprises:
        means = np.concatenate(surprises, axis=1).mean(axis=1)
        quality.perplexity, quality.reference_perplexity = (math.exp(min(mean, 700)) for mean in means)
    return quality


def _measure_rows(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: top-1 agreement, KL divergence, cosine and largest error. Also both sides' log-probabilities."""
    finite = np.isfinite(expected)  # logits may rule a token out with -inf
    own, true = (np.where(finite, rows.astype(np.float64), 0) for rows in (actual, expected))
    logs = np.where(finite, [own, true], -1e30)
    logs -= logs.max(-1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    lengths = np.linalg.norm(own, axis=1) * np.linalg.norm(true, axis=1)
    cosines = np.divide((own * true).sum(1), lengths, out=(own == true).all(1).astype(float), where=lengths > 0)
    divergences = (np.exp(logs[1]) * (logs[1] - logs[0])).sum(1)
    return np.array([logs[0].argmax(1) == logs[1].argmax(1), divergences, cosines, np.abs(own - true).max(1)]), logs
