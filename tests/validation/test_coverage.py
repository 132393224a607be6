"""Faults that random inputs do not show. Each is planted in an ONNX copy, beside a right copy that must pass."""

import numpy as np
import pytest
from support import normal, parse, session, spoil_conversions, write

from onnxtf_shapefix import ValidationError, convert, pipeline, validate
from onnxtf_shapefix.errors import WorkerError
from onnxtf_shapefix.ir.model import all_constants
from onnxtf_shapefix.onnx_io.exporter import clone
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.results import ArtifactCheck
from onnxtf_shapefix.validation.comparator import run_comparison
from onnxtf_shapefix.validation.comparison import Comparison, LoadedCandidate
from onnxtf_shapefix.validation.coverage.summary import as_coverage, coverage_objections, missing_goals
from onnxtf_shapefix.validation.metrics import FLOAT32
from onnxtf_shapefix.validation.verdict import decide

ROWS = "g (float[n, 8] x) => (float[n, 8] y) {{ {} }}".format
F = np.float32
SQUARE = normal(8, 8) * F(0.3)
WEIGHTS = {
    "w": SQUARE, "wrong": SQUARE * F(-5), "zero": F(0), "one": F(1), "two": F(2), "six": F(6), "fifty": F(50),
    "far": F(1e6), "low": F(-1e9), "rate": np.array(16000), "id": np.array(4321), "first": [0], "second": [1],
    "table": normal(5000, 8), "sixty": F(60), "sixtieth": np.nextafter(F(1 / 60), F(1)), "step": np.array(1),
}  # fmt: skip


def branching(condition, weight, inputs=""):
    return f"""g (float[n, 8] x{inputs}) => (float[n, 8] y) {{ {condition}
        y = If(c) <then_branch = a () => (float[n, 8] p) {{ p = MatMul(x, {weight}) }},
                   else_branch = b () => (float[n, 8] q) {{ q = Tanh(x) }}> }}"""


def by_rate(weight):
    return branching("c = Equal(sr, rate)", weight, ", int64 sr")


def by_mean(weight):
    return branching("h = Mul(x, two) m = ReduceMin<keepdims=0>(h) c = Greater(m, fifty)", weight)


def out_of_reach(weight):
    return branching("t = Tanh(x) m = ReduceMean<keepdims=0>(t) c = Greater(m, two)", weight)


def selecting(weight):
    return f"""g (float[n, 8] x) => (float[?, 8] y) {{ s = ReduceMin<keepdims=0>(x, second) h = Mul(s, two)
        c = Greater(h, fifty) k = NonZero(c) t = Transpose(k) r = GatherND(x, t) y = MatMul(r, {weight}) }}"""


def looping(weight):
    return f"""g (float[n, 8] x) => (float[n, 8] y) {{ m = ReduceMin<keepdims=0>(x) c = Greater(m, six)
        y = Loop(step, c, x) <body = b (int64 i, bool go, float[n, 8] v) => (bool on, float[n, 8] u) {{
            on = Identity(go) u = MatMul(v, {weight}) }}> }}"""


def masked(mask):
    return f"""g (float[n, s, 8] x, bool[n, s] hidden) => (float[n, s, s] y) {{ t = Transpose<perm=[0, 2, 1]>(x)
        scores = MatMul(x, t) {mask} m = Unsqueeze(used, second) h = Where(m, minus, scores) y = Softmax(h) }}"""


def scattering(body):
    return f"""g (int64[1, 8] ids, float[1, 5000] x) => (float[1, 5000] y) {{
        g = GatherElements<axis=1>(x, ids) {body} }}"""


def looking_up(body):
    return f"g (int64[n, s] ids) => (float[n, s, 8] y) {{ {body} y = Gather(table, chosen) }}"


def counting(body):
    return f"g (int64[n] x) => (int64[n] y) {{ {body} }}"


# name: the model, and its wrong conversion
HIDDEN = {
    "a branch chosen by a sample rate": (by_rate("w"), by_rate("wrong")),
    "a branch behind a threshold": (by_mean("w"), by_mean("wrong")),
    "a selection behind a threshold": (selecting("w"), selecting("wrong")),
    "a loop that seldom runs": (looping("w"), looping("wrong")),
    "one side of a Where": tuple(
        ROWS(f"m = ReduceMin(x, second) c = Greater(m, far) a = MatMul(x, {w}) y = Where(c, a, x)")
        for w in ("w", "wrong")
    ),
    "an output that is NaN on noise": tuple(
        ROWS(f"d = Sub(x, one) l = Log(d) s = ReduceSum(l) h = Mul(x, s) y = MatMul(h, {w})") for w in ("w", "wrong")
    ),
    "Relu6 for Relu": (ROWS("y = Relu(x)"), ROWS("y = Clip(x, zero, six)")),
    "a Softplus that overflows": (ROWS("y = Softplus(x)"), ROWS("e = Exp(x) a = Add(e, one) y = Log(a)")),
    "a wrong epsilon": tuple(ROWS(f"y = LayerNormalization<epsilon={e}>(x, gain)") for e in (1e-5, 1e-6)),
    "a threshold that is inclusive": tuple(
        ROWS(f"c = {test}(x, fifty) y = Where(c, zero, x)") for test in ("Greater", "GreaterOrEqual")
    ),
    "halves rounded up": (ROWS("y = Round(x)"), ROWS("half = Div(one, two) a = Add(x, half) y = Floor(a)")),
    "a mask in which True hides": (masked("used = Identity(hidden)"), masked("no = Not(hidden) used = Or(no, hidden)")),
    "repeated ids": (
        scattering("d = Div(g, two) y = ScatterElements<axis=1>(x, ids, d)"),
        scattering('h = Div(g, two) d = Neg(h) y = ScatterElements<axis=1, reduction="add">(x, ids, d)'),
    ),
    "a special id": (
        looking_up("c = Equal(ids, id) chosen = Where(c, step, ids)"), looking_up("chosen = Identity(ids)"),
    ),
    "a whole quotient": tuple(
        counting(f"f = Cast<to=1>(x) d = {quotient} e = Ceil(d) y = Cast<to=7>(e)")
        for quotient in ("Div(f, sixty)", "Mul(f, sixtieth)")
    ),
    "integers narrowed to 32 bits": (
        counting("y = Add(x, step)"), counting("a = Cast<to=6>(x) b = Cast<to=7>(a) y = Add(b, step)"),
    ),
}  # fmt: skip
WEIGHTS |= {"minus": F(-np.inf), "gain": np.ones(8, F)}


def used(graph, weights=WEIGHTS):
    return {name: values for name, values in weights.items() if f" {name}" in graph or f"({name}" in graph}


class Judge:
    """The verdict of `validate` on an artifact that runs in this process."""

    def __init__(self, folder, graph, **weights):
        self.validator = pipeline.make_validator(prepare(write(folder, graph, **weights), Options()), Options(), folder)

    def __call__(self, run):
        def guarded(feed):
            try:
                return run(feed)
            except Exception as error:
                raise WorkerError(str(error)) from None

        known, oracle = self.validator.baseline.expectations, self.validator.baseline.oracle()
        found = run_comparison(Comparison("", LoadedCandidate(guarded), known, FLOAT32, oracle))
        coverage = as_coverage(known.cases, missing_goals(known, found.probes))
        check = ArtifactCheck("onnx", "", "failed", probes=found.probes, notes=found.notes, coverage=coverage)
        return decide(check, found.objections + coverage_objections(coverage, can_instrument=False))


@pytest.mark.parametrize("name", HIDDEN)
def test_a_fault_that_noise_misses_is_caught(tmp_path, name):
    right, wrong = HIDDEN[name]
    verdict_on = Judge(tmp_path, right, **used(right))
    check = verdict_on(session(parse(right, **used(right))))
    assert check.verdict == "passed", check.reason
    assert verdict_on(session(parse(wrong, **used(wrong)))).verdict == "failed"


def with_a_wrong_converter(monkeypatch):
    """Every conversion, of the model and of its instrumented copies, gets the weight `w` wrong."""
    pack = pipeline.pack

    def spoilt(model):
        copy = clone(model)
        for constant in (constant for constant in all_constants(copy.graph) if constant.name == "w"):
            constant.values = constant.values * F(1.05)
        return pack(copy)

    spoil_conversions(monkeypatch, spoilt)


OUT_OF_REACH = {
    "the then branch of 'If'": out_of_reach("w"),
    "a result of 'NonZero' that is not empty": selecting("w").replace("Mul(s, two)", "Tanh(s)"),
    "varied values in the output 'y'": ROWS("t = Tanh(x) h = MatMul(t, w) l = Sub(h, fifty) y = Sigmoid(l)"),
}


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_what_no_input_reaches_is_checked_on_an_instrumented_copy_or_named(tmp_path, monkeypatch, name):
    path = write(tmp_path, OUT_OF_REACH[name], **used(OUT_OF_REACH[name]))
    [check] = convert(path, tmp_path / "out", to="onnx").artifacts
    assert {entry.reached for entry in check.coverage} == {"by probes", "cut out"}
    [check] = validate(path, check.path).artifacts
    assert check.verdict == "unverified" and name in check.reason
    with_a_wrong_converter(monkeypatch)
    with pytest.raises(ValidationError, match="failed: in an instrumented copy"):
        convert(path, tmp_path / "out", to="onnx")


def test_an_output_that_is_always_nan_is_named_beside_a_good_one(tmp_path):
    graph = "g (float[n] x) => (float[n] y, float[n] z) { y = Tanh(x) d = Sub(x, x) z = Div(d, d) }"
    check = Judge(tmp_path, graph)(session(parse(graph)))
    assert check.verdict == "unverified" and "finite values in the output 'z'" in check.reason


@pytest.mark.parametrize("condition", ["c = Equal(sr, rate)", "m = ReduceMean<keepdims=0>(x) c = Greater(m, zero)"])
def test_the_least_sizes_of_branches_are_found(tmp_path, condition):
    def branch(name, weight):
        return f"{name} () => (float[n, 1, ?] {name}y) {{ {name}y = Conv({'x'}, {weight}) }}"

    graph = f"""g (float[n, 1, s] x, int64 sr) => (float[n, 1, ?] y) {{ {condition}
        y = If(c) <then_branch = {branch("a", "long")}, else_branch = {branch("b", "short")}> }}"""
    weights = used(graph, WEIGHTS | {"long": normal(1, 1, 700), "short": normal(1, 1, 400)})
    check = Judge(tmp_path, graph, **weights)(session(parse(graph, **weights)))
    assert check.verdict == "passed", check.reason
    assert {entry.case for entry in check.coverage if entry.kind == "branch"} == {"then", "else"}
