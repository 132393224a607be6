"""Fourier transforms of any length, against numpy: onnxruntime 1.26 has no inverse real transform."""

import numpy as np
import pytest
from support import fixed, in_process, normal, write

from onnxtf_shapefix import inspect


def assert_close(actual, expected):
    parts = np.stack([expected.real, expected.imag], -1) if np.iscomplexobj(expected) else expected[..., None]
    assert actual.shape == parts.shape
    np.testing.assert_allclose(actual, parts, 0, 3e-6 * np.abs(parts).max(initial=1))


def test_transforms_of_any_length(tmp_path, runtime):
    graph = """g (float[b, n, 1] x, float[b, n, 2] z, int64 length) => (float[] half, float[] back, float[] signal) {
        half = DFT<onesided=1>(x)
        back = DFT<inverse=1>(z, length)
        signal = DFT<inverse=1, onesided=1>(z, length) }"""
    run = in_process(fixed(write(tmp_path, graph, 20)), runtime, tmp_path)
    for batch, samples, length in [(1, 1, 1), (2, 7, 12), (3, 8, 5), (2, 5, 8), (1, 50_021, 48_000)]:
        x, z = normal(batch, samples, 1), normal(batch, samples, 2)
        results, numbers = run({"x": x, "z": z, "length": np.array(length)}), z.astype(float) @ [1, 1j]
        assert_close(results["half"], np.fft.rfft(x[..., 0].astype(float)))
        assert_close(results["back"], np.fft.ifft(numbers, length))
        assert_close(results["signal"], np.fft.irfft(numbers, length))
        assert not results["half"][:, 0, 1].any()


@pytest.mark.parametrize("runtime", ["tflite", pytest.param("tflite_static", marks=pytest.mark.heavy)])
def test_transforms_of_a_fixed_length(tmp_path, runtime):
    graph = """g (float[2, 16000, 1] x, float[2, 9, 2] z) => (float[] half, float[] signal) {
        half = DFT<onesided=1>(x) signal = DFT<inverse=1, onesided=1>(z) }"""
    x, z = normal(2, 16000, 1), normal(2, 9, 2)
    results = in_process(fixed(write(tmp_path, graph, 20)), runtime, tmp_path)({"x": x, "z": z})
    assert_close(results["half"], np.fft.rfft(x[..., 0].astype(float)))
    assert_close(results["signal"], np.fft.irfft(z.astype(float) @ [1, 1j]))


def test_the_longest_transform_is_reported(tmp_path):
    path = write(tmp_path, "g (float[1, n, 1] x) => (float[] y) { y = DFT(x) }", 20)
    assert f"n <= {2**26}" in inspect(path).bounds
