"""Quantised models and files: the verdict is on the conversion, and the loss of quality is reported apart."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from support import command, normal, open_runner, write
from test_ill_conditioned import spoil

from onnxtf_shapefix import BadInputError, ValidationError, convert, pipeline, validate
from onnxtf_shapefix.validation.metrics import COARSE, compare
from onnxtf_shapefix.validation.quantised import float_forms

pytestmark = pytest.mark.heavy

NETWORK = """g (float[n, 3, h, w] image) => (float[n, 40] scores) {
    a = Conv<pads=[1, 1, 1, 1]>(image, first) b = BatchNormalization(a, gain, bias, bias, gain) c = Relu(b)
    d = Conv<pads=[1, 1, 1, 1]>(c, second) e = Add(c, d)
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(e) g = GlobalMaxPool(p) f = Flatten(g)
    scores = MatMul(f, head) }"""


@pytest.fixture
def network(tmp_path):
    gain = np.linspace(1, 2, 32, dtype=np.float32)
    return write(tmp_path, NETWORK, first=(32, 3, 3, 3), second=(32, 32, 3, 3), gain=gain, bias=(32,), head=(32, 40))


def test_quantised_files_keep_their_dynamic_dims_and_are_probed_in_the_calibrated_range(tmp_path, network):
    """onnx2tf's recipe: pixels, with a mean of 0 and a deviation of 255."""
    np.save(tmp_path / "samples.npy", np.random.default_rng(0).uniform(0, 255, (30, 12, 12, 3)))
    calibration = ["-cind", "image", tmp_path / "samples.npy", "[[[[0,0,0]]]]", "255"]
    done = command("-i", network, "-o", tmp_path, "--to", "onnx", "-oiqt", *calibration)
    assert done.returncode == 0, done.stderr
    assert "--channels-last gives" in done.stdout
    report = json.loads((tmp_path / "shapefix_report.json").read_text())
    checks = [check for artifact in report["artifacts"] for check in artifact["checks"]]
    assert [check["verdict"] for check in checks if check["name"] == "operator by operator"] == ["passed"] * 4
    assert not (tmp_path / "unquantised").exists()
    kinds = [f"{full}integer_quant{wide}" for full in ("", "full_") for wide in ("", "_with_int16_act")]
    for kind in ("dynamic_range_quant", *kinds):
        [details] = Interpreter(str(tmp_path / f"model_{kind}.tflite")).get_input_details()
        assert details["shape_signature"].tolist() == [-1, 3, -1, -1]
    assert validate(network, tmp_path / "model_dynamic_range_quant.tflite").verdict == "unverified"
    assert validate(network, tmp_path / "model_dynamic_range_quant.tflite", min_agreement=0.5).passed


def test_a_feed_outside_the_calibrated_range_is_a_loss_of_quality_with_a_floor(tmp_path):
    path = write(tmp_path, "g (float[n, 16] x) => (float[n, 40] y) { a = MatMul(x, w) y = Sin(a) }", w=(16, 40))
    np.save(tmp_path / "samples.npy", normal(64, 16) / 20)
    np.savez(tmp_path / "feed.npz", x=normal(9, 16))
    options = {"to": "onnx", "integer_quant": True, "calibration": [["x", tmp_path / "samples.npy"]], "lengths": [1, 5]}
    with pytest.raises(ValidationError, match="overall.*--min-agreement"):
        convert(path, tmp_path / "out", feeds=[tmp_path / "feed.npz"], **options)
    with pytest.raises(ValidationError, match="top-1 agreement is .* under --min-agreement 0.9") as raised:
        convert(path, tmp_path / "out", feeds=[tmp_path / "feed.npz"], min_agreement=0.9, **options)
    files = {Path(check.path).stem: check for check in raised.value.report.artifacts}
    assert {objection.topic for objection in files["model_full_integer_quant"].objections} == {"quality"}
    assert (
        "float operators, which integer-only hardware cannot run: 1 SIN" in files["model_full_integer_quant"].notes[0]
    )


def test_calibration_data_is_checked(tmp_path):
    path = write(tmp_path, "g (float[n, 4] x, float[n, 4] z) => (float[n, 4] y) { y = Add(x, z) }")
    np.save(tmp_path / "x.npy", normal(3, 4))
    with pytest.raises(BadInputError, match="STD cannot be 0"):
        convert(path, tmp_path / "out", to="onnx", calibration=[["x", tmp_path / "x.npy", "0", "[1, 1, 0, 1]"]])
    with pytest.raises(BadInputError, match="no data for the input 'z'"):
        convert(path, tmp_path / "out", to="onnx", calibration=[["x", tmp_path / "x.npy"]], integer_quant=True)


def test_a_floor_does_not_excuse_a_file_in_which_nothing_was_quantised(tmp_path):
    path = write(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { y = Tanh(x) }")
    check = convert(path, tmp_path / "out", to="onnx", dynamic_range_quant=True, min_agreement=0).artifacts[0]
    assert {output.rtol for probe in check.probes for output in probe.outputs} == {1e-3}


def test_a_floor_does_not_excuse_integer_outputs():
    assert compare("y", np.arange(8), np.arange(8) + 1, replace(COARSE, rms=np.inf)).problem == "8 of 8 values differ"


def test_a_small_fault_does_not_hide_in_the_rounding(tmp_path, network, monkeypatch):
    check = pipeline.Pipeline._check

    def with_a_wrong_scale(self, artifact, *rest):
        if artifact.unquantised:
            lite = float_forms.read(artifact.path)
            tensors = lite.model.subgraphs[0].tensors
            weights = next(t for t in tensors if float_forms.is_quantised(t) and list(t.shape) == [40, 32])
            weights.quantization.scale = weights.quantization.scale * np.float32(1.02)
            lite.write(artifact.path)
        return check(self, artifact, *rest)

    monkeypatch.setattr(pipeline.Pipeline, "_check", with_a_wrong_scale)
    np.save(tmp_path / "samples.npy", normal(30, 12, 12, 3))
    options = {"integer_quant": True, "calibration": [["image", tmp_path / "samples.npy"]], "lengths": [5, 9]}
    with pytest.raises(ValidationError, match="with its tensors in float32"):
        convert(network, tmp_path / "out", to="onnx", **options)


def test_a_dynamically_quantised_model_is_checked_layer_by_layer(tmp_path):
    layers = " ".join(f"m{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(m{i})" for i in range(6))
    weights = {f"w{i}": normal(128 + i, 128)[:128] * np.float32(0.1) for i in range(6)}
    path = write(tmp_path, f"g (float[n, seq, 128] t0) => (float[n, seq, 128] t6) {{ {layers} }}", **weights)
    quantize_dynamic(path, path)
    [check] = convert(path, tmp_path / "out", to="saved_model").artifacts
    assert any("layer by layer" in note for note in check.notes) and check.quality.top1_agreement > 0.9


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_a_statically_quantised_model(tmp_path, form):
    graph = """g (float[n, 3, h, w] image) => (float[n, 40] scores) {
        a = Conv<pads=[1, 1, 1, 1]>(image, first, bias) b = Sigmoid(a) c = Mul(a, b) d = Concat<axis=1>(b, c)
        e = Conv(d, second) f = Add(c, e) g = GlobalAveragePool(f) rows = Flatten(g)
        top = Gemm<transB=1>(rows, square, bias) scores = MatMul(top, head) }"""
    path = write(tmp_path, graph, first=(8, 3, 3, 3), second=(8, 16, 1, 1), bias=(8,), square=(8, 8), head=(8, 40))
    samples = ({"image": normal(4, 3, size, size)} for size in range(1, 9))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(path, path, reader, form, per_channel=True, activation_type=QuantType.QUInt8)
    assert convert(path, tmp_path / "out").passed


def test_statically_quantised_attention_keeps_its_shapes_and_its_softmax_of_one(tmp_path):
    graph = """g (float[n, seq, 16] x, bool[n, seq, 1] kept) => (float[n, seq, 16] y) {
        q = MatMul(x, w) k = Transpose<perm=[0, 2, 1]>(x) s = MatMul(q, k) p = Softmax<axis=-1>(s) m = MatMul(p, x)
        r = Add(m, q) y = Where(kept, r, q) }"""
    path = write(tmp_path, graph, w=normal(16, 16) * np.float32(0.05))
    samples = ({"x": normal(4, size, 16), "kept": normal(4, size, 1) > 0} for size in range(1, 9))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    settings = {"activation_type": QuantType.QUInt8, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    quantize_static(path, path, reader, QuantFormat.QOperator, weight_type=QuantType.QUInt8, **settings)
    assert {"QLinearSoftmax", "QLinearWhere"} <= {node.op_type for node in onnx.load(path).graph.node}
    report = convert(path, tmp_path / "out", to="saved_model", lengths=[1, 5])
    assert report.passed and report.inspection.outputs[0].shape == ["n", "seq", 16]


def test_a_quantiser_that_truncates_is_no_tie(tmp_path, monkeypatch):
    graph = """g (float[n, seq, 64] x) => (float[n, seq, 64] y) {
        t = Tanh(x) h = Add(t, offset) q = QuantizeLinear(h, scale, zero) y = DequantizeLinear(q, scale, zero) }"""
    path = write(tmp_path, graph, offset=np.float32(1e-6), scale=np.float32(0.01), zero=np.uint8(128))
    assert convert(path, tmp_path / "out", to="onnx").passed
    spoil(monkeypatch, "offset", -5000, copies_too=True)
    with pytest.raises(ValidationError, match="q: .*quantised values are a step off, and not near a tie"):
        convert(path, tmp_path / "out", to="onnx")


def test_the_oracles_integer_products_do_not_saturate(tmp_path):
    graph = "g (uint8[n, 64] x) => (int32[n, 32] y) { y = MatMulInteger(x, w) }"
    path = write(tmp_path, graph, w=np.full([64, 32], 127, np.int8))
    assert (open_runner("onnx", path).run({"x": np.full([2, 64], 255, np.uint8)})["y"] == 64 * 255 * 127).all()
