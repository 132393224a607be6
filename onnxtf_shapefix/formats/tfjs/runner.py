"""Real TF.js, through the folder's model.mjs if it has one: under Node on wasm, or in headless Chromium."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ...options import Options
from ...runtime.node_process import NodeProcess
from ...runtime.runner import Interface, Port, Tensors
from ...system.javascript import TFJS


class TfjsRunner:
    def __init__(self, path: Path, options: Options) -> None:
        self.node = NodeProcess(TFJS, path, options.browser)
        inputs, outputs = ({t["name"]: _port(t) for t in self.node.description[side]} for side in ("inputs", "outputs"))
        self.interface = Interface(inputs, outputs)

    def run(self, feed: Tensors) -> Tensors:
        return self.node.outputs(self.node.ask(feed))

    def generate(self, prompt: list[int], inputs: Tensors, count: int, table: np.ndarray | None) -> list[int]:
        return self.node.generate(prompt, inputs, count, table)


def _port(tensor: dict[str, Any]) -> Port:
    shape = tensor.get("shape")
    sizes = None if shape is None else tuple(None if dim is None or dim < 0 else dim for dim in shape)
    return Port(tensor.get("dtype") or "", sizes)
