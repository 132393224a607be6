"""One text being read by a decoder, with the cache, the mask and the positions that go with it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..ir.decoder import CACHES, DecoderPlan
from ..runtime.runner import Port, Tensors


class Session(Protocol):
    def read(self, ids: Sequence[int]) -> np.ndarray:
        """Append these tokens to the text, and give the logits of the next one."""


class StaticSession:
    """For a format that drives its own cache of fixed size."""

    def __init__(self, decoder: Any, given: Tensors) -> None:
        self.decoder = copy.copy(decoder)  # a text of its own, in the same loaded file
        self.decoder.reset(given)

    def read(self, ids: Sequence[int]) -> np.ndarray:
        return np.array(self.decoder.feed(ids), np.float64)


class GrowingSession:
    """For a model with dynamic lengths. Without a cache, it reads the whole text again at each step."""

    def __init__(
        self, plan: DecoderPlan, ports: Mapping[str, Port], run: Callable[[Tensors], Tensors], given: Tensors
    ) -> None:
        """`given` has what the loop cannot make up: an encoder's states and mask, or caches of an unusual shape."""
        self.plan, self.ports, self.run, self.held = plan, ports, run, dict(given)
        self.text: list[int] = []
        self.cached = 0
        # A model that was exported for a fixed batch gets the text in every row.
        self.batch = (ports[plan.names("tokens")[0]].shape or (1,))[0] or 1

    def feed(self, ids: Sequence[int]) -> Tensors:
        """Append these tokens to the text, and give the inputs that read them."""
        self.text += ids
        return {name: self._input(name) for name in self.ports}

    def read(self, ids: Sequence[int]) -> np.ndarray:
        is_first = not self.text
        outputs = self.run(self.feed(ids))
        for name, source in self.plan.continuations.items():
            if is_first or self.plan.purposes[name] == "cache":
                self.held[name] = outputs[source]
        if self.plan.names("cache"):
            self.cached = len(self.text)
        logits = outputs[self.plan.logits][0]
        return np.array(logits[-1] if logits.ndim > 1 else logits, np.float64)

    def _input(self, name: str) -> np.ndarray:
        port, purpose = self.ports[name], self.plan.purposes[name]
        shape = port.shape or ()
        rows: dict[str, Sequence[int]] = {
            "tokens": self.text[self.cached :],
            "mask": [1] * len(self.text),
            "positions": range(self.cached, len(self.text)),
        }
        if purpose in rows:
            row = np.array(rows[purpose], port.dtype)
            return np.tile(row, (self.batch, 1)) if len(shape) > 1 else row
        if purpose == "use_cache":
            return np.full([1] * len(shape), self.cached > 0, port.dtype)
        held = self.held.get(name)
        if held is not None and purpose != "other":
            return np.asarray(held, port.dtype)
        # The last dynamic axis is the length: of the cache, which starts empty, or of the new tokens.
        dynamic = [axis for axis, size in enumerate(shape) if size is None]
        sizes = [self.batch if size is None else size for size in shape]
        for axis in dynamic[-1:]:
            if purpose in CACHES or axis > 0:
                sizes[axis] = 0 if purpose in CACHES else len(rows["tokens"])
        return held if held is not None and list(held.shape) == sizes else np.zeros(sizes, port.dtype)
