"""The oracle: the user's original model, run in onnxruntime."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...analysis.shapes.analysis import analyse
from ...errors import BadInputError, WorkerError, brief
from ...formats.onnx import FORMAT as ONNX
from ...ir.model import Model
from ...onnx_io.exporter import clone, save
from ...options import Options
from ...runtime.runner import RemoteRunner, Tensors
from ...runtime.worker import Worker
from ...system.deferred import Deferred
from ..noise.fixed_noise import fix_noise, is_random
from ..probes.sizes import Sizes

Rounding = Callable[[gs.Constant], np.ndarray]
Edit = Callable[[Model], object]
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
    unverified: str = ""  # set if no evidence shows that the freed model is right at other sizes

    @cached_property
    def flow(self) -> Flow:
        return Flow(analyse(self.model))


def start_session(worker: Worker, model: Model, options: Options, rounding: Rounding | None = None) -> RemoteRunner:
    """Run a model that is in memory, with its noise fixed."""
    fix_noise(copy := clone(model))
    return _load(worker, copy, ONNX.runner, options, rounding)


def _load(worker: Worker, copy: Model, runner: Deferred, options: Options, rounding: Rounding | None) -> RemoteRunner:
    copy.header.ir_version = min(copy.header.ir_version, _READABLE_IR_VERSION)
    path = Path(tempfile.mkdtemp(dir=worker.scratch)) / "model.onnx"
    save(copy, path, external=True, values=rounding)
    return RemoteRunner(worker, runner, path, options)


class Oracle:
    """Runs the user's own file, unless its weights are to be rounded, its graph edited or its noise fixed.

    What onnxruntime is known to get wrong is corrected by its runner, in runtime/onnxruntime/corrections.py.
    """

    def __init__(self, subject: Subject, scratch: Path, options: Options, rounding: Rounding | None = None) -> None:
        self.subject, self.scratch, self.options, self.rounding = subject, scratch, options, rounding
        self.edit: Edit | None = None
        self.keeps_noise, self.runner = False, ONNX.runner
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

    def answer(self, feed: Tensors, sizes: Sizes) -> Tensors:
        """What an artifact should give."""
        return self.as_delivered(self.run(feed, self.source_for(sizes)))

    def variant(self, rounding: Rounding | None, edit: Edit) -> Oracle:
        other = Oracle(self.subject, self.scratch, self.options, rounding)
        other.edit = edit
        return other

    def as_delivered(self, outputs: Tensors) -> Tensors:
        first = self.subject.model.graph.outputs[0].name
        return outputs | {first: outputs[first][:, -1:]} if self.subject.last_token and first in outputs else outputs

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._runners.clear()

    def _is_the_users(self) -> bool:
        """Whether a fault in the graph is the user's, and not that of an edit."""
        return not self.edit and self.runner == ONNX.runner

    def _open(self, source: str) -> RemoteRunner:
        worker, subject = Worker(self.scratch), self.subject
        self._workers.append(worker)
        model = subject.original if source == "original" else subject.model
        if source == "original" and subject.path and not (self.rounding or self.edit or is_random(model)):
            try:
                return RemoteRunner(worker, self.runner, subject.path, self.options)
            except WorkerError:
                pass  # a newer IR version, linked data files, repeated node names: a tidy copy cures those
        copy = clone(model)
        if self.edit:
            self.edit(copy)
        if not self.keeps_noise:
            fix_noise(copy)
        try:
            return _load(worker, copy, self.runner, self.options, self.rounding)
        except WorkerError as error:
            if source == "original" and self._is_the_users() and any(sign in str(error) for sign in _INVALID):
                raise BadInputError(f"the model is not valid ONNX: {brief(error)}. Export it again.") from None
            raise NoOracleError(f"onnxruntime cannot load the {source} model: {brief(error)}") from None
