"""Run functions of this package in a child process.

TensorFlow, onnx2tf and every artifact stay out of the caller's process: their noise, their global
state, a native crash or a hang cannot reach it. The child dies with its parent.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import connection as connections
from pathlib import Path
from typing import Any

from ..errors import ShapefixError, WorkerDiedError, WorkerError, brief
from ..system import disk_arrays
from ..system.deferred import Deferred
from ..system.platform import require_posix
from ..system.resources import return_freed_memory, usable_cpus

_PR_SET_PDEATHSIG = 1
# Runtimes allocate afresh at each new size, and much of that call's time would go to page faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# On a GPU, TensorFlow would multiply in TensorFloat-32, and take all of its memory.
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore", "GLOG_minloglevel": "3"}


class Worker:
    """Starts on first use, and again after a crash. Large arrays go to and fro as files mapped from `scratch`."""

    def __init__(self, scratch: Path, verbose: bool = False) -> None:
        self.scratch, self.verbose = scratch, verbose
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self, *preload: Deferred) -> None:
        if self._process is not None:
            return
        require_posix()
        ours, theirs = socket.socketpair()
        # TensorFlow counts the machine's cores, not the container's.
        environment = {"TF_NUM_INTRAOP_THREADS": str(usable_cpus()), **_HUGE_PAGES, **os.environ, **_CPU_ONLY}
        environment |= {} if self.verbose else _QUIET
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, [*sys.path, str(Path(__file__).parents[2])])),
            "TMPDIR": str(self.scratch),
        }
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
        command += [function.reference for function in preload]
        output = 2 if self.verbose else subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment,
                pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip
        self._connection = connections.Connection(ours.detach())

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        """`function` belongs to a module of this package, or is a Deferred where that must not be imported here."""
        self.start()
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self._connection.send_bytes(disk_arrays.dumps((function, args), self.scratch))

    def result(self, timeout: float | None = None) -> Any:
        assert self._process is not None
        try:
            if not self._connection.poll(timeout):
                self.stop()
                raise WorkerDiedError(f"it did not answer within {timeout:.0f} s (see --timeout)")
            succeeded, value = disk_arrays.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self.stop()
            cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            raise WorkerDiedError(f"its process died with {cause}{' (out of memory?)' * (code == -9)}") from None
        if succeeded:
            return value
        raise value

    def call(self, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        self.submit(function, *args)
        return self.result(timeout)

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._process = None


def _answer(request: bytes) -> bytes:
    try:
        function, args = disk_arrays.loads(request)
        return disk_arrays.dumps((True, function(*args)))
    except (ShapefixError, OSError, MemoryError) as error:
        traceback.print_exc()
        return disk_arrays.dumps((False, error))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return disk_arrays.dumps((False, WorkerError(brief(getattr(error, "message", None) or error, 2000))))


def _serve(descriptor: int, parent: int, preload: list[str]) -> None:
    if sys.platform == "linux":  # elsewhere it exits when it next finds the connection closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    for reference in preload:
        with contextlib.suppress(Exception):  # the call that needs it reports the failure
            Deferred(reference).load()
    connection = connections.Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(_answer(connection.recv_bytes()))
            return_freed_memory()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
