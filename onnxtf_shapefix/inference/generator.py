"""Generate tokens with a converted decoder, or with an encoder and a decoder."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadInputError, ShapefixError, brief
from ..generation.loop import generate_tokens
from ..generation.sampling import apply_rules, sample
from ..generation.session import PLACEHOLDER, Session, can_start
from ..generation.settings import TokenRules
from ..ir.decoder import DecoderSpec, Purpose
from ..onnx_io.feed_files import cast_safely
from ..options import PathLike
from ..runtime.runner import Tensors
from .artifacts import find_pair, open_decoder, open_runner, purposes_from_names

Source = Sequence[int] | np.ndarray | Mapping[str, Any]


class Generator:
    """Loads the artifacts into this process, once. `decoder` may be an output folder, of a pair too."""

    def __init__(self, decoder: PathLike, encoder: PathLike | None = None, *, spec: DecoderSpec | None = None) -> None:
        """`spec` describes a dynamic decoder that has no report beside it."""
        if encoder is None and (pair := find_pair(Path(decoder))):
            encoder, decoder = pair
        self._decoder = open_decoder(Path(decoder), spec)
        spec = self._decoder.spec
        if not can_start(spec):
            raise BadInputError(
                f"{decoder} takes only the steps after the first. Use the merged decoder, or the one without a cache."
            )
        if bool(spec.names(Purpose.ENCODER_STATES)) != (encoder is not None):
            problem = "reads an encoder's states. Give the encoder too" if encoder is None else "takes no encoder"
            raise BadInputError(f"{decoder} {problem}.")
        self._encoder = None if encoder is None else open_runner(Path(encoder))

    @property
    def has_encoder(self) -> bool:
        return self._encoder is not None

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int = 64,
        *,
        source: Source | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: Collection[int] = (),
        seed: int | None = None,
        rules: TokenRules | None = None,
        embeddings: np.ndarray | None = None,
        embed: Callable[[int], np.ndarray] | None = None,
    ) -> Iterator[int]:
        """Yield the ids that follow the prompt, up to a `stop` token, which is left out.

        `source` is for the encoder: its token ids, its one input, or its inputs by name. `embeddings` has a row
        for each id of -1 in the prompt. A decoder that takes no ids needs `embed`, which gives the embedding of one.
        """
        if isinstance(prompt, str) or np.ndim(prompt) != 1 or not len(prompt):
            raise BadInputError("the prompt is a list of one token id or more. Encode the text with its tokenizer.")
        if not (0 <= temperature < math.inf and 0 < top_p <= 1):
            raise BadInputError("the temperature cannot be negative, and top-p is above 0 and at most 1.")
        if (source is None) == self.has_encoder:
            raise BadInputError("an encoder needs a source, and a source an encoder. Give both or neither.")
        ids, random = [int(token) for token in prompt], np.random.default_rng(seed)
        reader = _Reader(self._decoder.begin({} if source is None else self._encode(source)), embeddings, embed)

        def choose(logits: np.ndarray, generated: Sequence[int]) -> int:
            if np.isnan(logits).any():
                raise BadInputError("the decoder gave logits that are not numbers. Check the prompt and its inputs.")
            return sample(apply_rules(logits, rules, ids, generated) if rules else logits, temperature, top_p, random)

        return generate_tokens(reader.read, ids, max_tokens, choose, {*stop, *(rules.stop if rules else ())})

    def _encode(self, source: Source) -> Tensors:
        assert self._encoder
        ports = self._encoder.interface.inputs
        purposes = purposes_from_names(ports)
        if not isinstance(source, Mapping) and len(ports) == 1 and np.ndim(source) > 1:
            source = dict.fromkeys(ports, source)
        elif not isinstance(source, Mapping):
            rows = {Purpose.TOKENS: source, Purpose.MASK: [1] * len(source), Purpose.OTHER: [0] * len(source)}
            source = {name: [rows[purpose]] for name, purpose in purposes.items() if purpose in rows}
        if set(source) != set(ports):
            raise BadInputError(f"the encoder takes {sorted(ports)}, not {sorted(source)}. Give those arrays by name.")
        feed = {name: cast_safely(np.asarray(source[name]), np.dtype(port.dtype), name) for name, port in ports.items()}
        try:
            outputs = self._encoder.run(feed)
        except Exception as error:  # the runtimes' errors share no narrower class
            raise BadInputError(f"the encoder refuses its input: {brief(error)}") from None
        return decoder_inputs(self._decoder.spec.purposes, feed, outputs)


def generate_with_pair(
    decoder: Path, encoder: Path, spec: DecoderSpec, prompt: list[int], source: Tensors, count: int
) -> list[int]:
    """Load a pair and decode greedily, in one call that a worker can make."""
    return list(Generator(decoder, encoder, spec=spec).generate(prompt, count, source=source))


def decoder_inputs(purposes: Mapping[str, Purpose], feed: Tensors, outputs: Tensors) -> Tensors:
    """What a decoder takes from its encoder's inputs and outputs: the states, and a mask of their length."""
    states = next(values for values in outputs.values() if values.ndim == 3)
    masks = (values for name, values in feed.items() if "mask" in name and values.shape == states.shape[:2])
    made = {Purpose.ENCODER_STATES: states, Purpose.ENCODER_MASK: next(masks, np.ones(states.shape[:2], np.int64))}
    return {name: made[purpose] for name, purpose in purposes.items() if purpose in made}


class _Reader:
    """Gives a session the caller's embeddings, and explains a runtime's refusal."""

    def __init__(
        self, session: Session, embeddings: np.ndarray | None, embed: Callable[[int], np.ndarray] | None
    ) -> None:
        self.session, self.embeddings, self.embed = session, embeddings, embed
        self.length = 0

    def read(self, ids: Sequence[int]) -> np.ndarray:
        embeddings = None if self.length else self.embeddings
        self.length += len(ids)
        if self.embed:
            given = iter(() if embeddings is None else np.reshape(embeddings, (-1, np.shape(embeddings)[-1])))
            embeddings = np.array([*(self.embed(id) if id != PLACEHOLDER else next(given, ()) for id in ids)])
            ids = [PLACEHOLDER] * len(ids)
        try:
            return self.session.read(ids, embeddings)
        except ShapefixError:
            raise
        except Exception as error:  # the runtimes' errors share no narrower class
            raise BadInputError(
                f"the decoder refuses a text of {self.length} tokens: it is longer than the model allows, or holds an "
                f"id outside its vocabulary. The runtime said: {brief(error, 200)}"
            ) from None
