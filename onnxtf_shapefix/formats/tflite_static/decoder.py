"""Drive a static decoder: a prompt goes through the prefill signatures in chunks, and its last token takes a step.

js/model/static_decoder.mjs does the same.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import BadInputError
from ...generation.session import PLACEHOLDER, spread_embeddings
from ...ir.decoder import Purpose
from ...runtime.runner import Tensors
from .dispatch import Signatures, Sizes, call_checked, cut_back, fit, fit_inputs, read_sizes, row_by_row
from .manifest import Manifest

# Fewer tokens than this are read sooner by single steps.
_LEAST_WORTH_A_CHUNK = 4


def choose_chunk(count: int, room: int, chunks: Sequence[int], may_pad: bool = True) -> int:
    """The longest chunk that `count` tokens fill more than half, or else the shortest; 0 if single steps are faster."""
    fitting = sorted(chunk for chunk in chunks if chunk <= (room if may_pad else min(room, count)))
    if not fitting or count < min(_LEAST_WORTH_A_CHUNK, fitting[0]):
        return 0
    return max([fitting[0], *(chunk for chunk in fitting if chunk < 2 * count)])


class StaticDecoder:
    """One sequence being read. `position` is the number of tokens in the cache."""

    def __init__(self, manifest: Manifest, signatures: Signatures) -> None:
        if manifest.decoder is None:
            raise BadInputError("generating from a static file needs a decoder that was exported with its cache.")
        self.manifest, self.signatures, self.plan = manifest, signatures, manifest.decoder
        self.position = 0
        self.held: Tensors | None = None

    def reset(self, inputs: Tensors | None = None) -> None:
        """Begin a sequence. `inputs` are an encoder's states and mask, or state to go on from."""
        manifest, plan = self.manifest, self.plan
        given = dict(inputs or {})
        sizes = read_sizes(manifest, given, {"past": 0})
        room = manifest.signatures["decode"].get("context", 0)
        if sizes.get("batch", 1) != 1 or sizes.get("context", 0) > room:
            raise BadInputError(f"a text has a batch of 1 and at most {room} encoder's positions, not {sizes}.")
        self.position = 0
        self._require_room(sizes["past"])
        for name, port in manifest.inputs.items():
            if port.purpose == Purpose.ENCODER_MASK and "context" in sizes:
                if not given.setdefault(name, np.ones((1, sizes["context"]), port.dtype)).any():
                    raise BadInputError(f"{name!r} hides all of the encoder's states. Show at least one.")
        given = {name: values for name, values in given.items() if name not in self._token_inputs()}
        if not plan.encoder_caches.keys() <= given.keys():
            fitted = fit_inputs(manifest, given, self.signatures.input_shapes("start"))
            started = call_checked(manifest, self.signatures, "start", fitted)
            given |= {name: started[source] for name, source in plan.encoder_caches.items()}
        shapes = self.signatures.input_shapes("decode")
        empty = {name: np.zeros(shapes[name], np.float32) for name in plan.caches | plan.states}
        given = {n: plan.swap_layout(n, values) for n, values in given.items() if sizes["past"] or n not in plan.caches}
        # Copies, since a cache may be written in place.
        self.held = empty | {name: values.copy() for name, values in fit_inputs(manifest, given, shapes).items()}
        self.position = sizes["past"]

    def feed(self, ids: Sequence[int], embeddings: np.ndarray | None = None) -> np.ndarray:
        """Append these tokens, and give the logits of the next one. `embeddings` has a row for each id of -1."""
        return self._read(ids, embeddings)[self.plan.logits].reshape(-1)

    def run(self, feed: Tensors, last_only: bool) -> Tensors:
        """What the ONNX model gives for this feed. Its masks, positions and state may be left out."""
        manifest = self.manifest
        purposes = {name: port.purpose for name, port in manifest.inputs.items()}
        if any(purposes.get(name) == Purpose.USE_CACHE and not values.all() for name, values in feed.items()):
            feed = {n: v for n, v in feed.items() if n not in self.plan.caches and n not in self.plan.encoder_caches}
        sizes = read_sizes(manifest, feed, {"past": 0})
        for name, values in feed.items():
            port = manifest.inputs[name]
            is_positions = port.purpose == Purpose.POSITIONS
            required = sizes["past"] + np.arange(sizes.get("fresh", 1)) if is_positions else port.usual
            if port.usual is not None and (values != required).any():
                raise BadInputError(
                    f"{name!r} must be that of a text without padding: a static decoder takes no other."
                )
        return row_by_row(manifest, feed, sizes, lambda row, own: self._run_row(row, own, last_only))

    def _run_row(self, row: Tensors, sizes: Sizes, last_only: bool) -> Tensors:
        plan, ports = self.plan, self.manifest.outputs
        self.reset(row)
        rows = row[plan.embeddings][0] if plan.embeddings and plan.embeddings in row else None
        ids = row[plan.tokens].reshape(-1) if plan.tokens and plan.tokens in row else None
        if ids is None:
            ids = np.full(0 if rows is None else len(rows), PLACEHOLDER)
        # Only "decode" gives outputs, so those of every position take a step each.
        is_one_read = last_only and not (plan.last_token_only and plan.other_outputs)
        parts = [slice(None)] if is_one_read or not ids.size else [slice(at, at + 1) for at in range(ids.size)]
        steps = []
        for part in parts:
            step = self._read(ids[part].tolist(), None if rows is None else rows[part][ids[part] == PLACEHOLDER])
            steps.append({name: step[name] for name in (plan.logits, *plan.other_outputs)})
        kept = [int(row[name].item()) for name in row if self.manifest.inputs[name].purpose == Purpose.LOGITS_TO_KEEP]
        logits = [step[plan.logits].reshape(-1) for step in steps[-(1 if last_only else max(kept, default=0)) :]]
        last_sizes = sizes | {"past": self.position - len(steps), "fresh": len(steps)}
        outputs = {plan.logits: np.stack(logits)[None]}
        for name in plan.other_outputs:
            shape = ports[name].shape or []
            values = [step[name] for step in steps]
            joined = np.concatenate(values, shape.index("fresh")) if "fresh" in shape else values[-1]
            outputs[name] = cut_back(joined, ports[name], last_sizes)
        assert self.held is not None
        pairs = plan.caches | plan.states | plan.encoder_caches
        held = {out: plan.swap_layout(name, self.held[name]) for name, out in pairs.items()}
        return outputs | {out: cut_back(values, ports[out], sizes) for out, values in held.items()}

    def _token_inputs(self) -> tuple[str | None, ...]:
        return self.plan.tokens, self.plan.embeddings, self.plan.positions

    def _require_room(self, count: int) -> None:
        if self.position + count > self.plan.cache_length:
            raise BadInputError(
                f"the cache is full: it holds {self.plan.cache_length} tokens, and the text has "
                f"{self.position + count}. Shorten the text, or convert with a larger --cache-length if the model "
                "allows it."
            )

    def _read(self, ids: Sequence[int], embeddings: np.ndarray | None) -> Tensors:
        """Append these tokens, and give the outputs of the last call."""
        plan, tokens = self.plan, np.array([int(token) for token in ids])
        lowest = PLACEHOLDER if plan.embeddings else 0
        if not tokens.size or tokens.min() < lowest or tokens.max() >= plan.vocabulary:
            raise BadInputError(f"give at least one token, with ids from 0 to {plan.vocabulary - 1}.")
        waiting = {plan.tokens: tokens.astype(np.int32)} if plan.tokens else {}
        if plan.embeddings:
            width = self.signatures.input_shapes("decode")[plan.embeddings][-1]
            waiting[plan.embeddings] = spread_embeddings(tokens.tolist(), embeddings, width, bool(plan.tokens))
        elif embeddings is not None:
            raise BadInputError("this decoder takes token ids, and no embeddings.")
        if self.held is None:
            self.reset()
        self._require_room(tokens.size)
        done = 0
        while done < tokens.size:
            before_last = tokens.size - done - 1
            room = plan.cache_length - self.position
            chunk = choose_chunk(before_last, room, self.manifest.chunks, plan.pads_chunks)
            count = min(chunk, before_last) or 1
            outputs = self._call({name: values[done : done + count] for name, values in waiting.items()}, count, chunk)
            done += count
        return outputs

    def _call(self, new_tokens: Tensors, count: int, chunk: int) -> Tensors:
        """Read `count` tokens with the prefill signature of this chunk, or with a step if that is 0."""
        assert self.held is not None
        plan, length = self.plan, chunk or 1
        positions = np.arange(self.position, self.position + length, dtype=np.int32)
        if plan.padding_position is not None:
            positions[count:] = plan.padding_position
        own = {name: fit(values, (length, *values.shape[1:]))[None] for name, values in new_tokens.items()}
        key = f"prefill_{chunk}" if chunk else "decode"
        outputs = call_checked(self.manifest, self.signatures, key, self.held | own | {plan.positions: positions})
        for name, source in (plan.caches | plan.states).items():
            if (axis := plan.cache_axes.get(name)) is None:
                self.held[name] = outputs[source]
            else:  # the output has only the new entries
                cache = np.moveaxis(self.held[name], axis, 0)
                cache[self.position : self.position + count] = np.moveaxis(outputs[source], axis, 0)[:count]
        self.position += count
        return outputs
