"""Real TF.js: under Node on the wasm backend, or in headless Chromium on any backend."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...options import Options
from ...runtime.node_process import NodeProcess
from ...runtime.runner import Interface, Port, Tensors
from ...system.javascript import TFJS


class Runner:
    def __init__(self, path: Path, options: Options) -> None:
        self.node = NodeProcess(TFJS, path, options.browser)
        inputs, outputs = ({t["name"]: _port(t) for t in self.node.description[side]} for side in ("inputs", "outputs"))
        self.interface = Interface(inputs, outputs)

    def run(self, feed: Tensors) -> Tensors:
        return self.node.outputs(self.node.ask(feed))


def _port(tensor: dict[str, Any]) -> Port:
    shape = tensor.get("shape")
    return Port(tensor.get("dtype") or "", None if shape is None else tuple(None if dim < 0 else dim for dim in shape))
