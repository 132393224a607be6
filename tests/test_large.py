"""The paths for weights past protobuf's 2 GB, with the limit lowered."""

import pytest
from support import GPT2, assert_same, session, tokens

from onnxtf_shapefix import ConversionError, convert, fix, pipeline
from onnxtf_shapefix.onnx_io import exporting


def test_a_fixed_model_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_PROTOBUF_LIMIT", 1000)
    assert fix(GPT2, tmp_path / "fixed.onnx").report.passed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fixed.onnx", "fixed.onnx.data"]
    assert_same(session(tmp_path / "fixed.onnx")(tokens(2, 5)), session(GPT2)(tokens(2, 5)))


def test_a_writer_that_needs_a_protobuf_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_PROTOBUF_BYTES", 1000)
    with pytest.raises(ConversionError, match="-otfv1pb passes the weights through a protobuf"):
        convert(GPT2, tmp_path, frozen_graph=True)
