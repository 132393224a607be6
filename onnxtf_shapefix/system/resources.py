"""How much of the machine this process may use. In a container that is less than the machine has."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups("")]
    quotas += [_numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([allowed, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def usable_memory() -> int:
    """Bytes that are free now. Cached files count as free, since the kernel gives them up."""
    versions = [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")]
    room = [
        limit - _statistic(group, held)
        for controller, limit_file, held in versions
        for group in _groups(controller)
        for limit in _numbers(group / limit_file)
    ]
    return max(min([psutil.virtual_memory().available, *room]), 0)


def return_freed_memory() -> None:
    """glibc keeps what was freed in blocks of under 32 MB, which the workers may need."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those around it. Version 2 names no controller."""
    for line in _words(_MEMBERSHIP):
        controllers, _, place = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            yield from (_GROUPS / controller / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """No limit is written as "max" or -1."""
    return [int(word) for word in _words(path) if word.isdigit()]


def _statistic(group: Path, name: str) -> int:
    words = _words(group / "memory.stat")
    return int(words[words.index(name) + 1]) if name in words else 0
