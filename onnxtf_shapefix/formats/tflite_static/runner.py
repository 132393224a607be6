"""A static folder in LiteRT, behind the ONNX model's own interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ...errors import BadInputError
from ...generation.loop import generate_tokens
from ...generation.session import looking_up
from ...options import Options
from ...runtime.runner import Interface, Port, Tensors
from ...system.resources import usable_cpus
from .decoder import StaticDecoder
from .dispatch import Signatures, run_encoder
from .manifest import MODEL_FILE, Manifest, Size, read_manifest


class LoadedFile:
    def __init__(self, path: Path) -> None:
        self.interpreter = Interpreter(model_path=str(path), num_threads=min(usable_cpus(), 8))
        keys = self.interpreter.get_signature_list()
        self.runners = {key: self.interpreter.get_signature_runner(key) for key in keys}
        self.shapes = {
            key: {name: detail["shape"].tolist() for name, detail in runner.get_input_details().items()}
            for key, runner in self.runners.items()
        }

    def input_shapes(self, key: str) -> Mapping[str, Sequence[int]]:
        return self.shapes[key]

    def call(self, key: str, feed: Tensors) -> Tensors:
        return dict(self.runners[key](**feed))


class StaticRunner:
    """Of a decoder's logits it gives the last row, so that a prompt goes through the prefill signatures."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.manifest, self.file = read_manifest(folder), self.open_file(folder / MODEL_FILE)
        self.interface = interface_of(self.manifest)
        self.decoder = StaticDecoder(self.manifest, self.file) if self.manifest.decoder else None
        self.last_only = True

    def open_file(self, path: Path) -> Signatures:
        return LoadedFile(path)

    def give_every_position(self) -> None:
        """Unless it was converted with --last-token-logits."""
        self.last_only = bool(self.manifest.decoder and self.manifest.decoder.last_token_only)

    def run(self, feed: Tensors) -> Tensors:
        try:
            return (
                self.decoder.run(feed, self.last_only) if self.decoder else run_encoder(self.manifest, self.file, feed)
            )
        except BadInputError as error:
            raise RuntimeError(str(error)) from None  # the artifact's refusal of a probe, not the user's mistake

    def generate(self, prompt: list[int], inputs: Tensors, count: int, table: np.ndarray | None) -> list[int]:
        assert self.decoder
        self.decoder.reset(inputs)
        return list(generate_tokens(looking_up(table, self.decoder.feed), prompt, count))


def open_decoder(folder: Path) -> StaticDecoder:
    return StaticDecoder(read_manifest(folder), LoadedFile(folder / MODEL_FILE))


def interface_of(manifest: Manifest) -> Interface:
    def static_part(shape: list[Size] | None) -> tuple[int | None, ...] | None:
        return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)

    inputs, outputs = (
        {name: Port(port.dtype, static_part(port.shape)) for name, port in side.items()}
        for side in (manifest.inputs, manifest.outputs)
    )
    return Interface(inputs, outputs)
