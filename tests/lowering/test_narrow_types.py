"""Types that a runtime lacks: the result is right, or the graph raises, or the model is refused."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, fixed, in_process, session, write

from onnxtf_shapefix import inspect
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.errors import ConversionError
from onnxtf_shapefix.ir.model import onnx_type
from onnxtf_shapefix.lowering.narrowing import casts_that_round, overflowing_nodes

SHORT_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]


def test_casts_and_quantisers_round_as_their_type_does(tmp_path, runtime):
    types = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in SHORT_FLOATS}
    nodes = [f"c{name} = Cast<to={onnx_type(t)}>(x) {name}_ = Cast<to=1>(c{name})" for name, t in types.items()]
    nodes += ["o = Cast<to=17, saturate=0>(x) unsaturated = Cast<to=1>(o)"]
    nodes += ["q = QuantizeLinear(x, scale, zero) quantised = DequantizeLinear(q, scale, zero)"]
    nodes += ["d = Cast<to=11>(x) h = Cast<to=10>(d) from_float64 = Cast<to=1>(h)"]
    names = [*(f"{name}_" for name in types), "unsaturated", "quantised", "from_float64"]
    outputs = ", ".join(f"float[n] {name}" for name in names)
    e4m3 = types["float8_e4m3fn"]
    graph = f"g (float[n] x) => ({outputs}) {{ {' '.join(nodes)} }}"
    path = write(tmp_path, graph, 23, scale=np.float32(0.25), zero=np.zeros((), e4m3))
    # Every float16, the ties between neighbours, and the floats on either side of those.
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520, 1e30, 3.4e38]])
    x = np.float32([*x, *-x[::7], np.nan])
    results = in_process(fixed(path), runtime, tmp_path)({"x": x})
    with np.errstate(over="ignore", invalid="ignore"):
        for name, dtype in types.items():
            largest = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
            expected = np.clip(x, -largest, largest).astype(dtype).astype(np.float32)
            np.testing.assert_array_equal(results[f"{name}_"][:-1], expected[:-1], name)
        np.testing.assert_array_equal(results["from_float64"], results["float16_"])
        np.testing.assert_array_equal(results["unsaturated"], x.astype(e4m3).astype(np.float32))
        np.testing.assert_array_equal(results["quantised"], np.clip(x * 4, -448, 448).astype(e4m3).astype("f") / 4)


@pytest.mark.parametrize(
    ("after", "rounds"),
    [
        ("y = MatMul(h, w)", False),
        ("y = Sub(h, large)", True),
        ("t = Transpose(h) y = Floor(t)", True),
        ("back = Cast<to=1>(h) error = Sub(x, back) y = Cast<to=10>(error)", True),
    ],
)
def test_in_a_float16_model_a_cast_rounds_where_that_is_magnified(tmp_path, after, rounds):
    graph = f"g (float[n, 4] x, float16[4, 4] w) => (float16[] y) {{ h = Cast<to=10>(x) {after} }}"
    analysis = analyse(fixed(write(tmp_path, graph, large=np.float16(384))))
    assert ("h" in casts_that_round(analysis)) == rounds


FLOAT64_NUMBERS = {
    "zero": [0], "one": [1], "epoch": np.array(1.7e9), "latitude": np.array(47.6), "spread": np.array(1e-4),
    "half": np.array(0.5), "weights": np.array([[0.3, -1], [2, 0.1]]), "difference": np.array([[1.0], [-1]]),
}  # fmt: skip


@pytest.mark.parametrize(
    ("nodes", "refused"),
    [
        ("first = Slice(t, zero, one, one) y = Sub(t, first)", "Sub"),
        ("m = ReduceMean(t, one) minus = Neg(m) y = Add(t, minus)", "Add"),
        ("y = Sub(t, epoch)", "Sub"),
        ("seconds = Cast<to=11>(i) y = Sub(seconds, epoch)", "Sub"),
        ("positions = Cast<to=11>(i) y = Sin(positions)", None),
        ("d = Sub(t, latitude) y = Div(d, spread)", "Sub"),
        ("y = Mod<fmod=1>(t, latitude)", "Mod"),
        ("turns = Mul(t, half) y = Sin(turns)", "Sin"),
        ("y = MatMul(t, difference)", "MatMul"),
        ("d = Sub(t, half) p = MatMul(d, weights) s = Tanh(p) y = Softmax(s)", None),
        ("f = Cast<to=1>(t) d = Cast<to=11>(f) y = Sin(d)", None),
    ],
)
def test_what_needs_float64_is_kept_out_of_runtimes_without_it(tmp_path, nodes, refused):
    path = write(tmp_path, f"g (double[n, 2] t, int64[n] i) => (double[] y) {{ {nodes} }}", **FLOAT64_NUMBERS)
    obstacles = inspect(path).obstacles
    assert [o.operator for o in obstacles] == ([f"{refused} at float64 precision"] if refused else [])
    assert all({"tflite", "tfjs"} <= set(o.formats) and "saved_model" not in o.formats for o in obstacles)


def test_timestamps_keep_their_differences_or_are_refused(tmp_path):
    graph = "g (double[n, 2] t) => (double[] y) { first = Slice(t, zero, one, one) y = Sub(t, first) }"
    path = write(tmp_path, graph, zero=[0], one=[1])
    run = in_process(fixed(path), "saved_model", tmp_path)
    assert run({"t": 1.7e9 + np.array([[0.0, 10]])})["y"].tolist() == [[0, 10]]
    with pytest.raises(ConversionError, match="no Sub at float64 precision"):
        in_process(fixed(path), "tflite", tmp_path)


def test_integers_that_float32_cannot_hold_raise_before_a_sine(tmp_path):
    path = write(tmp_path, "g (int64[n] i) => (double[n] y) { d = Cast<to=11>(i) y = Sin(d) }")
    run = in_process(fixed(path), "tflite", tmp_path)
    np.testing.assert_allclose(run({"i": np.array([3, 4095])})["y"], np.sin([3, 4095]), 1e-4)
    with pytest.raises(RuntimeError, match="GATHER"):
        run({"i": np.array([3, 1_700_000_001])})


INTEGERS = {
    "prime": np.array(1_000_003),
    "buckets": np.array(97),
    "axis": np.array(1),
    "thousand": np.float32(1000),
    "table": (97, 2),
}
HASH = "p = Mul(a, prime) h = Mod(p, buckets) y = Gather(table, h)"


@pytest.mark.node
def test_tfjs_raises_where_int64_arithmetic_overflows(tmp_path):
    graph = f"""g (int64[n] a, int64[1, n] b, float[n] c) => (float[n, 2] y, int64[1, n] sums, int64[n] whole) {{
        {HASH} sums = CumSum(b, axis) millis = Mul(c, thousand) whole = Cast<to=7>(millis) }}"""
    path = write(tmp_path, graph, **INTEGERS)
    run = in_process(fixed(path), "tfjs", tmp_path)
    fits = {"a": np.array([-2147, 2147]), "b": np.array([[2**31 - 9, 8]]), "c": np.float32([-2e6, 1.5])}
    assert_same(run(fits), session(path)(fits))
    for name, values in {"a": [1, 2148], "b": [[2**31 - 9, 9]], "c": [3e6, 1]}.items():
        with pytest.raises(RuntimeError, match="must match the product of shape"):
            run(fits | {name: np.array(values, fits[name].dtype)})


def test_a_static_file_computes_in_64_bits_where_32_would_overflow(tmp_path):
    graph = f"g (int64[2] a, int64[2] b) => (float[2, 2] y, int64[2] square) {{ {HASH} square = Mul(b, b) }}"
    path = write(tmp_path, graph, **INTEGERS)
    run, feed = in_process(fixed(path), "tflite_static", tmp_path), {"a": np.array([50_000, 2**31 - 1])}
    assert_same(run(feed | {"b": np.array([3, 46340])}), session(path)(feed | {"b": np.array([3, 46340])}))
    with pytest.raises(RuntimeError, match="GATHER"):  # the output is int32
        run(feed | {"b": np.array([3, 46341])})


def test_a_formula_of_sizes_raises_where_it_overflows(tmp_path):
    graph = "g (float[n] x) => (int64[1] y) { a = Shape(x) p = Mul(a, prime) y = Mod(p, buckets) }"
    run = in_process(fixed(write(tmp_path, graph, **INTEGERS)), "tflite", tmp_path)
    assert run({"x": np.zeros(2147, np.float32)})["y"] == 2147 * 1_000_003 % 97
    with pytest.raises(RuntimeError, match="GATHER"):
        run({"x": np.zeros(2148, np.float32)})


def test_masks_and_positions_need_no_check_for_overflow(tmp_path):
    graph = """g (int64[n, seq] input_ids, int64[n, seq] attention_mask) => (float[] y) {
        counts = CumSum(attention_mask, axis) kept = Mul(counts, attention_mask) positions = Add(kept, axis)
        p = Gather(table, positions) e = Gather(table, input_ids) y = Add(p, e) }"""
    model = fixed(write(tmp_path, graph, **INTEGERS))
    assert overflowing_nodes(analyse(model)) == set()
