"""Right artifacts that are hard to approve, each beside a fault that must not be approved with it."""

import numpy as np
import pytest
from support import normal, plant, write

from onnxtf_shapefix import ValidationError, convert

F = np.float32
SUPPRESSION = "g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[k, 3] kept) {{ {} }}".format(
    "kept = NonMaxSuppression(boxes, scores, most, knob)"
)
GUARD = """g (float[n, 4] x) => (float[1, 4] y) {
    score = ReduceMax<keepdims=0>(x, one) p = Sigmoid(score) ok = GreaterOrEqual(p, level)
    kept = Compress<axis=0>(x, ok) count = Size(kept) none = Equal(count, nought)
    rows = If(none) <then_branch = a () => (float[?, 4] e) { e = Slice(x, zero, zero, zero) },
        else_branch = b () => (float[?, 4] t) { t = Mul(kept, knob) }>
    y = Gather(rows, zero) }"""
# Each doubling of an angle doubles its error.
DOUBLINGS = " ".join(f"s{i} = Mul(h{i}, h{i}) d{i} = Add(s{i}, s{i}) h{i + 1} = Sub(d{i}, unit)" for i in range(10))
PEAKED = f"""g (float[n, 8] x) => (float[n, 30] y) {{
    a = MatMul(x, w) t = Tanh(a) h0 = Mul(t, gain) {DOUBLINGS} z = MatMul(h10, v) p = Softmax(z) y = Mul(p, knob) }}"""
GRID = """g (float[n, 4] patches, int64[1, 2] grid) => (float[h, w, 4] y) {
    sides = Squeeze(grid, zero) shape = Concat<axis=0>(sides, four) image = Reshape(patches, shape)
    p = Softmax<axis=1>(image) y = Mul(p, knob) }"""
PIXELS = """g (float[1, n, 4] tokens, int64[1] height, int64[1] width) => (float[h, w, 4] y) {
    rows = Div(height, four) columns = Div(width, four) shape = Concat<axis=0>(rows, columns, four)
    patches = Slice(tokens, one, most, one) image = Reshape(patches, shape) p = Softmax<axis=0>(image)
    y = Mul(p, knob) }"""
LENGTHS = """g (float[n, 4] x, int64[2] lengths) => (float[a, 4] y, float[b, 4] z) {
    first, z = Split(x, lengths) y = Mul(first, knob) }"""
CONSTANTS = {
    "zero": np.array([0]), "one": np.array([1]), "four": np.array([4]), "most": np.array([1 << 40]),
    "nought": np.array(0), "level": F(0), "w": normal(8, 8) / 3, "v": 4 * normal(8, 30),
    "gain": F(0.7), "unit": F(1),
}  # fmt: skip


@pytest.mark.parametrize(
    ("graph", "wrong", "reason"),
    [
        (SUPPRESSION, 0.1, "kept: shape"),
        (GUARD, 0.505, "y: off by"),
        (GRID, 0.505, r"grid=\[\[3, 2\]\].*y: off by"),
        (PIXELS, 0.505, "y: off by"),
        (LENGTHS, 0.505, "y: off by"),
    ],
    ids=["no score threshold", "a guard for an empty selection", "a grid", "sides in pixels", "lengths of pieces"],
)
def test_it_passes_and_a_fault_in_it_does_not(tmp_path, monkeypatch, graph, wrong, reason):
    path = write(tmp_path, graph, **CONSTANTS, knob=F([0.5]))
    assert convert(path, tmp_path / "out", to="onnx").passed
    plant(monkeypatch, tmp_path, graph, **CONSTANTS, knob=F([wrong]))
    with pytest.raises(ValidationError, match=reason):
        convert(path, tmp_path / "out", to="onnx")


def test_a_branch_for_a_large_selection_is_no_guard(tmp_path):
    graph = GUARD.replace("Equal(count, nought)", "Greater(count, nought)")
    path = write(tmp_path, graph, **CONSTANTS | {"nought": np.array(1 << 30)}, knob=F(1))
    with pytest.raises(ValidationError, match="unverified: nothing compared the then branch"):
        convert(path, tmp_path / "out", to="onnx")


def test_tiny_probabilities_do_not_cap_the_allowance_of_large_ones(tmp_path, monkeypatch):
    path = write(tmp_path, PEAKED, **CONSTANTS, knob=F(1))
    rounded_otherwise = CONSTANTS | {"gain": np.nextafter(F(0.7), F(1))}
    plant(monkeypatch, tmp_path, PEAKED, **rounded_otherwise, knob=F(1))
    [check] = convert(path, tmp_path / "out", to="onnx").artifacts
    assert any("1-ULP" in note for note in check.notes)
    plant(monkeypatch, tmp_path, PEAKED, **rounded_otherwise, knob=F(1.01))
    with pytest.raises(ValidationError, match="y: off by"):
        convert(path, tmp_path / "out", to="onnx")


def test_a_size_beside_a_near_tie_is_not_taken_for_one(tmp_path, monkeypatch):
    graph = """g (float[n, 8] x) => (int64[n] y) { t = Tanh(x) shape = Shape(t) narrow = Cast<to=6>(shape)
        wide = Cast<to=7>(narrow) same = Reshape(t, wide) a = Mul(same, knob) both = Concat<axis=1>(a, same)
        y = ArgMax<axis=1, keepdims=0>(both) }"""
    plant(monkeypatch, tmp_path, graph, knob=F(0.999999))
    [check] = convert(write(tmp_path, graph, knob=F(1)), tmp_path / "out", to="onnx", lengths=[2, 5]).artifacts
    assert any("settles a near tie the other way" in note for note in check.notes)


def test_a_costly_bound_is_left_out_by_name_for_the_longest_cheap_probe(tmp_path):
    layers = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(200))
    graph = f"""g (float[1, n, 4] x) => (float[1, n, 4] y) {{
        n = Shape<start=1, end=2>(x) positions = Slice(table, zero, n) q = Add(x, positions)
        k = Transpose<perm=[0, 2, 1]>(q) t0 = MatMul(q, k) {layers} y = MatMul(t200, x) }}"""
    [check] = convert(write(tmp_path, graph, table=(4000, 4), **CONSTANTS), tmp_path / "out", to="onnx").artifacts
    [left_out] = [probe for probe in check.probes if probe.label == "at the bound"]
    assert left_out.status == "skipped" and "3.2 billion values; ask for it with --lengths" in left_out.message
    assert 1500 < max(probe.sizes["n"] for probe in check.probes if probe.status == "match") < 1600
