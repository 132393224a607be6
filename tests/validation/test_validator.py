"""Faults are planted in a real SavedModel, which is saved, loaded again and judged as any artifact is."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from support import GPT2_CACHE, command, fixed, in_process, open_runner, write

from onnxtf_shapefix import validate
from onnxtf_shapefix.errors import WorkerError
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.pipeline import make_validator
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.results import ArtifactCheck
from onnxtf_shapefix.validation.comparator import run_comparison
from onnxtf_shapefix.validation.comparison import Comparison, LoadedCandidate
from onnxtf_shapefix.validation.generation import ProbedDecoder, compare_generation
from onnxtf_shapefix.validation.io_mapping import AdaptedRunner, InterfaceError
from onnxtf_shapefix.validation.metrics import FLOAT32
from onnxtf_shapefix.validation.verdict import decide

# A decoder with every feature that a fault can hide behind: width 24, 3 heads of 8, 300 positions, a window of 40.
DECODER = """g (int64[batch, seq] ids, int64[batch, total] mask, int64[batch, seq] places,
        float[batch, 3, past, 8] cache, bool scaled)
    => (float[batch, seq, 50] logits, float[batch, 3, total, 8] key, float[batch, 3, total, 8] value,
        int64[batch] count) {
    e = Gather(words, ids)  p = Gather(positions, places)  h = Add(e, p)
    r = Reshape(h, heads)  q = Transpose<perm=[0, 2, 1, 3]>(r)  key = Concat<axis=2>(cache, q)  value = Tanh(key)
    n = Shape<start=2, end=3>(key)  before = Shape<start=2, end=3>(cache)
    rows = Slice(window, before, n, zero)  visible = Slice(rows, zero, n, one)
    m = Cast<to=9>(mask)  wide = Unsqueeze(m, middle)  both = And(visible, wide)
    kt = Transpose<perm=[0, 1, 3, 2]>(key)  s = MatMul(q, kt)  masked = Where(both, s, low)  a = Softmax(masked)
    o = MatMul(a, value)  t = Transpose<perm=[0, 2, 1, 3]>(o)  f = Reshape(t, flat)  g = Add(f, h)
    twice = Add(g, g)  chosen = Where(scaled, twice, g)  logits = MatMul(chosen, head)
    count = ReduceSum<keepdims=0>(mask, one) }"""
WEIGHTS = {
    "words": (50, 24), "positions": (300, 24), "head": (24, 50), "heads": [0, 0, 3, 8], "flat": [0, 0, 24], "zero": [0],
    "one": [1], "middle": [1, 2], "low": np.float32(-1e9), "window": np.tril(np.triu(np.ones((300, 300), bool), -39)),
}  # fmt: skip


def when(condition, output="logits", change=lambda x: x + 0.05):
    def fault(run, f, d):
        outputs = run(f)
        return outputs | {output: tf.where(condition(d), change(outputs[output]), outputs[output])}

    return fault


def changing(output, change):
    return lambda run, f, d: (outputs := run(f)) | {output: change(outputs[output])}


def feeding(name, change):
    return lambda run, f, d: run(f | {name: change(f[name])})


def one_element(x, value):
    flat = tf.reshape(x, [-1])
    return tf.reshape(tf.tensor_scatter_nd_update(flat, [[tf.size(flat) - 1]], [value(flat[-1])]), tf.shape(x))


def past_the_bound(run, f, d):
    room = tf.minimum(d.seq, 300 - d.past)
    cut = {"ids": f["ids"][:, :room], "places": f["places"][:, :room], "mask": f["mask"][:, : d.past + room]}
    return run(f | cut)


FAULTS = {
    "length 1": when(lambda d: d.seq == 1),
    "length 2": when(lambda d: d.seq == 2),
    "length equal to the heads": when(lambda d: d.seq == 3),
    "length equal to the head size": when(lambda d: d.seq == 8),
    "length equal to the width": when(lambda d: d.seq == 24),
    "length equal to the vocabulary": when(lambda d: d.seq == 50),
    "even lengths": when(lambda d: d.seq % 2 == 0),
    "odd lengths above 1": when(lambda d: (d.seq % 2 == 1) & (d.seq > 1)),
    "past 128": when(lambda d: d.seq > 128),
    "at the bound": when(lambda d: d.seq + d.past == 300),
    "batch above 1": when(lambda d: d.batch > 1),
    "batch of 1": when(lambda d: d.batch == 1),
    "batch equal to the heads": when(lambda d: d.batch == 3),
    "batch equal to the length": when(lambda d: (d.batch == d.seq) & (d.seq > 1)),
    "an empty cache": when(lambda d: d.past == 0),
    "a prompt on an empty cache": when(lambda d: (d.past == 0) & (d.seq > 1)),
    "a filled cache": when(lambda d: d.past > 0),
    "one token on a filled cache": when(lambda d: (d.past > 0) & (d.seq == 1)),
    "a long cache": when(lambda d: d.past > 128),
    "a cache equal to the head size": when(lambda d: d.past == 8),
    "the flag on": when(lambda d: d.flag),
    "the flag off": when(lambda d: ~d.flag),
    "right padding": when(lambda d: tf.reduce_any(d.mask[:, -1] == 0)),
    "left padding": when(lambda d: tf.reduce_any(d.mask[:, 0] == 0)),
    "the mask ignored": feeding("mask", tf.ones_like),
    "the first row's mask for all": feeding("mask", lambda m: tf.broadcast_to(m[:1], tf.shape(m))),
    "positions from 0": feeding("places", lambda p: p - p[:, :1]),
    "the cache reversed": feeding("cache", lambda c: tf.reverse(c, [2])),
    "the last word clipped": feeding("ids", lambda ids: tf.minimum(ids, 48)),
    "outputs swapped": lambda run, f, d: (o := run(f)) | {"key": o["value"], "value": o["key"]},
    "an output missing": lambda run, f, d: {name: value for name, value in run(f).items() if name != "value"},
    "one NaN": changing("logits", lambda x: one_element(x, lambda _: np.nan)),
    "one Inf": changing("key", lambda x: one_element(x, lambda _: np.inf)),
    "one element off": changing("value", lambda x: one_element(x, lambda v: v + 0.01)),
    "1% off": changing("logits", lambda x: x * 1.01),
    "rounded to bfloat16": changing("logits", lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32)),
    "rows reversed": changing("logits", lambda x: tf.reverse(x, [0])),
    "a shape that broadcasts": changing("count", lambda x: x[:, None]),
    "the wrong dtype": changing("count", lambda x: tf.cast(x, tf.int32)),
    "an integer off by one": when(lambda d: d.seq > 5, "count", lambda x: x + 1),
    "a crash at one length": lambda run, f, d: run(
        f | {"ids": tf.reshape(f["ids"], [d.batch, d.seq + tf.cast(d.seq == 7, tf.int32)])}
    ),
    "an answer past the bound": past_the_bound,
}  # fmt: skip


class Catching:
    """In a worker, whatever a runtime raises arrives as a WorkerError."""

    def __init__(self, runner):
        self.runner, self.interface = runner, runner.interface

    def run(self, feed):
        try:
            return self.runner.run(feed)
        except tf.errors.OpError as error:
            raise WorkerError(error.message) from None


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    path = write(folder, DECODER, **WEIGHTS)
    in_process(fixed(path), "saved_model", folder / "right")
    validator = make_validator(prepare(path, Options()), Options(), folder)
    return SimpleNamespace(
        path=path, right=tf.saved_model.load(folder / "right"), expectations=validator.baseline.expectations
    )


def plant(decoder, fault, folder):
    serve = decoder.right.signatures["serving_default"]
    specs = serve.structured_input_signature[1]

    @tf.function(autograph=False)
    def faulty(**feed):
        batch, seq, past = tf.shape(feed["ids"])[0], tf.shape(feed["ids"])[1], tf.shape(feed["cache"])[2]
        sizes = SimpleNamespace(batch=batch, seq=seq, past=past, mask=feed["mask"], flag=feed["scaled"])
        return fault(lambda changed: serve(**changed), feed, sizes)

    tf.saved_model.save(decoder.right, folder, {"serving_default": faulty.get_concrete_function(**specs)})
    return folder


def verdict(decoder, folder):
    check, expected = ArtifactCheck("saved_model", str(folder), "unverified"), decoder.expectations
    try:
        runner = AdaptedRunner(
            Catching(open_runner("saved_model", folder)), expected.inputs, expected.outputs, None, False
        )
    except InterfaceError as error:
        return replace(check, verdict="failed", reason=str(error))
    judgement = run_comparison(Comparison("", LoadedCandidate(runner.run), expected, FLOAT32))
    return decide(replace(check, probes=judgement.probes), judgement.objections)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(decoder, tmp_path, name):
    assert verdict(decoder, plant(decoder, FAULTS[name], tmp_path)).verdict == "failed"


@pytest.mark.parametrize(("gain", "expected"), [(1, "passed"), (0, "failed")])
def test_a_fault_in_the_second_call_after_growing_is_caught(decoder, gain, expected):
    serve, sizes = decoder.right.signatures["serving_default"], [0]

    def run(feed):
        outputs = {name: values.numpy() for name, values in serve(**feed).items()}
        sizes.append(feed["ids"].size + feed["cache"].size)
        has_just_grown = len(sizes) > 2 and sizes[-1] == sizes[-2] > max(sizes[:-2])
        return outputs | {"logits": outputs["logits"] * np.float32(gain if has_just_grown else 1)}

    probes = [probe for probe in decoder.expectations.probes if not probe.past_bound]
    judgement = run_comparison(
        Comparison("", LoadedCandidate(run), replace(decoder.expectations, probes=probes), FLOAT32)
    )
    check = decide(ArtifactCheck("saved_model", "", "unverified", probes=judgement.probes), judgement.objections)
    assert check.verdict == expected and ("in a second call, logits" in check.reason) == (expected == "failed")


@pytest.mark.parametrize(
    ("offset", "gain", "expected"), [(20000.3, 1, "passed"), (20000.3, 1.01, "failed"), (2.3, 1.003, "failed")]
)
def test_the_originals_own_rounding_errors_are_allowed_for_and_no_more(tmp_path, offset, gain, expected):
    graph = "g (float[n, seq, 8] x) => (float[n, seq, 8] y) {{ {} }}".format
    artifact = write(tmp_path, graph("y = Mul(x, gain)"), gain=np.float32(gain)).rename(tmp_path / "artifact.onnx")
    offsets = np.full(8, offset, np.float32)
    report = validate(write(tmp_path, graph("h = Add(x, a) y = Add(h, b)"), a=offsets, b=-offsets), artifact)
    assert report.verdict == expected
    assert any("1-ULP" in note for note in report.artifacts[0].notes) == (offset > 1000)


def test_no_fault_passes(decoder, tmp_path):
    check = verdict(decoder, plant(decoder, lambda run, f, d: run(f), tmp_path))
    assert check.verdict == "passed", check.reason
    assert {probe.status for probe in check.probes} == {"match", "raised"}


def test_fully_masked_positions_need_only_be_finite(decoder, tmp_path):
    def garbled(value):
        def fault(run, f, d):
            outputs, leading = run(f), tf.cumsum(f["mask"], 1)[:, -d.seq :, None] == 0
            return outputs | {"logits": tf.where(leading, value, outputs["logits"])}

        return fault

    check = verdict(decoder, plant(decoder, garbled(7.0), tmp_path / "finite"))
    assert check.verdict == "passed" and any(
        output.undefined_positions for probe in check.probes for output in probe.outputs
    )
    assert verdict(decoder, plant(decoder, garbled(np.nan), tmp_path / "nan")).verdict == "failed"


def test_the_command_rejects_a_fault_and_says_what_would_pass(decoder, tmp_path):
    done = command("validate", "-i", decoder.path, "-m", plant(decoder, FAULTS["1% off"], tmp_path), "--lengths", "1,7")
    assert done.returncode == 1 and "would pass" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.heavy
def test_an_artifact_that_hangs_fails(decoder, tmp_path):
    def forever(run, f, d):
        [never] = tf.while_loop(lambda i: i > 0, lambda i: [tf.maximum(i, 1)], [d.seq])
        return changing("count", lambda x: x + tf.cast(never, tf.int64))(run, f, d)

    [check] = validate(decoder.path, plant(decoder, forever, tmp_path), timeout=1).artifacts
    assert check.verdict == "failed" and "did not answer within 1 s" in check.reason


@pytest.fixture
def relu(tmp_path):
    return write(tmp_path, "g (float[n, seq, 4] x) => (float[n, seq, 4] y) { y = Relu(x) }")


def test_one_size_is_unverified(relu):
    done = command("validate", "-i", relu, "-m", relu, "--lengths", "7")
    assert done.returncode == 1 and "seq could not be tried at two sizes" in done.stderr
    assert command("validate", "-i", relu, "-m", relu, "--dim", "seq=2,5").returncode == 0


def test_own_feeds_are_probes_and_probes_are_reproducible(relu, tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.ones((4, 19, 4)))
    first, second = (validate(relu, relu, feeds=[tmp_path / "feed.npz"]).artifacts[0].probes for _ in range(2))
    assert first == second and [p.sizes for p in first if "feed.npz" in p.label] == [{"n": 4, "seq": 19}]


def test_a_probe_too_large_for_memory_is_skipped_and_reported(relu):
    [check] = validate(relu, relu, lengths=[2, 3, 10**11]).artifacts
    assert {(probe.length, probe.status) for probe in check.probes} == {(2, "match"), (3, "match"), (10**11, "skipped")}


def test_answers_that_are_all_nan_prove_nothing(tmp_path):
    path = write(tmp_path, "g (float[n] x) => (float[n] y) { z = Sub(x, x) y = Div(z, z) }")
    assert validate(path, path).verdict == "unverified"


def test_a_limit_that_the_analysis_cannot_see_is_found_by_trial(tmp_path):
    graph = """g (int64[1, seq] ids) => (float[1, seq, 4] y) { k = GreaterOrEqual(ids, zero) i = Cast<to=7>(k)
        p = CumSum<exclusive=1>(i, one) y = Gather(table, p) }"""
    path = write(tmp_path, graph, zero=np.array(0), one=np.array(1), table=(100, 4))
    labels = {probe.label: probe.sizes["seq"] for probe in validate(path, path).artifacts[0].probes}
    assert (labels["longest that the original takes"], labels["past the longest"]) == (100, 101)


def test_someone_elses_names_and_layout_are_matched_and_noted(tmp_path):
    path = write(tmp_path, "g (float[n, 3, h, 5] image) => (float[n, 3, h, 5] out) { out = Tanh(image) }")
    serve = tf.function(
        lambda x: {"output_0": tf.tanh(x)}, input_signature=[tf.TensorSpec([None, None, 5, 3], name="Image")]
    )
    tf.saved_model.save(tf.Module(), tmp_path / "theirs", serve.get_concrete_function())
    [check] = validate(path, tmp_path / "theirs").artifacts
    assert check.verdict == "passed" and "took 'image' to be channels-last" in check.notes


def test_decoding_tells_a_near_tie_from_a_fault(tmp_path):
    options = Options(generate=6)
    validator = make_validator(prepare(GPT2_CACHE, options), options, tmp_path)
    oracle = validator.baseline.oracle()

    def altered(change):
        def run(feed, sizes):
            outputs = oracle.run(feed, "original")
            return outputs | {"logits": change(outputs["logits"].copy(), sizes["past_length"])}

        return run

    def tie(lead):
        def change(logits, past):
            logits[..., 0] = logits.max(-1) + (lead if past == 7 else -1)
            return logits

        return change

    def outcome(original, artifact):
        result = compare_generation(
            ProbedDecoder(validator.baseline.scenarios), altered(original), altered(artifact), 6, FLOAT32
        )
        return result.outcome, result.first_difference

    assert outcome(tie(-1e-5), tie(-1e-5)) == ("same", None)
    assert outcome(tie(-1e-5), tie(1e-5)) == ("near tie", 3)
    assert outcome(tie(-1e-5), tie(0.5)) == ("fault", 3)
    oracle.close()


def test_an_oracle_that_cannot_load_leaves_it_unverified(tmp_path):
    path = write(tmp_path, "g (double[n] x) => (double[n] y) { y = Atanh(x) }")
    [check] = validate(path, path).artifacts
    assert check.verdict == "unverified" and "onnxruntime cannot load" in check.reason


def test_a_feed_may_hold_the_true_answers(relu, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 19, 4))
    np.savez(tmp_path / "right.npz", x=x, y=np.maximum(x, 0))
    np.savez(tmp_path / "other.npz", x=x, y=np.abs(x))
    [check] = validate(relu, relu, feeds=[tmp_path / "right.npz"]).artifacts
    assert check.verdict == "passed" and [p.status for p in check.probes if p.evidence == "given answers"] == ["match"]
    [check] = validate(relu, relu, feeds=[tmp_path / "other.npz"]).artifacts
    assert check.verdict == "failed" and "against the given answers" in check.reason


def test_a_feed_that_the_original_refuses_is_no_pass(tmp_path):
    path = write(tmp_path, "g (int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }", table=(10, 4))
    np.savez(tmp_path / "feed.npz", ids=[3, 12])
    [check] = validate(path, path, feeds=[tmp_path / "feed.npz"]).artifacts
    assert check.verdict == "unverified" and "feed.npz could not be compared" in check.reason


def test_a_distant_threshold_is_probed(tmp_path):
    graph = "g (float[1, n] x) => (float[1, ?] y) {{ y = {} }}".format
    artifact = write(tmp_path, graph("Identity(x)")).rename(tmp_path / "artifact.onnx")
    path = write(tmp_path, graph("Slice(x, start, end, axis)"), start=[0], end=[480000], axis=[1])
    [check] = validate(path, artifact).artifacts
    assert [probe.label for probe in check.probes if probe.status == "mismatch"] == ["past a distant threshold"]
