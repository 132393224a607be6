"""A batch of 0, and a sequence of no steps."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, fixed, in_process, normal, session, write

from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.formats.obstacles import runtime_limits

CLASSIFIER = """g (float[n, 3, 8, 8] x) => (float[] c, float[] y) {
    c = Conv(x, k) p = MaxPool<kernel_shape=[2, 2]>(c) m = ReduceMean<keepdims=0>(p, axes) y = MatMul(m, w) }"""
WEIGHTS = {"k": (16, 3, 3, 3), "w": (16, 4), "axes": [2, 3]}


@pytest.mark.parametrize(
    ("runtime", "graph"),
    [
        ("saved_model", CLASSIFIER),
        ("saved_model", CLASSIFIER.replace("y = MatMul(m, w)", "y = ReduceSum(m)")),
        pytest.param("tfjs", CLASSIFIER, marks=pytest.mark.node),
    ],
    ids=["saved_model", "with an output that is not empty", "tfjs"],
)
def test_an_empty_batch_passes_through_convolutions(tmp_path, runtime, graph):
    path = write(tmp_path, graph, **WEIGHTS)
    run = in_process(fixed(path), runtime, tmp_path)
    for batch in (0, 2, 0, 1):
        assert_same(run(feed := {"x": normal(batch, 3, 8, 8)}), session(path)(feed))


def test_litert_raises_on_an_empty_batch_that_would_crash_it(tmp_path):
    in_process(fixed(write(tmp_path, CLASSIFIER, **WEIGHTS)), "tflite", tmp_path)
    script = """import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
run = Interpreter(sys.argv[1]).get_signature_runner()
for batch in 0, 2, 0, 3:
    try: print(run(x=np.ones((batch, 3, 8, 8), np.float32))["c"].shape)
    except RuntimeError as error: print("RANGE" in str(error))"""
    printed = subprocess.check_output([sys.executable, "-c", script, next(tmp_path.glob("*.tflite"))], text=True)
    assert printed.splitlines() == ["True", "(2, 16, 6, 6)", "True", "(3, 16, 6, 6)"]


def test_that_bound_is_reported(tmp_path):
    analysis = analyse(fixed(write(tmp_path, CLASSIFIER, **WEIGHTS)))
    [note] = runtime_limits(analysis, ["saved_model", "tflite", "tfjs", "tflite_static", "onnx"])
    assert note.startswith("tflite raises unless n >= 1")


def test_litert_answers_an_empty_batch_that_is_joined_to_another(tmp_path):
    graph = "g (float[n, 3, 8, 8] a, float[m, 3, 8, 8] b) => (float[] y) { x = Concat<axis=0>(a, b) y = Conv(x, k) }"
    path = write(tmp_path, graph, **WEIGHTS)
    run = in_process(fixed(path), "tflite", tmp_path)
    for n, m in [(1, 2), (0, 2), (0, 0), (2, 0)]:
        assert_same(run(feed := {"a": normal(n, 3, 8, 8), "b": normal(m, 3, 8, 8)}), session(path)(feed))


def test_a_sequence_of_no_steps_ends_in_zeros(tmp_path, runtime):
    graph = """g (float[t, n, 2] x, int32[n] lengths, float[1, n, 3] h) => (float[] y, float[] last, float[] c) {
        y, last, c = LSTM<hidden_size=3>(x, w, r, , lengths, h, h) }"""
    path = write(tmp_path, graph, w=(1, 12, 2), r=(1, 12, 3))
    run = in_process(fixed(path), runtime, tmp_path)
    for steps, lengths in [(4, [0, 4, 2]), (2, [0]), (0, [0, 0])]:  # onnxruntime aborts on an empty batch
        feed = {"x": normal(steps, len(lengths), 2), "lengths": np.int32(lengths), "h": normal(1, len(lengths), 3)}
        assert_same(run(feed), session(path)(feed))
    with pytest.raises((tf.errors.InvalidArgumentError, RuntimeError), match="in range|GATHER|product of shape"):
        run({"x": normal(2, 1, 2), "lengths": np.int32([3]), "h": normal(1, 1, 3)})
