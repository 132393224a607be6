"""Tensors whose bytes stay in a file."""

from __future__ import annotations

import mmap
import weakref
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

_live_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class StoredConstant(gs.Constant):
    """A constant that knows where its bytes are, so another process can map them too."""

    def __init__(self, name: str, values: np.ndarray, file: Path, offset: int) -> None:
        super().__init__(name, values)
        self.file, self.offset = file, offset


def release_pages() -> None:
    """Drop mapped weights from this process's resident memory; they are reread on demand."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_live_maps):
            mapping.madvise(mmap.MADV_DONTNEED)


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _live_maps.add(mapping)
    return mapping
