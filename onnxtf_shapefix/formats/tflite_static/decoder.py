"""Drive a static decoder: a prompt goes through the prefill signatures in chunks, and its last token takes a step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import BadInputError
from ...runtime.runner import Tensors
from .dispatch import Signatures, Sizes, cut_back, padded, read_sizes, row_by_row
from .manifest import Manifest

# Fewer tokens than this are read sooner by single steps.
_LEAST_WORTH_A_CHUNK = 4


class StaticDecoder:
    """One text being read. `position` is the number of tokens in the cache."""

    def __init__(self, manifest: Manifest, signatures: Signatures) -> None:
        if manifest.decoder is None:
            raise BadInputError("generating from a static file needs a decoder that was exported with its cache.")
        self.manifest, self.signatures, self.plan = manifest, signatures, manifest.decoder
        self.cache_length, self.position = self.plan.cache_length, 0
        self.chunks = {sizes["fresh"]: key for key, sizes in manifest.signatures.items() if sizes.get("fresh", 1) > 1}
        self.held: Tensors = {}

    def reset(self, inputs: Tensors | None = None) -> None:
        """Begin a text. `inputs` are an encoder's states and mask, or caches to go on from."""
        given, manifest = inputs or {}, self.manifest
        sizes = read_sizes(manifest, given, {"past": 0})
        room = manifest.signatures["decode"].get("context", 0)
        if sizes.get("batch", 1) != 1 or sizes.get("context", 0) > room:
            raise BadInputError(f"a text has a batch of 1 and at most {room} encoder's positions, not {sizes}.")
        self.position = 0
        self._require_room(sizes["past"])
        self.position, self.held = sizes["past"], {}
        if not self.plan.encoder_caches.keys() <= given.keys():
            started = self.signatures.call("start", self._fitted(given, "start"))
            given = given | {name: started[source] for name, source in self.plan.encoder_caches.items()}
        shapes = self.signatures.input_shapes("decode")
        empty = {} if self.position else {name: np.zeros(shapes[name], np.float32) for name in self.plan.caches}
        self.held = self._fitted(given | empty, "decode")

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Append these tokens to the text, and give the logits of the next one."""
        if not self.held:
            self.reset()
        waiting = [int(token) for token in ids]
        if not waiting or not 0 <= min(waiting) <= max(waiting) < self.plan.vocabulary:
            raise BadInputError(f"give at least one token, with ids from 0 to {self.plan.vocabulary - 1}.")
        self._require_room(len(waiting))
        while chunk := self._chunk_for(len(waiting) - 1):
            taken = min(chunk, len(waiting) - 1)
            self._call(self.chunks[chunk], waiting[:taken], chunk)
            waiting = waiting[taken:]
        for token in waiting:
            outputs = self._call("decode", [token], 1)
        return outputs[self.plan.logits].reshape(-1)

    def run(self, feed: Tensors, last_only: bool) -> Tensors:
        """What the ONNX model gives for this feed. Its masks, positions and caches may be left out."""
        purposes = {name: port.purpose for name, port in self.manifest.inputs.items()}
        if any(purposes.get(name) == "use_cache" and not values.all() for name, values in feed.items()):
            feed = {n: v for n, v in feed.items() if n not in self.plan.caches and n not in self.plan.encoder_caches}
        sizes = read_sizes(self.manifest, feed, {"past": 0})
        for name, values in feed.items():
            port = self.manifest.inputs[name]
            usual = sizes["past"] + np.arange(sizes.get("fresh", 1)) if port.purpose == "positions" else port.usual
            if port.usual is not None and (values != usual).any():
                raise BadInputError(
                    f"{name!r} must be that of a text without padding: a static decoder takes no other."
                )
        return row_by_row(self.manifest, feed, sizes, lambda row, own: self._run_row(row, own, last_only))

    def _run_row(self, row: Tensors, sizes: Sizes, last_only: bool) -> Tensors:
        self.reset(row)
        ids = row[self.plan.tokens].reshape(-1).tolist()
        logits = [self.feed(ids)] if last_only else [self.feed([token]) for token in ids]
        pairs = self.plan.caches | self.plan.encoder_caches
        caches = {out: cut_back(self.held[name], self.manifest.outputs[out], sizes) for name, out in pairs.items()}
        return {self.plan.logits: np.stack(logits)[None]} | caches

    def _fitted(self, given: Tensors, key: str) -> Tensors:
        fitted = {}
        for name, shape in self.signatures.input_shapes(key).items():
            if name in (self.plan.tokens, self.plan.positions):
                continue
            if name not in given:
                raise BadInputError(f"the decoder needs the input {name!r}.")
            fitted[name] = padded(given[name], self.manifest.inputs[name], shape)
        return fitted

    def _require_room(self, count: int) -> None:
        if self.position + count > self.cache_length:
            raise BadInputError(
                f"the cache is full: it holds {self.cache_length} tokens, and the text has {self.position + count}. "
                "Shorten the text, or convert with a larger --cache-length if the model allows it."
            )

    def _chunk_for(self, count: int) -> int:
        """The longest chunk that is more than half filled, or else the shortest; 0 if single steps are faster."""
        fitting = sorted(chunk for chunk in self.chunks if self.position + chunk <= self.cache_length)
        if not fitting or count < min(_LEAST_WORTH_A_CHUNK, fitting[0]):
            return 0
        return max([fitting[0], *(chunk for chunk in fitting if chunk < 2 * count)])

    def _call(self, key: str, ids: list[int], chunk: int) -> Tensors:
        known = self.held | {
            self.plan.tokens: np.array([ids + [0] * (chunk - len(ids))], np.int32),
            self.plan.positions: np.arange(self.position, self.position + chunk, dtype=np.int32),
        }
        outputs = self.signatures.call(key, {name: known[name] for name in self.signatures.input_shapes(key)})
        self.held |= {name: outputs[source] for name, source in self.plan.caches.items()}
        self.position += len(ids)
        return outputs
