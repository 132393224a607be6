"""Real TF.js: under Node on the wasm backend, or in headless Chromium on any backend."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ...options import Options
from ...system.javascript import SCRIPTS, find_chromium, find_node, find_packages
from ..running import Interface, Port, Tensors


class Runner:
    """Tensors travel as files in a folder; one line of JSON each way says what they are."""

    def __init__(self, path: Path, options: Options) -> None:
        browser = options.browser
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        command = [find_node(), str(SCRIPTS / "runner.cjs"), str(path), str(self.folder)]
        command += [browser, find_chromium()] if browser else []
        environment = os.environ | {"NODE_PATH": str(find_packages(browser))}
        environment.pop("TMPDIR", None)  # Chromium's socket path must be short
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )
        weakref.finalize(self, _close, self.process)
        loaded = self._reply()
        self.interface = Interface(*({t["name"]: _port(t) for t in loaded[side]} for side in ("inputs", "outputs")))

    def run(self, feed: Tensors) -> Tensors:
        request = []
        for index, (name, value) in enumerate(feed.items()):
            value.tofile(self.folder / f"in{index}")
            request.append({"name": name, "dtype": value.dtype.name, "shape": value.shape})
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return {
            tensor["name"]: np.fromfile(self.folder / f"out{index}", tensor["dtype"]).reshape(tensor["shape"])
            for index, tensor in enumerate(self._reply()["outputs"])
        }

    def _reply(self) -> Any:
        line = self.process.stdout.readline() if self.process.stdout else ""
        reply = json.loads(line) if line else {"error": f"Node ended with exit code {self.process.wait()}"}
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply


def _close(process: subprocess.Popen[str]) -> None:
    process.communicate()  # it exits when its input ends


def _port(tensor: dict[str, Any]) -> Port:
    shape = tensor.get("shape")
    return Port(tensor.get("dtype") or "", None if shape is None else tuple(None if dim < 0 else dim for dim in shape))
