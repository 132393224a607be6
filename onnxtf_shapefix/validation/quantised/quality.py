"""Measure how far an output is from the exact original's: KL divergence, top-1 agreement, cosine and perplexity."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...results import Quality

_ROWS_AT_ONCE = 16
# An image's rows, or rows of a few numbers, are no embeddings. Such an output's cosine is taken over all of it.
_HIGHEST_VECTOR_RANK, _SHORTEST_VECTOR = 3, 16


class OutputPair(NamedTuple):
    actual: np.ndarray
    expected: np.ndarray
    next_tokens: Sequence[int] = ()  # of a real text, for the perplexity


def measure_quality(name: str, pairs: Iterable[OutputPair], are_logits: bool, most_rows: int) -> Quality | None:
    """Average over the last `most_rows` rows of each pair. A row is the last axis. None if there are no rows."""
    measures, surprises = list[np.ndarray](), list[np.ndarray]()
    has_vectors = True
    for actual, expected, next_tokens in pairs:
        if actual.shape != expected.shape or not expected.size:
            continue
        width = expected.shape[-1] if expected.ndim else 1
        has_vectors &= expected.ndim <= _HIGHEST_VECTOR_RANK and width >= _SHORTEST_VECTOR
        # A model with a fixed batch has the same text in each row, so the last row stands for all.
        count = min(len(next_tokens) or most_rows, most_rows, expected.size // width)
        have, want = (array.reshape(-1, width)[-count:] for array in (actual, expected))
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values, log_probabilities = _measure_rows(have[rows], want[rows])
            measures.append(values)
            if targets := list(next_tokens[-count:][rows]):
                surprises.append(-log_probabilities[:, np.arange(len(targets)), targets])
    if not measures:
        return None
    agreed, divergences, errors, *products = np.concatenate(measures, axis=1)
    quality = Quality(name, float(agreed.mean()), float(divergences.mean()), float(errors.max()))
    quality.cosine_similarity = _mean_cosine(
        *(terms if has_vectors else terms.sum(keepdims=True) for terms in products)
    )
    if surprises:
        means = np.concatenate(surprises, axis=1).mean(axis=1)
        quality.perplexity, quality.reference_perplexity = (math.exp(min(mean, 700)) for mean in means)
    return with_metric(quality, are_logits)


def with_metric(quality: Quality, are_logits: bool) -> Quality:
    """Choose the one figure that suits the output."""
    if are_logits:
        return replace(quality, metric="KL divergence", loss=max(quality.kl_divergence, 0.0))
    return replace(quality, metric="1 - cosine", loss=max(1 - (quality.cosine_similarity or 0.0), 0.0))


def _mean_cosine(products: np.ndarray, own_energies: np.ndarray, true_energies: np.ndarray) -> float:
    """Average over the rows that have a direction in the original."""
    if not (kept := true_energies > 0).any():
        return float(not own_energies.any())
    return float(np.mean(products[kept] / np.maximum(np.sqrt(own_energies * true_energies)[kept], 1e-300)))


def _measure_rows(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top-1 agreement, KL divergence, largest error and inner products, and its log-probabilities."""
    finite = np.isfinite(expected)  # logits may rule a token out with -inf
    own, true = (np.where(finite, rows.astype(np.float64), 0) for rows in (actual, expected))
    logs = np.where(finite, [own, true], -1e30)
    logs -= logs.max(-1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    divergences = (np.exp(logs[1]) * (logs[1] - logs[0])).sum(1)
    products = (np.einsum("ij,ij->i", *pair) for pair in ((own, true), (own, own), (true, true)))
    return np.array([logs[0].argmax(1) == logs[1].argmax(1), divergences, np.abs(own - true).max(1), *products]), logs
