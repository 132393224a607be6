"""Get finished files into the output folder without ever leaving it half changed."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import BadInputError, ShapefixError, WorkerError
from .platform import ENDING_SIGNALS, require_posix

_NO_ROOM_BYTES = 1 << 16
_PREFIX = ".shapefix-"
_JOURNAL = "journal.json"
_MARKER = "staging_folder_of_onnxtf_shapefix"  # holds the folder's own name, so that a renamed copy is left alone


class Staging:
    """A private folder inside the output folder, so that publishing a file is a rename."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.root = folder, root
        self.files, self.scratch = root / "files", root / "scratch"
        self.files.mkdir()
        self.scratch.mkdir()
        self._is_exclusive = False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other runs from publishing to the output folder, and undo what a killed one left half done."""
        if self._is_exclusive:
            yield
            return
        with _locked(self.folder):
            _sweep(self.folder)
            self._is_exclusive = True
            try:
                yield
            finally:
                self._is_exclusive = False

    def publish(self, moves: Sequence[tuple[Path, Path]], obsolete: Sequence[Path] = ()) -> None:
        """Move each (staged, final) pair, all or none. A file that names others must come after them.

        The old files leave first, last one first, so no reader ever finds old and new mixed.
        """
        finals = [*obsolete, *(final for _, final in moves)]
        with self.exclusive(), _uninterrupted():
            plan = [(str(final.absolute()), os.path.lexists(final)) for final in dict.fromkeys(finals)]
            (self.root / _JOURNAL).write_text(json.dumps(plan))
            try:
                for index, (final, existed) in reversed(list(enumerate(plan))):
                    if existed:
                        os.rename(final, self.root / f"old_{index}")
                for staged, target in moves:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.rename(staged, target)
            except OSError:
                _roll_back(self.root)
                raise
            finally:
                (self.root / _JOURNAL).unlink()


def _roll_back(root: Path) -> None:
    plan = list(enumerate(json.loads((root / _JOURNAL).read_text())))
    for index, (final, existed) in plan:
        old, path = root / f"old_{index}", Path(final)
        if not path.is_relative_to(root.parent.absolute()):
            continue  # the folder was moved or copied since
        if os.path.lexists(old) or not existed:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if os.path.lexists(old):
            os.rename(old, path)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """The folder itself is locked: a lock file would be left behind among the user's files."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and a polite kill wait until the block is done."""
    numbers = (signal.SIGINT, *ENDING_SIGNALS) if threading.current_thread() is threading.main_thread() else ()
    received: list[int] = []
    before = [signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
        for caught in received[:1]:
            signal.raise_signal(caught)


def _sweep(folder: Path) -> None:
    """Remove what killed runs left; a live run holds a lock on its folder. One killed while publishing is undone."""
    for root in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(root, wait=False):
            if root.is_symlink() or (root / _MARKER).read_bytes() != os.fsencode(root.name):
                continue
            with contextlib.suppress(FileNotFoundError, ValueError):
                _roll_back(root)
            shutil.rmtree(root)


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Staging]:
    require_posix()
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, created)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                _sweep(folder)
                root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder)).absolute()
                stack.enter_context(_locked(root))
                stack.callback(shutil.rmtree, root, ignore_errors=True)
                (root / _MARKER).write_bytes(os.fsencode(root.name))
        except (FileExistsError, NotADirectoryError):
            raise BadInputError(
                f"the output folder {folder} is a file, or lies under one. Choose another with -o."
            ) from None
        except PermissionError:
            raise BadInputError(f"the output folder {folder} cannot be written to. Choose another with -o.") from None
        try:
            yield Staging(folder, root)
        except (ShapefixError, WorkerError, OSError) as error:
            # numpy, the runtimes and a mapped file each report a full disk in a way of their own, or by crashing.
            if shutil.disk_usage(root).free < _NO_ROOM_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise


def write_file(path: Path, write: Callable[[Path], object]) -> None:
    """Write one file whole, or not at all."""
    with staging_in(path.parent) as staging:
        write(staging.files / path.name)
        staging.publish([(staging.files / path.name, path)])


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
