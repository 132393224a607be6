"""What every runner offers. A runner loads an artifact from disk as its users do, inside a worker."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..errors import ShapefixError
from ..options import Options
from ..system.deferred import Deferred
from .worker import Worker

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Port:
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    _: KW_ONLY
    notes: tuple[str, ...] = ()  # for the report: what the runner corrected in its copy of the model


def repeat_to(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Cut or repeat an array along each axis, to this shape."""
    for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
        values = values if old == new else values.take(np.arange(new), axis, mode="wrap")
    return values


class NotInstalledError(ShapefixError):
    """Raised by a format's further runner, as it loads, if this installation lacks it."""


class Runner(Protocol):
    interface: Interface

    def run(self, feed: Tensors) -> Tensors: ...


class RemoteRunner:
    """A runner in a worker. After a crash or a hang it is loaded again."""

    def __init__(self, worker: Worker, runner: Deferred, path: Path, options: Options) -> None:
        self.worker, self.timeout = worker, options.timeout
        self.seconds = 0.0  # of the last run, without the time to send its inputs and outputs
        self._request = runner, path.absolute(), options.for_worker()
        self.interface: Interface = self._load()

    def _load(self) -> Any:
        return self.worker.call(_load_here, *self._request, timeout=max(self.timeout, 120))

    def run(self, feed: Tensors) -> Tensors:
        if not self.worker.is_running:
            self._load()
        outputs: Tensors
        outputs, self.seconds = self.worker.call(_run_here, feed, timeout=self.timeout)
        return outputs

    def call(self, method: str, *arguments: Any) -> Any:
        """Another of the runner's methods."""
        return self.worker.call(_call_here, method, *arguments, timeout=self.timeout)


# The worker's side: it holds one artifact at a time.
_loaded: list[Runner] = []


def _load_here(runner: Deferred, path: Path, options: Options) -> Interface:
    _loaded.clear()
    _loaded.append(runner(path, options))
    return _loaded[0].interface


def _call_here(method: str, *arguments: Any) -> Any:
    return getattr(_loaded[0], method)(*arguments)


def _run_here(feed: Tensors) -> tuple[Tensors, float]:
    start = time.perf_counter()
    outputs = _loaded[0].run(feed)
    return outputs, round(time.perf_counter() - start, 6)
