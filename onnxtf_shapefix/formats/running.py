"""One small runner for each format. They load an artifact from disk as its users do, inside a worker."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..errors import BadInputError
from ..system.worker import Worker

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Port:
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Runner(Protocol):
    interface: Interface

    def run(self, feed: Tensors) -> Tensors: ...


def detect_format(path: Path) -> tuple[str, Path]:
    if path.name in ("saved_model.pb", "model.json") and path.is_file():
        path = path.parent
    for marker, kind in (("saved_model.pb", "saved_model"), ("model.json", "tfjs")):
        if (path / marker).is_file():
            return kind, path
    if (path / "tfjs/model.json").is_file():
        return "tfjs", path / "tfjs"
    kinds = {".tflite": "tflite", ".onnx": "onnx", ".pb": "frozen_graph"}
    if path.is_file() and path.suffix in kinds:
        return kinds[path.suffix], path
    problem = "is not a SavedModel folder, a .tflite file or a TF.js folder" if path.exists() else "does not exist"
    raise BadInputError(f"{path} {problem}. Check the path given to -m.")


class RemoteRunner:
    """A runner in a worker. After a crash or a hang it is loaded again."""

    def __init__(self, worker: Worker, kind: str, path: Path, timeout: float, **settings: Any) -> None:
        self.worker, self.timeout, self._request = worker, timeout, (kind, path, settings)
        self.interface: Interface = self._load()

    def _load(self) -> Any:
        return self.worker.call("formats.running:load", *self._request, timeout=max(self.timeout, 120))

    def run(self, feed: Tensors) -> Tensors:
        if not self.worker.is_running:
            self._load()
        return self.worker.call("formats.running:run", feed, timeout=self.timeout)


# The worker's side: it holds one artifact at a time.
_loaded: list[Runner] = []


def open_runner(kind: str, path: Path, **settings: Any) -> Runner:
    module = "..validation.quantised.operator_runner" if kind == "tflite_operators" else f".{kind}.runner"
    return importlib.import_module(module, __package__).Runner(path, **settings)


def load(kind: str, path: Path, settings: dict[str, Any]) -> Interface:
    _loaded.clear()
    _loaded.append(open_runner(kind, path, **settings))
    return _loaded[0].interface


def run(feed: Tensors) -> Tensors:
    return _loaded[0].run(feed)
