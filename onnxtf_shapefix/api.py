"""The package's four functions. `options` are the fields of `options.Options`; docs/python.md lists them."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from .errors import BadInputError
from .onnx_io.reading import load
from .options import PathLike, make_options
from .preparing import prepare, select
from .results import FixResult, Inspection, Report


def convert(model: PathLike, output: PathLike = "saved_model", **options: Any) -> Report:
    """Rewrite, convert and validate. Raises ValidationError, which holds the report, if an artifact does not pass."""
    from .pair_pipeline import convert_pair
    from .pipeline import Pipeline

    if options.get("for_converter"):
        raise BadInputError("for_converter is an option of fix. To convert with onnx2tf, give converter='onnx2tf'.")
    settings = make_options(options)
    if (selection := select(Path(model), settings)).encoder:
        return convert_pair(selection, settings, Path(output))
    return Pipeline(Path(model), settings).run(Path(output))


def inspect(model: PathLike, **options: Any) -> Inspection:
    """Which nodes depend on a dynamic dim, the bounds, and what is frozen. It writes and runs nothing."""
    return prepare(Path(model), make_options(options | {"assume": True})).inspection  # evidence would run the model


def fix(model: PathLike, output: PathLike, **options: Any) -> FixResult:
    """Write the rewritten model as standard ONNX, once it has matched the original."""
    from .pipeline import Pipeline

    path, pipeline = Path(output), Pipeline(Path(model), make_options(options | {"to": ["onnx"]}))
    pipeline.prepared.require_other_file(path, "-o")
    pipeline.prepared.require_other_file(path.with_name(path.name + ".data"), "-o")
    report = pipeline.run(path.parent, path.name)
    return FixResult(str(path), load(path).file_nodes, report)


def validate(model: PathLike, artifact: PathLike, **options: Any) -> Report:
    """Check a SavedModel, a .tflite file or a TF.js folder, whoever made it. The verdict is in the report."""
    from .formats import detect_format
    from .formats.job import Artifact
    from .output_folder import clear_errors, write_html
    from .pipeline import make_validator
    from .runtime.worker import Worker
    from .validation.quantised.rounding import read_precision

    settings = make_options(options)
    if not settings.validate:
        raise BadInputError("validate cannot be told not to validate. Leave --no-validate out.")
    format, path = detect_format(Path(artifact))
    prepared = prepare(Path(model), replace(settings, to=[format.name]))  # the format decides a folder's variant
    prepared.repair.require_settled()
    if settings.html:
        prepared.require_other_file(Path(settings.html), "--html")
    format.require_runtime(settings)
    with clear_errors(), tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        validator, worker = make_validator(prepared, settings, Path(scratch)), Worker(Path(scratch), settings.verbose)
        stack.callback(worker.stop)
        worker.start(format.runner)
        check = validator.check(Artifact(format.name, path, (), precision=read_precision(format, path)), worker)
        report = Report(prepared.inspection, [check], seed=settings.seed)
        write_html(report, settings)
    return report
