"""Choose the next token from its logits."""

from __future__ import annotations

import numpy as np


def sample(logits: np.ndarray, temperature: float, top_p: float, random: np.random.Generator) -> int:
    """At a temperature of 0 the likeliest; else one of the fewest tokens whose probabilities add up to `top_p`."""
    if temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / temperature)
    ranked = np.argsort(-weights, kind="stable")
    cumulative = np.cumsum(weights[ranked])
    kept = ranked[: np.searchsorted(cumulative, top_p * cumulative[-1]) + 1]
    return int(random.choice(kept, p=weights[kept] / weights[kept].sum()))
