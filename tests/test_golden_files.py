"""Golden files are small, catch a change anywhere in a large output, and work as snapshots do."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from planted_changes import plant
from support import GPT2_CACHE, GPT2_STATIC, write

from onnxtf_shapefix import BadInputError, convert
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.testing import assert_matches_golden, write_golden
from onnxtf_shapefix.validation.golden.file import Case
from onnxtf_shapefix.validation.golden.record import within_budget
from onnxtf_shapefix.validation.golden.summaries import changed_slices, drawn_from, sample_of, summary_of
from onnxtf_shapefix.validation.probes.plan import Probe

RELU = "g (float[n, seq, 4] x) => (float[n, seq, 4] y) { y = Relu(x) }"
DECODER = """g (int64[1, seq] ids) => (float[1, seq, 3000] logits) {
    e = Gather(words, ids) n = Shape<start=1>(ids) p = Slice(places, zero, n) h = Add(e, p)
    s = CumSum(h, one) m = MatMul(s, mixing) t = Tanh(m) r = Add(t, h) logits = MatMul(r, head) }"""


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    weights = {"words": (3000, 8), "places": (1024, 8), "mixing": (8, 8), "head": (8, 3000)}
    model = write(folder, DECODER, **weights, zero=[0], one=np.array(1))
    write_golden(model, folder / "golden.npz")
    return model, folder / "golden.npz"


def test_a_golden_file_is_small_and_passes_its_model(decoder):
    model, golden = decoder
    assert golden.stat().st_size < 1.5e6  # its longest output alone has 12 MB
    assert_matches_golden(golden, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("a zeroed matrix", r"(?s)logits is off by .* from 1 to 1024.*Greedy decoding changed"),
        ("a 1% gain in one matrix", r"logits is off by .* from 1 to 1024"),
        ("a 1% gain at one position", r"at lengths 1023, 1024; it is unchanged at .* only index 300 of axis 1"),
        (
            "a 1% gain past length 512",
            r"at lengths 1023, 1024; it is unchanged at .* only index 512 to 1023 of axis 1",
        ),
    ],
)
def test_a_planted_change_is_caught_and_described(decoder, tmp_path, change, message):
    model, golden = decoder
    with pytest.raises(AssertionError, match=message):
        assert_matches_golden(golden, plant(change, model, tmp_path / "changed.onnx"))


def test_a_summary_shows_a_change_beside_masked_values_and_in_one_integer():
    values = np.random.default_rng(0).standard_normal((3, 50, 70), np.float32)
    values[..., :5] = -np.inf
    for before in (values, np.arange(values.size).reshape(values.shape) * 10**9):
        after = before.copy()
        after[1, 20, 30] += 1
        is_changed = (np.abs(summary_of(after, 1) - summary_of(before, 1)) > 1e-3).any(axis=1)
        assert changed_slices(before.shape, is_changed) == {0: (1, 1), 1: (20, 20), 2: (30, 30)}


def test_the_random_draws_that_stored_files_depend_on_stay():
    values = np.arange(60, dtype=np.float32).reshape(3, 20)
    assert sample_of(values)[:3].tolist() == [0, 1, 3]
    assert drawn_from(values[0], (4,)).tolist() == [4, 8, 10, 19]
    np.testing.assert_allclose(summary_of(values, 1)[0], [-0.1439, -2.6729, 19], 1e-3)


def test_a_file_over_its_budget_loses_long_probes_but_not_the_longest():
    lengths = [*range(1, 10), 500, 1023, 1024]
    cases = [Case(Probe({"seq": n}, "", {}, expected={"y": np.zeros(n, np.int8)})) for n in lengths]
    assert [case.probe.sizes["seq"] for case in within_budget(cases, 1600)] == [*range(1, 10), 500, 1024]


def test_pytest_records_with_a_flag_and_then_checks(pytester):
    write(pytester.path, RELU)
    pytester.makepyfile(
        """
        from onnxtf_shapefix.testing import assert_matches_golden

        def test_model():
            assert_matches_golden("golden/model.npz", "model.onnx")
        """
    )
    pytester.runpytest().stdout.fnmatch_lines(["*does not exist. Record it with pytest --shapefix-update*"])
    pytester.runpytest("--shapefix-update").assert_outcomes(passed=1)
    write(pytester.path, RELU.replace("Relu", "Abs"))
    pytester.runpytest().stdout.fnmatch_lines(["*y is off by*", "*record it again: pytest --shapefix-update"])


def test_the_command_does_the_same_and_replaces_only_a_golden_file(tmp_path, capsys):
    model, golden = str(write(tmp_path, RELU)), str(tmp_path / "golden.npz")
    assert main(["golden", "-m", model, "--update", model]) == 2
    assert "is not a golden file" in capsys.readouterr().err
    assert main(["golden", "-m", model, "--update", golden]) == main(["golden", "-m", model, golden]) == 0
    write(tmp_path, RELU.replace("Relu(x)", "Concat<axis=1>(x, x)").replace("[n, seq, 4] y", "[] y"))
    assert main(["golden", "-m", model, golden]) == 1
    assert "y changed on" in capsys.readouterr().err


def test_a_file_of_version_1_opens_and_a_later_one_asks_for_an_upgrade(tmp_path):
    assert_matches_golden(Path(__file__).with_name("relu_golden_v1.npz"), write(tmp_path, RELU))
    np.savez(tmp_path / "future.npz", meta=np.frombuffer(json.dumps({"version": 4}).encode(), np.uint8))
    with pytest.raises(BadInputError, match="version 4"):
        assert_matches_golden(tmp_path / "future.npz", tmp_path / "model.onnx")


@pytest.mark.heavy
def test_a_frozen_model_is_freed_before_it_is_checked(tmp_path):
    write_golden(GPT2_STATIC, tmp_path / "golden.npz", dynamic=["input_ids:1=seq"])
    assert_matches_golden(tmp_path / "golden.npz", GPT2_STATIC, dynamic=["input_ids:1=seq"])


@pytest.mark.heavy
def test_artifacts_of_any_format_and_precision_are_guarded(tmp_path):
    def artifacts(model):
        report = convert(model, tmp_path, to="tflite,tflite_static", weights="float16,int8", validate=False)
        return [artifact.path for artifact in report.artifacts]

    model, of_onnx, own = Path(shutil.copy(GPT2_CACHE, tmp_path)), tmp_path / "onnx.npz", tmp_path / "own.npz"
    float16, int8, static = artifacts(model)
    write_golden(model, of_onnx)
    assert_matches_golden(of_onnx, float16)
    with pytest.raises(AssertionError, match="integer kernels.*golden file of its own"):
        assert_matches_golden(of_onnx, int8)
    write_golden(static, own)
    assert_matches_golden(own, static)
    artifacts(plant("a zeroed matrix", model, model))
    for golden, artifact in ((of_onnx, float16), (own, static)):
        with pytest.raises(AssertionError, match="logits is off by"):
            assert_matches_golden(golden, artifact)
