"""Whatever happens to a run, earlier output stays whole and no process is left."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import ALBERT, COMMAND, GPT2, command, write

from onnxtf_shapefix import convert, validate

pytestmark = pytest.mark.older


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".shapefix-" not in str(path))
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def earlier(tmp_path):
    convert(GPT2, tmp_path / "out", to="onnx", validate=False)
    (tmp_path / "out/variables").mkdir()
    for name in ("saved_model.pb", "variables/variables.index", "variables/mine.txt", "notes.txt"):
        (tmp_path / "out" / name).write_text("earlier")
    return tmp_path / "out"


def start(folder, model=GPT2):
    process = psutil.Popen(
        [*COMMAND, "-i", model, "-o", folder, "--to", "saved_model"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    )
    while len(process.children()) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal(earlier, number):
    before, process = contents(earlier), start(earlier)
    children = process.children(recursive=True)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1] and process.returncode != 0
    assert not [child for child in psutil.wait_procs(children, 5)[1] if child.status() != psutil.STATUS_ZOMBIE]
    assert contents(earlier) == before
    if number == signal.SIGKILL:  # the next run clears what this one could not
        convert(GPT2, earlier, to="onnx", validate=False)
    assert not list(earlier.glob(".shapefix-*"))


def test_a_crashed_worker(earlier):
    before, process = contents(earlier), start(earlier)
    next(child for child in process.children() if "formats.saved_model.writer:write" in child.cmdline()).send_signal(
        signal.SIGSEGV
    )
    assert "SIGSEGV" in process.communicate()[1] and process.returncode == 3
    assert contents(earlier) == before


def test_a_full_disk(earlier):
    before = contents(earlier)
    done = command(
        "-i",
        GPT2,
        "-o",
        earlier,
        "--to",
        "onnx",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert done.returncode == 3 and "the disk is full" in done.stderr
    assert contents(earlier) == before


def test_a_kill_while_publishing_is_undone_by_the_next_run(earlier):
    before = contents(earlier)
    code = """import os, pathlib, sys
from onnxtf_shapefix.system.atomic_output import staging_in
folder, rename, calls = pathlib.Path(sys.argv[1]), os.rename, []
os.rename = lambda *paths: os._exit(9) if len(calls) == 3 else (calls.append(1), rename(*paths))
with staging_in(folder) as staging:
    for name in "ab":
        (staging.files / name).write_text("new")
    staging.publish([(staging.files / "a", folder / "variables/variables.index"),
                  (staging.files / "b", folder / "saved_model.pb")])"""
    assert subprocess.run([sys.executable, "-c", code, earlier]).returncode == 9
    assert not (earlier / "saved_model.pb").exists()  # never the old graph with the new weights
    convert(GPT2, earlier, to="onnx", validate=False)
    assert {k: v for k, v in contents(earlier).items() if k.suffix != ".json"} == {
        k: v for k, v in before.items() if k.suffix != ".json"
    }


@pytest.mark.heavy
def test_two_runs_into_one_folder_do_not_mix(earlier):
    for process in [start(earlier, model) for model in (GPT2, ALBERT)]:
        assert process.communicate() and process.returncode == 0
    last = json.loads((earlier / "shapefix_report.json").read_text())["inspection"]["model"]
    assert validate(last, earlier, lengths=[2, 5]).passed
    assert (earlier / "variables/mine.txt").read_text() == (earlier / "notes.txt").read_text() == "earlier"


def test_no_network_and_no_trace_in_the_caller(tmp_path):
    """An image input is what makes onnx2tf 1.29 download samples. The hook reaches the workers too."""
    path = write(
        tmp_path, "g (float[n, 3, 8, 8] x) => (float[n, 2, 8, 8] y) { c = Conv(x, w) y = Relu(c) }", w=(2, 3, 1, 1)
    )
    (tmp_path / "sitecustomize.py").write_text(
        f"""import os, sys
def hook(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        open({str(tmp_path / "network")!r}, "w").close()
        os._exit(1)
sys.addaudithook(hook)"""
    )
    code = """import os, random, sys, numpy as np, onnxtf_shapefix
state = lambda: (random.getstate(), np.random.get_state()[1].tolist(), dict(os.environ), os.getcwd())
before = state()
assert onnxtf_shapefix.convert(sys.argv[1], sys.argv[2]).passed
assert state() == before and not {"onnx2tf", "tensorflow"} & set(sys.modules)"""
    subprocess.run(
        [sys.executable, "-c", code, path, tmp_path / "out"], check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert not (tmp_path / "network").exists()
