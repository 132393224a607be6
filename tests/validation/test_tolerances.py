"""The tolerance follows each value's own noise: small values beside large ones count, and rounding is no fault."""

import numpy as np
import pytest
from support import normal, parse, session
from test_coverage import Judge

F = np.float32
HEAD = "g (float[n, s, 16] x) => ({}) {{ h = MatMul(x, w) {} }}".format
W = normal(16, 16) * F(0.3)


def changed(graph, weights, change):
    run = session(parse(graph, **weights))
    return lambda feed: (outputs := run(feed)) | {"y": change(outputs["y"]).astype(outputs["y"].dtype)}


def rounding_otherwise(graph, weights, share=3e-7):
    """The same model, as a runtime that sums in another order might run it."""
    error = 1 + share * np.random.default_rng(1).standard_normal(W.shape)
    return session(parse(graph, **weights | {"w": (weights["w"] * error).astype(F)}))


def last_channel(change):
    return lambda y: np.concatenate([y[..., :-1], change(y[..., -1:])], -1)


BOXES = np.array([640] * 15 + [1], F)
# name: the body, its weights, and a fault
MIXED = {
    "logits beside a mask": ("y = Add(h, k)", np.tile(F([0, -1e4]), 8), lambda y: np.where(y < -5e3, y, 0)),
    "logits a little off beside a mask": ("y = Add(h, k)", np.tile(F([0, -1e4]), 8), lambda y: y + 0.01),
    "a score beside coordinates": ("p = Sigmoid(h) y = Mul(p, k)", BOXES, last_channel(lambda y: y + 0.005)),
}


@pytest.mark.parametrize("name", MIXED)
def test_small_values_are_not_judged_by_their_large_neighbours(tmp_path, name):
    body, k, fault = MIXED[name]
    graph, weights = HEAD("float[n, s, 16] y", body), {"w": W, "k": k}
    verdict_on = Judge(tmp_path, graph, **weights)
    assert verdict_on(rounding_otherwise(graph, weights)).verdict == "passed"
    assert verdict_on(changed(graph, weights, fault)).verdict == "failed"


def test_scores_among_coordinates_in_one_flat_vector(tmp_path):
    graph = HEAD("float[?] y", "p = Sigmoid(h) b = Mul(p, k) y = Reshape(b, flat)")
    weights = {"w": W, "k": np.tile(F([640, 640, 640, 1]), 4), "flat": [-1]}
    verdict_on = Judge(tmp_path, graph, **weights)
    assert verdict_on(rounding_otherwise(graph, weights)).verdict == "passed"
    assert verdict_on(changed(graph, weights, lambda y: y + 0.01 * (y <= 1))).verdict == "failed"


def test_a_probability_near_zero_has_the_error_of_a_probability(tmp_path):
    graph, weights = HEAD("float[n, s, 16] y", "l = Add(h, k) y = Sigmoid(l)"), {"w": W, "k": F(-15)}
    verdict_on = Judge(tmp_path, graph, **weights)

    def exact(bias):
        return lambda feed: {"y": (0.5 + np.tanh((feed["x"] @ W + np.float64(bias)) / 2) / 2).astype(F)}

    with np.errstate(over="ignore"):
        assert verdict_on(exact(-15)).verdict == "passed"
        assert verdict_on(exact(-15.05)).verdict == "failed"
    assert verdict_on(changed(graph, weights, np.zeros_like)).verdict == "failed"


def test_one_step_at_a_tie_is_rounding_and_a_bias_is_not(tmp_path):
    graph = HEAD("int32[n, s, 16] y", "t = Tanh(h) m = Mul(t, k) y = Cast<to=6>(m)")
    weights = {"w": W, "k": F(32767)}
    verdict_on = Judge(tmp_path, graph, **weights)
    check = verdict_on(rounding_otherwise(graph, weights))
    assert check.verdict == "passed" and any(output.ties for probe in check.probes for output in probe.outputs)
    nearest = graph.replace("y = Cast<to=6>(m)", "r = Round(m) y = Cast<to=6>(r)")
    assert verdict_on(session(parse(nearest, **weights))).verdict == "failed"

    def one_value_two_steps_off(y):
        return y + 2 * (np.arange(y.size).reshape(y.shape) == 3)

    assert verdict_on(changed(graph, weights, one_value_two_steps_off)).verdict == "failed"


def test_near_ties_may_be_ranked_either_way_and_other_values_may_not(tmp_path):
    graph = HEAD("int64[n, s, 3] y, float[n, s, 3] z", "top, y = TopK(h, k) z = GatherElements<axis=2>(x, y)")
    tied = W.copy()
    tied[:, 1] = tied[:, 0] * F(1 + 2e-7)
    weights = {"w": tied, "k": [3]}
    verdict_on = Judge(tmp_path, graph, **weights)
    check = verdict_on(rounding_otherwise(graph, weights))
    assert check.verdict == "passed" and "near tie" in check.notes[-1], check.reason
    assert verdict_on(rounding_otherwise(graph, weights, share=0.01)).verdict == "failed"


def test_a_tie_between_exact_values_is_no_excuse(tmp_path):
    graph = "g (float[n, 16] x) => (int64[n, 1] y) { r = Relu(x) y = ArgMax<axis=1>(r) }"
    last = graph.replace("axis=1", "axis=1, select_last_index=1")
    assert Judge(tmp_path, graph)(session(parse(last))).verdict == "failed"
