"""Regression tests for converted models. Every function takes the same options as `convert`.

from onnxtf_shapefix.testing import assert_matches, each_length

@each_length(1, 7, 64)
def test_decoder(length):
    assert_matches("decoder.onnx", length=length)
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from . import __version__
from .api import convert, validate
from .errors import ValidationError
from .formats import detect_format
from .onnx_io.reading import load
from .options import DECLARATIONS, PathLike, make_options
from .output_folder import clear_errors
from .pipeline import make_validator
from .preparing import prepare
from .pytest_plugin import CACHE_VARIABLE
from .report.details import format_artifact
from .report.terminal import as_text
from .results import REPORT_NAME, ArtifactCheck
from .runtime.worker import Worker
from .system.atomic_output import write_file
from .validation.comparator import run_comparison, tolerance_for
from .validation.comparison import Comparison, Result, StoredCandidate
from .validation.coverage.summary import as_coverage, coverage_objections, missing_goals
from .validation.reference.golden import load_golden, save_golden
from .validation.reference.sensitivity import measure_sensitivity
from .validation.reference.ties import measure_ties
from .validation.summary import summarise
from .validation.verdict import at_length

__all__ = ["assert_matches", "assert_matches_golden", "converted", "each_length", "write_golden"]

_checked_lengths: dict[str, list[ArtifactCheck]] = {}


class _Length(int):
    """Knows the other lengths of its test, so that one run of the artifact serves them all."""

    siblings: tuple[int, ...]


def each_length(*lengths: int) -> Any:
    """Parametrise a test's `length` argument: one test for each length."""
    import pytest

    values = [_Length(length) for length in lengths]
    for value in values:
        value.siblings = lengths
    return pytest.mark.parametrize("length", values, ids=[f"length{length}" for length in lengths])


def converted(model: PathLike, **options: Any) -> list[Path]:
    """The artifacts of a model, converted once for each content and options, and not validated."""
    settings = make_options(options)
    digest = hashlib.sha256(repr([__version__, version("onnx2tf"), Path(model).name]).encode())
    deciding = {name: getattr(settings, name) for name, option in DECLARATIONS.items() if option.changes_output}
    digest.update(repr(deciding).encode())
    named = [file for name, value in deciding.items() if (files := DECLARATIONS[name].files) for file in files(value)]
    # The expected outputs in a feed decide how a frozen model is repaired, and which sizes it takes.
    sources = [*load(Path(model)).files, *map(Path, [*named, *settings.feeds])]
    for path in [*sources, *_package_files()]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    cache = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("onnxtf-shapefix"))
    folder = cache / digest.hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):  # other pytest-xdist workers wait, then find it done
        if not (folder / REPORT_NAME).exists():
            convert(model, folder, **options | {"validate": False, "html": None})
    names = [Path(entry["path"]).name for entry in json.loads((folder / REPORT_NAME).read_bytes())["artifacts"]]
    return [folder if name == folder.name else folder / name for name in names]


def _package_files() -> list[Path]:
    """The package's source, JavaScript and data: any of them may change what is written."""
    files = Path(__file__).parent.rglob("*")
    return sorted(path for path in files if path.is_file() and "__pycache__" not in path.parts)


def assert_matches(
    model: PathLike, artifact: PathLike | None = None, *, length: int | None = None, **options: Any
) -> None:
    """Fail unless the artifact matches the ONNX model. With no artifact, the model is converted first.

    With `length`, only that length is judged; without, all the probes that the command would run.
    """
    __tracebackhide__ = True
    paths = converted(model, **options) if artifact is None else [Path(artifact)]
    if length is None:
        return _require_passed([validate(model, path, **options).artifacts[0] for path in paths])
    lengths = getattr(length, "siblings", (length,))
    stamps = [
        (str(file), file.stat().st_mtime_ns)
        for path in (Path(model), *paths)
        for file in (path, *path.glob("*"))
        if file.exists()
    ]
    if (key := repr((stamps, lengths, options))) not in _checked_lengths:
        _checked_lengths[key] = [validate(model, path, **options | {"lengths": lengths}).artifacts[0] for path in paths]
    return _require_passed([at_length(check, length) for check in _checked_lengths[key]])


def write_golden(model: PathLike, golden: PathLike, **options: Any) -> None:
    """Store the probes and the original's answers."""
    settings = make_options(options)
    prepared = prepare(Path(model), settings)
    prepared.repair.require_settled()
    prepared.require_other_file(Path(golden), "the golden file")
    with clear_errors(), tempfile.TemporaryDirectory() as scratch:
        baseline = make_validator(prepared, settings, Path(scratch)).baseline
        if (expectations := baseline.expectations).problem:
            raise ValidationError(expectations.problem)
        measure_sensitivity(expectations.probes, baseline.oracle())
        measure_ties(expectations.probes, baseline.oracle())
        write_file(Path(golden), lambda path: save_golden(expectations, path))


def assert_matches_golden(golden: PathLike, artifact: PathLike, **options: Any) -> None:
    """Fail unless the artifact gives the stored answers."""
    __tracebackhide__ = True
    settings, expectations = make_options(options), load_golden(Path(golden))
    format, path = detect_format(Path(artifact))
    with tempfile.TemporaryDirectory() as scratch:
        worker = Worker(Path(scratch), settings.verbose)
        candidate = StoredCandidate(format, path, None, worker, settings, format.runner)
        tolerance = tolerance_for(expectations, settings)
        try:
            result = run_comparison(Comparison("against the golden file", candidate, expectations, tolerance))
        finally:
            worker.stop()
    coverage = as_coverage(expectations.cases, missing_goals(expectations, result.probes))
    uncovered = Result("coverage", coverage_objections(coverage, can_instrument=True))
    _require_passed([summarise(format.name, path, [replace(result, is_main=True), uncovered])])


def _require_passed(checks: list[ArtifactCheck]) -> None:
    __tracebackhide__ = True
    if bad := [check for check in checks if check.verdict != "passed"]:
        raise AssertionError(as_text(line for check in bad for line in format_artifact(check)))
