"""Fourier transforms of any length. onnxruntime 1.26 has no inverse real transform, so numpy judges that."""

import numpy as np
import pytest
from support import fixed, in_process, normal, session, write

from onnxtf_shapefix import inspect

FORWARD = "g (float[b, n, 1] x) => (float[] half) { half = DFT<onesided=1>(x) }"


def assert_close(actual, expected, fraction=1e-5):
    if expected.ndim == 2:
        expected = np.stack([expected.real, expected.imag], -1) if np.iscomplexobj(expected) else expected[..., None]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, fraction * np.abs(expected).max(initial=1))


def test_transforms_of_any_length(tmp_path, runtime):
    graph = """g (float[b, n, 1] x, float[b, n, 2] z, int64 length) => (float[] half, float[] back, float[] signal) {
        half = DFT<onesided=1>(x)
        back = DFT<inverse=1>(z, length)
        signal = DFT<inverse=1, onesided=1>(z, length) }"""
    run = in_process(fixed(write(tmp_path, graph, 20)), runtime, tmp_path)
    for batch, samples, length in [(1, 1, 1), (2, 7, 12), (3, 8, 5), (2, 5, 8), (1, 2**16, 2**17)]:
        x, z = normal(batch, samples, 1), normal(batch, samples, 2)
        results, numbers = run({"x": x, "z": z, "length": np.array(length)}), z.astype(float) @ [1, 1j]
        assert_close(results["half"], np.fft.rfft(x[..., 0].astype(float)))
        assert_close(results["back"], np.fft.ifft(numbers, length))
        assert_close(results["signal"], np.fft.irfft(numbers, length))
        assert not results["half"][:, 0, 1].any()
    x = normal(1, 48_000, 1)  # onnxruntime is 0.4% from numpy here
    results = run({"x": x, "z": normal(1, 48_000, 2), "length": np.array(1)})
    assert_close(results["half"], session(write(tmp_path, FORWARD, 20))({"x": x})["half"], 1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("runtime", ["tflite", "tflite_static"])
def test_transforms_of_a_fixed_length(tmp_path, runtime):
    graph = """g (float[2, 16000, 1] x, float[2, 9, 2] z) => (float[] half, float[] signal) {
        half = DFT<onesided=1>(x) signal = DFT<inverse=1, onesided=1>(z) }"""
    x, z = normal(2, 16000, 1), normal(2, 9, 2)
    results = in_process(fixed(write(tmp_path, graph, 20)), runtime, tmp_path)({"x": x, "z": z})
    assert_close(results["half"], session(write(tmp_path, FORWARD, 20))({"x": x})["half"], 1e-4)
    assert_close(results["signal"], np.fft.irfft(z.astype(float) @ [1, 1j]))


def test_the_longest_transform_is_reported(tmp_path):
    path = write(tmp_path, "g (float[1, n, 1] x) => (float[] y) { y = DFT(x) }", 20)
    assert f"n <= {2**26}" in inspect(path).bounds
