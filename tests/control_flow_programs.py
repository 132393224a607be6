"""Small programs with sequences and loops. Each is a function from x, float[n, seq, 4], to y."""

import numpy as np
from support import assert_same, normal, session, write

_PRELUDE = """
    zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>() yes = Constant<value=bool {1}>()
    i0 = Constant<value_int=0>() i1 = Constant<value_int=1>() i2 = Constant<value_int=2>() i3 = Constant<value_int=3>()
    last = Constant<value_int=-1>() level = Constant<value_float=0.0>()
    length = Shape<start=1, end=2>(x) count = Squeeze(length) none = SequenceEmpty<dtype=1>()
    head = Slice(x, zero, one, one) total = ReduceSum<keepdims=0>(x) positive = Greater(total, level)
    some = Cast<to=7>(positive)
"""
# In a step: x[:, i:i+1], whether its sum is positive, and that as an integer.
_STEP = """d = Identity(c) at = Unsqueeze(i, zero) row = Gather<axis=1>(x, at) sum = ReduceSum<keepdims=0>(row)
    keep = Greater(sum, level) kept = Cast<to=7>(keep)"""


def loop(initial, step, results="all", trips="count", state="seq(float[]) s", returned="seq(float[]) t"):
    header = f"b (int64 i, bool c, {state}) => (bool d, {returned})"
    return f"{results} = Loop({trips}, yes, {initial}) <body = {header} {{ {_STEP} {step} }}>"


def branch(result, condition, then, otherwise, kind="seq(float[])"):
    first, second = f"p () => ({kind} u) {{ {then} }}", f"q () => ({kind} v) {{ {otherwise} }}"
    return f"{result} = If({condition}) <then_branch = {first}, else_branch = {second}>"


def summing(step, initial="head"):
    """A loop that folds the `part` of each step into y."""
    fold = "scaled = Tanh(s) t = Add(scaled, part)"
    return loop(initial, f"{step} {fold}", "y", state="float[] s", returned="float[] t")


JOIN = "y = ConcatFromSequence<axis=1>(all)"
START = "start = SequenceConstruct(head)"
SEQUENCES = {
    "static edits": f"""a = SequenceConstruct(x, head) negated = Neg(x) b = SequenceInsert(a, negated, last)
        all = SequenceErase(b, i0) {JOIN}""",
    "a static list read at run time": "a = SequenceConstruct(x, head) y = SequenceAt(a, some)",
    "equal items read at run time": "negated = Neg(x) a = SequenceConstruct(x, negated) y = SequenceAt(a, some)",
    "edits at run time": f"""negated = Neg(x) a = SequenceConstruct(x, head, negated) back = Sub(last, some)
        e = Exp(head) b = SequenceInsert(a, e, back) f = SequenceInsert(b, head, some) all = SequenceErase(f, back)
        {JOIN}""",
    "the last, shorter chunk": "s = SplitToSequence<axis=1>(x, i2) y = SequenceAt(s, last)",
    "a chunk at run time": "s = SplitToSequence<axis=-1>(x, i3) y = SequenceAt(s, some)",
    "unbind with a size of 1": "s = SplitToSequence<axis=2, keepdims=0>(x, i1) y = SequenceAt(s, i2)",
    "the number of chunks": """s = SplitToSequence<axis=1>(x, i2) k = SequenceLength(s) f = Cast<to=1>(k)
        y = Mul(x, f)""",
    "sizes from the end": """sizes = Constant<value_ints=[1, 0, 3]>() s = SplitToSequence<axis=2>(x, sizes)
        y = SequenceAt(s, last)""",
    "chunks joined on another axis": f"all = SplitToSequence<axis=2>(x, i2) {JOIN}",
    "slices joined on another axis": "s = SplitToSequence<axis=1>(x) y = ConcatFromSequence<axis=-1>(s)",
    "slices stacked": "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=2, new_axis=1>(s)",
    "a split that is extended": f"s = SplitToSequence<axis=1>(x, i2) all = SequenceInsert(s, head, i0) {JOIN}",
    "sizes read by the counter": "ones = ConstantOfShape<value=int64[1] {1}>(length) "
        "rows = SplitToSequence<axis=1>(x, ones) " + summing("part = SequenceAt(rows, i)"),
    "appends always": loop("none", "t = SequenceInsert(s, row)") + JOIN,
    "appends sometimes": START + loop("start", branch("t", "keep", "u = SequenceInsert(s, row)", "v = Identity(s)"))
        + JOIN,
    "appends twice, stacked": loop("none", "e = Exp(row) h = SequenceInsert(s, e) t = SequenceInsert(h, row)")
        + "y = ConcatFromSequence<axis=-1, new_axis=1>(all)",
    "appends ragged and empty pieces": loop("none", """times = Add(kept, at)
        index = ConstantOfShape<value=int64[1] {0}>(times)
        piece = Gather<axis=1>(row, index) t = SequenceInsert(s, piece)""") + JOIN,
    "appends scalars": loop("none", "t = SequenceInsert(s, sum, i0)")
        + "y = ConcatFromSequence<axis=0, new_axis=1>(all)",
    "reads what it appended": START + loop("start", """old = SequenceAt(s, last) new = Add(old, row)
        t = SequenceInsert(s, new)""") + JOIN,
    "replaces an item": "start = SequenceConstruct(head, x) " + loop("start", """old = SequenceAt(s, kept)
        new = Add(old, row) h = SequenceErase(s, kept) t = SequenceInsert(h, new, kept)""") + JOIN,
    "reads what only a later step has": START + loop("start", """late = Greater(i, i0) both = And(late, keep)
        back = Neg(i2)""" + branch("t", "both", "old = SequenceAt(s, back) u = SequenceInsert(s, old, back)",
        "v = SequenceInsert(s, row)")) + JOIN,
    "two lists and a tensor": loop("none, head, none",
        "t = SequenceInsert(s, row) g = Add(f, row) w = SequenceInsert(r, g, i0)", "a, z, e",
        state="seq(float[]) s, float[] f, seq(float[]) r", returned="seq(float[]) t, float[] g, seq(float[]) w")
        + "j = ConcatFromSequence<axis=1>(a) k = ConcatFromSequence<axis=1>(e) y = Concat<axis=1>(j, z, k)",
    "nested loops": START + loop("start", """t = Loop(kept, yes, s) <body = inner (int64 j, bool e, seq(float[]) r)
        => (bool f, seq(float[]) w) { f = Identity(e) w = SequenceInsert(r, row) }>""") + JOIN,
    "a branch gives either list": branch("all", "positive", "u = SequenceConstruct(x, head)",
        "v = SplitToSequence<axis=1>(x)") + JOIN,
    "a map": """s = SplitToSequence<axis=1>(x, i2)
        all = SequenceMap(s, head) <body = b (float[] item, float[] h) => (float[] o) { o = Mul(item, h) }>""" + JOIN,
}  # fmt: skip

_CELL = "mixed = Add(s, row) t = Tanh(mixed) out = Neg(t)"
_SCAN = (
    """first = Gather<axis=1>(x, i0) z, y = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[-2],
    scan_output_axes=[-1], scan_input_directions=[1], scan_output_directions=[1],
    body = b (float[] s, float[] row) => (float[] t, float[] out) {"""
    + _CELL
    + "}>"
)
LOOPS = {
    "stacked rows": loop("head", _CELL, "z, y", state="float[] s", returned="float[] t, float[] out"),
    "a state that grows": loop("head", "t = Concat<axis=1>(s, row)", "y", state="float[] s", returned="float[] t"),
    "a condition on a carried counter": """z, y = Loop(, yes, i0) <body = b (int64 i, bool c, int64 k)
        => (bool d, int64 next, float[] row) { row = Gather<axis=1>(x, k) next = Add(k, i2) d = Less(next, count) }>""",
    "a branch in the body": summing(branch("part", "keep", "u = Exp(row)", "v = Neg(row)", "float[]")),
    "a counter that is a vector": """y = Loop(count, yes) <body = b (int64[1] i, bool c) => (bool d, float[] row)
        { d = Identity(c) row = Gather<axis=1>(x, i) }>""",
    "rows of integers and booleans": """k, m = Loop(count, yes) <body = b (int64 i, bool c) => (bool d, int64[] top,
        bool[] high) { d = Identity(c) row = Gather<axis=1>(x, i) top = ArgMax<axis=1>(row) high = Less(level, row) }>
        f = Cast<to=1>(k) y = Where(m, f, total)""",
    "a scan, backwards": _SCAN,
    "lists of a fixed length": SEQUENCES["reads what it appended"],
}


def program(folder, bodies, shape="n, seq, 4"):
    """Write a model with an output for each body."""
    calls = " ".join(f"y{i} = local.F{i}(x)" for i in range(len(bodies)))
    outputs = ", ".join(f"float[] y{i}" for i in range(len(bodies)))
    functions = "".join(
        f'<domain: "local", opset_import: ["" : 18]> F{i} (x) => (y) {{ {_PRELUDE} {body} }}'
        for i, body in enumerate(bodies)
    )
    return write(folder, f"g (float[{shape}] x) => ({outputs}) {{ {calls} }} {functions}")


def assert_computes(path, run, shapes=((2, 5, 4), (1, 1, 4), (3, 2, 4), (1, 8, 4))):
    """Compare with onnxruntime. Each input is tried with both signs, so that each branch is taken."""
    oracle = session(path)
    for shape in shapes:
        for sign in np.float32([1, -1]):
            feed = {"x": sign * normal(*shape)}
            assert_same(run(feed), oracle(feed))
