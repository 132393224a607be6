"""Regression tests for models and their artifacts. Every function takes the same options as `convert`.

from onnxtf_shapefix.testing import assert_matches_golden

def test_decoder():
    assert_matches_golden("decoder.golden.npz", "decoder.onnx")  # pytest --shapefix-update records it
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from . import __version__, pytest_plugin
from .api import convert, validate
from .errors import ValidationError
from .golden_files import check_file, record_file
from .onnx_io.reading import load
from .options import DECLARATIONS, PathLike, make_options
from .pytest_plugin import CACHE_VARIABLE
from .report.details import format_artifact
from .report.terminal import as_text
from .results import REPORT_NAME, ArtifactCheck, Report
from .validation.verdict import at_length

__all__ = ["assert_matches", "assert_matches_golden", "converted", "each_length", "write_golden"]

_checked_lengths: dict[str, list[Report]] = {}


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
        _checked_lengths[key] = [validate(model, path, **options | {"lengths": lengths}) for path in paths]
    for report in _checked_lengths[key]:
        _require_within_bounds(report, length)
    return _require_passed([at_length(report.artifacts[0], length) for report in _checked_lengths[key]])


def _require_within_bounds(report: Report, length: int) -> None:
    """Past a bound, a length passes by raising an error. That is no test unless some other length was compared."""
    __tracebackhide__ = True
    [check] = report.artifacts
    statuses = {probe.status for probe in check.probes}
    if "raised" in statuses and not statuses & {"match", "mismatch", "crash"}:
        bounds = "; ".join(report.inspection.bounds)
        raise AssertionError(
            f"length {length} is past the model's bound: {bounds}. It raises an error there, as it must, "
            "but nothing was compared. Add a length within the bound."
        )


def write_golden(model: PathLike, golden: PathLike, **options: Any) -> None:
    """Record a golden file from an ONNX model, or from an artifact."""
    record_file(Path(golden), Path(model), options)


def assert_matches_golden(golden: PathLike, artifact: PathLike, **options: Any) -> None:
    """Fail unless the ONNX model or the artifact gives the recorded outputs, and a decoder the recorded tokens.

    Under `pytest --shapefix-update` it records them instead.
    """
    __tracebackhide__ = True
    if pytest_plugin.is_updating:
        write_golden(artifact, golden, **options)
        return
    try:
        result = check_file(Path(golden), Path(artifact), options)
    except ValidationError as error:
        raise AssertionError(f"{error}\nIf that is intended, record it again: pytest --shapefix-update") from None
    if result.caveat:
        warnings.warn(result.caveat, stacklevel=2)


def _require_passed(checks: list[ArtifactCheck]) -> None:
    __tracebackhide__ = True
    if bad := [check for check in checks if check.verdict != "passed"]:
        raise AssertionError(as_text(line for check in bad for line in format_artifact(check)))
