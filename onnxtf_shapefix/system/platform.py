"""What this package needs of the operating system."""

from __future__ import annotations

import os
import signal

from ..errors import ConversionError

# Those that ask a process to end. Windows has no SIGHUP.
ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def require_posix() -> None:
    """Workers need process groups and inherited sockets, and atomic output locks a folder."""
    if os.name != "posix":
        raise ConversionError("converting and validating need Linux or macOS. On Windows, run this inside WSL.")
