import random

import numpy as np
import onnx
import onnxruntime
import pytest
from support import GPT2, GPT2_CACHE, assert_same, command, fixed, normal, session, tokens, write

from onnxtf_shapefix import ConversionError, fix
from onnxtf_shapefix.analysis.shapes import expr as ex
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.passes.arithmetic import DimArithmetic

pytestmark = pytest.mark.quick

B, S = "batch_size", "sequence_length"


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    before, path = GPT2.read_bytes(), tmp_path_factory.mktemp("fix") / "fixed.onnx"
    done = command("fix", "-i", GPT2, "-o", path)
    assert done.returncode == 0, done.stderr
    assert GPT2.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    return path


def test_it_is_standard_onnx_and_equal_at_every_length(gpt2):
    onnx.checker.check_model(gpt2, full_check=True)
    assert onnx.load(gpt2).ir_version == onnx.load(GPT2).ir_version
    original, rewritten = session(GPT2), session(gpt2)
    for length in range(1, 65):
        assert_same(rewritten(feed := tokens(1 + length % 3, length)), original(feed))


def test_the_operands_that_it_writes(gpt2):
    nodes = {node.name.split("h.1/")[-1]: node for node in onnx.load(gpt2).graph.node}
    assert nodes["attn/c_attn/Reshape"].input[1] == f"shapefix/[{B}*{S}, 32]"
    assert nodes["attn/Reshape"].input[1] == f"shapefix/[{B}, {S}, 4, 8]"
    assert nodes["attn/Split"].input[1] == "shapefix/[32, 32, 32]"
    assert nodes["/model/transformer/h.0/attn/Slice_3".split("h.1/")[-1]].input[2] == f"shapefix/[{S}]"
    assert list(nodes[f"shapefix/[{B}*{S}]"].input) == [f"shapefix/[{B}]", f"shapefix/[{S}]"]
    assert list(nodes[f"shapefix/[{S}]"].input) == ["shapefix/shape(input_ids)", "shapefix/[1]"]


def test_no_exporter_shape_chain_is_left(gpt2):
    graph = onnx.load(gpt2).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert [node.input[0] for node in graph.node if node.op_type == "Shape"] == ["input_ids"]
    for node in (node for node in graph.node if node.op_type in ("Split", "Reshape", "Slice")):
        assert all(name in constants or name.startswith("shapefix/") for name in node.input[1:]), node.name
        if node.op_type == "Reshape":
            assert [(a.name, a.i) for a in node.attribute] == [("allowzero", 1)] and "-1" not in node.input[1]


def test_fixing_twice_changes_nothing(gpt2, tmp_path):
    fix(gpt2, tmp_path / "again.onnx", validate=False)
    assert (tmp_path / "again.onnx").read_bytes() == gpt2.read_bytes()


def test_tied_weights_are_stored_once(gpt2):
    assert [list(t.dims) for t in onnx.load(gpt2).graph.initializer if 256 in t.dims] == [[256, 32]]


def test_a_minus_one_survives_an_empty_tensor(tmp_path):
    graph = "g (float[n, past, 6] x) => (float[n, past, 2, 3] y) { y = Reshape(x, target) }"
    run = session(to_proto(fixed(write(tmp_path, graph, target=[0, 0, -1, 3]))))
    assert run({"x": normal(2, 0, 6)})["y"].shape == (2, 0, 2, 3)


def test_a_data_dependent_target_is_left_alone(tmp_path):
    graph = "g (float[n] x) => (float[?, 1] y) { i = NonZero(x) f = Cast<to=1>(i) y = Reshape(f, target) }"
    result = fix(write(tmp_path, graph, target=[-1, 1]), tmp_path / "fixed.onnx")
    assert [(change.node, change.declined) for change in result.report.changes] == [("Reshape", True)]


def with_default_optimisations(model):
    loaded = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feed: dict(zip([output.name for output in loaded.get_outputs()], loaded.run(None, feed), strict=True))


@pytest.mark.parametrize("shift", [1, -1, 2])
def test_a_roll_survives_onnxruntimes_optimiser(tmp_path, shift):
    graph = """g (float[n, seq] x) => (float[n, seq] y) {
        length = Shape<start=1>(x) rest = Mod(shift, length) cut = Sub(length, rest)
        tail = Slice(x, cut, length, one) head = Slice(x, zero, cut, one) y = Concat<axis=1>(tail, head) }"""
    run = with_default_optimisations(to_proto(fixed(write(tmp_path, graph, shift=[shift], zero=[0], one=[1]))))
    for length in (1, 2, 3, 8):
        assert_same(run({"x": normal(2, length)}), {"y": np.roll(normal(2, length), shift, 1)})


def test_any_formula_survives_onnxruntimes_optimiser(tmp_path):
    chooser, leaves = random.Random(0), [ex.symbol("a") + 1, ex.symbol("b") + 1, ex.symbol("a"), 1, 1, 2, -1, 3]

    def formula(depth):
        if not depth:
            return chooser.choice(leaves)
        left, right = formula(depth - 1), formula(depth - 1)
        quotient = left // chooser.choice(leaves[:2])
        return chooser.choice([left + right, left - right, left * right, quotient, ex.minimum(left, right)])

    for _ in range(150):
        analysis = analyse(load(write(tmp_path, "g (float[a, b] x) => (int64[2] y) { y = Shape(x) }")))
        model, dims = analysis.model, [formula(2), formula(3)]
        arithmetic = DimArithmetic(model, analysis.dims, analysis.facts)
        model.graph.nodes[0].op, model.graph.nodes[0].inputs = "Identity", [arithmetic.vector(dims)]
        arithmetic.insert()
        run = with_default_optimisations(to_proto(model))
        for a, b in [(0, 0), (0, 4), (1, 2), (6, 0), (5, 3)]:
            assert run({"x": normal(a, b)})["y"].tolist() == [ex.substitute(dim, {"a": a, "b": b}) for dim in dims]


def test_last_token_logits(tmp_path):
    fix(GPT2_CACHE, tmp_path / "fixed.onnx", last_token_logits=True)
    assert [
        d.dim_value or d.dim_param
        for d in onnx.load(tmp_path / "fixed.onnx").graph.output[0].type.tensor_type.shape.dim
    ][2] == 256
    run = session(to_proto(fixed(GPT2, last_token_logits=True)))
    np.testing.assert_allclose(run(tokens(2, 9))["logits"], session(GPT2)(tokens(2, 9))["logits"][:, -1:], 1e-4, 1e-5)
    with pytest.raises(ConversionError, match="needs a first output"):
        fixed(write(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"), last_token_logits=True)


def test_a_very_deep_graph_needs_no_recursion(tmp_path):
    nodes = " ".join(f"t{index + 1} = Tanh(t{index})" for index in range(5000))
    assert len(fixed(write(tmp_path, f"g (float[n] t0) => (float[n] t5000) {{ {nodes} }}")).graph.nodes) == 5000


def test_blocked_weights_give_exact_products_under_default_optimisations(tmp_path):
    graph = """g (float[n, 64] x) => (float[n, 8] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales) y = MatMul(x, w) }"""
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    codes = np.random.default_rng(0).integers(-8, 8, (64, 8)).astype(int4)
    path, feed = write(tmp_path, graph, 21, codes=codes, scales=(2, 8)), {"x": normal(5, 64)}
    [actual] = onnxruntime.InferenceSession(fix(path, tmp_path / "fixed.onnx").path).run(None, feed)
    assert_same({"y": actual}, session(path)(feed))


def test_a_full_sort_of_a_static_axis_is_freed_and_checked(tmp_path):
    body = "shape = Shape(x) k = Gather(shape, one) y, i = TopK<axis=1, largest=0>(x, k)"
    path = write(tmp_path, f"g (float[1, 12] x) => (float[1, 12] y) {{ {body} }}", one=np.array([1]))
    assert command("fix", "-i", path, "-o", tmp_path / "fixed.onnx", "--dynamic", "x:1=seq", "--assume").returncode == 0
    assert_same(session(tmp_path / "fixed.onnx")({"x": normal(1, 30)}), {"y": np.sort(normal(1, 30))})
