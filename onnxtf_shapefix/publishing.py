"""Put a run's artifacts and its report where the user finds them."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .errors import OUT_OF_MEMORY, BadInputError, ConversionError, InternalError, WorkerDiedError, WorkerError, brief
from .formats import all_formats, format_named
from .formats.job import Artifact
from .ir.signature import Signature
from .options import Options
from .report.as_html import to_html
from .report.as_json import to_json
from .report.usage import usage_of
from .results import REPORT_NAME, Report
from .system.atomic_output import Staging, write_file

FAILED_FOLDER = "shapefix_failed"


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ConversionError(OUT_OF_MEMORY) from None
    except (OSError, WorkerError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in str(error):
            raise ConversionError(
                "the disk is full; earlier output is unchanged. Free some space, or choose another -o."
            ) from None
        if isinstance(error, OSError):
            raise BadInputError(f"{brief(error)}. Check that path; earlier output is unchanged.") from None
        if not isinstance(error, WorkerDiedError):
            raise InternalError(f"the conversion crashed ({brief(error, 600)})") from None
        raise ConversionError(
            f"the conversion failed: {brief(error, 600)}. Run it with -v debug for TensorFlow's log."
        ) from None


def write_html(report: Report, options: Options) -> None:
    if options.html:
        write_page(Path(options.html), to_html(report))


def write_page(path: Path, page: str) -> None:
    write_file(path, lambda staged: staged.write_text(page, "utf-8", "backslashreplace"))


def publish(
    staging: Staging,
    artifacts: Sequence[Artifact],
    report: Report,
    signature: Signature,
    sources: Sequence[Path],
    with_report: bool,
) -> None:
    """What passed goes into the folder; what did not, into its shapefix_failed. `sources` are the model's files."""
    folder, failed = staging.folder, staging.folder / FAILED_FOLDER
    moves, obsolete = list[tuple[Path, Path]](), list[Path]()
    for artifact, check in zip(artifacts, report.artifacts, strict=True):
        is_good = check.verdict in ("passed", "not validated")
        home = folder if is_good else failed
        check.path = str(home / artifact.path.relative_to(staging.files))
        check.size = sum(file.stat().st_size for file in artifact.files)
        check.usage = usage_of(check, report.inspection, signature) if is_good else ""
        moves += [(file, home / file.relative_to(staging.files)) for file in artifact.files]
        if is_good and (pattern := format_named(artifact.format).superseded):
            obsolete += sorted(folder.glob(pattern))
        if check.fault:
            reproducer = folder / Path(check.fault.reproducer).relative_to(staging.files)
            check.fault = replace(check.fault, reproducer=str(reproducer))
    evidence = [file for file in (staging.files / FAILED_FOLDER).rglob("*") if file.is_file()]
    moves += [(file, folder / file.relative_to(staging.files)) for file in evidence]
    # `fix` may write beside another model's conversion, whose failures are then not ours to clear.
    is_ours = with_report or not (folder / REPORT_NAME).exists()
    if is_ours and not any(source.resolve().is_relative_to(failed.resolve()) for source in sources):
        obsolete.append(failed)
    if with_report:
        report.stale = _stale_artifacts(folder, [Path(check.path) for check in report.artifacts])
        (staging.files / REPORT_NAME).write_text(to_json(report), encoding="utf-8")
        moves.append((staging.files / REPORT_NAME, folder / REPORT_NAME))
    for _, final in moves:
        if final.is_dir():
            raise BadInputError(f"{final} is a folder, where a file is to be written. Move it, or choose another -o.")
    staging.publish(moves, obsolete)


def _stale_artifacts(folder: Path, written: Sequence[Path]) -> list[str]:
    """They look like this run's, but nothing vouches for them. They are named, and left as they are."""
    files = [path for path in folder.iterdir() if path.is_file()]
    candidates = [folder, *(path for path in files if path.suffix != ".onnx" or path.stem.endswith("_fixed"))]
    found = set()
    for path in candidates:
        matches = [match for format in all_formats().values() if (match := format.detect(path))]
        found.update(matches if path == folder else matches[:1])
    return sorted(str(path) for path in found.difference(written))
