"""A freed dim takes only the sizes that evidence covers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from frozen_programs import added, attention, export, learnt, mask, offsets
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException
from support import GPT2, GPT2_STATIC, assert_same, command, normal, session, tokens, write

from onnxtf_shapefix import convert, fix
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.preparing import prepare

FREE = ["x:1=seq"]


def windowed(length):
    return attention(mask((offsets(length) <= 0) & (offsets(length) > -16)))


def saved(folder, program):
    onnx.save(export(program, 12), folder / "model.onnx")
    return folder / "model.onnx"


def prepared(path, **options):
    return prepare(path, make_options(options))


def runner(ready):
    return session(to_proto(ready.fixed(make_options({}))[0]))


def test_the_padded_original_covers_up_to_the_traced_length_and_its_rows_any_batch(tmp_path):
    report = fix(GPT2_STATIC, tmp_path / "fixed.onnx", dynamic=["input_ids:1=seq", "input_ids:0=batch"]).report
    assert report.inspection.bounds == ["seq <= 8"]
    optimised = onnxruntime.InferenceSession(tmp_path / "fixed.onnx")  # its optimiser must keep the check
    assert_same(
        {"logits": optimised.run(["logits"], tokens(5, 7))[0]}, {"logits": session(GPT2)(tokens(5, 7))["logits"]}
    )
    with pytest.raises(RuntimeException, match="seq_is_at_most_8"):
        optimised.run(None, tokens(1, 9))


def test_expected_outputs_cover_up_to_the_longest_feed(tmp_path):
    feed = {"x": normal(1, 30, 4)}
    np.savez(tmp_path / "long.npz", **feed, **session(export(windowed, 30))(feed))
    run = runner(prepared(saved(tmp_path, windowed), dynamic=FREE, feeds=[tmp_path / "long.npz"]))
    assert_same(run({"x": normal(1, 25, 4)}), session(export(windowed, 25))({"x": normal(1, 25, 4)}))
    with pytest.raises(RuntimeException, match="seq_is_at_most_30"):
        run({"x": normal(1, 31, 4)})


@pytest.mark.parametrize(
    "program",
    [lambda n: added(learnt(200)[-n:]), lambda n: attention(mask((offsets(n) <= 0) & (offsets(n) > -(n // 3))))],
    ids=["the last rows of a table", "a window of a third"],
)
def test_the_padded_original_is_no_evidence_for_a_constant_that_it_shares(tmp_path, program):
    assert (
        "no evidence for sizes other than seq = 12"
        in prepared(saved(tmp_path, program), dynamic=FREE).repair.unverified
    )


def test_without_evidence_the_run_is_unverified_and_says_how_to_record_some(tmp_path):
    done = command(
        "fix", "-i", saved(tmp_path, lambda _: attention()), "-o", tmp_path / "fixed.onnx", "--dynamic", *FREE
    )
    assert done.returncode == 1 and not (tmp_path / "fixed.onnx").exists()
    assert "numpy.savez each run's 'x' and 'y'" in done.stderr and "--feed short.npz --feed long.npz" in done.stderr


def test_a_feed_covers_only_the_outputs_that_it_was_computed_through(tmp_path):
    graph = """g (float[1, 12, 4] x) => (float[] y, float[] cache, float[] pooled) {
        h = Tanh(x) y = Relu(h) cache = Transpose(h) pooled = ReduceMax(h, one) }"""
    x = normal(1, 20, 4)
    np.savez(tmp_path / "long.npz", x=x, y=np.maximum(np.tanh(x), 0))
    repair = prepared(write(tmp_path, graph, one=[1]), dynamic=FREE, feeds=[tmp_path / "long.npz"]).repair
    assert "has no expected values for 'pooled'. " in repair.unverified


def test_a_padded_feed_of_a_pooled_output_covers_no_long_input(tmp_path):
    graph = """g (float[1, 12] x, float[1, 12] mask) => (float[] y) { m = Mul(x, mask) y = ReduceSum(m, one) }"""
    x, shown = normal(1, 40), np.float32(np.arange(40) < 5)[None]
    np.savez(tmp_path / "long.npz", x=x, mask=shown, y=(x * shown).sum(1, keepdims=True))
    repair = prepared(write(tmp_path, graph, one=[1]), dynamic=FREE, feeds=[tmp_path / "long.npz"]).repair
    assert "it holds only 5 tokens" in repair.unverified


def test_a_declared_dynamic_dim_needs_evidence_only_if_more_than_shape_operands_froze(tmp_path):
    graph = "g (float[1, seq, 4] x) => (float[] y) { r = Reshape(x, shape) y = Add(r, c) }"
    founding = prepared(write(tmp_path, graph, shape=[1, 12, 4], c=np.float32(1)))
    assert_same(runner(founding)({"x": normal(1, 50, 4)}), {"y": normal(1, 50, 4) + 1})
    assert not founding.repair.unverified
    positions = np.arange(12, dtype=np.float32)[:, None]
    assert prepared(write(tmp_path, graph, shape=[1, 12, 4], c=positions)).inspection.bounds == ["seq <= 12"]


@pytest.mark.heavy
@pytest.mark.node
def test_every_format_raises_past_the_evidence(tmp_path):
    report = convert(saved(tmp_path, windowed), tmp_path / "out", to="saved_model,tflite,tfjs", dynamic=FREE)
    for artifact in report.artifacts:
        raised = [probe.sizes["seq"] for probe in artifact.probes if probe.status == "raised"]
        assert [length for length in raised if length] == [13]  # an empty input may be answered or refused
