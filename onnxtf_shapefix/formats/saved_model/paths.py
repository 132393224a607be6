"""TensorFlow takes a checkpoint's path for a glob pattern, so it finds nothing in a folder such as `model [1]`."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path


def has_wildcards(path: Path | str) -> bool:
    return glob.escape(str(path)) != str(path)


@contextlib.contextmanager
def without_wildcards(folder: Path) -> Iterator[str]:
    """Yield a path to the folder that TensorFlow can read. It cannot be escaped, so this may change the directory."""
    if has_wildcards(folder):
        with contextlib.chdir(folder):
            yield "."
    else:
        yield str(folder)
