"""Containers, and systems that are not POSIX."""

import subprocess
import sys

import pytest
from support import GPT2

from onnxtf_shapefix.system import resources

pytestmark = pytest.mark.quick

LIMITS = {
    "0::/pod/job\n": {
        "pod/cpu.max": "50000 100000",
        "pod/job/cpu.max": "max 100000",
        "pod/memory.max": "max",
        "pod/job/memory.max": "5000000",
        "pod/job/memory.stat": "anon 1000000\nfile 3000000\n",
    },
    "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n": {
        "cpu/cpu.cfs_quota_us": "100000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "5000000",
        "memory/memory.stat": "rss 7\ntotal_rss 1000000\n",
    },
}
AS_ON_WINDOWS = """import os, signal, sys, numpy, onnx, onnx_graphsurgeon, psutil, pathlib, types
del signal.SIGHUP, signal.SIGPIPE, signal.SIGKILL
sys.modules["fcntl"] = None
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.system import platform
platform.os = types.SimpleNamespace(name="nt")
sys.exit(main())"""


@pytest.mark.parametrize("membership", LIMITS, ids=["version 2", "version 1"])
def test_a_containers_limits_count(tmp_path, monkeypatch, membership):
    for name, text in {"cgroup": membership, **LIMITS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    assert (resources.usable_cpus(), resources.usable_memory()) == (1, 4_000_000)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [(["--help"], 0, "usage:"), (["inspect", "-i", GPT2], 0, "Dynamic dims"), (["-i", GPT2], 3, "run this inside WSL")],
)
def test_without_posix_it_helps_inspects_or_says_why_not(tmp_path, arguments, code, said):
    done = subprocess.run(
        [sys.executable, "-c", AS_ON_WINDOWS, *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done.stderr
