"""Real TF.js, under Node and in headless Chromium."""

import json
import os

import pytest
from example_page import model_with_tokenizer, visit
from greedy import greedy, open_onnx
from support import GPT2_CACHE, ROOT, command, heavy, write

from onnxtf_shapefix import convert, validate
from onnxtf_shapefix.system.javascript import PACKAGES

pytestmark = pytest.mark.node


def weights(folder):
    return json.loads((folder / "tfjs/model.json").read_text())["weightsManifest"][0]["weights"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    convert(model_with_tokenizer(folder / "source"), folder, to="tfjs", last_token_logits=True)
    return folder


@pytest.mark.browser
@pytest.mark.parametrize("backend", ["wasm", *heavy("webgl")])
def test_the_example_page_gives_onnxruntimes_tokens(site, backend):
    seen = visit(site, backend, 6, "Hi there")
    [turn] = seen["turns"]
    assert turn["tokens"] == greedy(*open_onnx(GPT2_CACHE), b"Hi there", 6)
    assert seen["loaded"] == 1 and "tokens/s" in turn["status"] and turn["text"].startswith("Hi there")
    assert turn["tensors"] == seen["tensorsAtFirst"] + 4 and seen["tensorsAtLast"] == seen["tensorsAtFirst"]


@pytest.mark.browser
def test_the_example_page_stops_at_the_bound_without_leaking(site):
    seen = visit(site, "wasm", 9, "x" * 62)
    [turn] = seen["turns"]
    assert len(turn["tokens"]) == 3 and "longer than this model allows" in turn["status"]
    assert turn["tensors"] == seen["tensorsAtFirst"] + 4 and seen["tensorsAtLast"] == seen["tensorsAtFirst"]


@pytest.mark.browser
@pytest.mark.parametrize("backend", ["wasm", *heavy("webgl", "webgpu")])
def test_left_padding_and_the_bound_in_a_browser(site, backend):
    sizes = {"batch_size": [2, 1, 3, 1], "sequence_length": [1, 2, 9, 60], "past_length": [3, 0, 0, 5]}
    [check] = validate(GPT2_CACHE, site, browser=backend, dims=sizes, last_token_logits=True).artifacts
    assert check.verdict == "passed", check.reason
    assert [(probe.status, "left-padded" in probe.label) for probe in check.probes[2:]] == [
        ("match", True),
        ("raised", False),
    ]


def test_tied_weights_are_stored_once(site):
    assert [entry["shape"] for entry in weights(site) if 256 in entry["shape"]] == [[32, 256]]


@pytest.mark.parametrize("storage", ["float16", "uint8"])
def test_smaller_weights_are_judged_against_the_rounded_original(tmp_path, storage):
    [check] = convert(GPT2_CACHE, tmp_path, to="tfjs", tfjs_weights=storage).artifacts
    assert {entry["quantization"]["dtype"] for entry in weights(tmp_path) if entry["shape"] == [32, 256]} == {storage}
    assert max(output.error for probe in check.probes for output in probe.outputs) < 1e-4 < check.quality.max_error


def test_missing_packages_are_named_before_any_work(tmp_path):
    done = command(
        "-i",
        "absent.onnx",
        "--to",
        "tfjs",
        cwd=tmp_path,
        env=os.environ | {"NODE_PATH": "", "XDG_DATA_HOME": str(tmp_path)},
    )
    assert done.returncode == 2 and "npm install --prefix" in done.stderr


def test_the_pinned_versions_agree():
    assert PACKAGES.items() <= json.loads((ROOT / "package.json").read_text())["devDependencies"].items()


@pytest.mark.browser
@pytest.mark.heavy
def test_more_shards_than_the_browser_has_connections(tmp_path):
    path = write(tmp_path, "g (int64[n] ids) => (float[n, 64] y) { y = Gather(table, ids) }", table=(200_000, 64))
    assert convert(path, tmp_path, to="tfjs", browser="wasm").passed
    assert len(list(tmp_path.glob("tfjs/*.bin"))) == 13
