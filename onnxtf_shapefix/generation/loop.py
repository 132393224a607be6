"""The token loop. js/model/session.mjs has the same one for JavaScript."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

Read = Callable[[Sequence[int]], np.ndarray]  # appends tokens to a sequence, and gives the logits of the next one
Choose = Callable[[np.ndarray, Sequence[int]], int]  # from those logits, and the tokens generated so far


def greedy(logits: np.ndarray, generated: Sequence[int]) -> int:
    return int(logits.argmax())


def generate_tokens(
    read: Read, prompt: Sequence[int], count: int, choose: Choose = greedy, stop: Collection[int] = ()
) -> Iterator[int]:
    """Yield up to `count` tokens that follow the prompt. A `stop` token ends the sequence, and is left out."""
    generated: list[int] = []
    while len(generated) < count:
        token = choose(read(generated[-1:] or prompt), generated)
        if token in stop:
            return
        generated.append(token)
        yield token
