"""Generate tokens with a converted decoder, or with an encoder and a decoder."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadInputError, ShapefixError, brief
from ..options import PathLike
from ..runtime.runner import Tensors
from .artifacts import open_decoder, open_runner, purposes_from_names
from .sampling import sample
from .session import Session


class Generator:
    """Loads the artifacts into this process, once."""

    def __init__(self, decoder: PathLike, encoder: PathLike | None = None) -> None:
        self._decoder = open_decoder(Path(decoder))
        purposes = set(self._decoder.purposes.values())
        self._encoder = None if encoder is None else open_runner(Path(encoder))
        if "encoder_cache" in purposes and "use_cache" not in purposes:
            raise BadInputError(
                f"{decoder} takes only the steps after the first. Use the merged decoder, or the one without a cache."
            )
        if ("encoder_states" in purposes) != (encoder is not None):
            problem = "reads an encoder's states. Give the encoder too" if encoder is None else "takes no encoder"
            raise BadInputError(f"{decoder} {problem}.")

    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int = 64,
        *,
        source: Sequence[int] | Mapping[str, Any] | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: Collection[int] = (),
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the ids that follow the prompt, up to a `stop` token, which is left out.

        `source` is for the encoder: its token ids, or its inputs by name.
        """
        if isinstance(prompt, str) or np.ndim(prompt) != 1 or not len(prompt):
            raise BadInputError("the prompt is a list of one token id or more. Encode the text with its tokenizer.")
        if not (0 <= temperature < math.inf and 0 < top_p <= 1):
            raise BadInputError("the temperature cannot be negative, and top-p is above 0 and at most 1.")
        if (source is None) != (self._encoder is None):
            raise BadInputError("an encoder needs a source, and a source an encoder. Give both or neither.")
        random = np.random.default_rng(seed)
        session = self._decoder.begin(
            {} if source is None else self._encode(source),
        )

        def tokens() -> Iterator[int]:
            fresh, length = [int(token) for token in prompt], len(prompt)
            for count in range(max_tokens):
                token = sample(_read(session, fresh, length + count), temperature, top_p, random)
                if token in stop:
                    return
                yield token
                fresh = [token]

        return tokens()

    def _encode(self, source: Sequence[int] | Mapping[str, Any]) -> Tensors:
        assert self._encoder
        ports = self._encoder.interface.inputs
        purposes = purposes_from_names(ports)
        if not isinstance(source, Mapping):
            rows = {"tokens": source, "mask": [1] * len(source), "other": [0] * len(source)}
            source = {name: [rows[purpose]] for name, purpose in purposes.items() if purpose in rows}
        if set(source) != set(ports):
            raise BadInputError(f"the encoder takes {sorted(ports)}, not {sorted(source)}. Give those arrays by name.")
        feed = {name: np.asarray(source[name], port.dtype) for name, port in ports.items()}
        try:
            states = next(values for values in self._encoder.run(feed).values() if values.ndim == 3)
        except Exception as error:
            raise BadInputError(f"the encoder refuses its input: {brief(error)}. Check its shapes.") from None
        mask = next((feed[name] for name in ports if purposes[name] == "mask"), np.ones(states.shape[:2]))
        made = {"encoder_states": states, "encoder_mask": mask}
        return {name: made[purpose] for name, purpose in self._decoder.purposes.items() if purpose in made}


def _read(session: Session, ids: list[int], length: int) -> np.ndarray:
    try:
        return session.read(ids)
    except ShapefixError:
        raise
    except Exception as error:  # the runtimes' errors share no narrower class
        raise BadInputError(
            f"the decoder refuses a text of {length} tokens: it is longer than the model allows, or holds an id "
            f"outside its vocabulary. The runtime said: {brief(error, 200)}"
        ) from None
