"""An ill-conditioned model: a right artifact passes, and a wrong one does not."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from support import normal, parse, spoil_conversions, write
from tiny_decoders import write_decoder

from onnxtf_shapefix import ValidationError, convert, pipeline, validate
from onnxtf_shapefix.onnx_io.exporter import clone

pytestmark = pytest.mark.heavy

F = np.float32
# As in a vocoder: a pitch is summed to a phase of many thousand turns, whose sine goes through further layers.
VOCODER = """g (float[1, n, 64] x) => (float[1, n, 64] y) {
    h = MatMul(x, before) pitch = Mul(h, rate) phase = CumSum(pitch, time) wave = Sin(phase)
    mixed = MatMul(wave, after) y = Tanh(mixed) }"""
WEIGHTS = {"before": normal(64, 64) / 8, "after": normal(65, 64)[1:] / 8, "rate": F(30000), "time": np.array(1)}
LENGTHS = [3, 20]


def spoil(monkeypatch, name, factor, copies_too):
    pack, conversions = pipeline.pack, []

    def spoilt(model):
        conversions.append(copy := clone(model))
        for node in copy.graph.nodes if copies_too or len(conversions) == 1 else ():
            for index, tensor in enumerate(node.inputs):
                if tensor.name == name:
                    node.inputs[index] = gs.Constant(name, np.asarray(tensor.values * F(factor), tensor.dtype))
        return pack(copy)

    spoil_conversions(monkeypatch, spoilt)


def test_every_format_passes_segment_by_segment(tmp_path):
    report = convert(write(tmp_path, VOCODER, **WEIGHTS), tmp_path / "out", to="onnx,saved_model,tflite")
    assert [check.verdict for check in report.artifacts] == ["passed"] * 4
    for check in report.artifacts:
        assert any("fed to onnxruntime at 1 tensors" in note for note in check.notes)
        assert sum(probe.status == "match" for probe in check.probes) >= 10


@pytest.mark.parametrize(
    ("weight", "copies_too", "reason"),
    [
        ("before", True, r"segment by segment, at n=3 \(length 3\): phase: off by"),
        ("before", False, "y: off by"),
        ("after", True, "y: off by"),
        ("after", False, "y: off by"),
    ],
)
def test_a_weight_that_is_one_percent_off_fails(tmp_path, monkeypatch, weight, copies_too, reason):
    spoil(monkeypatch, weight, 1.01, copies_too)
    with pytest.raises(ValidationError, match=f"failed: .*{reason}"):
        convert(write(tmp_path, VOCODER, **WEIGHTS), tmp_path / "out", to="onnx", lengths=LENGTHS)


def test_without_our_conversion_other_values_leave_it_unverified(tmp_path):
    path = write(tmp_path, VOCODER, **WEIGHTS)
    onnx.save(parse(VOCODER, **WEIGHTS | {"before": np.nextafter(WEIGHTS["before"], F(9))}), tmp_path / "other.onnx")
    [check] = validate(path, tmp_path / "other.onnx", lengths=LENGTHS).artifacts
    assert check.verdict == "unverified" and "the model is ill-conditioned" in check.reason


def test_a_well_conditioned_model_is_compared_whole(tmp_path):
    path = write(tmp_path, VOCODER, **WEIGHTS | {"rate": F(1)})
    [check] = convert(path, tmp_path / "out", to="onnx", lengths=LENGTHS).artifacts
    assert check.verdict == "passed" and not any("segment" in note for note in check.notes)


def test_an_error_that_explodes_without_an_angle_is_found_after_a_miss(tmp_path):
    graph = VOCODER.replace("wave = Sin(phase)", "whole = Floor(phase) wave = Sub(phase, whole)")
    [check] = convert(write(tmp_path, graph, **WEIGHTS), tmp_path / "out", to="tflite", weights="float32").artifacts
    assert check.verdict == "passed"


def with_outlier_channels(folder):
    """A small ill-conditioned term, and a few large channels. An integer file scales those, which rounds otherwise."""
    graph = VOCODER.replace("h = MatMul(x, before)", "uneven = Mul(x, gains) h = MatMul(uneven, before)")
    graph = graph.replace("y = Tanh(mixed)", "term = Mul(mixed, tenth) y = Add(h, term)")
    gains = F(np.where(np.arange(64) % 16, 1, 300))
    weights = {"gains": gains, "before": WEIGHTS["before"] / gains[:, None], "tenth": F(0.1)}
    return write(folder, graph, **WEIGHTS | weights)


def test_an_integer_file_is_instrumented_with_its_own_transforms(tmp_path):
    path = with_outlier_channels(tmp_path)
    [check] = convert(path, tmp_path / "out", to="tflite", weights="int8", lengths=LENGTHS).artifacts
    assert any("outlier channels: 1 " in note for note in check.notes)
    verdicts = {result.name: result.verdict for result in check.checks}
    assert verdicts["with the float weights put back, segment by segment"] == check.verdict == "passed"


@pytest.mark.parametrize("copies_too", [True, False])
def test_an_integer_file_with_a_weight_one_percent_off_fails(tmp_path, monkeypatch, copies_too):
    spoil(monkeypatch, "gains", 1.01, copies_too)
    with pytest.raises(ValidationError, match="failed: with the float weights put back, .* off by"):
        convert(with_outlier_channels(tmp_path), tmp_path / "out", to="tflite", weights="int8", lengths=LENGTHS)


# A static file's normalisation is rewritten for float16, so it rounds otherwise than a dynamic one's.
NORMALISED = VOCODER.replace("h = MatMul(x, before)", "z = LayerNormalization(x, g) h = MatMul(z, before)")
FLATTENED = VOCODER.replace("[1, n", "[b, n").replace(
    "wave = Sin(phase)", "rows = Reshape(phase, flat) sines = Sin(rows) size = Shape(x) wave = Reshape(sines, size)"
)


@pytest.mark.parametrize(
    ("graph", "weights", "to"),
    [
        (NORMALISED, {"g": normal(64)}, "tflite_static"),
        pytest.param(NORMALISED, {"g": normal(64)}, "litertjs", marks=pytest.mark.node),
        (FLATTENED, {"flat": np.array([-1, 64])}, "tflite_static"),
    ],
    ids=["static", "in LiteRT.js", "with a flattened batch"],
)
def test_a_static_file_passes_segment_by_segment(tmp_path, graph, weights, to):
    path = write(tmp_path, graph, **WEIGHTS | weights)
    [check] = convert(path, tmp_path / "out", to=to, static_lengths=[8]).artifacts
    assert (check.checks[0].name, check.checks[0].verdict, check.verdict) == ("segment by segment", "passed", "passed")


def with_unstable_scores(folder):
    bias = """rate = Constant<value_float = 30000.0>() phase = Mul(q, rate) wave = Sin(phase)
        third_axis = Constant<value_ints = [3]>() slope = ReduceMax(wave, third_axis)
        k_float = Cast<to = 1>(keys) bias = Mul(slope, k_float)"""
    return write_decoder(folder, bias)


def test_a_static_decoder_passes_segment_by_segment(tmp_path):
    [check] = convert(
        with_unstable_scores(tmp_path), tmp_path / "out", to="tflite_static", static_lengths=[8]
    ).artifacts
    assert (check.checks[0].name, check.checks[0].verdict, check.verdict) == ("segment by segment", "passed", "passed")


@pytest.mark.parametrize(("weight", "copies_too"), [("wq", True), ("wq", False), ("out", True)])
def test_a_static_decoder_with_a_weight_one_percent_off_fails(tmp_path, monkeypatch, weight, copies_too):
    spoil(monkeypatch, weight, 1.01, copies_too)
    with pytest.raises(ValidationError, match="failed: .*(phase|y): off by"):
        convert(with_unstable_scores(tmp_path), tmp_path / "out", to="tflite_static", static_lengths=[8])
