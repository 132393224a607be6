import json

import numpy as np
import onnx
import pytest
from frozen_programs import ASKED, END, attention, export, mask, offsets, pooled, rotary, sliced
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException
from support import GPT2, GPT2_STATIC, assert_same, command, fixed, in_process, normal, session, tokens, write

from onnxtf_shapefix import BadInputError, ConversionError, ValidationError, convert, fix, inspect, validate
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.preparing import prepare

pytestmark = pytest.mark.quick

FREE = ["x:1=seq"]


def freed(path, **options):
    return session(to_proto(fixed(path, assume=True, **options)))


def test_a_static_gpt2_traced_at_its_head_size(tmp_path):
    dynamic = ["input_ids:1=seq", "input_ids:0=batch"]
    report = fix(GPT2_STATIC, tmp_path / "fixed.onnx", dynamic=dynamic, assume=True).report
    assert report.inspection.inputs[1].shape == ["batch", "seq"] and report.inspection.bounds == ["seq <= 64"]
    evidence = {probe.evidence for probe in report.artifacts[0].probes if probe.status == "match"}
    assert evidence == {"original", "original, padded", "original, row by row", "repaired"}
    for batch, length in [(1, 1), (3, 8), (2, 33), (1, 64)]:
        assert_same(
            {"logits": session(GPT2)(tokens(batch, length))["logits"]},
            session(tmp_path / "fixed.onnx")(tokens(batch, length)),
        )
    assert validate(GPT2_STATIC, tmp_path / "fixed.onnx", dynamic=dynamic, assume=True).passed


def test_a_contradicted_dim_is_found_and_followed_not_matched_by_number(tmp_path):
    graph = """g (float[batch, seq, 16] x) => (float[batch, seq, 16] y) {
        flat = Reshape(x, rows) h = MatMul(flat, w) heads = Reshape(h, split)
        p = Softmax(heads) y = Reshape(p, whole) }"""
    path = write(tmp_path, graph, w=(16, 16), rows=[16, 16], split=[4, 4, 4, 4], whole=[4, 4, 16])
    with pytest.raises(ConversionError, match="--traced"):
        fixed(path)
    result = inspect(path, traced={"seq": 4})
    assert result.traced == {"seq": 4, "batch": 4}
    assert [node.readings for node in result.frozen] == [
        ["[batch*seq, 16]"],
        ["[batch, seq, 4, 4]"],
        ["[batch, seq, 16]"],
    ]


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        (np.arange(2, 7), lambda n: np.arange(2, 2 + n)),
        (np.full((5, 5), 3), lambda n: np.full((n, n), 3)),
        (np.tril(np.ones((5, 5))), lambda n: np.tril(np.ones((n, n)))),
        (np.tril(np.triu(np.ones((5, 5)), -1)), lambda n: np.tril(np.triu(np.ones((n, n)), -1))),
        (np.arange(5) - np.arange(5)[:, None], lambda n: np.arange(n) - np.arange(n)[:, None]),
    ],
    ids=["range", "fill", "triangle", "band", "distances"],
)
def test_known_forms_are_rebuilt(tmp_path, constant, expected):
    graph = (
        "g (float[1, 5, 3] x) => (float[1, 5, 5] y) { t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) y = Add(s, c) }"
    )
    run = freed(write(tmp_path, graph, c=np.float32(constant)), dynamic=FREE)
    for length in (1, 3, 11):
        np.testing.assert_array_equal(
            run({"x": np.zeros((1, length, 3), np.float32)})["y"][0],
            np.broadcast_to(expected(length), (length, length)),
        )


@pytest.mark.heavy
def test_a_folded_table_is_sliced_and_bounds_every_format(tmp_path):
    path = write(tmp_path, "g (float[1, 6, 3] x) => (float[1, 6, 3] y) { y = Add(x, table) }", table=(1, 6, 3))
    report = convert(path, tmp_path / "out", to="onnx,saved_model,tflite", dynamic=FREE, assume=True)
    assert report.inspection.bounds == ["seq <= 6"]
    for artifact in report.artifacts:
        assert [probe.sizes for probe in artifact.probes if probe.status == "raised"] == [{"seq": 7}]


def test_padding_to_a_fixed_length_does_not_crop(tmp_path):
    graph = "g (float[1, 5] x) => (float[1, 2] y) { p = Pad(x, pads) y = MatMul(p, w) }"
    path = write(tmp_path, graph, pads=[0, 0, 0, 3], w=(8, 2))
    run = freed(path, dynamic=FREE)
    assert_same(run({"x": normal(1, 2)}), session(path)({"x": np.pad(normal(1, 2), [(0, 0), (0, 3)])}))
    with pytest.raises(RuntimeException, match="Reshape"):
        run({"x": normal(1, 9)})


@pytest.mark.parametrize(
    ("nodes", "weights", "readings", "second"),
    [
        ("a, y = Split<axis=1>(x, c)", [2, 5], ["[seq - 5, 5]", "[2, seq - 2]"], lambda x: x[:, 2:]),
        ("y = Gather<axis=1>(x, c)", np.array(6), ["6", "seq - 1"], lambda x: x[:, -1]),
        ("s = ReduceSum(x, one) y = Div(s, c)", np.float32(7), ["7", "seq"], lambda x: x.mean(1, keepdims=True)),
        ("y = Add(x, c)", np.float32(np.arange(-6, 1)[:, None]),
         ["it counts from a fixed start", "its start moves with seq"], lambda x: x + np.arange(-9, 1)[:, None]),
    ],
    ids=["split", "last index", "divisor", "range from the end"],
)  # fmt: skip
def test_what_the_graph_cannot_settle_is_asked(tmp_path, nodes, weights, readings, second):
    path = write(tmp_path, f"g (float[1, 7, 3] x) => (float[] y) {{ {nodes} }}", c=weights, one=[1])
    [question] = [node for node in inspect(path, dynamic=FREE).frozen if len(node.readings) > 1]
    assert question.readings == readings
    with pytest.raises(ConversionError, match=f"--reading {question.node}=2"):
        fixed(path, dynamic=FREE)
    assert_same(
        freed(path, dynamic=FREE, readings={question.node: 2})({"x": normal(1, 10, 3)}), {"y": second(normal(1, 10, 3))}
    )
    with pytest.raises(BadInputError, match="choose from 1 to 2"):
        fixed(path, dynamic=FREE, readings={question.node: 3})


def test_shapes_downstream_settle_a_split(tmp_path):
    graph = "g (float[1, 7, 3] x) => (float[] y) { a, b = Split<axis=1>(x, c) y = Mul(a, b) }"
    assert inspect(write(tmp_path, graph, c=[1, 6]), dynamic=FREE).frozen[0].readings == ["[1, seq - 1]"]


def test_weights_for_each_position_are_refused(tmp_path):
    path = write(tmp_path, "g (float[1, seq, 3] x) => (float[1, 2] y) { f = Flatten(x) y = MatMul(f, w) }", w=(21, 2))
    done = command("fix", "-i", path, "-o", tmp_path / "fixed.onnx")
    assert done.returncode == 3 and "frozen at seq = 7" in done.stderr and "-ois" in done.stderr
    assert fix(path, tmp_path / "fixed.onnx", input_shapes={"x": [1, 7, 3]}).report.passed


def test_channels_that_are_declared_dynamic_are_not_a_frozen_length(tmp_path):
    result = inspect(write(tmp_path, "g (float[n, c, t] x) => (float[n, 2, ?] y) { y = Conv(x, w) }", w=(2, 3, 1)))
    assert (result.inputs[0].shape, result.traced) == (["n", 3, "t"], {})


def saved(folder, program):
    onnx.save(export(program, 12), folder / "model.onnx")
    return folder / "model.onnx"


def true_answers(folder, program, lengths=(5, 40)):
    for length in lengths:
        feed = {"x": normal(1, length, 4)}
        np.savez(folder / f"{length}.npz", **feed, **session(export(program, length))(feed))
    return [folder / f"{length}.npz" for length in lengths]


def assert_follows(run, program):
    for length in (6, 17, 31):
        feed = {"x": normal(1, length, 4)}
        assert_same(run(feed), session(export(program, length))(feed))


def wide_window(length):
    return attention(mask((offsets(length) <= 0) & (offsets(length) > -19)))


def padded_mean(length):
    nodes = "p = Pad(x, pads) s = ReduceSum(p, one) m = Div(s, c) y = Add(p, m)"
    return nodes, {"pads": [0, 0, 0, 0, -length % 8, 0], "one": [1], "c": np.float32(length - 1)}


def test_assumptions_are_printed_and_stored(tmp_path):
    arguments = ["-i", saved(tmp_path, wide_window), "--dynamic", *FREE]
    report = json.loads(command("fix", *arguments, "-o", tmp_path / "fixed.onnx", "--json", "--assume").stdout)
    assert report["verdict"] == "passed"
    assert [(item["kind"], item["nodes"]) for item in report["assumptions"]] == [
        ("window", ["Softmax"]),
        ("lengths", []),
    ]
    assert "--feed" in report["assumptions"][-1]["remedy"]
    assert "sizes other than seq = 12 rest on the repair" in command("inspect", *arguments).stdout
    assert inspect(GPT2).assumptions == []


@pytest.mark.parametrize(
    ("program", "chosen"),
    [
        (wide_window, ["a window of 19"]),
        (padded_mean, ["up to a multiple of 8", "seq - 1"]),
        (lambda n: rotary(n, wide_window(n)[1]["b"]), ["any length", "a window of 19"]),
        (lambda n: sliced(-(n // 4), END), ["-(seq // 4)"]),
    ],
    ids=["window", "two questions", "rotary decoder", "last quarter"],
)
def test_true_answers_choose_the_readings(tmp_path, program, chosen):
    options = make_options({"dynamic": FREE, "feeds": true_answers(tmp_path, program)})
    prepared = prepare(saved(tmp_path, program), options)
    *specific, general = prepared.inspection.assumptions
    assert [item.statement.rpartition(": ")[2] for item in specific if item.kind == "reading"] == chosen
    assert general.statement == "evidence covers seq <= 40, by the outputs in --feed"
    assert_follows(session(to_proto(prepared.fixed(options)[0])), program)


def test_answers_that_fit_two_readings_settle_nothing(tmp_path):
    program = ASKED["second half"]
    with pytest.raises(ConversionError, match="Add a file with seq = 11"):
        fixed(saved(tmp_path, program), dynamic=FREE, feeds=true_answers(tmp_path, program, [24]))


def test_answers_fail_a_repair_that_they_contradict(tmp_path):
    def branching(length):
        return "y = Tanh(x)" if length > 16 else "y = Relu(x)", {}

    path, feeds = saved(tmp_path, branching), true_answers(tmp_path, branching)
    with pytest.raises(ValidationError, match="seq=40"):
        fix(path, tmp_path / "fixed.onnx", dynamic=FREE, feeds=feeds)
    assert not (tmp_path / "fixed.onnx").exists()


def test_one_flag_serves_every_layer(tmp_path):
    def twice(length):
        return "a = Div(x, c) b = Tanh(a) y = Div(b, c)", {"c": np.float32(length)}

    assert_follows(freed(saved(tmp_path, twice), dynamic=FREE, readings={"Div*": 2}), twice)


@pytest.mark.parametrize(("op", "reduce"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_adaptive_pooling_has_pytorch_s_windows(tmp_path, op, reduce):
    model = fixed(saved(tmp_path, lambda _: pooled(op, 3)), dynamic=FREE, readings={op: 2}, assume=True)
    for run in (session(to_proto(model)), in_process(model, "tflite", tmp_path / "out")):
        for length in (1, 3, 10, 12):
            x = normal(1, length, 4)
            parts = [reduce(x[:, part * length // 4 : -(-(part + 1) * length // 4)], axis=1) for part in range(4)]
            assert_same(run({"x": x}), {"y": np.stack(parts, axis=-1)})


def test_a_skip_connection_settles_a_pooling(tmp_path):
    def u_net(length):
        nodes = """t = Transpose<perm=[0, 2, 1]>(x) p = MaxPool<kernel_shape=[2], strides=[2]>(t)
            u = Resize(p, "", scales) y = Add(t, u)"""
        return nodes, {"scales": np.float32([1, 1, 2])}

    feed = {"x": normal(1, 20, 4)}
    assert_same(freed(saved(tmp_path, u_net), dynamic=FREE)(feed), session(export(u_net, 20))(feed))


def test_a_masked_mean_is_not_asked_about(tmp_path):
    graph = """g (float[1, 12, 4] x, float[1, 12, 1] mask) => (float[] y) {
        h = MatMul(x, w) m = Mul(h, mask) s = ReduceSum(m, one) n = ReduceSum(mask, one)
        c = Max(n, tiny) y = Div(s, c) }"""
    path = write(tmp_path, graph, w=(4, 4), one=[1], tiny=np.float32(1e-9))
    assert [item.kind for item in inspect(path, dynamic=FREE).assumptions if item.nodes] == []
    assert freed(path, dynamic=FREE)({"x": normal(1, 7, 4), "mask": np.ones((1, 7, 1), np.float32)})["y"].shape == (
        1,
        1,
        4,
    )


@pytest.mark.parametrize(
    ("program", "readings"),
    [
        (
            lambda n: (
                'p = Resize<mode="linear">(c, "", "", sizes) y = Add(x, p)',
                {"c": (1, 7, 4), "sizes": [1, n, 4]},
            ),
            {},
        ),
        (lambda n: attention(mask(offsets(n) <= 0), np.log(n)), {"Mul": 2}),
    ],
    ids=["interpolated positions", "logarithmic attention"],
)
def test_the_padded_original_does_not_judge_values_that_follow_the_length(tmp_path, program, readings):
    report = fix(saved(tmp_path, program), tmp_path / "fixed.onnx", dynamic=FREE, readings=readings, assume=True).report
    assert {probe.evidence for probe in report.artifacts[0].probes} == {"original", "repaired"}
    assert_follows(session(tmp_path / "fixed.onnx"), program)
