"""Whole models as onnxruntime's tools publish them: converted, validated, inspected and refused."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
from built_decoder import write_built_decoder
from fused_nodes import Fed, Random, write_node
from support import assert_same, command, fixed, in_process, open_runner, parse, session, write

import onnxtf_shapefix
from onnxtf_shapefix.errors import ConversionError
from onnxtf_shapefix.formats.saved_model import checkpoint
from onnxtf_shapefix.ir.model import all_constants
from onnxtf_shapefix.ir.weights import Nibbles, StoredConstant
from onnxtf_shapefix.onnx_io.exporter import save

pytestmark = pytest.mark.older


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return write_built_decoder(tmp_path_factory.mktemp("decoder") / "model.onnx")


def step(lengths, fresh, held):
    random, batch = Random(), len(lengths)
    mask = np.arange(held + fresh) < np.array(lengths)[:, None]
    cache = {name: random(batch, 1, held, 32) for name in ("past_key", "past_value")}
    return {"input_ids": random.below(512, batch, fresh), "attention_mask": mask.astype(np.int64), **cache}


def test_inspect_understands_the_builders_dims(decoder):
    found = onnxtf_shapefix.inspect(decoder)
    assert found.inputs[2].shape == ["batch", 1, "past", 32]
    assert (found.relations, found.bounds) == (["total == past + seq"], ["past + seq <= 40"])
    assert any("attention_mask" in note and "right" in note for note in found.notes)
    assert not found.obstacles


def test_fix_keeps_tied_4_bit_weights_once_and_in_their_file(decoder, tmp_path):
    model = fixed(decoder)
    [table] = [constant for constant in all_constants(model.graph) if constant.values.size == 512 * 64]
    assert isinstance(table, StoredConstant) and isinstance(table.values, Nibbles) and table.file == decoder
    for external in (False, True):
        files = save(model, tmp_path / "fixed.onnx", external)
        onnx.checker.check_model(files[-1], full_check=True)
        assert sum(file.stat().st_size for file in files) < decoder.stat().st_size + 16_000
        assert_same(session(files[-1])(feed := step([4, 2], 1, 3)), open_runner("onnx", decoder).run(feed))
    assert onnxtf_shapefix.inspect(files[-1]).relations == ["total == past + seq"]


@pytest.mark.parametrize("runtime", ["saved_model", "tflite"])
def test_the_decoder_is_exact_and_fails_where_the_mask_does_not_fit(decoder, tmp_path, runtime):
    run, oracle = in_process(fixed(decoder), runtime, tmp_path), open_runner("onnx", decoder)
    for feed in (step([5, 2], 5, 0), step([7, 3, 5], 1, 6), step([40], 4, 36)):
        assert_same(run(feed), oracle.run(feed))
    for feed in (step([41], 1, 40), step([4], 1, 8) | {"attention_mask": np.ones((1, 4), np.int64)}):
        with pytest.raises(RuntimeError if runtime == "tflite" else tf.errors.InvalidArgumentError):
            run(feed)


def test_the_command_validates_it_and_reports_the_oracles_corrections(decoder, tmp_path):
    report = onnxtf_shapefix.fix(decoder, tmp_path / "fixed.onnx").report
    [artifact] = report.artifacts
    assert report.verdict == "passed"
    assert any("accuracy_level" in note for note in artifact.notes)
    assert any(p.status == "match" and p.sizes["batch"] > 1 and p.sizes["past"] for p in artifact.probes)


def test_a_saved_model_is_written_in_shards(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 1)
    run, feed = in_process(fixed(decoder), "saved_model", tmp_path), step([3], 3, 0)
    assert len(list(tmp_path.glob("variables/variables.data-*"))) == 2  # the tied table, and one product
    assert_same(run(feed), open_runner("onnx", decoder).run(feed))


def test_a_code_book_weight_reaches_the_writer_packed(tmp_path):
    random = Random()
    operands = [Fed(random(2, 128), "b"), random.below(256, 256 * 64, dtype=np.uint8), random(512)]
    path, feed = write_node(tmp_path, "MatMulBnb4", operands, K=128, N=256, block_size=64, quant_type=1)
    run = in_process(fixed(path), "saved_model", tmp_path / "out")
    assert_same(run(feed), session(path)(feed))
    assert b"GatherV2" not in (tmp_path / "out" / "saved_model.pb").read_bytes()


MIXED = """g (float[n, 3, 3] x, float[n] v, int64[n] i) => (float[n, 3] y, float[n] w) {
    y = Einsum <equation = "nii->ni"> (x)
    w = ScatterElements <reduction = "mul"> (v, i, v)
}"""


def test_inspect_lists_what_each_format_cannot_take(tmp_path):
    obstacles = onnxtf_shapefix.inspect(write(tmp_path, MIXED)).obstacles
    assert {o.operator: {"saved_model", "tflite", "tfjs"} & set(o.formats) for o in obstacles} == {
        "Einsum that takes a diagonal": {"tflite", "tfjs"},
        "ScatterElements that multiplies": {"tfjs"},
    }
    assert "Einsum that takes a diagonal, to tflite" in command("inspect", "-i", tmp_path / "model.onnx").stdout


def test_a_format_that_cannot_take_a_model_is_named_at_once_with_those_that_can(tmp_path):
    with pytest.raises(ConversionError, match=r"converted to tflite: Einsum that .* --to saved_model\."):
        onnxtf_shapefix.convert(write(tmp_path, MIXED), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_inspect_lists_a_refused_form_of_a_fused_operator(tmp_path):
    path, _ = write_node(tmp_path, "QuickGelu", [Fed(Random()(2), "n")], beta=1.0)
    [obstacle] = onnxtf_shapefix.inspect(path).obstacles
    assert (obstacle.operator, obstacle.nodes) == ("QuickGelu with the attribute beta", ["fused"])
    assert {"onnx", "saved_model"} <= set(obstacle.formats)


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[n, 2] x) => (float[n, 2] y) { y = ai.onnx.ml.Binarizer(x) }",
        "g (float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }",
    ],
)
def test_classical_models_get_advice_that_fits(tmp_path, graph):
    (model := parse(graph)).opset_import.add(domain="ai.onnx.ml", version=3)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ConversionError, match="ai.onnx.ml.*not neural networks"):
        onnxtf_shapefix.convert(tmp_path / "model.onnx", tmp_path / "out")


# The builder's form without GroupQueryAttention. Its square causal mask fits a prompt, or one token after a cache.
UNGROUPED = """g (float[batch, seq, 8] x,
    float[batch, 2, past, depth] past_key, float[batch, 2, past, depth] past_value)
    => (float[batch, seq, 8] y, float[batch, 2, total, depth] present_key, float[batch, 2, total, depth] present_value)
    <int64[4] heads = {0, 0, 2, -1}, int64[3] joined = {0, 0, 8}, int64[1] one = {1}, int64[1] two = {2}> {
    split = Reshape(x, heads)
    new = Transpose <perm = [0, 2, 1, 3]> (split)
    present_key = Concat <axis = 2> (past_key, new)
    present_value = Concat <axis = 2> (past_value, new)
    turned_key = Transpose <perm = [0, 2, 1, 3]> (present_key)
    key = Reshape(turned_key, joined)
    turned_value = Transpose <perm = [0, 2, 1, 3]> (present_value)
    value = Reshape(turned_value, joined)
    seq = Shape <start = 1, end = 2> (x)
    total = Shape <start = 1, end = 2> (key)
    square = Concat <axis = 0> (seq, seq)
    low = ConstantOfShape <value = float[1] {-1e4}> (square)
    causal = Trilu(low, one)
    wide = Concat <axis = 0> (one, two, seq, total)
    bias = Expand(causal, wide)
    y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, key, value, "", "", bias)
}"""


def test_a_mask_that_is_broadcast_over_the_cache_does_not_make_the_cache_empty(tmp_path):
    (model := parse(UNGROUPED)).opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert onnxtf_shapefix.inspect(path).inputs[1].shape == ["batch", 2, "past", 4]
    run, random = in_process(fixed(path), "tflite", tmp_path), Random()
    for fresh, held in ((3, 0), (1, 4)):
        feed = {"x": random(2, fresh, 8), "past_key": random(2, 2, held, 4), "past_value": random(2, 2, held, 4)}
        assert_same(run(feed), session(path)(feed))
