"""One sequence that a decoder reads, with the state, the mask and the positions that go with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from ..errors import BadInputError
from ..ir.decoder import DecoderSpec, Purpose, StateKind
from ..runtime.runner import Port, Tensors
from .loop import Read

PLACEHOLDER = -1  # the id of a token whose embedding the caller gives


class Session(Protocol):
    def read(self, ids: Sequence[int], embeddings: np.ndarray | None = None) -> np.ndarray:
        """Append these tokens, and give the logits of the next one. `embeddings` has a row for each PLACEHOLDER."""


def can_start(spec: DecoderSpec) -> bool:
    """Whether the decoder takes a sequence's first step. Optimum's decoder_with_past_model does not."""
    return set(spec.names(Purpose.ENCODER_CACHE)) <= spec.pairs(StateKind.FROM_ENCODER).keys()


def spread_embeddings(ids: Sequence[int], embeddings: np.ndarray | None, width: int, takes_ids: bool) -> np.ndarray:
    """One row for each token: the next of `embeddings` at each PLACEHOLDER, and zeros elsewhere."""
    is_given = np.equal(ids, PLACEHOLDER)
    if not takes_ids and not is_given.all():
        raise BadInputError(
            "this decoder takes embeddings, and no token ids. Convert its folder, which has embed_tokens, "
            "or give the embeddings."
        )
    given = np.zeros((0, width)) if embeddings is None else np.asarray(embeddings)
    if given.size != is_given.sum() * width:
        raise BadInputError(f"give one embedding of {width} values for each id of -1, not an array of {given.shape}.")
    rows = np.zeros((len(ids), width), np.float32)
    rows[is_given] = given.reshape(-1, width)
    return rows


def looking_up(table: np.ndarray | None, read: Callable[..., np.ndarray]) -> Read:
    """Let a decoder that takes only embeddings read ids. They index the table, modulo its length."""
    if table is None:
        return read
    return lambda ids: read([PLACEHOLDER] * len(ids), table.take(ids, axis=0, mode="wrap"))


class GrowingSession:
    """For a model with dynamic lengths. Without state, it reads the whole sequence again at each step."""

    def __init__(
        self, spec: DecoderSpec, ports: Mapping[str, Port], run: Callable[[Tensors], Tensors], given: Tensors
    ) -> None:
        """`given` has what the loop cannot make up: an encoder's states and mask, or caches of an unusual shape."""
        self.spec, self.ports, self.run = spec, ports, run
        self.held = dict(given)
        self.sequence: list[int] = []
        self.embeddings: list[np.ndarray] = []  # a row for each token, if the decoder has such an input
        self.cached = 0
        # A model that was exported for a fixed batch gets the sequence in every row.
        self.batch = (ports[spec.tokens].shape or (1,))[0] or 1

    def feed(self, ids: Sequence[int], embeddings: np.ndarray | None = None) -> Tensors:
        """Append these tokens, and give the inputs that get the logits after each."""
        if names := self.spec.names(Purpose.EMBEDDINGS):
            width = (self.ports[names[0]].shape or (0,))[-1] or 0
            self.embeddings.extend(spread_embeddings(ids, embeddings, width, not self.spec.takes_embeddings))
        elif embeddings is not None or min(ids) < 0:
            raise BadInputError("this decoder takes token ids from 0 up, and no embeddings.")
        self.sequence += ids
        return {name: self._input(name) for name in self.ports}

    def read(self, ids: Sequence[int], embeddings: np.ndarray | None = None) -> np.ndarray:
        is_first = not self.sequence
        feed = self.feed(ids, embeddings)
        outputs = self.run(feed | {name: np.ones_like(feed[name]) for name in self.spec.names(Purpose.LOGITS_TO_KEEP)})
        for state in self.spec.states:
            if is_first or state.kind is not StateKind.FROM_ENCODER:
                self.held[state.input] = outputs[state.output]
        if self.spec.has_state:
            self.cached = len(self.sequence)
        logits = outputs[self.spec.logits][0]
        return np.array(logits[-1] if logits.ndim > 1 else logits, np.float64)

    def _input(self, name: str) -> np.ndarray:
        port, purpose = self.ports[name], self.spec.purposes[name]
        shape, length = port.shape or (), len(self.sequence)
        rows: dict[Purpose, Sequence[int]] = {
            Purpose.TOKENS: self.sequence[self.cached :],
            Purpose.MASK: [1] * length,
            Purpose.POSITIONS: range(self.cached, length),
        }
        if purpose in rows:
            return np.tile(np.array(rows[purpose], port.dtype), (*(size or self.batch for size in shape[:-1]), 1))
        if purpose is Purpose.EMBEDDINGS:
            return np.tile(np.array(self.embeddings[self.cached :], port.dtype), (self.batch, 1, 1))
        if purpose is Purpose.USE_CACHE:
            return np.full([1] * len(shape), self.cached > 0, port.dtype)
        held = self.held.get(name)
        if held is not None and purpose not in (Purpose.OTHER, Purpose.LOGITS_TO_KEEP):
            return np.asarray(held, port.dtype)
        if purpose is Purpose.ENCODER_MASK:
            [source, *_] = self.spec.names(Purpose.ENCODER_STATES) or self.spec.names(Purpose.ENCODER_CACHE)
            return np.ones((self.batch, self.held[source].shape[-2]), port.dtype)
        sizes = self._first_sizes(shape, purpose)
        if held is not None and purpose is Purpose.OTHER and list(held.shape) == sizes:
            return held
        return np.zeros(sizes, port.dtype)

    def _first_sizes(self, shape: Sequence[int | None], purpose: Purpose) -> list[int]:
        """The last dynamic axis is a length: of a cache, which starts empty, or of the new tokens."""
        sizes = [self.batch if size is None else size for size in shape]
        last = max((axis for axis, size in enumerate(shape) if size is None), default=None)
        if last is not None and purpose in (Purpose.CACHE, Purpose.ENCODER_CACHE):
            sizes[last] = 0
        elif last and purpose is Purpose.OTHER:
            sizes[last] = len(self.sequence) - self.cached
        return sizes
