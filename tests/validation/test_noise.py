"""Models with random operators, and the fixed ONNX file under onnxruntime's optimisations."""

import numpy as np
import pytest
from support import write
from test_coverage import SQUARE, with_a_wrong_converter

from onnxtf_shapefix import ValidationError, convert, validate

pytestmark = pytest.mark.heavy

SCALED = """g (float[n, s, 8] x, float[3] scales) => (float[n, s, 8] y) {{ mean = MatMul(x, w) {}
    gain = Gather(scales, second) scaled = Mul(noise, gain) y = Add(mean, scaled) }}""".format
WEIGHTS = {"w": SQUARE, "second": np.array(1), "last": [2], "nothing": np.float32(0)}
NOISES = {
    "right": "noise = RandomNormalLike(mean)",
    "too strong": "noise = RandomNormalLike<scale=1.3>(mean)",
    "uniform": "noise = RandomUniformLike<low=-1.732, high=1.732>(mean)",
    "none": "noise = Mul(mean, nothing)",
    "shared by the channels": "one = ReduceMean(mean, last) noise = RandomNormalLike(one)",
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_is_judged_by_its_statistics(tmp_path, name):
    artifact = write(tmp_path, SCALED(NOISES[name]), **WEIGHTS).rename(tmp_path / "artifact.onnx")
    [check] = validate(write(tmp_path, SCALED(NOISES["right"]), **WEIGHTS), artifact).artifacts
    assert [objection.topic for objection in check.objections] == ([] if name == "right" else ["noise"]), check.reason


@pytest.mark.parametrize(
    "body",
    [
        "r = RandomNormalLike(x) z = Add(x, r) y = MatMul(z, w)",
        "h = MatMul(x, w) p = Sigmoid(h) b = Bernoulli(p) y = Mul(h, b)",
        "h = MatMul(x, w) i = Multinomial(h) y = GatherElements<axis=1>(h, i)",
    ],
    ids=["normal", "Bernoulli", "Multinomial"],
)
def test_all_the_rest_is_compared_on_a_copy_with_the_same_noise(tmp_path, monkeypatch, body):
    path = write(tmp_path, f"g (float[n, 8] x) => (float[n, ?] y) {{ {body} }}", w=SQUARE)
    [check] = convert(path, tmp_path / "out", to="tflite" if "Bernoulli" in body else "onnx").artifacts[:1]
    assert check.coverage[0].reached == "cut out"
    if "Normal" in body:
        assert validate(path, check.path).verdict == "unverified"
        with_a_wrong_converter(monkeypatch)
        with pytest.raises(ValidationError, match="failed"):
            convert(path, tmp_path / "out", to="onnx")


def test_a_fixed_file_must_be_no_worse_under_the_default_optimisations(tmp_path):
    """onnxruntime fuses (1 / a) * b into b / a, which is wrong for integers."""
    graph = "g (int64[n] x) => (int64[n] y) {{ m = Abs(x) a = Add(m, two) {} }}".format
    weights = {"one": np.array(1), "two": np.array(2), "nothing": np.array(0)}
    fused = write(tmp_path, graph("q = Div(one, a) y = Mul(q, a)"), **weights).rename(tmp_path / "fused.onnx")
    [check] = validate(write(tmp_path, graph("y = Mul(a, nothing)"), **weights), fused).artifacts
    assert check.verdict == "failed" and "under onnxruntime's default optimisations" in check.reason
    [check] = validate(fused, fused).artifacts
    assert check.verdict == "passed" and "no worse than the original" in check.notes[-1]
