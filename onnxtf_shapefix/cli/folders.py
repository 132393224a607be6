"""Find the models in a folder that holds several."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from ..results import REPORT_NAME


def find_models(folder: Path, output: Path) -> tuple[dict[Path, str], list[Path]]:
    """The models to convert, each with the name of its output folder, and those that are only to be named.

    The folder's own are converted, and those in `onnx/`, where Hugging Face keeps them. Any other sub-folder may be
    a whole project or a virtual environment.
    """
    found: dict[Path, str] = {}
    left_out = []
    for path in _onnx_files(folder, output):
        if path.parent in (folder, folder / "onnx"):
            # Some file systems ignore case.
            taken = {name.casefold() for name in found.values()}
            names = itertools.chain([path.stem], (f"{path.stem}_{number}" for number in itertools.count(2)))
            found[path] = next(name for name in names if name.casefold() not in taken)
        else:
            left_out.append(path)
    return found, left_out


def _onnx_files(folder: Path, output: Path) -> list[Path]:
    """Every .onnx file under the folder, but for those in hidden folders and in this tool's output."""

    def is_searched(path: Path) -> bool:
        return not (path.name.startswith(".") or path.resolve() == output.resolve() or any(path.glob(REPORT_NAME)))

    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if is_searched(Path(parent, name)))
        files += [Path(parent, name) for name in sorted(names) if name.lower().endswith(".onnx")]
    if (linked := folder / "onnx").is_symlink():  # the walk follows no links
        files += sorted(path for path in linked.glob("*") if path.suffix.lower() == ".onnx")
    return files
