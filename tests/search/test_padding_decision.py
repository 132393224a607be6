"""Which dims may be padded. Each input of a model has a dim of its own, and so is a case of its own."""

import re

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic
from support import write

from onnxtf_shapefix.formats.tflite_static.manifest import ManifestPort
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.search.padding import decide_padding

CONSTANTS = """int64[1] one = {1}, int64[1] two = {2}, float nought = {0}, float far = {30}, float lowest = {-3e38},
    float soft = {-1000}, int64[1] limit = {100}"""
SCORES = "keys = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, keys) columns = Unsqueeze(mask, one)"
# Each computes y from x [1, n, 4] and mask [1, n], with the node that the refusal names.
CASES = {
    "sum_of_zeros": ("y = ReduceSum(x, one)", None),
    "weighted_mean": (
        "h = Sigmoid(x) m = Cast<to = 1>(mask) w = Unsqueeze(m, two) kept = Mul(h, w) "
        "total = ReduceSum(kept, one) count = ReduceSum(w, one) y = Div(total, count)",
        None,
    ),
    "max_of_positives": ("h = Relu(x) y = ReduceMax(h, one)", None),
    "attention": (f"{SCORES} masked = Where(columns, scores, lowest) w = Softmax(masked) y = MatMul(w, x)", None),
    "mean": ("y = ReduceMean(x, one)", "ReduceMean"),
    "max_that_is_positive_by_chance": ("y = ReduceMax<keepdims = 1>(x)", "ReduceMax"),
    "bias_that_large_scores_overcome": (
        f"{SCORES} bias = Where(columns, nought, soft) less = Sub(bias, scores) w = Softmax(less) y = MatMul(w, x)",
        "Softmax",
    ),
    "sum_that_is_zero_by_chance": (
        "total = ReduceSum(x, one) h = Sub(total, x) g = Tanh(h) e = Sub(g, far) r = Relu(e) y = ReduceSum(r, one)",
        "ReduceSum",
    ),
    "branch_on_the_length": (
        "size = Shape<start = 1, end = 2>(x) long = Greater(size, limit) minus = Neg(x) y = Where(long, minus, x)",
        "padding changes",
    ),
}


def decided(path, **options):
    options = make_options(options)
    return decide_padding(prepare(path, options).fixed(options)[0], options, path.parent)


@pytest.fixture(scope="module")
def padding(tmp_path_factory):
    inputs = ", ".join(f"float[1, {name}, 4] x_{name}, bool[1, {name}] mask_{name}" for name in CASES)
    outputs = ", ".join(f"float[?, ?, ?] y_{name}" for name in CASES)
    nodes = []
    for name, (text, _) in CASES.items():
        own = "|".join(["x", "mask", *re.findall(r"(\w+) = [A-Z]", text)])
        nodes.append(re.sub(rf"\b({own})\b", rf"\1_{name}", text))
    graph = f"g ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {' '.join(nodes)} }}"
    return decided(write(tmp_path_factory.mktemp("cases"), graph), static_lengths=[16, 128])


@pytest.mark.parametrize("name", CASES)
def test_a_dim_is_padded_only_where_no_value_lets_the_padding_through(padding, name):
    if (cause := CASES[name][1]) is None:
        assert name in padding.dims, padding.reasons[name]
    else:
        assert name not in padding.dims and cause in padding.reasons[name]


def test_a_row_that_shows_no_token_is_not_padded(padding):
    assert padding.required == {} and padding.hiding["mask_attention"] == (0, 0)


@pytest.mark.parametrize(
    ("second", "masked", "hidden", "shown"),
    [
        ("float[1, 1, s] mask", "masked = Add(scores, mask)", [[[-3e38, -np.inf]]], [[[-1e4, -1e4]]]),
        ("", "pad = Equal(ids, zero) p = Unsqueeze(pad, one) masked = Where(p, lowest, scores)", [[0, 0]], [[0, 3]]),
    ],
    ids=["an additive mask", "padding ids"],
)
def test_nor_is_a_row_that_another_input_hides(tmp_path, second, masked, hidden, shown):
    inputs = ", ".join(filter(None, ["int64[1, s] ids", second]))
    graph = f"""g ({inputs}) => (float[1, s, 4] y) <{CONSTANTS}, int64 zero = {{0}}> {{
        x = Gather(table, ids) keys = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, keys)
        {masked} w = Softmax(masked) y = MatMul(w, x) }}"""
    padding = decided(write(tmp_path, graph, table=(20, 4)), static_lengths=[16])
    assert padding.dims == ("s",) and list(padding.hiding) == ["mask" if second else "ids"]
    port = ManifestPort("float32", None, hiding=next(iter(padding.hiding.values())))
    assert port.rules_out_padding(np.float32(hidden)) and not port.rules_out_padding(np.float32(shown))


def test_a_quantised_model_is_judged_without_its_rounding(tmp_path):
    graph = """g (int64[n, s] a, int64[n, t] b) => (float[n, s, 8] each, float[n, 1, 8] mean) <int64[1] one = {1}> {
        rows = Gather(table, a) each = MatMul(rows, w)
        others = Gather(table, b) product = MatMul(others, w) raised = Add(product, far)
        mean = ReduceMean(raised, one) }"""
    source = write(tmp_path, graph, table=(20, 8), w=(8, 8), far=np.float32(100))
    quantize_dynamic(source, path := tmp_path / "quantised.onnx", op_types_to_quantize=["MatMul"])
    padding = decided(path)
    assert (padding.batch, padding.dims) == ("n", ("s",)) and "ReduceMean" in padding.reasons["t"]
    # In a float file its scale stays, which is taken over all rows and tokens.
    kept = decided(path, weights=["float32"])
    assert (kept.batch, kept.dims) == (None, ()) and "DynamicQuantizeLinear" in kept.reasons["s"]
