"""--converter onnx2tf from end to end, on forms that need more than the common rewrite."""

import numpy as np
import pytest
from support import needs_onnx2tf_2, normal, write

from onnxtf_shapefix import convert

pytestmark = pytest.mark.heavy

TABLE = normal(97, 32)
MODELS = {
    "a window longer than its input": (
        "g (float[1, 2, w] x) => (float[1, 2, ?] y) { y = MaxPool<kernel_shape = [2], strides = [2]>(x) }", {},
    ),
    "a squeeze after a transpose": (
        """g (float[n, m, 8] x) => (float[2, n, m, 4] y) {
            halves = Reshape(x, parts) u = Unsqueeze(halves, first) t = Transpose<perm = [3, 1, 2, 0, 4]>(u)
            y = Squeeze(t, moved) }""",
        {"parts": np.array([0, 0, 2, 4]), "first": np.array([0]), "moved": np.array([-2])},
    ),
    "a grouped convolution over one axis": (
        "g (float[n, 4, w] x) => (float[n, 4, ?] y) { y = Conv<group = 2, pads = [4, 4]>(x, k) }", {"k": (4, 2, 8)},
    ),
    "a tied weight, scaled for one reader": (
        """g (int64[n, m] ids) => (float[n, m, 97] y) {
            rows = Gather(table, ids) t = Tanh(rows) scaled = Mul(t, gain) y = MatMul(scaled, head) }""",
        {"table": TABLE, "head": TABLE.T.copy(), "gain": (32,)},
    ),
}  # fmt: skip


@needs_onnx2tf_2
@pytest.mark.parametrize("name", MODELS)
def test_both_tflite_files_pass(tmp_path, name):
    graph, weights = MODELS[name]
    report = convert(write(tmp_path, graph, **weights), tmp_path, converter="onnx2tf", to="tflite")
    assert [(check.verdict, check.reason) for check in report.artifacts] == [("passed", "")] * 2
