"""One-layer decoders with a cache, each with another way of telling positions apart. No name says what a tensor is."""

import numpy as np
from support import session, write

VOCABULARY = 50
# Each gives `bias`, from `rows` [fresh, 1] and `keys` [total]. None of them takes a mask or positions.
BIASES = {
    "alibi by key": "k_float = Cast<to = 1>(keys)\nbias = Mul(slopes, k_float)",
    # As MPT has it: one row, counted back from the text's end, for all of the new tokens.
    "alibi from the end": "back = Sub(keys, total)\nb_float = Cast<to = 1>(back)\nbias = Mul(slopes, b_float)",
    "alibi from a table": "cut = Sub(forty, total)\nat = Unsqueeze(cut, first)\nbias = Slice(ramp, at, end, third)",
    "sliding window": "behind = Sub(rows, keys)\nnear = Less(behind, five)\nbias = Where(near, nought, lowest)",
    "blocks": "a = Div(rows, five)\nb = Div(keys, five)\nsame = Equal(a, b)\nbias = Where(same, nought, lowest)",
}
_GRAPH = """g (int64[n, s] x, float[n, 2, p, 4] c0, float[n, 2, p, 4] c1)
  => (float[n, s, 50] y, float[n, 2, t, 4] d1, float[n, 2, t, 4] d0)
  <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 five = {5}, int64[1] last = {1}, int64[1] third = {2},
   float nought = {0}, float lowest = {-3e38}, int64[4] heads = {0, 0, -1, 4}, int64[3] flat = {0, 0, 16},
   int64 forty = {40}, int64[1] first = {0}, int64[1] end = {9223372036854775807},
   int64[5] twice = {1, 1, 2, 1, 1}, int64[4] joined = {0, 4, -1, 4}> {
    x_shape = Shape(x)
    c_shape = Shape(c0)
    fresh = Gather(x_shape, one)
    past = Gather(c_shape, two)
    total = Add(past, fresh)
    places = Range(past, total, one)
    rows = Unsqueeze(places, last)
    keys = Range(zero, total, one)
    words = Gather(table, x)
    where = Gather(learnt, places)
    h = Add(words, where)
    PROJECTIONS
    d0 = Concat<axis = 2>(c0, k)
    d1 = Concat<axis = 2>(c1, v)
    REPEATS
    turned = Transpose<perm = [0, 1, 3, 2]>(d0_all)
    scores = MatMul(q, turned)
    BIAS
    biased = Add(scores, bias)
    visible = LessOrEqual(keys, rows)
    masked = Where(visible, biased, lowest)
    weights = Softmax<axis = -1>(masked)
    mixed = MatMul(weights, d1_all)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    attended = Reshape(by_token, flat)
    y = MatMul(attended, out)
}"""
_PROJECTION = "X_flat = MatMul(h, wX)\nX_heads = Reshape(X_flat, heads)\nX = Transpose<perm = [0, 2, 1, 3]>(X_heads)\n"
_REPEAT = "X_5 = Unsqueeze(X, third)\nX_twice = Expand(X_5, twice)\nX_all = Reshape(X_twice, joined)\n"


def write_decoder(folder, bias, positions=40, copies=1):
    """The last matmul takes `copies` of the attention's result. With two, its weight is wide enough for integers."""
    graph = _GRAPH.replace("BIAS", BIASES.get(bias, bias))
    if copies > 1:
        joined = f"wide = Concat<axis = 2>({', '.join(['attended'] * copies)})"
        graph = graph.replace("y = MatMul(attended, out)", f"{joined}\ny = MatMul(wide, out)")
    graph = graph.replace("PROJECTIONS", "".join(_PROJECTION.replace("X", name) for name in "qkv"))
    graph = graph.replace("REPEATS", "".join(_REPEAT.replace("X", name) for name in ("d0", "d1")))
    slopes = np.float32([0.5, 0.25, 0.1, 0.02]).reshape(4, 1, 1)
    sizes = {"table": (VOCABULARY, 16), "learnt": (positions, 16), "wq": (16, 16), "wk": (16, 8), "wv": (16, 8)}
    ramp = slopes * np.arange(-39, 1, dtype=np.float32)
    return write(folder, graph, slopes=slopes, ramp=ramp, out=(16 * copies, VOCABULARY), **sizes)


def all_logits(path, ids):
    """onnxruntime's, from the whole text at once."""
    empty = np.zeros((1, 2, 0, 4), np.float32)
    return session(path)({"x": np.array([ids]), "c0": empty, "c1": empty})["y"][0]
