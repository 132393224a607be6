"""One folder for each format: its record, its writers and its runners. A new folder is found by itself."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from ..errors import BadInputError
from ..options import Options
from .record import Format, Writer


@cache
def all_formats() -> dict[str, Format]:
    folders = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    found = [importlib.import_module(f".{folder}", __name__).FORMAT for folder in folders]
    return {format.name: format for format in sorted(found, key=lambda format: format.position)}


def format_named(name: str) -> Format:
    return all_formats()[name]


def selectable_names() -> list[str]:
    """What --to takes."""
    return [name for name, format in all_formats().items() if any(not writer.option for writer in format.writers)]


def requested_writers(options: Options) -> list[tuple[Format, Writer]]:
    """Those of --to, then those that switches ask for; last, those that need no TensorFlow."""
    if not options.to or set(options.to) - set(selectable_names()):
        raise BadInputError(f"--to takes a list from {', '.join(selectable_names())}.")
    pairs = [(format, writer) for format in all_formats().values() for writer in format.requested_writers(options)]
    return sorted(
        pairs, key=lambda pair: (pair[0].capabilities is None, bool(pair[1].option), pair[0].name in selectable_names())
    )


def detect_format(path: Path) -> tuple[Format, Path]:
    for format in all_formats().values():
        if found := format.detect(path):
            return format, found
    kinds = ", ".join(format.description for format in all_formats().values())
    problem = f"is none of these: {kinds}" if path.exists() else "does not exist"
    raise BadInputError(f"{path} {problem}. Check the path given to -m.")
