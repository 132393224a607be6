"""Give the engine token ids, by a copy of a bundle whose tokenizer has one character for each id."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...options import Options
from ..tflite_static.manifest import read_manifest
from ..tflite_static.runner import open_decoder
from .bundle import restore_names, unpack, with_tokenizer
from .engine import CpuEngine, GpuEngine

_FIRST_CHARACTER = 0x10000  # from here on, none is a surrogate or white space


def unpack_for_validation(bundle: Path, folder: Path, by_ids: Path) -> None:
    """Write the bundle's contents as a static folder, and the copy that takes ids. No id stops that."""
    folder.mkdir()
    unpack(bundle, folder)
    decoding = read_manifest(folder).decoder
    assert decoding
    vocabulary = {_text([token]): token for token in range(decoding.vocabulary + 1)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}
    with_tokenizer(bundle, tokenizer, decoding.vocabulary, by_ids)
    restore_names(folder)


def logits_in_interpreter(folder: Path, cases: Sequence[tuple[list[int], list[int]]]) -> list[np.ndarray]:
    """For each prompt and continuation, the logits before each token of the continuation."""
    decoder, found = open_decoder(folder), []
    for prompt, continuation in cases:
        decoder.reset()
        found.append(np.stack([decoder.feed(ids) for ids in (prompt, *([token] for token in continuation[:-1]))]))
    return found


def _text(ids: Sequence[int]) -> str:
    return "".join(chr(_FIRST_CHARACTER + token) for token in ids)


class IdEngine:
    interface = CpuEngine.interface
    engine_class = CpuEngine

    def __init__(self, path: Path, options: Options) -> None:
        self.engine = self.engine_class(path, options)

    def generate(self, parts: Sequence[list[int]], count: int) -> list[int]:
        return [ord(character) - _FIRST_CHARACTER for character in self.engine.generate([*map(_text, parts)], count)]

    def score(self, parts: Sequence[list[int]], continuation: list[int]) -> list[float]:
        return self.engine.score([*map(_text, parts)], _text(continuation))


class GpuIdEngine(IdEngine):
    engine_class = GpuEngine
