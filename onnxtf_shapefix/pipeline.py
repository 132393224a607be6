"""The main job: rewrite, convert, write, validate, publish."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from .analysis.decoder import find_streaming_states
from .analysis.roles import find_roles
from .converters import converter_for
from .converters.differences import differences
from .errors import ConversionError, ValidationError
from .formats import requested_writers
from .formats.job import Artifact, Job, write_all
from .formats.text_files import TEXT_FOLDER, write_text_files
from .generation.settings import TextSettings, find_text_settings, read_text_settings
from .instrumented_builds import InstrumentedBuilds
from .ir.interface_edits import find_input, unknown_name
from .ir.model import Model, all_nodes
from .ir.padding import Padding
from .ir.signature import signature_of
from .onnx_io.exporter import pack, weight_bytes
from .options import DECLARATIONS, Options
from .output_folder import FAILED_FOLDER, clear_errors, publish, require_free_paths, write_html
from .passes.channels_last import channels_last_names
from .preparing import Prepared, prepare
from .quantise.calibration import for_artifact, read_samples
from .quantise.precision import reducible_weights
from .report.text import format_failure
from .results import ArtifactCheck, Report, Stage
from .runtime.runner import Tensors
from .runtime.worker import Worker
from .search.padding import decide_padding
from .search.precision import plan_precision
from .system.atomic_output import Staging, staging_in
from .validation.baseline import Baseline
from .validation.context import Context
from .validation.reference.oracle import Subject
from .validation.reference.real_states import Encoded
from .validation.summary import summarise
from .validation.validator import Conversion, Validator

# Up to this many bytes of weights, onnxruntime runs while TensorFlow converts.
_OVERLAP_BYTES = 1 << 30
_PROTOBUF_BYTES = 2**31


def make_baseline(
    prepared: Prepared, options: Options, scratch: Path, samples: Sequence[Tensors] = (), encoded: Encoded | None = None
) -> Baseline:
    path = None if prepared.is_edited else prepared.path
    repair = prepared.repair
    subject = Subject(
        path, prepared.original, prepared.model, repair.traced, options.last_token_logits, repair.unverified
    )
    if options.dynamic:  # a freed axis is not fixed by -ois, but probed at that size
        whole = {name: shape for name, shape in options.input_shapes.items() if min(shape, default=0) > 0}
        options = replace(options, shape_hints={**whole, **options.shape_hints})
    return Baseline(subject, prepared.analysis, options, scratch, samples, encoded)


def make_validator(prepared: Prepared, options: Options, scratch: Path, samples: Sequence[Tensors] = ()) -> Validator:
    return Validator(make_baseline(prepared, options, scratch, samples))


def _text_settings(prepared: Prepared, options: Options) -> TextSettings | None:
    """Those of --tokenizer, or else those beside a graph that reads tokens."""
    if options.tokenizer:
        return read_text_settings(Path(options.tokenizer))
    reads_tokens = any(role.kind == "ids" for role in find_roles(prepared.analysis).values())
    return find_text_settings(prepared.path) if reads_tokens else None


class Pipeline:
    """The conversion of one graph. `run` does it all; a pair of graphs shares the steps that `run` is made of."""

    def __init__(self, path: Path, options: Options, sizes: Mapping[str, Sequence[int | None]] | None = None) -> None:
        """`sizes` are what another graph of the model says of this one's inputs."""
        self.options, self.seconds = options, dict[str, float]()
        self.writers = requested_writers(options)
        self.formats = list({format.name: format for format, _ in self.writers}.values())
        self.converter = converter_for(options, self.writers)
        self.in_tensorflow = self.converter.in_tensorflow
        for format in self.formats:
            format.require_writer()
            if options.validate:
                format.require_runtime(options)
        with clear_errors(), self._stage("analysis", f"Reading {path}"):
            self.prepared = prepared = prepare(path, options, sizes)
        self.text = _text_settings(prepared, options)
        if self.text:
            self.options = replace(options, tokenizer=self.text.tokenizer)
        if options.html:
            prepared.require_other_file(Path(options.html), "--html")
        for name in options.keep_layout:
            find_input(prepared.model, name)
        moved = channels_last_names(prepared.analysis, options.keep_layout) if options.channels_last else frozenset()
        self.signature = signature_of(prepared.model, moved, any(format.runs_in_tensorflow for format in self.formats))
        if moved:
            prepared.inspection.notes.append(f"channels are last in: {', '.join(sorted(moved))}")
        if self.in_tensorflow:
            prepared.inspection.notes += differences(prepared.analysis, options)
        self.samples = read_samples(prepared.analysis, options.calibration, complete=options.integer_quant)
        self.contexts: dict[str, Context] = {}  # of each format's first artifact, once it is validated
        self.encoded: Encoded | None = None  # for the decoder of a pair

    @contextlib.contextmanager
    def _stage(self, name: str, message: str) -> Iterator[None]:
        self.options.say(Stage(message))
        start = time.perf_counter()
        yield
        self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 2)

    def run(self, folder: Path, onnx_name: str | None = None) -> Report:
        """With `onnx_name`, that one file is the whole output."""
        with clear_errors(), staging_in(folder) as staging, contextlib.ExitStack() as stack:
            self.write(staging, stack, onnx_name=onnx_name)
            if onnx_name is None:
                require_free_paths(staging, self.artifacts)
            report = self.report(self.check())
            self.publish(staging, self.artifacts, report, with_report=onnx_name is None)
        return self.require_passed(report)

    def write(
        self, staging: Staging, stack: contextlib.ExitStack, part: str = "", onnx_name: str | None = None
    ) -> None:
        """Rewrite the graph and write its artifacts, into the staging folder or its sub-folder `part`."""
        folder, scratch = staging.files / part, staging.scratch / part
        folder.mkdir(exist_ok=True)
        scratch.mkdir(exist_ok=True)
        self.worker = Worker(scratch, self.options.verbose)
        stack.callback(self.worker.stop)
        if self.in_tensorflow:
            self.worker.start(self.in_tensorflow[0])  # TensorFlow loads while the rewrite runs
        self.baseline = cache(lambda: make_baseline(self.prepared, self.options, scratch, self.samples, self.encoded))
        self.validator = Validator(self.baseline()) if self.options.validate else None
        with self._stage("rewrite", "Rewriting shapes"):
            self.fixed, self.changes = self.prepared.fixed(self.options)
        with self.converter.suggesting_alternative(self.fixed):
            self._require_convertible(self.fixed)
            with self._stage("planning", "Planning precision and padding"):
                job = self._job(folder, scratch)
            self.artifacts = self._write(replace(job, file_name=onnx_name, text=None if part else self.text))
        builds = InstrumentedBuilds(self.options, self.converter, self.worker, job)
        failed = staging.files / FAILED_FOLDER / part
        self.conversion = Conversion(self.fixed, self.signature, builds.opener, failed, builds.rebuild)

    def check(self) -> list[ArtifactCheck]:
        checks = [self._check(artifact) for artifact in self.artifacts]
        self.worker.stop()
        return checks

    def report(self, checks: list[ArtifactCheck]) -> Report:
        inspection, renamed = self.prepared.inspection, self.signature.renamed
        report = Report(inspection, checks, self.changes, renamed, self.options.seed, self.seconds)
        report.onnx2tf_arguments = self.converter.onnx2tf_arguments(self.fixed)
        return report

    def publish(
        self,
        staging: Staging,
        artifacts: Sequence[Artifact],
        report: Report,
        other_sources: Sequence[Path] = (),
        with_report: bool = True,
    ) -> None:
        text_files = []
        if with_report and self.text and self.prepared.decoder and not all(f.has_modules for f in self.formats):
            text_files = write_text_files(self.text, staging.files / TEXT_FOLDER)
        sources = [*self.prepared.sources, *other_sources]
        publish(staging, artifacts, report, self.signature, sources, with_report, text_files)
        write_html(report, self.options)

    def require_passed(self, report: Report) -> Report:
        if report.verdict == "failed":
            raise ValidationError(self.converter.with_alternative(format_failure(report), self.fixed), report)
        if report.verdict == "unverified":
            raise ValidationError(format_failure(report), report)
        return report

    def _require_convertible(self, fixed: Model) -> None:
        self.converter.require_convertible(fixed, self.prepared.inspection.obstacles)
        names = [node.name for node in all_nodes(fixed.graph)]
        for entry in self.options.handler_options.get("replacement_parameters", ()):
            if entry["op_name"] not in names:
                raise unknown_name("node (for -prf, after the rewrite)", entry["op_name"], names)
        limited = [writer.option for _, writer in self.writers if writer.option and writer.through_protobuf]
        if limited and weight_bytes(fixed) >= _PROTOBUF_BYTES:
            flag = DECLARATIONS[limited[0]].flags[0]
            raise ConversionError(f"{flag} passes the weights through a protobuf, which holds 2 GB. Leave it out.")

    def _job(self, folder: Path, scratch: Path) -> Job:
        """Decide all that the writers need, so that an artifact is the same with and without validation."""
        options, decoder = self.options, self.prepared.decoder
        rounds = any(format.rounds_weights(options) for format in self.formats)
        is_padded = any(format.has_fixed_shapes for format in self.formats) and not (decoder and decoder.has_state)
        return Job(
            pack(self.fixed), self.signature, folder, self.prepared.path.stem, options.for_worker(),
            reducible=reducible_weights(self.prepared.original) if rounds else frozenset(),
            calibration=tuple(for_artifact(feed, self.signature) for feed in self.samples),
            decoder=decoder, states={} if decoder else find_streaming_states(self.prepared.analysis),
            padding=decide_padding(self.fixed, options, scratch) if is_padded else Padding(),
            plan=plan_precision(self.fixed, self.formats, options, self.baseline),
        )  # fmt: skip

    def _write(self, job: Job) -> list[Artifact]:
        artifacts, names = [], ", ".join(format.name for format in self.formats)
        with self._stage("conversion", f"Writing {names}"):
            if self.in_tensorflow:
                self.worker.submit(write_all, job, self.in_tensorflow)
                is_small = weight_bytes(self.fixed) < _OVERLAP_BYTES
                if self.validator and is_small and not all(format.has_fixed_shapes for format in self.formats):
                    _ = self.validator.baseline.expectations  # onnxruntime runs while TensorFlow converts
                    self.options.say("converting with TensorFlow")
                artifacts += self.worker.result()
                if not (is_small and self.formats[0].runs_in_tensorflow):
                    self.worker.stop()  # nothing needs TensorFlow soon, and its memory is needed
            artifacts += write_all(job, self.converter.in_process)
        return artifacts

    def _check(self, artifact: Artifact) -> ArtifactCheck:
        if self.validator is None:
            return ArtifactCheck(artifact.format, str(artifact.path), "not validated", notes=list(artifact.notes))
        name = artifact.format if artifact.path.is_dir() else artifact.path.name
        with self._stage(f"validation of {name}", f"Validating {name}"):
            context = self.validator.judge(artifact, self.worker, self.conversion)
        self.contexts.setdefault(artifact.format, context)
        return summarise(artifact, context.results)
