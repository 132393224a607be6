"""Small graphs through each real runtime, against onnxruntime."""

import itertools
import subprocess
import sys

import node_tests
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, fixed, in_process, normal, open_runner, session, write

from onnxtf_shapefix.errors import ConversionError, InternalError
from onnxtf_shapefix.ir.operators import OPERATORS
from onnxtf_shapefix.lowering import ops  # noqa: F401
from onnxtf_shapefix.lowering.op import LOWERINGS, UnsupportedError

pytestmark = pytest.mark.quick

NUMBERS = {"zero": [0], "one": [1], "two": [2], "end": [2**63 - 1], "yes": np.array(True)}
SIZES = [(2, 5), (1, 1), (3, 4), (1, 9)]
# name: (nodes from x[n, seq, 4] to y, weights)
GRAPHS = {
    "empty output": ("y = Slice(x, one, end, one)", {}),
    "empty intermediate": (
        "e = Slice(x, one, end, one) f = Slice(x, zero, zero, one) t = Tanh(e) y = Concat<axis=1>(t, f, x)", {},
    ),
    "constant sliced by the length": ("t = Slice(w, zero, length, zero) y = Add(x, t)", {"w": (12, 4)}),
    "only one branch runs": (
        """c = Greater(length, two)
        y = If(c) <then_branch = a () => (float[n, 1, 4] p) { p = Gather<axis=1>(x, two) },
                   else_branch = b () => (float[n, ?, 4] q) { q = Neg(x) }>""",
        {},
    ),
    "loop whose state grows": (
        """count = Squeeze(length)  first = Slice(x, zero, one, one)
        y = Loop(count, yes, first) <body = b (int64 i, bool c, float[n, ?, 4] s) => (bool d, float[n, ?, 4] t) {
            d = Identity(c) at = Unsqueeze(i, zero) to = Add(at, one) part = Slice(x, zero, to, one)
            t = Concat<axis=1>(s, part) }>""",
        {},
    ),
    "loop that appends to a list": (
        """count = Squeeze(length)  none = SequenceEmpty<dtype=1>()
        all = Loop(count, yes, none) <body = b (int64 i, bool c, seq(float[n, 4]) s) => (bool d, seq(float[n, 4]) t) {
            d = Identity(c) row = Gather<axis=1>(x, i) t = SequenceInsert(s, row) }>
        y = ConcatFromSequence<axis=1>(all)""",
        {},
    ),
    "split to a sequence": (
        "s = SplitToSequence<axis=2>(x, size) y = SequenceAt(s, index)", {"size": np.array(2), "index": np.array(1)},
    ),
    "scan": (
        """first = Gather<axis=1>(x, index)
        last, y = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
            scan_input_directions=[1],
            body = b (float[n, 4] s, float[n, 4] row) => (float[n, 4] t, float[n, 4] out)
                { t = Add(s, row) out = Tanh(t) }>""",
        {"index": np.array(0)},
    ),
    "grouped, dilated and depthwise convolutions": (
        """c = Transpose<perm=[0, 2, 1]>(x) a = Conv<group=2, dilations=[2], pads=[2, 2]>(c, w) r = Relu(a)
        d = Conv<group=4, strides=[2], pads=[1, 1]>(r, v) y = ConvTranspose<strides=[2], pads=[1, 0], group=2>(d, w)""",
        {"w": (4, 2, 3), "v": (4, 1, 3)},
    ),
    "pooling and resizing": (
        """i = Unsqueeze(x, one) p = AveragePool<kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2], ceil_mode=1>(i)
        m = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(p) y = Resize<mode="linear">(m, , scales)""",
        {"scales": np.float32([1, 1, 2, 1.5])},
    ),
    "bidirectional GRU": (
        't = Transpose<perm=[1, 0, 2]>(x) '
        'y = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>(t, w, r, b)',
        {"w": (2, 9, 4), "r": (2, 9, 3), "b": (2, 18)},
    ),
    "multi-query attention": (
        """q = Reshape(x, heads) qt = Transpose<perm=[0, 2, 1, 3]>(q) k = MatMul(x, w) ku = Unsqueeze(k, one)
        kt = Transpose<perm=[0, 1, 3, 2]>(ku) s = MatMul(qt, kt) p = Softmax(s) y = MatMul(p, ku)""",
        {"heads": [0, 0, 2, 2], "w": (4, 2)},
    ),
    "rank seven": (
        "u = Unsqueeze(x, axes) a = Mul(u, w) t = Transpose<perm=[6, 1, 0, 3, 5, 2, 4]>(a) "
        "y = Slice(t, zero, end, one, two)",
        {"axes": [2, 3, 4, 5], "w": (2, 1, 3, 1, 1)},
    ),
    "tile before a broadcast": (
        "t = Tile(x, twice) m = ReduceMean(t, one) y = Sub(t, m)",
        {"twice": [1, 2, 1]},
    ),
    "transpose of nothing": (
        "e = Slice(x, one, end, one) t = Transpose<perm=[0, 2, 1]>(e) s = Shape(e)"
        " u = Reshape<allowzero=1>(t, s) y = Concat<axis=1>(u, x)",
        {},
    ),
    "scatter of no rows": (
        """t = Transpose<perm=[1, 0, 2]>(x) count = Squeeze(length) r = Range(first, count, first) i = Unsqueeze(r, one)
        rest = Slice(t, one, end) u = Neg(rest) y = ScatterND(t, i, u)""",
        {"first": np.array(1)},
    ),
    "data-dependent dims": (
        "g = Greater(x, limit) i = NonZero(g) t = Transpose(i) y = GatherND(x, t)", {"limit": np.float32(-0.5)},
    ),
    "integer division and remainder": (
        "s = Mul(x, ten) i = Cast<to=7>(s) d = Div(i, three) m = Mod(i, three) "
        "a = Abs(d) b = Add(a, m) c = Add(b, d) y = Cast<to=1>(c)",
        {"ten": np.float32(10), "three": np.array(-3)},
    ),
    "an operator of onnx2tf's long tail": (
        "m = Slice(x, zero, one, one) s = Reshape(m, square) y = Det(s)", {"square": [0, 2, 2]},
    ),
    "a spectrogram": (
        "s = Reshape(x, signal) y = STFT(s, step, window)", {"signal": [0, -1, 1], "step": np.array(3), "window": (4,)},
    ),
    "a Fourier transform along the length": ("u = Unsqueeze(x, last) y = DFT<axis=1>(u)", {"last": [3]}),
    "a boolean that is cast and compared with 0": (
        "b = Greater(x, limit) i = Cast<to=7>(b) below = Less(i, zero) y = Where(below, limit, x)",
        {"limit": np.float32(0)},
    ),
    "a branch that returns two results of one node": (
        """c = Greater(length, two)
        p, q = If(c) <then_branch = a () => (float[] l, float[] r) { l, r = Split<axis=2, num_outputs=2>(x) },
                      else_branch = b () => (float[] s, float[] t) { t, s = Split<axis=2, num_outputs=2>(x) }>
        y = Sub(p, q)""",
        {},
    ),
    "one permutation inside a loop and after it": (
        """count = Squeeze(length) f = Transpose<perm=[0, 2, 1]>(x)
        r = Loop(count, yes, f) <body = b (int64 i, bool c, float[n, 4, seq] h) => (bool d, float[n, 4, seq] t) {
            d = Identity(c) p = Transpose<perm=[0, 2, 1]>(h) z = Softmax(p) a = Add(z, x)
            u = Transpose<perm=[0, 2, 1]>(a) t = Softmax(u) }>
        m = Softmax(r) y = Transpose<perm=[0, 2, 1]>(m)""",
        {},
    ),
    "an operator defined as a function": ("y = Mish(x)", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(tmp_path, runtime, name):
    nodes, weights = GRAPHS[name]
    graph = f"g (float[n, seq, 4] x) => (float[] y) {{ length = Shape<start=1, end=2>(x) {nodes} }}"
    path = write(tmp_path, graph, **NUMBERS, **weights)
    if "Det" in nodes and runtime != "saved_model":
        with pytest.raises(ConversionError, match="Det node") as caught:
            in_process(fixed(path), runtime, tmp_path)
        assert caught.type is ConversionError and "MatrixDeterminant" in str(caught.value)
        return
    run, oracle = in_process(fixed(path), runtime, tmp_path), session(path)
    for batch, length in SIZES:
        assert_same(run(feed := {"x": normal(batch, length, 4)}), oracle(feed))


def test_a_local_function_is_inlined(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 4] y) { y = local.Twice(x) }
    <domain: "local", opset_import: ["" : 18]> Twice (a) => (b) { b = Add(a, a) }"""
    run = in_process(fixed(write(tmp_path, graph)), "saved_model", tmp_path)
    assert_same(run({"x": normal(3, 4)}), {"y": 2 * normal(3, 4)})


def stopped_by_guard(runtime, rule=""):
    """Only a SavedModel can state the rule. Elsewhere a guard is a Gather or a Reshape that fails."""
    if runtime == "saved_model":
        return pytest.raises(tf.errors.InvalidArgumentError, match=f"the model requires that .*{rule}")
    return pytest.raises(
        RuntimeError, match="GATHER|RESHAPE" if runtime == "tflite" else "must match the product of shape"
    )


def test_past_the_bound_it_raises(tmp_path, runtime):
    graph = """g (float[n, seq, 4] x) => (float[n, seq, 4] y) { s = Shape<start=1, end=2>(x) e = Squeeze(s)
        r = Range(zero, e, one) t = Gather(w, r) y = Add(x, t) }"""
    run = in_process(fixed(write(tmp_path, graph, zero=np.array(0), one=np.array(1), w=(6, 4))), runtime, tmp_path)
    assert run({"x": normal(1, 6, 4)})["y"].shape == (1, 6, 4)
    with stopped_by_guard(runtime, "seq <= 6"):
        run({"x": normal(1, 7, 4)})


def test_inputs_that_disagree_on_a_shared_dim_raise(tmp_path, runtime):
    graph = (
        "g (float[n, 4] a, float[n, 4] b) => (float[?] y, float[?] z) { y = Reshape(a, flat) z = Slice(b, zero, end) }"
    )
    run = in_process(fixed(write(tmp_path, graph, flat=[-1], zero=[0], end=[3])), runtime, tmp_path)
    assert run({"a": normal(2, 4), "b": normal(2, 4)})["z"].shape == (2, 4)
    with stopped_by_guard(runtime, "all inputs agree on n"):
        run({"a": normal(2, 4), "b": normal(5, 4)})


def test_litert_keeps_no_memory_plan_from_a_length_of_one(tmp_path):
    graph = """g (float[n, seq, 8] x, float[n, 1, 8] g) => (float[n, seq, 8] y) {
        t = Tanh(x) s = Sigmoid(g) m = Mul(s, t) y = Tanh(m) }"""
    path = write(tmp_path, graph)
    run = in_process(fixed(path), "tflite", tmp_path)
    for batch, length in [(2, 30), (5, 1), (2, 4)]:
        assert_same(run(feed := {"x": normal(batch, length, 8), "g": normal(batch, 1, 8)}), session(path)(feed))


def test_litert_leaves_out_no_copy_in_a_second_call(tmp_path):
    """The fault needs malloc to hand a certain block on, so many interpreters are tried in a new process."""
    graph = """g (float[n, 8, 6] x) => (float[] y, float[] z) {
        y = Col2Im(x, small, block)
        z = Col2Im<strides=[2, 2], pads=[1, 1, 0, 1], dilations=[2, 1]>(x, large, block) }"""
    in_process(fixed(write(tmp_path, graph, small=[3, 4], large=[4, 5], block=[2, 2])), "tflite", tmp_path)
    script = """import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
for batch in range(2, 40):
    run = Interpreter(sys.argv[1]).get_signature_runner()
    print(*(run(x=np.ones((batch, 8, 6), np.float32))["y"].sum() / batch for _ in range(2)))"""
    sums = subprocess.check_output([sys.executable, "-c", script, next(tmp_path.glob("*.tflite"))], text=True)
    assert set(sums.split()) == {"48.0"}


ATTENDING = "e = Tanh(d) t = Transpose(e) s = MatMul(e, t) p = Softmax(s) y = MatMul(p, e)"
COPIES = {
    "after a cache": "k = CumSum(x, zero) all = Concat<axis=0>(past, k) d = CumSum(all, zero)",
    "of two results": "k = CumSum(x, zero) j = CumSum(past, zero) all = Concat<axis=0>(j, k) d = CumSum(all, zero)",
    **{
        f"once empty, {name}": f"k = {made} r = Reshape(k, narrow) c = CumSum(r, zero) d = Concat<axis=0>(n, c)"
        for name, made in {"within": "Tanh(past)", "from without": "CumSum(past, zero)"}.items()
    },
}


@pytest.mark.parametrize("name", COPIES)
def test_litert_leaves_out_no_copy_when_its_workspace_grows(tmp_path, name):
    graph = (
        f"g (float[m, 16] x, float[n, 16] past) => (float[] y) {{ n = Reshape(x, narrow) {COPIES[name]} {ATTENDING} }}"
    )
    path = write(tmp_path, graph, zero=np.array(0), narrow=[-1, 8])
    in_process(fixed(path), "tflite", tmp_path)
    for before, after in itertools.product([0] if "empty" in name else [1, 2], range(1, 9)):
        run = open_runner("tflite", next(tmp_path.glob("*.tflite"))).run
        for past in (before, after):
            assert_same(run(feed := {"x": normal(1, 16), "past": normal(past, 16)}), session(path)(feed))


def test_litert_divides_integers_of_64_bits(tmp_path):
    path = write(tmp_path, "g (int64[n] x) => (int64[n] y) { y = Div(x, three) }", three=np.array(3))
    results = in_process(fixed(path), "tflite", tmp_path)({"x": np.array([-7, 2**40, 2**63 - 1])})
    assert results["y"].tolist() == [-2, 2**40 // 3, (2**63 - 1) // 3]


def test_litert_gives_out_unsigned_integers_of_64_bits(tmp_path):
    path = write(tmp_path, "g (uint64[n] x) => (uint64[n] y) { y = Add(x, x) }")
    results = in_process(fixed(path), "tflite", tmp_path)({"x": np.uint64([3, 2**62 + 1])})
    assert results["y"].tolist() == [6, 2**63 + 2]


@pytest.mark.parametrize(("axis", "shape"), [(0, "n, 2, 2"), (-1, "3, n")])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_slices(tmp_path, runtime, axis, shape, is_sorted):
    graph = f"""g (float[{shape}] x) => (float[] y, int64[?] firsts, int64[?] inverse, int64[?] counts) {{
        y, firsts, inverse, counts = Unique<axis={axis}, sorted={is_sorted}>(x) }}"""
    path, random = write(tmp_path, graph), np.random.default_rng(0)
    run = in_process(fixed(path), runtime, tmp_path)
    for count in (1, 5, 40):
        feed = {"x": np.float32(random.integers(-1, 1, (count, 2, 2) if axis == 0 else (3, count)))}
        assert_same(run(feed), session(path)(feed))


def test_the_table_says_which_operators_have_a_lowering():
    assert set(LOWERINGS) == {key for key, operator in OPERATORS.items() if operator.is_lowered}


def sampled_node_tests():
    """The first test of each operator that must pass, and the first of each other outcome.

    scripts/node_tests.py runs them all, in every runtime.
    """
    chosen = {}
    for name, op in node_tests.cases(["*"]).items():
        for runtime in ("saved_model", "tflite", "tfjs"):
            expected = node_tests.expected_outcome(name, runtime)
            marks = [pytest.mark.node] if runtime == "tfjs" else []
            chosen.setdefault(op if expected.kind == "passed" else expected, pytest.param(name, runtime, marks=marks))
    return list(chosen.values())


@pytest.mark.parametrize(("name", "runtime"), sampled_node_tests())
def test_onnx_node_test(name, runtime):
    outcome, expected = node_tests.run_case(name, runtime), node_tests.expected_outcome(name, runtime)
    if expected.kind == "differs" and "[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED" in outcome.reason:
        pytest.skip("the answer is onnxruntime's, and this release of it has no such kernel")
    assert outcome.meets(expected), outcome


def raising(error):
    def lowering(op):
        raise error

    return lowering


@pytest.mark.parametrize(
    ("error", "kind"), [(IndexError("planted"), "crashed"), (UnsupportedError("planted"), "refused")], ids=str
)
def test_a_lowering_that_raises_does_not_meet_its_expected_outcome(monkeypatch, error, kind):
    monkeypatch.setitem(LOWERINGS, ("", "TopK"), raising(error))
    outcome = node_tests.run_case("test_top_k", "saved_model")
    assert outcome.meets(node_tests.Outcome(kind, "planted"))
    assert not outcome.meets(node_tests.expected_outcome("test_top_k", "saved_model"))


@pytest.mark.parametrize(
    ("error", "expected"), [(KeyError("planted"), InternalError), (SystemExit(1), ConversionError)]
)
def test_a_handler_that_crashes_is_told_from_one_that_gives_up(tmp_path, monkeypatch, error, expected):
    def make_node(**_):
        raise error

    monkeypatch.setattr("onnx2tf.ops.Det.make_node", make_node)
    path = write(tmp_path, "g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    with pytest.raises(ConversionError, match="Det node") as caught:
        in_process(fixed(path), "saved_model", tmp_path)
    assert caught.type is expected


def test_a_crash_of_the_litert_converter_is_no_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.lite.TFLiteConverter, "convert", raising(ValueError("planted")))
    with pytest.raises(InternalError, match="converter crashed.*planted"):
        in_process(fixed(write(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }")), "tflite", tmp_path)


def test_a_refusal_names_the_node_that_failed_and_no_other_of_its_type(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, ("", "Abs"), lambda op: tf.cast(tf.cast(op.input(), tf.uint64), tf.float32))
    graph = "g (float[n] x) => (int32[n] a, float[n] b) { a = Cast<to=6>(x) b = Abs(x) }"
    with pytest.raises(ConversionError, match=r"for this: Abs node 'Abs' needs Cast\. "):
        in_process(fixed(write(tmp_path, graph)), "tflite", tmp_path)
