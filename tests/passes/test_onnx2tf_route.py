"""--converter onnx2tf from end to end, on forms that need more than the common rewrite."""

import numpy as np
import pytest
from support import fixed, needs_onnx2tf_2, normal, write

from onnxtf_shapefix import ConversionError, convert
from onnxtf_shapefix.converters import converter_for
from onnxtf_shapefix.formats import requested_writers
from onnxtf_shapefix.options import make_options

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


@needs_onnx2tf_2
@pytest.mark.parametrize(
    ("body", "options", "advice"),
    [
        ("y = Softmax(x)", {}, "--converter onnx2tf"),
        ("y = Softmax(x)", {"to": "tfjs"}, None),
        ("m, at = MaxPool<kernel_shape=[2, 2]>(x) y = Cast<to=1>(at)", {}, None),  # the rewrite refuses it
        ("y = Det(x)", {}, None),  # both call the same handler
        ("y = Softmax(x)", {"converter": "onnx2tf"}, "--converter builtin"),
        ("y = Unheard(x)", {"converter": "onnx2tf"}, None),
    ],
)
def test_the_other_converter_is_advised_only_where_it_may_work(tmp_path, body, options, advice):
    model, options = (
        fixed(write(tmp_path, f"g (float[n, 1, 4, 4] x) => (float[] y) {{ {body} }}")),
        make_options(options),
    )
    message = converter_for(options, requested_writers(options)).with_alternative("failed", model)
    assert message.endswith(advice) if advice else message == "failed"


def test_a_refused_form_gets_no_advice_to_try_onnx2tf(tmp_path):
    path = write(tmp_path, "g (float[n, 1, 2, 2, 2, 2] x) => (float[] y) { y = MaxPool<kernel_shape=[1, 1, 1, 2]>(x) }")
    with pytest.raises(ConversionError, match="more than three spatial axes") as caught:
        convert(path, tmp_path / "out", validate=False)
    assert "--converter" not in str(caught.value)
