"""Lengths that depend on the data, and windows at the edge of their input, as in speech and OCR models."""

import numpy as np
import pytest
from support import assert_same, fixed, in_process, normal, session, write

from onnxtf_shapefix import inspect
from onnxtf_shapefix.analysis.shapes import expr as ex
from onnxtf_shapefix.analysis.shapes.analysis import analyse

NUMBERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "end": [2**63 - 1], "limit": np.float32(-0.8)}
# frames[n, 4, ?]: the first step, and each other step whose first value passes a limit
FRAMES = """a = Gather(x, index) b = Gather(a, index) keep = Greater(b, limit) kept = Compress<axis=2>(x, keep)
    first = Slice(x, zero, one, two) frames = Concat<axis=2>(first, kept)"""
AFTER_FRAMES = {
    "slices, then a convolution": (
        "p = Slice(frames, zero, two, one) q = Slice(p, zero, end, two) y = Conv<pads=[1, 1]>(q, w)", {"w": (3, 2, 3)},
    ),
    "a cut at a computed place, then windows": (
        """m = ReduceMax<keepdims=0>(b) k = Abs(m) i = Cast<to=7>(k) to = Add(i, one) cut = Slice(frames, zero, to, two)
        c = Conv<auto_pad="SAME_LOWER", strides=[2]>(cut, w) p = MaxPool<kernel_shape=[2], strides=[2]>(c)
        y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(p)""",
        {"w": (3, 4, 4)},
    ),
    "upsampling, then a convolution": (
        """u = ConvTranspose<strides=[4], pads=[2, 2]>(frames, w) c = Conv<dilations=[3], pads=[3, 3]>(u, v)
        y = ConvTranspose<group=3, strides=[2], pads=[1, 1], output_padding=[1]>(c, d, bias)""",
        {"w": (4, 2, 8), "v": (3, 2, 3), "d": (3, 2, 3), "bias": (6,)},
    ),
    "shape arithmetic": (
        """s = Shape<start=2>(frames) twice = Mul(s, two) target = Concat<axis=0>(zero, two, twice)
        r = Reshape(frames, target) n = Squeeze(twice) steps = Range(index, n, step) f = Cast<to=1>(steps)
        y = Add(r, f)""",
        {"step": np.array(1)},
    ),
}  # fmt: skip


def with_frames(folder, nodes, **weights):
    graph = f"g (float[n, 4, seq] x) => (float[] y) {{ {FRAMES} {nodes} }}"
    return write(folder, graph, **NUMBERS, index=np.array(0), **weights)


@pytest.mark.parametrize("name", AFTER_FRAMES)
def test_after_a_length_that_depends_on_the_data(tmp_path, runtime, name):
    nodes, weights = AFTER_FRAMES[name]
    path = with_frames(tmp_path, nodes, **weights)
    run, oracle = in_process(fixed(path), runtime, tmp_path), session(path)
    for batch, length in [(2, 7), (1, 1), (3, 4), (1, 12)]:
        assert_same(run(feed := {"x": normal(batch, 4, length) * 2}), oracle(feed))


def test_such_a_length_stays_short_and_spares_the_dims_beside_it(tmp_path):
    joins = [
        f"d{i} = Resize(t{i}, , down) u{i} = Resize(d{i}, , up) t{i + 1} = Add(t{i}, u{i})" for i in range(40)
    ]  # each would double the formula
    scales = {"down": np.float32([1, 1, 1 / 3]), "up": np.float32([1, 1, 3])}
    model = fixed(with_frames(tmp_path, f"t0 = Relu(frames) {' '.join(joins)} y = Relu(t40)", **scales))
    batch, channels, length = analyse(model).info(model.graph.outputs[0]).shape
    assert (batch, channels) == (ex.symbol("n"), 4) and not ex.is_known(length) and len(ex.atoms(length)) < 6


def test_the_phase_of_a_constant_signal_is_finite(tmp_path, runtime):
    graph = """g (float[n, samples] x) => (float[] y) { s = STFT(x, step, window)
        real = Gather<axis=3>(s, first) imaginary = Gather<axis=3>(s, second) d = Div(imaginary, real) y = Atan(d) }"""
    numbers = {"step": np.array(5), "first": np.array(0), "second": np.array(1)}
    path = write(tmp_path, graph, window=np.ones(20, np.float32), **numbers)
    feed = {"x": np.full((1, 40), 0.75, np.float32)}
    assert np.isfinite(session(path)(feed)["y"]).all()
    assert np.isfinite(in_process(fixed(path), runtime, tmp_path)(feed)["y"]).all()


POOLS = [
    "MaxPool<kernel_shape=[2, 2], strides=[2, 2]>",
    "AveragePool<kernel_shape=[2, 1], strides=[2, 1]>",
    "MaxPool<kernel_shape=[3, 4], strides=[3, 3], pads=[0, 1, 0, 0]>",
    "AveragePool<kernel_shape=[3, 2], strides=[3, 2]>",
    "AveragePool<kernel_shape=[3, 2], strides=[3, 2], count_include_pad=1>",
    "LpPool<kernel_shape=[3, 2], strides=[3, 2]>",
    "MaxPool<kernel_shape=[2, 2], strides=[3, 2], dilations=[2, 1]>",
    "MaxPool<kernel_shape=[2, 2], strides=[3, 2], pads=[0, 1, 0, 1], ceil_mode=1>",
    "MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>",
]


@pytest.mark.parametrize(("opset", "declared"), [(18, "h, w"), (19, "1, 5")])
def test_a_window_longer_than_its_input(tmp_path, runtime, opset, declared):
    outputs = ", ".join(f"float[] y{index}" for index in range(len(POOLS)))
    nodes = " ".join(f"y{index} = {pool}(x)" for index, pool in enumerate(POOLS))
    path = write(tmp_path, f"g (float[n, 2, {declared}] x) => ({outputs}) {{ {nodes} }}", opset)
    run, oracle = in_process(fixed(path), runtime, tmp_path), session(path)
    for height, width in [(1, 5), (2, 1), (7, 2), (1, 1), (6, 8), (5, 7)] if "h" in declared else [(1, 5)]:
        assert_same(run(feed := {"x": normal(2, 2, height, width)}), oracle(feed))


def test_stacked_poolings_have_a_short_formula(tmp_path):
    nodes = " ".join(f"t{i + 1} = MaxPool<kernel_shape=[2], strides=[2]>(t{i})" for i in range(5))
    model = fixed(write(tmp_path, f"g (float[1, 1, n] t0) => (float[] t5) {{ {nodes} }}"))
    assert model.graph.outputs[0].shape == [1, 1, "n // 32 + 1 - min(n // 32, 1)"]


def test_a_u_net_rules_out_the_sizes_at_which_pooling_overhangs(tmp_path):
    graph = """g (float[1, 1, n] x) => (float[] y) {
        a = MaxPool<kernel_shape=[2], strides=[2]>(x) b = MaxPool<kernel_shape=[2], strides=[2]>(a)
        u = Resize(b, , up) y = Concat<axis=1>(a, u) }"""
    result = inspect(write(tmp_path, graph, up=np.float32([1, 1, 2])))
    assert (result.bounds, result.relations) == (["n >= 4"], ["n // 2 == 2*(n // 4)"])


def test_overlap_and_add_to_a_length_that_follows_the_input(tmp_path, runtime):
    """As `torch.nn.functional.fold` in an inverse STFT."""
    graph = """g (float[b, 8, n] x) => (float[b, 1, 1, ?] y) {
        frames = Shape<start = 2>(x) hops = Mul(frames, hop) samples = Add(hops, rest)
        image = Concat<axis = 0>(one, samples) y = Col2Im<strides = [1, 2]>(x, image, block) }"""
    path = write(tmp_path, graph, hop=[2], rest=[6], one=[1], block=[1, 8])
    run, original = in_process(fixed(path), runtime, tmp_path), session(path)
    for shape in [(1, 8, 1), (2, 8, 5), (3, 8, 40)]:
        assert_same(run({"x": normal(*shape)}), original({"x": normal(*shape)}))
