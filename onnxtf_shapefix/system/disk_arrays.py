"""Pickles whose large arrays lie in a file, so that neither the sender nor the receiver holds a copy in memory."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from pathlib import Path
from typing import IO, Any

from ..ir.weights import map_file, release_pages_after

_SPILL_BYTES = 1 << 18
_ALIGNMENT = 64


def dumps(value: Any, folder: Path | None = None) -> bytes:
    places, file = list[tuple[int, int]](), list[IO[bytes]]()

    def spill(contents: memoryview) -> None:
        if not file:
            file.append(stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, delete=False)))
        file[0].write(bytes(-file[0].tell() % _ALIGNMENT))
        places.append((start := file[0].tell(), start + contents.nbytes))
        file[0].write(contents)
        release_pages_after(contents)  # the arrays may be mapped themselves

    def keeps_inline(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < _SPILL_BYTES):
            spill(buffer.raw())
        return is_small

    with contextlib.ExitStack() as stack:
        rest = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=keeps_inline)
        if len(rest) >= _SPILL_BYTES:  # or the sender would wait at a full socket while the receiver starts
            spill(memoryview(rest))
            rest = b""
    return pickle.dumps((file[0].name if file else None, places, rest))


def loads(message: bytes) -> Any:
    """Large arrays are mapped and read-only. Their file is gone once they are."""
    name, places, rest = pickle.loads(message)
    if name is None:
        return pickle.loads(rest)
    contents = memoryview(map_file(Path(name)))
    os.unlink(name)
    parts = [contents[start:end] for start, end in places]
    return pickle.loads(rest or parts.pop(), buffers=parts)


def on_disk(value: Any, folder: Path) -> Any:
    return loads(dumps(value, folder))
