"""Models that compute in float16, which onnxruntime rounds and the artifacts do not."""

import numpy as np
import pytest
from support import normal, session, write
from test_ill_conditioned import spoil

from onnxtf_shapefix import ValidationError, convert
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.validation.reference.oracle import Subject
from onnxtf_shapefix.validation.reference.upcast import in_float32

H = np.float16
# The sum keeps few of the product's bits in float16.
CANCELLING = """g (float16[n, seq, 16] x) => (float[n, seq, 16] y) {
    m = MatMul(x, w) root = Sqrt(two) p = Mul(m, root) far = Add(p, offset)
    flat = Flatten(far) shape = Shape(x) same = Reshape(flat, shape)
    back = Cast<to=1>(same) wide = Cast<to=1>(offset) y = Sub(back, wide) }"""


def cancelling(folder, offset):
    return write(folder, CANCELLING, w=H(normal(16, 16) / 4), two=H(2.016), offset=H(offset))


def test_where_float16_strays_the_original_computes_in_float32(tmp_path):
    report = convert(cancelling(tmp_path, 50), tmp_path / "out", to="tflite", weights="float32")
    [check] = report.artifacts
    assert check.verdict == "passed" and any("the original in float32" in note for note in check.notes)
    assert 0.01 < check.quality.max_error < 0.03


def test_a_small_fault_does_not_hide_there(tmp_path, monkeypatch):
    spoil(monkeypatch, "w", 1.004, copies_too=True)
    with pytest.raises(ValidationError, match=r"failed: .*y: off by .* with rtol 0\.001"):
        convert(cancelling(tmp_path, 50), tmp_path / "out", to="tflite", weights="float32")


def test_a_model_that_relies_on_the_rounding_fails(tmp_path):
    with pytest.raises(ValidationError, match=r"failed: .*y: off by .* overall \(the limit is 10\.0%\)"):
        convert(cancelling(tmp_path, 3000), tmp_path / "out", to="tflite", weights="float32")


def test_branches_loops_and_filled_tensors_are_widened(tmp_path):
    graph = """g (float16[n] x, bool c) => (float16[n] y, float16[n] z) {
        shape = Shape(x) ones = ConstantOfShape<value=float16[1] {15360}>(shape) twice = Add(big, big)
        y = If(c) <then_branch = a () => (float16[n] t) { up = Add(x, twice) t = Sub(up, twice) },
            else_branch = b () => (float16[n] e) { e = Identity(ones) }>
        z = Loop(trips, c, big) <body = body (int64 i, bool go, float16[] sum) => (bool on, float16[] next) {
            on = Identity(go) next = Add(sum, y) }> }"""
    model = load(write(tmp_path, graph, big=H([2048]), trips=np.array(8)))
    run = session(to_proto(in_float32(Subject(None, model, model, {})).model))
    outputs = run({"x": H([0.25, 0.5]), "c": np.array(True)})
    assert {name: (values.dtype, values.tolist()) for name, values in outputs.items()} == {
        "y": (H, [0.25, 0.5]),
        "z": (H, [2050, 2052]),
    }
