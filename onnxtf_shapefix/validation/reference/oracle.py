"""The right answers: the user's original model, run in onnxruntime."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ...errors import BadInputError, WorkerError, brief
from ...formats.onnx import FORMAT as ONNX
from ...formats.running import RemoteRunner, Tensors
from ...ir.model import Model
from ...onnx_io.exporting import clone, save
from ...options import Options
from ...system.worker import Worker
from ..probes.sizing import Sizes

Rounding = Callable[[gs.Constant], np.ndarray]
_READABLE_IR_VERSION = 10
_INVALID = ("INVALID_GRAPH", "INVALID_PROTOBUF", "Type Error", "ShapeInferenceError", "TypeInferenceError")


class NoOracleError(Exception):
    """onnxruntime cannot run the model at all, so nothing can be checked."""


@dataclass(frozen=True)
class Subject:
    """The model that artifacts are checked against."""

    path: Path | None  # None where the file is not the model meant, as after a cut
    original: Model
    model: Model  # with its frozen sizes freed
    traced: Sizes  # where there are any, the original works at these sizes only
    last_token: bool = False


def start_session(worker: Worker, model: Model, options: Options, rounding: Rounding | None = None) -> RemoteRunner:
    """Run a model that is in memory."""
    copy = clone(model)
    copy.header.ir_version = min(copy.header.ir_version, _READABLE_IR_VERSION)
    path = Path(tempfile.mkdtemp(dir=worker.scratch)) / "model.onnx"
    save(copy, path, external=True, values=rounding)
    return RemoteRunner(worker, ONNX.runner, path, options)


class Oracle:
    def __init__(self, subject: Subject, scratch: Path, options: Options, rounding: Rounding | None = None) -> None:
        self.subject, self.scratch, self.options, self.rounding = subject, scratch, options, rounding
        self._runners: dict[str, RemoteRunner] = {}
        self._workers: list[Worker] = []
        self.seconds = 0.0  # of the last run
        self.notes: list[str] = []  # the corrections to its copy

    def source_for(self, sizes: Sizes) -> str:
        return (
            "original"
            if all(sizes.get(name, size) == size for name, size in self.subject.traced.items())
            else "repaired"
        )

    def run(self, feed: Tensors, source: str) -> Tensors:
        """Raises WorkerError if the model refuses this input."""
        if source not in self._runners:
            self._runners[source] = self._open(source)
            self.notes += [note for note in self._runners[source].interface.notes if note not in self.notes]
        runner = self._runners[source]
        outputs = runner.run({name: value for name, value in feed.items() if name in runner.interface.inputs})
        self.seconds = runner.seconds
        return outputs

    def as_delivered(self, outputs: Tensors) -> Tensors:
        first = self.subject.model.graph.outputs[0].name
        return outputs | {first: outputs[first][:, -1:]} if self.subject.last_token and first in outputs else outputs

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._runners.clear()

    def _open(self, source: str) -> RemoteRunner:
        worker, subject = Worker(self.scratch), self.subject
        self._workers.append(worker)
        if source == "original" and subject.path and not self.rounding:
            try:
                return RemoteRunner(worker, ONNX.runner, subject.path, self.options)
            except WorkerError:
                pass  # a newer IR version, linked data files, repeated node names: a tidy copy cures those
        try:
            return start_session(
                worker, subject.original if source == "original" else subject.model, self.options, self.rounding
            )
        except WorkerError as error:
            if source == "original" and any(sign in str(error) for sign in _INVALID):
                raise BadInputError(f"the model is not valid ONNX: {brief(error)}. Export it again.") from None
            raise NoOracleError(f"onnxruntime cannot load the {source} model: {brief(error)}") from None
