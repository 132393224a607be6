"""Real LiteRT.js, through the folder's own model.mjs: under Node on wasm, or in headless Chromium."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...options import Options
from ...runtime.node_process import NodeProcess
from ...runtime.runner import Tensors
from ...system.javascript import LITERT
from ..tflite_static.manifest import MANIFEST_FILE, read_manifest
from ..tflite_static.runner import interface_of


class LitertJsRunner:
    """Of a decoder's logits it gives the last row, so that a prompt goes through the prefill signatures."""

    def __init__(self, folder: Path, options: Options) -> None:
        is_pair = (folder / "encoder").is_dir() and not (folder / MANIFEST_FILE).exists()
        self.interface = interface_of(read_manifest(folder / "encoder" if is_pair else folder))
        self.node = NodeProcess(LITERT, folder, options.browser)
        self.settings = {"lastTokenOnly": True}

    def give_every_position(self) -> None:
        """Unless it was converted with --last-token-logits."""
        self.settings = {}

    def run(self, feed: Tensors) -> Tensors:
        return self.node.outputs(self.node.ask(feed, **self.settings))

    def generate(self, prompt: list[int], inputs: Tensors, count: int, table: np.ndarray | None) -> list[int]:
        return self.node.generate(prompt, inputs, count, table)
