"""What a run tells its user: the summary, the code to paste, the page, and progress."""

import json
import logging
import os
import pty
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import ALBERT, COMMAND, GPT2_CACHE, command, session, write

from onnxtf_shapefix import ValidationError, convert
from onnxtf_shapefix.cli import console
from onnxtf_shapefix.cli.folders import find_models
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.report.as_html import to_html
from onnxtf_shapefix.report.summary import latency_of, slowness_warning
from onnxtf_shapefix.report.text import format_outcomes, format_report
from onnxtf_shapefix.results import ArtifactCheck, ProbeCheck

RELU = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"
AWKWARD = """g (float[n, 3, h, 5] "an \\"image\\"", int64[n] "class") => (float[n, 2, h, 5] y, int64[n] z) {
    y = Conv("an \\"image\\"", w) z = Neg("class") }"""
LOAD_FROM_DISK = """const tf = {...require("@tensorflow/tfjs")}, fs = require("fs"), load = tf.loadGraphModel;
tf.loadGraphModel = (file) => load({ load: () => tf.io.getModelArtifactsForJSON(JSON.parse(fs.readFileSync(file)),
    async ([group]) => [group.weights, group.paths.map((name) => new Uint8Array(fs.readFileSync(
        file.replace("model.json", name))).buffer)]) });"""


@pytest.mark.node
def test_the_code_to_paste_runs(tmp_path):
    path = write(tmp_path, AWKWARD, w=(2, 3, 1, 1))
    report = convert(
        path,
        tmp_path / "it's out",
        to="saved_model,tflite,tfjs,onnx,tflite_static",
        channels_last=True,
        static_lengths=[2, 4],
    )
    code = {artifact.format: artifact.usage for artifact in report.artifacts}
    script = f"{LOAD_FROM_DISK} (async () => {{ {code.pop('tfjs')} console.log(outputs.length) }})()"
    assert subprocess.check_output(["node", "-e", script], text=True).split()[-1] == "2"
    script = "".join(f"{snippet}print(sorted(outputs))\n" for snippet in code.values())
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['y', 'z']\n" * 4
    page, text = to_html(report), format_report(report)
    for artifact in report.artifacts:
        assert artifact.size > 0 and str(latency_of(artifact)) in page and str(latency_of(artifact)) in text
    assert "get_signature_runner" in page and ">tolerance</text>" in page


@pytest.mark.parametrize(("seconds", "reference", "warned"), [(0.5, 0.1, True), (0.2, 0.1, False), (1e-3, 1e-5, False)])
def test_a_much_slower_artifact_gets_a_warning(seconds, reference, warned):
    times = [(9.0, reference), (seconds, reference), (seconds, reference)]
    probes = [ProbeCheck({}, "", {}, "original", "match", seconds=a, reference_seconds=b) for a, b in times]
    warning = slowness_warning(ArtifactCheck("tflite", "tflite", "passed", probes=probes))
    assert warning == (
        "tflite took about 5 times as long as onnxruntime. Time it before you ship it." if warned else None
    )
    in_wasm = ArtifactCheck("litertjs", "litertjs", "passed", probes=probes)
    assert slowness_warning(in_wasm) is None and "onnxruntime" not in str(latency_of(in_wasm))


def test_latency_leaves_out_the_calls_at_which_buffers_grow():
    probes = [
        ProbeCheck({}, "", {"ids": [1, length]}, "original", "match", seconds=seconds, reference_seconds=0.07)
        for length, seconds in [(1, 0.8), (2, 0.4), (64, 0.4), (5, 0.03)]
    ]
    assert latency_of(ArtifactCheck("tflite", "", "passed", probes=probes)).seconds == 0.03
    assert latency_of(ArtifactCheck("tflite", "", "passed", probes=probes[:3])).seconds == 0.4


def test_a_folder_of_models_gets_one_page(tmp_path):
    (folder := tmp_path / "export").mkdir()
    write(folder, RELU)
    (folder / "<broken>.onnx").write_bytes(b"")
    assert (
        command("-i", folder, "-o", tmp_path / "out", "--to", "onnx", "--html", tmp_path / "all.html").returncode == 2
    )
    page = (tmp_path / "all.html").read_text()
    assert page.count("<article") == 2 and "&lt;broken&gt;.onnx is empty" in page and "<broken>" not in page


def test_no_model_in_a_folder_is_passed_over_in_silence(tmp_path):
    for name in ("a.onnx", "B.ONNX", "onnx/a.onnx", "more/c.onnx", ".cache/d.onnx", "out/a/a_fixed.onnx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found, left_out = find_models(tmp_path, tmp_path / "out")
    assert found == {tmp_path / "B.ONNX": "B", tmp_path / "a.onnx": "a", tmp_path / "onnx/a.onnx": "a_2"}
    assert left_out == [tmp_path / "more/c.onnx"]
    assert f"  {left_out[0]}" in format_outcomes([], tmp_path, left_out).splitlines()


def test_the_default_output_is_short_and_v_adds_every_check(tmp_path, capsys):
    arguments = ["-i", str(write(tmp_path, RELU)), "-o", str(tmp_path / "out"), "--to", "onnx"]
    assert main(arguments) == 0
    short = capsys.readouterr().out
    assert re.search(r"^PASSED +\S+model_fixed.onnx +1 kB", short, re.M) and "InferenceSession(" in short
    assert "It matched onnxruntime on" in short and "atol" not in short
    assert main([*arguments, "-v"]) == 0
    assert re.search(r"(?s)atol.*against the original +float model.*compared 1 output\n", capsys.readouterr().out)


def test_the_code_to_paste_for_a_decoder_generates(tmp_path):
    [artifact] = convert(GPT2_CACHE, tmp_path, to="onnx", validate=False).artifacts
    exec(artifact.usage, pasted := {})
    ids = [1, 2, 3]
    for _ in range(8):
        feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        empty = {f"past_key_values.{n}.{part}": np.zeros((1, 4, 0, 8), "f4") for n in "01" for part in ("key", "value")}
        outputs = session(GPT2_CACHE)(feed | empty | {"position_ids": np.arange(len(ids))[None]})
        ids.append(int(outputs["logits"][0, -1].argmax()))
    assert pasted["ids"] == ids[3:]


def test_stale_artifacts_are_named_and_old_failures_cleared(tmp_path):
    path, out = write(tmp_path, RELU), tmp_path / "out"
    convert(ALBERT, out, to="onnx", validate=False)
    for name in ("saved_model.pb", "fingerprint.pb", "old_float32.tflite", "notes.txt", "mine.onnx"):
        (out / name).write_text("earlier")
    with pytest.raises(ValidationError):
        convert(path, out, to="onnx", lengths=[3])
    assert (out / "shapefix_failed/model_fixed.onnx").exists()
    report = convert(path, out, to="onnx")
    assert report.stale == [str(out), str(out / "albert-tiny_fixed.onnx"), str(out / "old_float32.tflite")]
    assert "old_float32.tflite is from an earlier run" in " ".join(format_report(report).split())
    assert (out / "old_float32.tflite").exists() and not (out / "shapefix_failed").exists()


def test_a_reproducer_is_not_cleared_by_its_own_conversion(tmp_path):
    (tmp_path / "shapefix_failed").mkdir()
    path = write(tmp_path / "shapefix_failed", RELU)
    convert(path, tmp_path, to="onnx", validate=False)
    assert path.exists()


def test_a_newline_in_a_name_cannot_forge_a_line(tmp_path):
    path = shutil.copy(write(tmp_path, RELU.replace(" y", ' "y\nPASSED"')), tmp_path / "m\nPASSED.onnx")
    for arguments in (["inspect"], ["fix", "-o", tmp_path / "f\nPASSED.onnx", "--lengths", "3"]):
        done = command(*arguments, "-i", path)
        output = done.stdout + done.stderr
        assert "y\\nPASSED" in output and not [line for line in output.splitlines() if line.startswith("PASSED")]


def test_a_quiet_stage_still_shows_progress_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr(console, "_LOG_PAUSE_SECONDS", 0)
    monkeypatch.setattr(console, "_TICK_SECONDS", 0.01)
    shown, log = console.Console(), ""
    with shown.showing_progress():
        logging.getLogger("onnxtf_shapefix.progress").info("Writing tflite")
        while log.count("\n") < 3:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert log.startswith("Writing tflite\n  Writing tflite") and "\r" not in log


def test_a_terminal_gets_a_live_line(tmp_path):
    ours, theirs = pty.openpty()
    arguments = ["fix", "-i", write(tmp_path, RELU), "-o", tmp_path / "fixed.onnx", "--json"]
    printed = subprocess.check_output([*COMMAND, *arguments], stderr=theirs)
    screen = os.read(ours, 1 << 16).decode()
    assert "probe 2 of" in screen and screen.endswith("\r\x1b[K") and json.loads(printed)["verdict"] == "passed"
