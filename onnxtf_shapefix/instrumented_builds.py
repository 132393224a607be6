"""Convert and open the further models that validation asks for: instrumented copies, and pieces that locate a fault."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .converters import Builtin, converter_for
from .formats import format_named
from .formats.job import Artifact, Job, write_all
from .formats.record import Format
from .ir.model import Model
from .ir.signature import Signature, signature_of
from .onnx_io.exporter import pack
from .options import Options
from .runtime.runner import Port, RemoteRunner, Tensors
from .runtime.worker import Worker
from .validation.io_mapping import AdaptedRunner
from .validation.locate import Opener
from .validation.quantised.dequantised_copies import Copy, write_copy

Run = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class InstrumentedBuilds:
    options: Options
    converter: Builtin
    worker: Worker
    job: Job  # the one that the run's own artifacts were written from

    def opener(self, kind: str) -> Opener:
        """Converts any model to the format with this one's kernels, at full precision."""
        return partial(self._convert, format_named(format_named(kind).stand_in or kind))

    def rebuild(self, artifact: Artifact, model: Model) -> Run:
        """Convert the run's model, with more outputs, as this artifact was converted, but with unrounded weights."""
        format, width = format_named(artifact.format), artifact.integer_width
        if not (format.has_fixed_shapes or width):
            return self.opener(format.name)(model)
        plain = self._plain_job(format, model)
        base = self.job.options if format.has_fixed_shapes else plain.options  # those choose the signatures
        options = replace(base, to=(format.name,), weights=(width or "float32",), converter=self.options.converter)
        job = replace(self.job, model=plain.model, signature=plain.signature, folder=plain.folder, options=options)
        writers = converter_for(options, [(format, format.writers[0])]).in_tensorflow
        written = self.worker.call(write_all, job, writers)[0]
        if written.source_weights:
            file = next(file for file in written.files if file.suffix == ".tflite")
            self.worker.call(write_copy, file, written.source_weights, Copy.UNROUNDED, job.folder / "unrounded")
            (job.folder / "unrounded").replace(file)
        remote = RemoteRunner(self.worker, format.runner, written.path, self.options)
        if format.has_fixed_shapes:
            remote.call("give_every_position")
        return _in_onnx_terms(remote, format, model, job.signature)

    def _convert(self, format: Format, model: Model) -> Run:
        job = self._plain_job(format, model)
        [artifact] = self.worker.call(self.converter.exact_writer(format), job)
        remote = RemoteRunner(self.worker, format.runner, artifact.path, self.options)
        return _in_onnx_terms(remote, format, model, job.signature)

    def _plain_job(self, format: Format, model: Model) -> Job:
        folder, signature = Path(tempfile.mkdtemp(dir=self.worker.scratch)), signature_of(model)
        if format.capabilities is None:
            signature = Signature({n: n for n in signature.inputs}, {n: n for n in signature.outputs})
        return Job(pack(model), signature, folder, "model", Options(handler_options=self.options.handler_options))


def _in_onnx_terms(remote: RemoteRunner, format: Format, model: Model, signature: Signature) -> Run:
    inputs, outputs = (
        {t.name: Port(str(t.dtype), None) for t in side} for side in (model.graph.inputs, model.graph.outputs)
    )
    return AdaptedRunner(remote, inputs, outputs, signature, format.narrows_types).run
