"""Programs as an exporter folds them: each gives, for a length, the nodes and constants of a static graph.

The graph at another length is the oracle for the graph that was freed. x is [1, length, 4].
"""

import numpy as np
from support import parse

END = 2**63 - 1


def floats(values):
    return np.asarray(values, np.float32)


def offsets(n):
    return np.arange(n) - np.arange(n)[:, None]


def mask(visible):
    return np.where(visible, 0, -np.inf)


def sinusoids(positions):
    angles = floats(positions)[:, None] * floats([1, 1e-5])
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def added(values):
    return "y = Add(x, c)", {"c": floats(values).reshape(len(values), -1)}


def summed(op, number):
    return f"s = ReduceSum(x, one) y = {op}(s, c)", {"one": [1], "c": floats(number)}


def attention(bias=0.0, scale=0.5):
    nodes = """k = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, k) t = Mul(s, c) u = Add(t, b)
        p = Softmax(u) y = MatMul(p, x)"""
    return nodes, {"c": floats(scale), "b": floats(bias)}


def pooled(op, kernel):
    return f"t = Transpose<perm=[0, 2, 1]>(x) y = {op}<kernel_shape=[{kernel}], strides=[{kernel}]>(t)", {}


def sliced(start, end):
    return "y = Slice(x, start, end, one)", {"start": [start], "end": [end], "one": [1]}


def top(count):
    return "y, i = TopK<axis=1>(x, k)", {"k": [count]}


def rotary(n, bias):
    angles = np.tile(floats(np.arange(n))[:, None] * floats([1, 1e-5]), 2)
    nodes, constants = attention(bias)
    turn = "a = Mul(x, cos) r = Mul(x, sin) z = Add(a, r) "
    return turn + nodes.replace("(x", "(z"), constants | {"cos": np.cos(angles), "sin": np.sin(angles)}


def learnt(rows):
    return np.random.default_rng(1).standard_normal((200, 4))[:rows]


# Right at every length with no flag.
REBUILT = {
    "ALiBi": lambda n: attention(0.25 * offsets(n) + mask(offsets(n) <= 0)),
    "ALiBi by column": lambda n: attention(
        0.03125 * np.arange(n) * np.reshape([1, 2**0.5], (2, 1, 1)) + mask(offsets(n) <= 0)
    ),
    "symmetric ALiBi": lambda n: attention(-0.25 * np.abs(offsets(n))),
    "decay with distance": lambda n: attention(np.tril(0.875 ** -floats(offsets(n)))),
    "logarithm of distance": lambda n: attention(-np.log1p(np.abs(offsets(n)))),
    "window": lambda n: attention(mask(np.abs(offsets(n)) < 3)),
    "dilated mask": lambda n: attention(mask(offsets(n) % 2 == 0)),
    "sinusoids": lambda n: added(sinusoids(np.arange(n))),
    "sinusoids from 2": lambda n: added(sinusoids(np.arange(n) + 2)),
    "rotary positions": lambda n: rotary(n, 0.0),
    "alternating signs": lambda n: added((-1) ** np.arange(n)),
    "temperature": lambda n: attention(scale=0.7),
    "full sort": top,
    "last three": lambda n: sliced(-3, END),
    "sum": lambda n: ("y = ReduceSum(x, one)", {"one": [1]}),
}
# Refused, and right at every length under one of the readings that are offered.
ASKED = {
    "mean": lambda n: summed("Div", n),
    "unbiased mean": lambda n: summed("Mul", 1 / (n - 1)),
    "mean of all": lambda n: summed("Div", 4 * n),
    "root of the length": lambda n: summed("Div", n**0.5),
    "Bessel's correction": lambda n: ("y = Mul(x, c)", {"c": floats(n / (n - 1))}),
    "length as a feature": lambda n: ("y = Add(x, c)", {"c": floats(n / 1000)}),
    "half the length": lambda n: ("y = Mul(x, c)", {"c": floats(n // 2)}),
    "factor before a sum": lambda n: ("m = Mul(x, c) y = ReduceSum(m, one)", {"one": [1], "c": floats(1 / n)}),
    "factor in the weights": lambda n: ("m = MatMul(x, w) y = ReduceSum(m)", {"w": floats(learnt(4) / n)}),
    "covariance": lambda n: ('e = Einsum<equation="btc,btd->bcd">(x, x) y = Div(e, c)', {"c": floats(n - 1)}),
    "alpha of Gemm": lambda n: (f"f = Squeeze(x, zero) y = Gemm<transA=1, alpha={1 / n}>(f, f)", {"zero": [0]}),
    "logarithmic attention": lambda n: attention(scale=0.5 * np.log(n)),
    "linspace": lambda n: added(np.linspace(-1, 1, n)),
    "position over length": lambda n: added(np.arange(n) / n),
    "centred positions": lambda n: added(np.arange(n) - n // 2),
    "decay from the end": lambda n: added(0.9 ** np.arange(n)[::-1]),
    "normalised decay": lambda n: added(0.9 ** np.arange(n) / np.sum(0.9 ** np.arange(n))),
    "Hann window": lambda n: added(np.hanning(n)),
    "Blackman window": lambda n: added(np.blackman(n)),
    "Gaussian window": lambda n: added(np.exp(-np.square(np.arange(n) / n - 0.5) * 8)),
    "reversed sinusoids": lambda n: added(sinusoids(np.arange(n)[::-1])),
    "last position marked": lambda n: added(np.arange(n) == n - 1),
    "first half marked": lambda n: added(np.arange(n) < n // 2),
    "distance over length": lambda n: attention(-np.abs(offsets(n)) / n),
    "window of half": lambda n: attention(mask(np.abs(offsets(n)) < n // 2)),
    "maximum over time": lambda n: pooled("MaxPool", n),
    "second half": lambda n: sliced(-(n // 2), END),
    "top half": lambda n: top(n // 2),
    "every other position": lambda n: ("y = Gather<axis=1>(x, c)", {"c": np.arange(0, n, 2)}),
    "twice as long": lambda n: ('y = Resize<mode="linear">(x, "", "", c)', {"c": [1, 2 * n, 4]}),
}  # fmt: skip
# Right up to the traced length, and an error past it.
CAPPED = {
    "learnt positions": lambda n: added(learnt(n)),
    "learnt distances": lambda n: attention(learnt(200)[offsets(n) + 100, 0]),
    "rotary positions in a decoder": lambda n: rotary(n, mask(offsets(n) <= 0)),
}


def export(program, length):
    nodes, constants = program(length)
    return parse(f"g (float[1, {length}, 4] x) => (float[] y) {{ {nodes} }}", **constants)
