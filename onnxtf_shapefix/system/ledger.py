"""The list of files that we wrote to an output folder. Only those may be replaced or deleted by a later run."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

LEDGER_NAME = ".shapefix_files.json"
_BLOCKS, _BLOCK_BYTES = 256, 1 << 16


def checksum(path: Path) -> str:
    """The file's size and SHA-256. Past 16 MB, evenly spread blocks are hashed, as reading gigabytes takes seconds."""
    size, digest = path.stat().st_size, hashlib.sha256()
    stride = max(_BLOCK_BYTES, size // _BLOCKS)
    with path.open("rb") as file:
        for offset in (*range(0, size, stride), max(0, size - _BLOCK_BYTES)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return f"{size}:{digest.hexdigest()}"


def read_ledger(folder: Path) -> dict[Path, str]:
    """The files in the folder that we wrote and nobody has changed since, with their checksums."""
    try:
        listed = dict(json.loads((folder / LEDGER_NAME).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # without proof, every file is the user's
    paths = {folder / name: recorded for name, recorded in listed.items() if _stays_inside(Path(name))}
    return {path: recorded for path, recorded in paths.items() if is_plain_file(path) and checksum(path) == recorded}


def ledger_text(folder: Path, files: dict[Path, str]) -> str:
    listed = {path.relative_to(folder).as_posix(): recorded for path, recorded in sorted(files.items())}
    return json.dumps({"version": 1, "files": listed}, indent=1)


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _stays_inside(relative: Path) -> bool:
    return not relative.is_absolute() and ".." not in relative.parts
