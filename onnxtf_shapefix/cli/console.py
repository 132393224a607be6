"""What the command prints: progress on standard error, results on standard output."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..results import Stage

_LOG_PAUSE_SECONDS = 5  # a log gets a stage's steps this far apart
_TICK_SECONDS = 0.5


class Console:
    """A terminal gets one live line, and a log plain ones. Neither stays silent while a stage works."""

    def __init__(self, level: str = "info", as_json: bool = False) -> None:
        self.level, self.as_json = level, as_json
        self._lock = threading.RLock()
        self._activity, self._has_live_line = "", False
        self._began = self._printed = time.monotonic()

    def progress(self, message: str) -> None:
        """The name of a stage stays on the screen. A step within it passes."""
        if self.level in ("warn", "error"):
            return
        with self._lock:
            self._activity, self._began = _one_line(message), time.monotonic()
            if isinstance(message, Stage):
                self._log(self._activity)
            else:
                self._tick()

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        done = threading.Event()

        def tick_until_done() -> None:
            with contextlib.suppress(OSError):  # whoever read the log has gone
                while not done.wait(_TICK_SECONDS):
                    self._tick()

        threading.Thread(target=tick_until_done, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._finish()

    def show(self, result: Any, text: str, always: bool = False) -> None:
        from ..report.as_json import to_json

        self._finish()
        if self.as_json or always or self.level != "error":
            print(to_json(result) if self.as_json else text, flush=True)

    def fail(self, error: object) -> None:
        """Later lines are indented, so that a newline in a name cannot start what looks like a line of ours."""
        self._finish()
        self._log("error: " + "\n  ".join(map(_one_line, str(error).split("\n"))))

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


def _one_line(text: str) -> str:
    from ..report.text import printable

    return printable(text)
