"""The main job: rewrite, convert, write, validate, publish."""

from __future__ import annotations

import contextlib
import errno
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .errors import BadInputError, ConversionError, ValidationError, brief
from .formats.calibration import for_artifact, read_samples
from .formats.job import WRITERS, Artifact, Job
from .formats.precision import reducible_weights
from .formats.running import Port, RemoteRunner, Tensors
from .ir.editing import find_input, unknown_name
from .ir.model import Model, all_nodes
from .ir.signature import Signature, signature_of
from .lowering.support import require_support
from .onnx_io.exporting import pack, save, weight_bytes
from .options import Options
from .passes.channels_last import channels_last_names, convolved_inputs
from .preparing import Prepared, prepare
from .report.as_html import to_html
from .report.as_json import to_json
from .report.text import format_failure
from .results import ArtifactCheck, Report
from .system.atomic_output import Staging, staging_in, write_file
from .system.javascript import require_javascript
from .system.worker import Worker, WorkerError
from .validation.adapting import AdaptedRunner
from .validation.locate import Opener
from .validation.reference.oracle import Subject
from .validation.validator import Conversion, Validator

REPORT_NAME = "shapefix_report.json"
FAILED_FOLDER = "shapefix_failed"
# Up to this many bytes of weights, onnxruntime runs while TensorFlow converts.
_OVERLAP_BYTES = 1 << 30
_PROTOBUF_BYTES = 2**31


def make_validator(prepared: Prepared, options: Options, scratch: Path, samples: Sequence[Tensors] = ()) -> Validator:
    path = None if prepared.is_cut else prepared.path
    subject = Subject(path, prepared.original, prepared.model, prepared.repair.traced, options.last_token_logits)
    return Validator(subject, prepared.analysis, options, scratch, samples)


def write_html(report: Report, options: Options) -> None:
    if options.html:
        write_file(Path(options.html), lambda path: path.write_text(to_html(report), "utf-8", "backslashreplace"))


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, WorkerError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in str(error):
            raise ConversionError(
                "the disk is full; earlier output is unchanged. Free some space, or choose another -o."
            ) from None
        if isinstance(error, OSError):
            raise BadInputError(f"{brief(error)}. Check that path; earlier output is unchanged.") from None
        raise ConversionError(
            f"the conversion failed: {brief(error, 600)}. Run it with -v debug for TensorFlow's log."
        ) from None


class Pipeline:
    def __init__(self, path: Path, options: Options) -> None:
        self.options, self.seconds = options, dict[str, float]()
        extras = [name for name in ("frozen_graph", "dynamic_range_quant", "integer_quant") if getattr(options, name)]
        self.writers = [name for name in (*WRITERS, "onnx") if name in (*options.to, *extras)]
        if "tfjs" in self.writers and options.validate:
            require_javascript(options.browser)
        with self._stage("analysis", f"Reading {path}"):
            self.prepared = prepared = prepare(path, options)
        if options.html:
            prepared.require_other_file(Path(options.html), "--html")
        for name in options.keep_layout:
            find_input(prepared.model, name)
        moved = channels_last_names(prepared.analysis, options.keep_layout) if options.channels_last else frozenset()
        self.signature = signature_of(prepared.model, moved)
        if moved:
            prepared.inspection.notes.append(f"channels are last in: {', '.join(sorted(moved))}")
        elif self.writers != ["onnx"] and (
            names := [n for n in convolved_inputs(prepared.analysis) if n not in options.keep_layout]
        ):
            prepared.inspection.notes.append(
                f"{names[0]} keeps ONNX's channels-first order; --channels-last gives onnx2tf's NHWC"
            )
        self.samples = read_samples(prepared.analysis, options.calibration) if options.calibration else []

    @contextlib.contextmanager
    def _stage(self, name: str, message: str) -> Iterator[None]:
        self.options.say(message)
        start = time.perf_counter()
        yield
        self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 2)

    def run(self, folder: Path, onnx_name: str | None = None) -> Report:
        """With `onnx_name`, that one file is the whole output."""
        with clear_errors(), staging_in(folder) as staging, contextlib.ExitStack() as stack:
            self.worker = Worker(staging.scratch, self.options.verbose)
            stack.callback(self.worker.stop)
            if self.writers != ["onnx"]:
                self.worker.start("formats.saved_model.writer")  # TensorFlow loads while the rewrite runs
            validator = (
                make_validator(self.prepared, self.options, staging.scratch, self.samples)
                if self.options.validate
                else None
            )
            with self._stage("rewrite", "Rewriting shapes"):
                fixed, changes = self.prepared.fixed(self.options)
                self.fixed_nodes = sum(1 for _ in all_nodes(fixed.graph))
                self._require_convertible(fixed)
            artifacts = self._write(fixed, staging, validator, onnx_name)
            conversion = Conversion(fixed, self.signature, self._converter, staging.files / FAILED_FOLDER)
            checks = [self._check(artifact, validator, conversion) for artifact in artifacts]
            self.worker.stop()
            report = Report(
                self.prepared.inspection, checks, changes, self.signature.renamed, self.options.seed, self.seconds
            )
            _publish(staging, artifacts, report, with_report=onnx_name is None)
            write_html(report, self.options)
        if report.verdict in ("failed", "unverified"):
            raise ValidationError(format_failure(report), report)
        return report

    def _require_convertible(self, fixed: Model) -> None:
        if self.writers != ["onnx"]:
            require_support(fixed)
        names = [node.name for node in all_nodes(fixed.graph)]
        for entry in self.options.handler_options.get("replacement_parameters", ()):
            if entry["op_name"] not in names:
                raise unknown_name("node (for -prf, after the rewrite)", entry["op_name"], names)
        if weight_bytes(fixed) >= _PROTOBUF_BYTES and {"frozen_graph", "dynamic_range_quant", "integer_quant"} & set(
            self.writers
        ):
            raise ConversionError(
                "-otfv1pb, -odrqt and -oiqt pass the weights through a protobuf, which holds 2 GB. Leave them out."
            )

    def _write(
        self, fixed: Model, staging: Staging, validator: Validator | None, onnx_name: str | None
    ) -> list[Artifact]:
        options, stem = self.options, self.prepared.path.stem
        rounds = "tflite" in self.writers or options.tfjs_weights != "float32"
        job = Job(
            pack(fixed), self.signature, staging.files, stem, dict(options.handler_options),
            reducible_weights(self.prepared.original) if rounds else frozenset(), options.tfjs_weights,
            tuple(for_artifact(feed, self.signature) for feed in self.samples),
        )  # fmt: skip
        artifacts = []
        with self._stage("conversion", f"Writing {', '.join(self.writers)}"):
            if writers := [WRITERS[name] for name in self.writers if name != "onnx"]:
                self.worker.submit("formats.job:write_all", job, writers)
                if validator and weight_bytes(fixed) < _OVERLAP_BYTES:
                    validator.consult_oracle()
                artifacts += self.worker.result()
                if "saved_model" not in self.writers or weight_bytes(fixed) >= _OVERLAP_BYTES:
                    self.worker.stop()  # nothing needs TensorFlow soon, and its memory is needed
            if "onnx" in self.writers:
                path = staging.files / (onnx_name or f"{stem}_fixed.onnx")
                artifacts.append(Artifact("onnx", path, tuple(save(fixed, path))))
        return artifacts

    def _check(self, artifact: Artifact, validator: Validator | None, conversion: Conversion) -> ArtifactCheck:
        if validator is None:
            return ArtifactCheck(artifact.format, str(artifact.path), "not validated")
        name = artifact.format if artifact.path.is_dir() else artifact.path.name
        with self._stage(f"validation of {name}", f"Validating {name}"):
            return validator.check(artifact, self.worker, conversion)

    def _converter(self, kind: str) -> Opener:
        """Converts and opens the small models that locate a fault."""

        def open_model(model: Model) -> Callable[[Tensors], Tensors]:
            folder, signature = Path(tempfile.mkdtemp(dir=self.worker.scratch)), signature_of(model)
            if kind == "onnx":
                path = save(model, folder / "model.onnx", external=True)[-1]
                signature = Signature({n: n for n in signature.inputs}, {n: n for n in signature.outputs})
            else:
                job = Job(pack(model), signature, folder, "model", dict(self.options.handler_options))
                path = self.worker.call(WRITERS["tflite_float32" if kind == "tflite" else kind], job)[0].path
            settings = {"browser": self.options.browser} if kind == "tfjs" else {}
            remote = RemoteRunner(self.worker, kind, path, self.options.timeout, **settings)
            inputs, outputs = (
                {t.name: Port(str(t.dtype), None) for t in side} for side in (model.graph.inputs, model.graph.outputs)
            )
            return AdaptedRunner(remote, inputs, outputs, signature, kind == "tfjs").run

        return open_model


def _publish(staging: Staging, artifacts: list[Artifact], report: Report, with_report: bool) -> None:
    """What passed goes into the folder; what did not, into its shapefix_failed."""
    folder, moves, obsolete = staging.folder, [], []
    kept = staging.files / FAILED_FOLDER
    for artifact, check in zip(artifacts, report.artifacts, strict=True):
        good = check.verdict in ("passed", "not validated")
        check.path = str((folder if good else folder / FAILED_FOLDER) / artifact.path.relative_to(staging.files))
        for file in artifact.files:
            relative = file.relative_to(staging.files)
            if good:
                moves.append((file, folder / relative))
            else:
                (kept / relative).parent.mkdir(parents=True, exist_ok=True)
                file.rename(kept / relative)
        if good and artifact.format == "tfjs":
            obsolete += sorted((folder / "tfjs").glob("group1-shard*of*.bin"))
        if check.fault:
            check.fault = replace(
                check.fault, reproducer=str(folder / Path(check.fault.reproducer).relative_to(staging.files))
            )
    if kept.exists():
        moves.append((kept, folder / FAILED_FOLDER))
    if with_report:
        (staging.files / REPORT_NAME).write_text(to_json(report), encoding="utf-8")
        moves.append((staging.files / REPORT_NAME, folder / REPORT_NAME))
    for _, final in moves:
        if final.is_dir() and final.name != FAILED_FOLDER:
            raise BadInputError(f"{final} is a folder, where a file is to be written. Move it, or choose another -o.")
    staging.publish(moves, obsolete)
