import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException
from support import GPT2, GPT2_STATIC, assert_same, command, fixed, normal, session, tokens, write

from onnxtf_shapefix import BadInputError, ConversionError, convert, fix, inspect, validate
from onnxtf_shapefix.onnx_io.exporting import to_proto

FREE = ["x:1=seq"]


def freed(path, **options):
    return session(to_proto(fixed(path, **options)))


def test_a_static_gpt2_traced_at_its_head_size(tmp_path):
    dynamic = ["input_ids:1=seq", "input_ids:0=batch"]
    report = fix(GPT2_STATIC, tmp_path / "fixed.onnx", dynamic=dynamic).report
    assert report.inspection.inputs[1].shape == ["batch", "seq"] and report.inspection.bounds == ["seq <= 64"]
    evidence = {probe.evidence for probe in report.artifacts[0].probes if probe.status == "match"}
    assert evidence == {"original", "original, padded", "original, row by row", "repaired"}
    for batch, length in [(1, 1), (3, 8), (2, 33), (1, 64)]:
        assert_same(
            {"logits": session(GPT2)(tokens(batch, length))["logits"]},
            session(tmp_path / "fixed.onnx")(tokens(batch, length)),
        )
    assert validate(GPT2_STATIC, tmp_path / "fixed.onnx", dynamic=dynamic).passed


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
        (np.tril(np.triu(np.ones((5, 5)), -2)), lambda n: np.tril(np.triu(np.ones((n, n)), -2))),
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


def test_a_folded_table_is_sliced_and_bounds_every_format(tmp_path):
    path = write(tmp_path, "g (float[1, 6, 3] x) => (float[1, 6, 3] y) { y = Add(x, table) }", table=(1, 6, 3))
    report = convert(path, tmp_path / "out", to="onnx,saved_model,tflite", dynamic=FREE)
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


def test_a_wrong_reading_is_caught_by_the_padded_original(tmp_path):
    model = onnx.load(GPT2_STATIC)
    model.graph.node[-1].output[0] = "unscaled"
    model.graph.node.extend([onnx.helper.make_node("Mul", ["unscaled", "eight"], ["logits"], "scale")])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(8), "eight"))
    onnx.save(model, tmp_path / "model.onnx")
    done = command(
        "fix",
        "-i",
        tmp_path / "model.onnx",
        "-o",
        tmp_path / "fixed.onnx",
        "--dynamic",
        "input_ids:1=seq",
        "--reading",
        "scale=2",
    )
    assert done.returncode == 1 and "against the original, padded" in done.stdout
    assert not (tmp_path / "fixed.onnx").exists()
