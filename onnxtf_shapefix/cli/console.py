"""What the command prints: progress on standard error, results on standard output."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..report.terminal import printable

_LOG_PAUSE_SECONDS = 5  # a log gets a stage's steps this far apart
_TICK_SECONDS = 0.5
_PROGRESS = logging.getLogger("onnxtf_shapefix.progress")
_LEVELS = {"warn": logging.WARNING, "error": logging.ERROR}


class Console(logging.Handler):
    """Shows the progress logger's records. A terminal gets one live line, and a log plain ones."""

    def __init__(self, verbosity: str | None = None, as_json: bool = False) -> None:
        """`verbosity` is the level given to -v, if any."""
        super().__init__(_LEVELS.get(verbosity or "", logging.DEBUG))
        self.as_json = as_json
        self.is_verbose = verbosity in ("info", "debug")
        self._lock = threading.RLock()
        self._activity = ""
        self._has_live_line = False
        self._began = self._printed = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        """A stage, logged as INFO, stays on the screen. A step within it, logged as DEBUG, gives way to the next."""
        with self._lock:
            self._activity = printable(record.getMessage())
            self._began = time.monotonic()
            if record.levelno >= logging.INFO:
                self._log(self._activity)
            else:
                self._tick()

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Listen to the logger, and repeat the last step with its time while nothing else is logged."""
        done, level, propagates = threading.Event(), _PROGRESS.level, _PROGRESS.propagate

        def tick_until_done() -> None:
            with contextlib.suppress(OSError):  # whoever read the log has gone
                while not done.wait(_TICK_SECONDS):
                    self._tick()

        threading.Thread(target=tick_until_done, daemon=True).start()
        _PROGRESS.addHandler(self)
        _PROGRESS.setLevel(logging.DEBUG)
        _PROGRESS.propagate = False  # a library may have given the root logger a handler
        try:
            yield
        finally:
            _PROGRESS.removeHandler(self)
            _PROGRESS.setLevel(level)
            _PROGRESS.propagate = propagates
            done.set()
            self._finish()

    def show(self, result: Any, text: str, always: bool = False) -> None:
        from ..report.as_json import to_json

        self._finish()
        if self.as_json or always or self.level < logging.ERROR:
            print(to_json(result) if self.as_json else text, flush=True)

    def fail(self, error: object) -> None:
        """Later lines are indented, so that a newline in a name cannot start what looks like a line of ours."""
        self._finish()
        self._log("error: " + "\n  ".join(map(printable, str(error).split("\n"))))

    def _tick(self) -> None:
        with self._lock:
            if not self._activity:
                return
            waited = time.monotonic() - self._began
            line = f"  {self._activity} ({waited:.0f} s)" if waited >= 1 else f"  {self._activity}"
            if sys.stderr.isatty():
                self._erase()
                print(line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
                self._has_live_line = True
            elif time.monotonic() - self._printed >= _LOG_PAUSE_SECONDS:
                self._log(line)

    def _log(self, line: str) -> None:
        self._erase()
        print(line, file=sys.stderr, flush=True)
        self._printed = time.monotonic()

    def _erase(self) -> None:
        if self._has_live_line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._has_live_line = False

    def _finish(self) -> None:
        with self._lock:
            self._activity = ""
            self._erase()
