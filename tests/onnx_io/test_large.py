"""The paths for weights past protobuf's 2 GB and for large feeds, with the limits lowered."""

import contextlib

import numpy as np
import pytest
from support import GPT2, assert_same, fixed, in_process, normal, session, tokens

from onnxtf_shapefix import ConversionError, convert, fix, pipeline
from onnxtf_shapefix.onnx_io import exporter
from onnxtf_shapefix.runtime.worker import Worker

pytestmark = pytest.mark.quick


def test_a_fixed_model_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_PROTOBUF_LIMIT", 1000)
    assert fix(GPT2, tmp_path / "fixed.onnx").report.passed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fixed.onnx", "fixed.onnx.data"]
    assert_same(session(tmp_path / "fixed.onnx")(tokens(2, 5)), session(GPT2)(tokens(2, 5)))


def test_a_writer_that_needs_a_protobuf_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_PROTOBUF_BYTES", 1000)
    with pytest.raises(ConversionError, match="-otfv1pb passes the weights through a protobuf"):
        convert(GPT2, tmp_path, frozen_graph=True)


def test_large_arrays_cross_to_a_worker_and_back_in_files_that_do_not_stay(tmp_path):
    arrays = [normal(300, 300), normal(300, 301).T, normal(600, 600)[::2], normal(3), np.arange(70000), np.float32(2)]
    worker = Worker(tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(worker.stop)
        for sent, back in zip(arrays, worker.call(list, arrays), strict=True):
            np.testing.assert_array_equal(back, sent, strict=True)
    assert not list(tmp_path.iterdir())


def test_a_large_feed_gives_the_same_answers_in_litert_between_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxtf_shapefix.formats.tflite.runner._LARGE_FEED", 200)
    run, original = in_process(fixed(GPT2), "tflite", tmp_path), session(GPT2)
    for feed in (tokens(1, 3), tokens(2, 20), tokens(1, 4)):
        assert_same(run(feed), original(feed))
