"""A JavaScript runtime with a model loaded, under Node or in headless Chromium."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ..system.javascript import SCRIPTS, Runtime, find_chromium, find_node, find_packages
from .runner import Tensors

_TABLE = "(embedding table)"  # no artifact's input has such a name


class NodeProcess:
    """Tensors travel as files in a folder; one line of JSON each way says what they are."""

    def __init__(self, runtime: Runtime, path: Path, browser: str | None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        command = [find_node(), str(SCRIPTS / "runner.cjs"), runtime.script, str(path.absolute()), str(self.folder)]
        command += [browser, find_chromium()] if browser else []
        environment = os.environ | {"NODE_PATH": str(find_packages(browser, runtime))}
        environment.pop("TMPDIR", None)  # Chromium's socket path must be short
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )
        weakref.finalize(self, _close, self.process)
        self.description = self._reply()

    def ask(self, feed: Tensors, **settings: Any) -> Any:
        inputs = []
        for index, (name, value) in enumerate(feed.items()):
            value.tofile(self.folder / f"in{index}")
            inputs.append({"name": name, "dtype": value.dtype.name, "shape": value.shape})
        print(json.dumps({"inputs": inputs, **settings}), file=self.process.stdin, flush=True)
        return self._reply()

    def generate(self, prompt: list[int], inputs: Tensors, count: int, table: np.ndarray | None) -> list[int]:
        """Decode greedily through model.mjs. The rows of `table` stand for the tokens, if the decoder takes no ids."""
        feed = {
            name: np.asarray(values, np.float32 if values.dtype.kind == "f" else np.int32)
            for name, values in (inputs if table is None else inputs | {_TABLE: table}).items()
        }
        return list(self.ask(feed, prompt=prompt, count=count, table=_TABLE)["tokens"])

    def outputs(self, reply: Any) -> Tensors:
        return {
            tensor["name"]: np.fromfile(self.folder / f"out{index}", tensor["dtype"]).reshape(tensor["shape"])
            for index, tensor in enumerate(reply["outputs"])
        }

    def _reply(self) -> Any:
        line = self.process.stdout.readline() if self.process.stdout else ""
        reply = json.loads(line) if line else {"error": f"Node ended with exit code {self.process.wait()}"}
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply


def _close(process: subprocess.Popen[str]) -> None:
    process.communicate()  # it exits when its input ends
