"""Faults that try to hide in an allowance. Each is planted by converting another graph than the oracle runs."""

import numpy as np
import pytest
from support import normal, plant, write

from onnxtf_shapefix import ValidationError, convert

F, H = np.float32, np.float16
PORTS = "g (float[n, seq, 32] x) => (float[n, seq, 32] y)"
GRID = F(np.random.default_rng(0).integers(-3, 4, (2, 32, 32))) * F(0.1)  # so that ties occur
WEIGHTS = {"w": GRID[0], "v": GRID[1], "s": F(0.1), "t": F(0.2), "zero": np.int8(0)}


def three_quantisers(before="Identity(x)", between="Identity(u)", after="Identity(d)"):
    return f"""{PORTS} {{
        given = {before} p = QuantizeLinear(given, s, zero) a = DequantizeLinear(p, s, zero) m = MatMul(a, w)
        q = QuantizeLinear(m, t, zero) b = DequantizeLinear(q, t, zero) u = MatMul(b, v)
        length = Shape<start=1, end=2>(x) most = Constant<value_int=200>() long = Greater(length, most)
        one = Constant<value_float=1.0>() factor = Where(long, fault, one)
        moved = {between} r = QuantizeLinear(moved, last, zero) d = DequantizeLinear(r, last, zero) y = {after} }}"""


@pytest.mark.parametrize(
    ("change", "fault", "last", "reason"),
    [
        ({"after": "Mul(d, factor)"}, 1.02, 0.05, r"layer by layer, at n=1, seq=257 \(long\): y: off by"),
        ({"between": "Add(u, fault)"}, 0.999, 1, r"segment by segment, at .*: r: .* a step off, and not near a tie"),
        ({"between": "Add(u, fault)"}, 0.015, 0.07, r"layer by layer, at .*: r: .* a step off, and not near a tie"),
    ],
    ids=["2% off when long", "a step too high everywhere", "a fifth of a step too high"],
)
def test_in_a_statically_quantised_model(tmp_path, monkeypatch, change, fault, last, reason):
    weights = WEIGHTS | {"fault": F(fault), "last": F(last)}
    plant(monkeypatch, tmp_path, three_quantisers(**change), **weights)
    with pytest.raises(ValidationError, match=reason):
        convert(write(tmp_path, three_quantisers(), **weights), tmp_path / "out", to="onnx")


def test_ties_that_go_the_other_way_are_no_fault(tmp_path, monkeypatch):
    weights = WEIGHTS | {"fault": F(1e-4), "last": F(0.04)}  # every other value is a tie
    plant(monkeypatch, tmp_path, three_quantisers(between="Add(u, fault)"), **weights)
    [check] = convert(write(tmp_path, three_quantisers(), **weights), tmp_path / "out", to="onnx").artifacts
    assert [(result.name, result.verdict) for result in check.checks if not result.superseded][:2] == [
        ("roughly against the original", "passed"),
        ("layer by layer", "passed"),
    ]


def test_large_values_reach_a_dynamically_quantised_model(tmp_path, monkeypatch):
    def graph(given):
        return f"""{PORTS} {{ given = {given} q, scale, zero = DynamicQuantizeLinear(given)
            y = DequantizeLinear(q, scale, zero) }}"""

    plant(monkeypatch, tmp_path, graph("Min(x, most)"), most=F(16))
    with pytest.raises(ValidationError, match=r"layer by layer, at .*large values"):
        convert(write(tmp_path, graph("Identity(x)")), tmp_path / "out", to="onnx")


def test_a_model_with_only_a_batch_is_probed_at_a_large_one(tmp_path, monkeypatch):
    def graph(rows):
        return f"g (float[n, 4] x) => (float[m, 4] y) {{ y = {rows} }}"

    plant(monkeypatch, tmp_path, graph("Slice(x, start, end)"), start=np.array([0]), end=np.array([200]))
    with pytest.raises(ValidationError, match=r"at n=257 \(large batch\): y: shape \[200, 4\]"):
        convert(write(tmp_path, graph("Identity(x)")), tmp_path / "out", to="onnx")


def test_an_empty_batch_is_probed(tmp_path, monkeypatch):
    def graph(size):
        return f"g (float[n, 4] x) => (float[m] y) {{ n = Shape<end=1>(x) size = {size} y = Expand(half, size) }}"

    plant(monkeypatch, tmp_path, graph("Max(n, one)"), one=np.array([1]), half=F(0.5))
    with pytest.raises(ValidationError, match=r"at n=0 \(empty\): y: shape \[1\], expected \[0\]"):
        convert(write(tmp_path, graph("Identity(n)"), half=F(0.5)), tmp_path / "out", to="onnx")


def test_a_length_of_zero_is_probed(tmp_path, monkeypatch):
    def graph(given):
        return f"""g (float[seq, 2, 4] x, int32[2] lengths) => (float[1, 2, 3] h) {{
            given = {given} y, h = RNN<hidden_size=3>(x, w, r, , given) }}"""

    weights = {"w": (1, 3, 4), "r": (1, 3, 3), "one": np.int32(1)}
    plant(monkeypatch, tmp_path, graph("Max(lengths, one)"), **weights)
    with pytest.raises(ValidationError, match=r"\(a 0 in lengths\): h: off by"):
        convert(write(tmp_path, graph("Identity(lengths)"), **weights), tmp_path / "out", to="onnx")


def test_large_values_reach_a_float16_model(tmp_path, monkeypatch):
    def graph(given):
        return f"g (float16[n, 32] x) => (float16[n, 32] y) {{ given = {given} y = MatMul(given, w) }}"

    weights = {"w": H(normal(32, 32) / 8), "most": H(64)}
    plant(monkeypatch, tmp_path, graph("Min(x, most)"), **weights)
    with pytest.raises(ValidationError, match=r"very large values.*y: off by"):
        convert(write(tmp_path, graph("Identity(x)"), **weights), tmp_path / "out", to="onnx")
