"""Convolutions that a kernel of one runtime gets wrong, or runs slowly."""

import pytest
from support import assert_same, fixed, in_process, normal, session, write

from onnxtf_shapefix import convert
from onnxtf_shapefix.tflite.flatbuffer import LiteModel, Operator


def strided(folder, channels, strides):
    graph = f"""g (float[n, {channels}, h, w] x) => (float[n, 8, ?, ?] y) {{
        y = Conv<group = {channels}, strides = {strides}, pads = [1, 1, 1, 1]>(x, kernel, bias) }}"""
    return write(folder, graph, kernel=(8, 1, 3, 3), bias=(8,))


def test_a_result_of_one_column_is_right_with_onednn(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    [check] = convert(strided(tmp_path, 1, [1, 2]), tmp_path, to="saved_model").artifacts
    assert check.verdict == "passed" and any(p.sizes["w"] <= 2 < p.sizes["h"] for p in check.probes)


@pytest.mark.parametrize("strides", [[1, 2], [4, 2]], ids=str)
def test_unequal_strides_leave_a_depthwise_convolution_whole(tmp_path, runtime, strides):
    path = strided(tmp_path, 4, strides)
    run = in_process(fixed(path), runtime, tmp_path)
    for size in [(2, 4, 5, 1), (1, 4, 1, 6), (3, 4, 9, 7)]:
        assert_same(run({"x": normal(*size)}), session(path)({"x": normal(*size)}))
    if runtime == "tflite":
        lite = LiteModel.read(next(tmp_path.glob("*.tflite")))
        kinds = [operator.kind for operator in lite.model.subgraphs[0].operators]
        assert (kinds.count(Operator.DEPTHWISE_CONV_2D), kinds.count(Operator.CONV_2D)) == (1, 0)
