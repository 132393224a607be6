"""Put a run's artifacts and its report where the user finds them."""

from __future__ import annotations

import contextlib
import errno
import glob
import itertools
import json
import os
import re
import shutil
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .errors import OUT_OF_MEMORY, BadInputError, ConversionError, InternalError, WorkerDiedError, WorkerError, brief
from .formats import all_formats, format_named
from .formats.javascript_module import PARTS
from .formats.job import Artifact
from .formats.record import Format
from .formats.text_files import TEXT_FOLDER
from .ir.signature import Signature
from .options import Options
from .report.as_html import to_html
from .report.as_json import to_json
from .report.usage import usage_of
from .results import REPORT_NAME, Report
from .system.atomic_output import Staging, write_file
from .system.ledger import LEDGER_NAME, checksum, is_plain_file, ledger_text, read_ledger

FAILED_FOLDER = "shapefix_failed"
REPLACED_FOLDER = "shapefix_replaced"
_DISK_FULL = re.compile(r"No space left|quota exceeded|File too large|ENOSPC|\d+ requested and \d+ written")
Move = tuple[Path, Path]  # from the staging folder to the output folder


@contextlib.contextmanager
def clear_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ConversionError(OUT_OF_MEMORY) from None
    except (OSError, WorkerError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or _DISK_FULL.search(str(error)):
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


def require_free_paths(staging: Staging, artifacts: Sequence[Artifact]) -> None:
    """Raise if a file of the user's is where an artifact is to land. Called early, so that no validation is wasted."""
    with staging.exclusive():
        ours = _our_files(staging.folder)
        for artifact in artifacts:
            if not format_named(artifact.format).onnx2tf_writes_it:
                for file in artifact.files:
                    _require_free(staging.folder / file.relative_to(staging.files), ours)


def publish(
    staging: Staging,
    artifacts: Sequence[Artifact],
    report: Report,
    signature: Signature,
    sources: Sequence[Path],
    with_report: bool,
    text_files: Sequence[Path] = (),
) -> None:
    """Move what passed into the output folder, and what did not into its shapefix_failed.

    `sources` are the model's files. Without a report, the one artifact has a path that the user named, and so may
    replace what is there. `text_files` land with any artifact that does.
    """
    folder = staging.folder
    moves, superseded, named_by_user, may_set_aside = list[Move](), list[Path](), set[Path](), set[Path]()
    for artifact, check in zip(artifacts, report.artifacts, strict=True):
        format, is_good = format_named(artifact.format), check.verdict in ("passed", "not validated")
        home = folder if is_good else folder / FAILED_FOLDER
        check.path = str(home / artifact.path.relative_to(staging.files))
        check.size = sum(file.stat().st_size for file in artifact.files)
        check.usage = usage_of(check, report.inspection, signature, artifact.path) if is_good else ""
        finals = [home / file.relative_to(staging.files) for file in artifact.files]
        moves += zip(artifact.files, finals, strict=True)
        if is_good and not with_report:
            named_by_user.update(finals)
        elif format.onnx2tf_writes_it or not is_good:
            may_set_aside.update(finals)
        if is_good and with_report:
            superseded += [file for pattern in _earlier_files(format) for file in sorted(folder.glob(pattern))]
        if check.fault:
            reproducer = folder / Path(check.fault.reproducer).relative_to(staging.files)
            check.fault = replace(check.fault, reproducer=str(reproducer))
    if any(check.verdict in ("passed", "not validated") for check in report.artifacts):
        moves += [(file, folder / file.relative_to(staging.files)) for file in text_files]
    for file in filter(Path.is_file, (staging.files / FAILED_FOLDER).rglob("*")):
        moves.append((file, folder / file.relative_to(staging.files)))
        may_set_aside.add(moves[-1][1])

    with staging.exclusive():
        ours = {path: known for path, known in _our_files(folder).items() if not any(map(path.samefile, sources))}
        # `fix` may write beside another model's conversion, whose failures are then not ours to clear.
        if with_report or not (folder / REPORT_NAME).exists():
            superseded += [path for path in ours if path.is_relative_to(folder / FAILED_FOLDER)]
        obsolete = [path for path in superseded if path in ours]
        in_the_way = [path for path in sorted(may_set_aside) if os.path.lexists(path) and path not in ours]
        backups = _set_aside(staging, in_the_way, sources)
        report.set_aside = [str(final) for _, final in backups]
        for _, final in moves:
            if final.is_dir() or final not in named_by_user | may_set_aside:
                _require_free(final, ours)
        written = {final: checksum(staged) for staged, final in moves if final not in named_by_user}
        if with_report:
            _require_free(folder / REPORT_NAME, ours)
            report.stale = _stale_artifacts(folder, [Path(check.path) for check in report.artifacts])
            moves.append(_staged_text(staging, REPORT_NAME, to_json(report)))
        kept = {path: known for path, known in ours.items() if path not in {*obsolete, folder / REPORT_NAME}}
        if kept or written:
            moves.append(_staged_text(staging, LEDGER_NAME, ledger_text(folder, kept | written)))
        elif obsolete:
            obsolete.append(folder / LEDGER_NAME)
        staging.publish([*backups, *moves], obsolete)
        _remove_emptied_folders(folder, obsolete)


def _earlier_files(format: Format) -> list[str]:
    """Globs of what another model may have left in this format: more shards, a pair's parts, or a tokenizer."""
    own = [Path(pattern) for pattern in format.files]
    in_parts = [place for path in own for part in PARTS for place in (part / path, path.parent / part / path.name)]
    return [*map(str, own), *map(str, in_parts), *([] if format.has_modules else [f"{TEXT_FOLDER}/*"])]


def _our_files(folder: Path) -> dict[Path, str]:
    """The files that we can show that we wrote, with their checksums."""
    ours = read_ledger(folder)
    try:
        report = json.loads((folder / REPORT_NAME).read_bytes())
        listed = [(format_named(check["format"]), Path(check["path"])) for check in report["artifacts"]]
    except (OSError, ValueError, KeyError, TypeError):
        return ours
    files = [folder / REPORT_NAME]
    if not (folder / LEDGER_NAME).exists():  # release 0.1 kept no ledger, but its report names what it wrote
        written = (folder / REPORT_NAME).stat().st_mtime_ns
        for format, path in listed:
            home = folder / FAILED_FOLDER if FAILED_FOLDER in path.parts[-2:] else folder
            found = [file for pattern in format.files or [glob.escape(path.name)] for file in home.glob(pattern)]
            files += [file for file in found if is_plain_file(file) and file.stat().st_mtime_ns <= written]
    return ours | {file: checksum(file) for file in files}


def _require_free(final: Path, ours: Container[Path]) -> None:
    if final.is_dir():
        raise BadInputError(f"{final} is a folder, where a file is to be written. Move it, or choose another -o.")
    if os.path.lexists(final) and final not in ours:
        raise BadInputError(
            f"{final} would be replaced, and it is not as this tool wrote it. Move it, or choose another -o."
        )


def _set_aside(staging: Staging, files: Sequence[Path], sources: Sequence[Path]) -> list[Move]:
    """Stage a copy of each file, to land in a new folder under shapefix_replaced."""
    homes = (staging.folder / REPLACED_FOLDER / str(number) for number in itertools.count(1))
    home = next(home for home in homes if not os.path.lexists(home))
    moves = []
    for index, file in enumerate(files):
        if file.is_dir() or (file.exists() and any(map(file.samefile, sources))):
            _require_free(file, ())
        copy = shutil.copy2(file, staging.scratch / f"set_aside_{index}", follow_symlinks=False)
        moves.append((Path(copy), home / file.relative_to(staging.folder)))
    return moves


def _staged_text(staging: Staging, name: str, text: str) -> Move:
    (staging.files / name).write_text(text, encoding="utf-8")
    return staging.files / name, staging.folder / name


def _remove_emptied_folders(folder: Path, deleted: Sequence[Path]) -> None:
    parents = {folder / parent for path in deleted for parent in path.relative_to(folder).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with contextlib.suppress(OSError):  # it still holds files
            parent.rmdir()


def _stale_artifacts(folder: Path, written: Sequence[Path]) -> list[str]:
    """They look like this run's, but nothing vouches for them. They are named, and left as they are."""
    files = [path for path in folder.iterdir() if path.is_file()]
    candidates = [folder, *(path for path in files if path.suffix != ".onnx" or path.stem.endswith("_fixed"))]
    found = set()
    for path in candidates:
        matches = [match for format in all_formats().values() if (match := format.detect(path))]
        found.update(matches if path == folder else matches[:1])
    return sorted(str(path) for path in found.difference(written))
