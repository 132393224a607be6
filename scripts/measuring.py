"""Time and peak memory of a command, with all of its processes counted together."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

OURS = [sys.executable, "-m", "onnxtf_shapefix"]


@dataclass
class Measurement:
    seconds: float
    gigabytes: float  # the sum of resident sizes, mapped files included
    exit_code: int


def measure(*command: object, cwd: Path | None = None, log: Path = Path(os.devnull)) -> Measurement:
    log.parent.mkdir(parents=True, exist_ok=True)
    start, peak = time.perf_counter(), 0
    with log.open("wb") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, cwd=cwd)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.returncode = process.wait(0.05)
            break
    return Measurement(time.perf_counter() - start, peak / 1e9, process.returncode)
