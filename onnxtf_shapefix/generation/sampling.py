"""Choose the next token from its logits. js/model/sampling.mjs and js/text/rules.mjs do the same."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .settings import TokenRules


def sample(logits: np.ndarray, temperature: float, top_p: float, random: np.random.Generator) -> int:
    """Take the likeliest token at a temperature of 0. Otherwise draw from the fewest tokens that add up to `top_p`."""
    if temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / temperature)
    ranked = np.argsort(-weights, kind="stable")
    cumulative = np.cumsum(weights[ranked])
    kept = cumulative[: np.searchsorted(cumulative, top_p * cumulative[-1]) + 1]
    return int(ranked[min(int(np.searchsorted(kept, random.random() * kept[-1], side="right")), len(kept) - 1)])


def apply_rules(logits: np.ndarray, rules: TokenRules, prompt: Sequence[int], generated: Sequence[int]) -> np.ndarray:
    """Return the logits with repeats penalised, and with -inf for each token that may not come next."""
    step, sequence = len(generated), [*prompt, *generated]
    if step < len(rules.forced):
        best = max(rules.forced[step], key=lambda token: logits[token])
        return np.where(np.arange(len(logits)) == best, 0.0, -np.inf)
    logits = logits.copy()
    seen, penalty = [token for token in set(sequence) if token >= 0], rules.repetition_penalty
    logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    banned = [*rules.suppress, *_completing_an_ngram(sequence, rules.no_repeat_ngram_size)]
    banned += [last for *first, last in rules.bad_words if sequence[-len(first) :] == first]
    if step == len(rules.forced):
        banned += rules.suppress_first
    if len(sequence) < rules.min_length or step < rules.min_new_tokens:
        banned += rules.stop
    logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
    return logits


def _completing_an_ngram(sequence: list[int], size: int) -> list[int]:
    """The tokens that would end a run of `size` tokens which the sequence already has."""
    if not size:
        return []
    last_start = len(sequence) - size + 1
    tail = sequence[last_start:]
    return [sequence[start + size - 1] for start in range(last_start) if sequence[start : start + size - 1] == tail]
