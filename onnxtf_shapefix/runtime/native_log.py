"""Capture what a native library writes to standard error. LiteRT gives its reasons only there."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

_STANDARD_ERROR = 2
_ERROR_LINE = re.compile(r"^(?:ERROR: |[EF]\d{4} [^\]]*\] )(.+)", re.MULTILINE)


@dataclass
class Log:
    text: str = ""  # filled when the block ends

    @property
    def first_error(self) -> str | None:
        found = _ERROR_LINE.search(self.text)
        return found[1] if found else None


@contextlib.contextmanager
def native_log() -> Iterator[Log]:
    """The text is passed on to standard error afterwards."""
    log, kept = Log(), os.dup(_STANDARD_ERROR)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), _STANDARD_ERROR)
        try:
            yield log
        finally:
            os.dup2(kept, _STANDARD_ERROR)
            os.close(kept)
            file.seek(0)
            log.text = file.read().decode(errors="replace")
            os.write(_STANDARD_ERROR, log.text.encode())
