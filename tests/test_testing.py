import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ALBERT, GPT2_CACHE, write

from onnxtf_shapefix.testing import assert_matches, converted, each_length

RELU = "g (float[n, seq, 4] x) => (float[n, seq, 4] y) { y = Relu(x) }"


@each_length(1, 4, 8, 32)
def test_decoder(length):
    assert_matches(GPT2_CACHE, length=length, to="tflite")


def test_a_users_suite_under_xdist_converts_once(pytester):
    shutil.copy(ALBERT, pytester.path / "model.onnx")
    pytester.makepyfile(
        """
        from onnxtf_shapefix.testing import assert_matches, each_length

        @each_length(1, 7, 48, 49)
        def test_model(length):
            assert_matches("model.onnx", length=length, to="onnx")
        """
    )
    pytester.runpytest_subprocess("-n", "2", "--shapefix-cache", "cache").assert_outcomes(passed=4)
    assert len(list((pytester.path / "cache").glob("*/shapefix_report.json"))) == 1


def test_the_cache_follows_content_and_options(tmp_path):
    first = converted(write(tmp_path, RELU), to="onnx")
    stamp = first[0].stat().st_mtime_ns
    assert converted(write(tmp_path, RELU), to="onnx", seed=3) == first and first[0].stat().st_mtime_ns == stamp
    assert converted(tmp_path / "model.onnx", to="onnx", batch_size=1) != first
    assert converted(write(tmp_path, RELU.replace("Relu", "Tanh")), to="onnx") != first


def test_a_failure_is_readable(tmp_path):
    wrong = write(tmp_path, RELU.replace("Relu", "Tanh")).rename(tmp_path / "wrong.onnx")
    with pytest.raises(AssertionError, match=r"(?s)FAILED.*seq=7.*y: off by"):
        assert_matches(write(tmp_path, RELU), wrong, length=7)


def test_one_length_keeps_the_doubts_about_the_whole_artifact(tmp_path):
    graph = """g (float[n, seq, 4] x) => (float[n, seq, 4] y) {
        q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) y = Mul(d, gain) }"""
    step = np.float32(0.02)
    rough = write(tmp_path, graph, step=step, gain=np.float32(1.1)).rename(tmp_path / "rough.onnx")
    model = write(tmp_path, graph, step=step, gain=np.float32(1))
    with pytest.raises(AssertionError, match="(?s)UNVERIFIED.*only roughly"):
        assert_matches(model, rough, length=7)


def test_a_length_past_the_bound_states_the_bound():
    with pytest.raises(AssertionError, match="length 100 is past the model's bound: sequence_length <= 48"):
        assert_matches(ALBERT, ALBERT, length=100)


def test_the_plugin_and_the_helpers_import_no_tensorflow():
    code = "import sys, onnxtf_shapefix.pytest_plugin; assert 'numpy' not in sys.modules; "
    code += "import onnxtf_shapefix.testing; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
