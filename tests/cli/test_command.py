"""The main job and onnx2tf's flags, through the command, with the artifacts opened as users open them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import GPT2, GPT2_CACHE, assert_same, command, normal, session, tokens, write

from onnxtf_shapefix import BadInputError, convert
from onnxtf_shapefix.cli.arguments import options_from
from onnxtf_shapefix.cli.onnx2tf_flags import FLAGS
from onnxtf_shapefix.cli.parser import parse

IMAGE = """g (float[n, 3, h, w] image) => (float[n, 8, ?, ?] features, float[n, 8] pooled) {
    a = Conv<pads=[1, 1, 1, 1]>(image, first) b = BatchNormalization(a, gain, bias, bias, gain) c = Relu(b)
    d = Conv<pads=[1, 1, 1, 1]>(c, second) e = Add(c, d) features = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(e)
    g = GlobalAveragePool(features) pooled = Flatten(g) }"""


def run(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def report(folder):
    return json.loads((folder / "shapefix_report.json").read_text())


def operators(path):
    return [op["op_name"] for op in Interpreter(str(path))._get_ops_details()]


def input_shapes(path):
    details = Interpreter(str(path)).get_signature_runner().get_input_details()
    return {name: detail["shape_signature"].tolist() for name, detail in details.items()}


@pytest.fixture
def image(tmp_path):
    return write(tmp_path, IMAGE, first=(8, 3, 3, 3), second=(8, 8, 3, 3), gain=np.float32(np.arange(1, 9)), bias=(8,))


def test_the_founding_command(tmp_path):
    before = GPT2.read_bytes()
    done = command(
        "-i", GPT2, "-b", "1", "-osd", "-coion", "-nuo", "-coto", "-tb", "tf_converter", "-fdosm", cwd=tmp_path
    )
    out = tmp_path / "saved_model"
    assert done.returncode == 0 and GPT2.read_bytes() == before
    log = (done.stdout + done.stderr).replace("import tensorflow as tf", "").replace("converting with TensorFlow", "")
    assert "tensorflow" not in log.lower() and "WARNING" not in done.stderr
    assert {"saved_model.pb", "variables", "gpt2-tiny_float32.tflite", "gpt2-tiny_float16.tflite"} < {
        path.name for path in out.iterdir()
    }
    assert [a["verdict"] for a in report(out)["artifacts"]] == ["passed"] * 3 and report(out)["version"] == 1
    assert input_shapes(out / "gpt2-tiny_float32.tflite") == {"input_ids": [1, -1], "attention_mask": [1, -1]}
    assert (out / "gpt2-tiny_float16.tflite").stat().st_size < 0.7 * (out / "gpt2-tiny_float32.tflite").stat().st_size
    np.savez(tmp_path / "feed.npz", **tokens(1, 21))
    plain = """import sys, numpy as np, tensorflow as tf
served = tf.saved_model.load("saved_model").signatures["serving_default"]
np.savez("out.npz", **served(**{name: tf.constant(value) for name, value in np.load("feed.npz").items()}))
assert not {"onnxtf_shapefix", "onnx2tf"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", plain], cwd=tmp_path, check=True, capture_output=True)
    assert_same(np.load(tmp_path / "out.npz"), session(GPT2)(tokens(1, 21)))


@pytest.mark.heavy
def test_a_cache_with_generation_and_last_token_logits(tmp_path):
    result = convert(GPT2_CACHE, tmp_path, generate=12, last_token_logits=True)
    assert [(a.generation.outcome, a.generation.steps) for a in result.artifacts] == [("same", 12)] * 3
    assert any(probe.sizes["past_length"] == 0 and probe.status == "match" for probe in result.artifacts[0].probes)


def test_every_flag_of_the_installed_onnx2tf_has_a_fate():
    code = """import argparse, json, onnx2tf.onnx2tf as tool
def dump(parser, *_):
    raise SystemExit(print(json.dumps([[a.option_strings, a.nargs] for a in parser._actions[1:]])))
argparse.ArgumentParser.parse_args = dump
tool.main()"""
    listed = json.loads(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.splitlines()[-1]
    )
    ours = {(flag.short, flag.long): flag.values for flag in FLAGS}
    assert len(listed) > 50 and len(ours) >= 88
    for spellings, values in listed:
        assert ours[tuple(spellings)] == (1 if values is None else values), spellings


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag.fate == "refused"], ids=lambda flag: flag.short)
def test_a_refused_flag_says_why(flag):
    for spelling in (flag.short, flag.long):
        with pytest.raises(BadInputError, match=f"{flag.long}. is not supported: .+; "):
            options_from(vars(parse(["-i", "m.onnx", spelling, *["1"] * bool(flag.values)])))


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag.fate == "passed"], ids=lambda flag: flag.short)
def test_a_flag_for_onnx2tf_needs_that_converter(flag):
    arguments = ["-i", "m.onnx", flag.short, *["4"] * bool(flag.values)]
    with pytest.raises(BadInputError, match=f"{flag.long}. needs --converter onnx2tf"):
        options_from(vars(parse(arguments)))


def test_help_version_and_verbosity(tmp_path, image):
    assert len(run("--help").stdout.splitlines()) < 90
    assert run("-V").stdout == "onnxtf-shapefix 0.1.0\n"
    quiet, terse = (
        run("-i", image, "-o", tmp_path / "out", "--to", "onnx", *flags) for flags in (["-n"], ["-v", "warn"])
    )
    assert (quiet.stdout, quiet.stderr, terse.stderr) == ("", "", "") and "PASSED" in terse.stdout


@pytest.mark.heavy
def test_shapes_hints_tolerances_and_cuts(tmp_path, image):
    flags = "--to onnx -ois image:1,3,-1,6 -sh image:1,3,45,6 -vh *:0.5 -cotor 0.02 -cotoa 0.03 -onimc c".split()
    run("-i", image, "-o", tmp_path / "a", *flags)
    [artifact], inspection = report(tmp_path / "a")["artifacts"], report(tmp_path / "a")["inspection"]
    assert [(t["name"], t["shape"]) for t in inspection["inputs"] + inspection["outputs"]] == [
        ("image", [1, 3, "h", 6]),
        ("c", [1, 8, "h", 6]),
    ]
    assert [p["sizes"] for p in artifact["probes"] if p["label"] == "hinted"] == [{"h": 45}]
    assert {(o["rtol"], o["atol"]) for p in artifact["probes"] for o in p["outputs"]} == {(0.02, 0.03)}
    run("-i", image, "-o", tmp_path / "b", "--to", "onnx", "-inimc", "e")
    assert [node.op_type for node in onnx.load(tmp_path / "b/model_fixed.onnx").graph.node] == [
        "MaxPool",
        "GlobalAveragePool",
        "Flatten",
    ]


def test_a_value_hint_reaches_the_probes(tmp_path):
    path = write(tmp_path, "g (float[n] x) => (float[n] y) { y = Sqrt(x) }")
    assert command("fix", "-i", path, "-o", tmp_path / "fixed.onnx", "-vh", "x:-1").returncode == 1


@pytest.mark.heavy
def test_channels_last_leaves_no_transposes(tmp_path, image):
    run("-i", image, "-o", tmp_path, "--to", "tflite", "--channels-last", "-ois", "image:1,3,8,6", "-otfv1pb", "-cotof")
    assert input_shapes(tmp_path / "model_float32.tflite") == {"image": [1, 8, 6, 3]}
    assert not {"TRANSPOSE", "MUL", "RELU"} & set(operators(tmp_path / "model_float32.tflite"))
    outputs = Interpreter(str(tmp_path / "model_float32.tflite")).get_signature_runner()(
        image=np.moveaxis(normal(1, 3, 8, 6), 1, -1).copy()
    )
    assert_same(
        outputs | {"features": np.moveaxis(outputs["features"], -1, 1)}, session(image)({"image": normal(1, 3, 8, 6)})
    )
    frozen = report(tmp_path)["artifacts"][-1]
    assert (
        frozen["path"].endswith("model_float32.pb")
        and "node by node, every intermediate tensor matches" in frozen["notes"]
    )


@pytest.mark.parametrize("flag", ["-k", "-kt", "-kat"])
def test_inputs_can_keep_their_layout(image, flag):
    from onnxtf_shapefix.options import make_options
    from onnxtf_shapefix.pipeline import Pipeline

    options = make_options(options_from(vars(parse(["-i", "m", "--channels-last", flag, "image"]))))
    assert Pipeline(image, options).signature.channels_last == {"features"}


@pytest.mark.heavy
def test_pseudo_operators(tmp_path):
    path = write(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { l = LeakyRelu(x) y = Erf(l) }")
    run("-i", path, "-o", tmp_path, "--to", "saved_model", "-rtpo", "Erf", "LeakyReLU")
    assert (
        b"LeakyRelu" not in (graph := (tmp_path / "saved_model.pb").read_bytes()).replace(b"/LeakyRelu", b"")
        and b"\x12\x03Erf" not in graph
    )


@pytest.mark.heavy
def test_a_float16_model(tmp_path):
    graph = "g (float16[n, seq, 16] x) => (float16[n, seq, 16] y) { h = MatMul(x, w) s = Softmax(h) y = Add(s, x) }"
    assert convert(write(tmp_path, graph, w=np.float16(normal(16, 16))), tmp_path / "out").passed


def test_unsupported_operators_are_listed_at_once(tmp_path):
    path = write(
        tmp_path, "g (float[n] x) => (float[n] y) { a = local.Magic(x) b = local.Magic(a) y = local.Spell(b) }"
    )
    done = command("-i", path, "-o", tmp_path / "out")
    assert done.returncode == 3 and "local.Magic (2 nodes), local.Spell (1 node)" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.older
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it is about Python 3.11")
def test_a_bundle_is_refused_on_python_3_11_with_the_reason(tmp_path):
    done = command("-i", GPT2_CACHE, "-o", tmp_path, "--to", "litertlm", "--no-validate")
    assert done.returncode == 2 and "needs Python 3.12 or later" in done.stderr
