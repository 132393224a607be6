"""Files of fewer bits are planned from activations, and their loss has a limit."""

import numpy as np
import pytest
from converted import Converted
from onnxruntime.quantization import quantize_dynamic
from support import fixed, normal, session, write

from onnxtf_shapefix.formats.tflite.precisions import static_precision
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.quantise.outliers import WeightSample, choose_transform
from onnxtf_shapefix.search.widening import widen
from onnxtf_shapefix.tflite.graph import Operator, Type
from onnxtf_shapefix.validation.quantised.quality import OutputPair, measure_quality
from onnxtf_shapefix.validation.quantised.samples import SampleUse, choose_samples

# Both matmuls get a few very large channels, which their weights all but ignore. The second has a tied table.
OUTLIERS = """g (int64[n, seq] ids) => (float[n, seq, 300] logits) {
    x = Gather(table, ids) large = Mul(x, gains) up = MatMul(large, first) h = Tanh(up) y = Add(h, offsets)
    head = Transpose(table) logits = MatMul(y, head) }"""


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def with_outliers(folder):
    table, first = normal(300, 64) * np.float32(0.3), normal(64, 64) * np.float32(0.3)
    gains, offsets = np.ones(64, np.float32), np.zeros(64, np.float32)
    gains[[3, 40]], offsets[7] = 100, 200
    first[[3, 40]] /= 100
    table[:, 7] /= 100
    return write(folder, OUTLIERS, table=table, first=first, gains=gains, offsets=offsets)


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return Converted(with_outliers(tmp_path_factory.mktemp("outliers")), planned=True, weights="int8")


def test_outlier_channels_cost_the_others_nothing_and_a_tied_table_is_stored_once(outliers, tmp_path):
    feed = {"ids": np.arange(300).reshape(3, 100)}
    expected = session(path := with_outliers(tmp_path))(feed)["logits"]
    assert error(Converted(path, weights="int8").run(feed)["logits"], expected) > 0.1
    assert error(outliers.run(feed)["logits"], expected) < 0.03
    plans = outliers.plan.integers["int8"].weights
    assert plans["first"].transform.changes_weight and 7 in plans["table"].transform.split_channels
    assert sorted(outliers.stored(Type.INT8)) == [(64, 64), (300, 64)]


def test_the_loss_is_one_figure_with_its_limit_from_other_text_than_the_plan_saw(outliers):
    check = outliers.check()
    assert check.verdict == "passed", check.reason
    assert (check.quality.metric, check.quality.limit) == ("KL divergence", 0.5) and 0 < check.quality.loss < 0.005
    outputs = [output for probe in check.probes for output in probe.outputs]
    assert 0.1 < max(output.relative_error / output.relative_limit for output in outputs) < 1
    seen, measured = ({str(item.feed) for item in choose_samples(outliers.baseline, use).items} for use in SampleUse)
    assert seen and measured and seen.isdisjoint(measured)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [Operator.MUL, Operator.GATHER])
def test_a_fault_in_a_transform_is_caught(outliers, kind):
    def plant(lite):
        constants = [lite.main.tensors[op.inputs[1]] for op in lite.main.operators if op.kind == kind]
        tensor = next(
            tensor for tensor in constants if tensor.name.startswith(b"outliers") and lite.is_constant(tensor)
        )
        values = np.array(lite.contents(tensor, np.float32 if kind == Operator.MUL else np.int32))
        values[0] = values[0] * 1.02 if kind == Operator.MUL else values[0] + 1
        tensor.buffer = lite.add_array(values)

    check = outliers.check_with(plant)
    assert check.verdict == "failed" and "float weights put back" in check.reason


def test_only_an_input_with_outliers_is_transformed():
    rows, weights = normal(200, 128), [WeightSample(normal(96, 128), lambda values: values)]
    assert [choose_transform(rows, weights, may_change)[0] for may_change in (True, False)] == [None, None]
    rows[:, 5] += 300
    assert 5 in choose_transform(rows, weights, False)[0].split_channels
    assert choose_transform(rows, weights, True)[0].kind == "rotated"


@pytest.mark.parametrize("elements", [1, 1 << 40], ids=["each alone", "in groups"])
def test_the_fewest_and_worst_weights_are_widened(elements):
    harm = dict.fromkeys(range(30), 0.01) | {4: 5.0, 21: 3.0}
    assert widen(harm, elements, lambda narrowed: sum(map(harm.get, narrowed)), 1.0) == [4, 21]
    assert widen(harm, elements, lambda narrowed: sum(map(harm.get, narrowed)), 9.0) == []


def sensitive(folder):
    """The last matmul's input is a small signal on a large constant, which its weights cancel."""
    graph = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, first) h = Tanh(a) raised = Add(h, level) y = MatMul(raised, second) }"""
    first, second = normal(64, 128) / 8, normal(128, 64)
    return write(folder, graph, first=first, level=np.float32(400), second=second - second.mean(0))


@pytest.mark.heavy
def test_a_precision_that_was_named_fails_past_its_limit(tmp_path):
    path = sensitive(tmp_path)
    np.savez(tmp_path / "feed.npz", x=normal(16, 64))
    check = Converted(path, weights="int8", feeds=[tmp_path / "feed.npz"]).check()
    assert check.verdict == "failed" and "lose too much: y: cosine" in check.reason and "at least 0.9" in check.reason
    assert Converted(path, weights="int8").check().verdict == "unverified"  # random inputs prove no more
    assert Converted(path, weights="int8", max_loss=2.0).check().verdict == "passed"


def test_a_precision_that_we_chose_widens_the_worst_layer(tmp_path):
    graph = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, first) h = Tanh(a) raised = Add(h, level) y = MatMul(raised, second) }"""
    half = normal(64, 64)
    path = write(tmp_path, graph, first=normal(64, 128) / 8, level=np.float32(400), second=np.vstack([half, -half]))
    quantize_dynamic(path, path)
    assert static_precision(fixed(path), make_options({"to": "litertjs"}), for_browser=True) == "int8"
    np.savez(tmp_path / "feed.npz", x=normal(16, 64))
    converted = Converted(path, planned=True, feeds=[tmp_path / "feed.npz"])
    assert converted.artifact.path.name == "model_int8.tflite" and converted.stored(Type.INT8) == [(128, 64)]
    check = converted.check()
    assert check.verdict == "passed", check.reason
    assert (check.quality.metric, check.quality.limit) == ("1 - cosine", 0.01)


@pytest.mark.heavy
def test_a_file_with_no_integers_left_is_still_compared_tightly(tmp_path):
    path = write(tmp_path, "g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w) y = Add(a, b) }", w=(8, 8), b=(8,))
    quantize_dynamic(path, path)
    converted = Converted(path, weights="int8")
    assert converted.stored(Type.INT8) == [] and converted.check().verdict == "passed"

    def shift_bias(lite):
        bias = next(tensor for tensor in lite.main.tensors if tensor.dims == [8] and lite.is_constant(tensor))
        bias.buffer = lite.add_array(lite.contents(bias, np.float32) + np.float32(0.002))

    assert "put back" in converted.check_with(shift_bias).reason


def test_a_narrow_output_gets_a_cosine_over_all_of_it():
    expected = normal(50, 1)
    quality = measure_quality("y", [OutputPair(expected + 0.05, expected)], are_logits=False, most_rows=64)
    assert quality.loss == pytest.approx(0.00125, rel=0.4)


# The waves are a sawtooth, so only a measurement shows that their frequencies must be exact.
HARMED = """g (float[n, 64] x, int64[n, seq] places)
    => (float[n, 16] small, float[n, 16] plain, float[] waves, float[] sines) {
    small = MatMul(x, tiny) plain = MatMul(x, usual) phases = MatMul(x, fourier) sines = Sin(phases)
    rates = Gather(frequencies, places) angles = Mul(rates, far) whole = Floor(angles) waves = Sub(angles, whole) }"""


def harmed(folder):
    tiny = normal(64, 16) * np.float32(5e-9)
    return write(folder, HARMED, tiny=tiny, usual=(64, 16), fourier=(64, 8), frequencies=(16, 16), far=np.float32(2000))


def test_a_float16_file_keeps_in_float32_what_would_do_harm(tmp_path):
    converted = Converted(path := harmed(tmp_path), planned=True)
    assert set(converted.plan.harmed_by_float16) == {"tiny", "frequencies", "fourier"}
    assert converted.stored(Type.FLOAT16) == [(16, 64)]
    feed = {"x": normal(2, 64) * 100, "places": np.arange(16).reshape(2, 8)}
    actual = converted.run(feed)
    assert max(error(actual[name], values) for name, values in session(path)(feed).items()) < 1e-3


def test_the_scales_of_blocks_are_not_searched_as_float16_weights(tmp_path):
    """These would underflow, but the file holds only their products with the integers."""
    graph = """g (float[n, 64] x) => (float[n, 128] y) {
        w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }"""
    codes = np.random.default_rng(0).integers(-100, 100, (64, 128), np.int8)
    converted = Converted(write(tmp_path, graph, 21, q=codes, s=np.full((2, 128), 2.0**-17, "f")), planned=True)
    assert converted.plan.harmed_by_float16 == {}


def test_a_float16_file_that_is_far_from_the_exact_original_fails(tmp_path):
    check = Converted(harmed(tmp_path), weights="float16").check()
    assert check.verdict == "failed" and "small at" in check.reason and "by 100.0% RMS" in check.reason


def test_a_float16_table_may_be_the_result_of_a_branch(tmp_path):
    graph = """g (float[n, 8] x) => (float[n, 8] y) <int64[1] zero = {0}, int64 most = {32}> {
        count = Shape<end=1>(x) n = Squeeze(count) fits = LessOrEqual(n, most)
        p = If(fits) <then_branch = a () => (float[] t) { t = Identity(table) },
                      else_branch = b () => (float[] e) { e = Sin(x) }>
        rows = Slice(p, zero, count) y = Add(x, rows) }"""
    converted = Converted(path := write(tmp_path, graph, table=(32, 8)), weights="float16")
    assert Type.FLOAT16 in {tensor.type for graph in converted.read().subgraphs for tensor in graph.tensors}
    for rows in (3, 40, 32):
        feed = {"x": normal(rows, 8)}
        np.testing.assert_allclose(converted.run(feed)["y"], session(path)(feed)["y"], atol=1e-3)


@pytest.mark.heavy
def test_a_constant_that_was_folded_before_rounding_raises_no_alarm_and_hides_no_fault(tmp_path):
    graph = """g (float[n, 16, h, w] x) => (float[] y) {
        a = Conv(x, first) s = Sigmoid(a) centred = Sub(s, half) y = Conv(centred, kernel, bias) }"""
    weights = {"first": (16, 16, 1, 1), "kernel": (16, 16, 3, 3), "bias": (16,)}
    converted = Converted(write(tmp_path, graph, half=np.float32(0.5), **weights), weights="float16")
    check = converted.check()
    assert check.verdict == "passed" and any(result.superseded for result in check.checks), check.reason

    def shift_bias(lite):
        bias = lite.main.tensors[[op for op in lite.main.operators if op.kind == Operator.ADD][-1].inputs[1]]
        bias.buffer = lite.add_array(lite.contents(bias, np.float32) + np.float32(0.002))

    assert "put back" in converted.check_with(shift_bias).reason
