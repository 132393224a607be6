"""The static formats' files, in LiteRT and against onnxruntime."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import ALBERT, GPT2_CACHE, assert_same, normal, open_runner, session, tokens, write
from tiny_decoders import BIASES, VOCABULARY, all_logits, write_decoder

from onnxtf_shapefix import BadInputError, ConversionError, convert, validate
from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.formats.tflite_static.manifest import read_manifest
from onnxtf_shapefix.ir.padding import Padding
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.onnx_io.exporter import pack
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.pipeline import make_validator
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.search.padding import decide_padding
from onnxtf_shapefix.tflite.flatbuffer import LiteModel, Operator
from onnxtf_shapefix.validation.context import Context
from onnxtf_shapefix.validation.reference.sensitivity import measure_sensitivity
from onnxtf_shapefix.validation.strategies import FIXED_SHAPE_PROBES

pytestmark = pytest.mark.older

STATIC = format_named("tflite_static")


def job_for(path, folder, **options):
    options = make_options(options)
    prepared = prepare(path, options)
    model = prepared.fixed(options)[0]
    padding = Padding() if prepared.decoder else decide_padding(model, options, folder)
    return Job(pack(model), signature_of(model), folder, "model", options, decoder=prepared.decoder, padding=padding)


def written(path, folder, **options):
    """Without a worker and without validation, which saves loading TensorFlow again."""
    [artifact] = STATIC.writers[0].function(job_for(path, folder, **options))
    return artifact


def run(folder, feed):
    return STATIC.runner(folder, make_options({})).run(feed)


@pytest.mark.parametrize("bias", BIASES)
def test_a_decoder_reads_chunks_and_steps_as_onnxruntime_reads_the_whole_text(tmp_path, bias):
    path = write_decoder(tmp_path, bias)
    decoder = STATIC.open_decoder(written(path, tmp_path, static_lengths=[8]).path)
    ids = np.random.default_rng(0).integers(0, VOCABULARY, 40).tolist()
    expected = all_logits(path, ids)
    # Two chunks and a padded one; a step; a chunk after a cache; and steps where no chunk has room.
    for start, end in [(0, 22), (22, 23), (23, 33), (33, 40)]:
        np.testing.assert_allclose(decoder.feed(ids[start:end]), expected[end - 1], 1e-4, 1e-5)
    with pytest.raises(BadInputError, match="the cache is full: it holds 40 tokens"):
        decoder.feed([1])
    decoder.reset()
    np.testing.assert_allclose(decoder.feed(ids[:3]), expected[2], 1e-4, 1e-5)


def test_a_decoders_file_is_static_and_holds_its_weights_once(tmp_path):
    artifact = written(GPT2_CACHE, tmp_path, static_lengths=[4, 16], cache_length=100)
    assert "the cache holds 64 tokens, which is all that the model takes" in artifact.notes
    lite = LiteModel.read(artifact.path / "model.tflite")
    assert [entry.signatureKey for entry in lite.model.signatureDefs] == [b"decode", b"prefill_4", b"prefill_16"]
    tensors = [tensor for graph in lite.subgraphs for tensor in graph.tensors]
    assert all(len(t.dims) <= 4 and -1 not in t.dims and t.type != 4 for t in tensors)  # int64
    kinds = {operator.kind for graph in lite.subgraphs for operator in graph.operators}
    assert Operator.DYNAMIC_UPDATE_SLICE in kinds and not kinds & {Operator.SHAPE, Operator.RANGE, Operator.TILE}
    assert len({tensor.buffer for tensor in tensors if tensor.dims == [256, 32]}) == 1


def test_a_decoder_that_averages_over_its_cache_is_refused(tmp_path):
    path = write_decoder(tmp_path, "final = Neg(last)\nbias = ReduceMean(scores, final)")
    with pytest.raises(ConversionError, match="reads the whole cache, and is no part of an attention"):
        written(path, tmp_path)


def test_validation_finds_a_cache_that_is_fed_back_to_the_wrong_input(tmp_path):
    path = write_decoder(tmp_path, "sliding window")
    folder = written(path, tmp_path, static_lengths=[8]).path
    manifest = read_manifest(folder)
    assert manifest.decoder.caches == {"c0": "d0", "c1": "d1"}  # though the outputs come in the other order
    assert validate(path, folder).artifacts[0].generation.outcome == "same"
    manifest.decoder.caches = {"c0": "d1", "c1": "d0"}
    manifest.write(folder)
    assert validate(path, folder).verdict == "failed"


def test_a_masked_encoder_is_padded_and_cut_back(tmp_path):
    [check] = convert(ALBERT, tmp_path, to="tflite_static", static_lengths=[8, 16]).artifacts
    assert any("padding does not change" in note for note in check.notes)
    for batch, length in [(1, 1), (3, 9)]:
        feed = tokens(batch, length)
        feed = {
            name: feed.get(name, np.zeros((batch, length), np.int64))
            for name in read_manifest(tmp_path / "static").inputs
        }
        assert_same(run(tmp_path / "static", feed), session(ALBERT)(feed))
    with pytest.raises(RuntimeError, match="no signature takes"):
        run(tmp_path / "static", {name: np.ones((1, 17), np.int32) for name in feed})


READS_THE_NEXT_TOKEN = """g (int64[n, s] ids) => (float[n, 4, s] y)
    <int64[1] one = {1}, int64[1] end = {9223372036854775807}, int64[6] pads = {0, 0, 0, 0, 1, 0}> {
    rows = Gather(table, ids) later = Slice(rows, one, end, one) next = Pad(later, pads) pairs = Add(rows, next)
    channels = Transpose<perm = [0, 2, 1]>(pairs) first = Conv<pads = [1, 1]>(channels, kernel, bias)
    y = Conv<auto_pad = "SAME_UPPER">(first, kernel, bias) }"""
SKIPS_ITS_PADDING_TOKEN = """g (int64[n, s] ids) => (float[n, 4] y)
    <int64 pad = {1}, int64[1] axes = {1}, int64[1] last = {2}> {
    padding = Equal(ids, pad) text = Not(padding) ones = Cast<to = 1>(text) weights = Unsqueeze(ones, last)
    rows = Gather(table, ids) kept = Mul(rows, weights) y = ReduceSum<keepdims = 0>(kept, axes) }"""


@pytest.mark.parametrize(
    ("graph", "padding"), [(READS_THE_NEXT_TOKEN, -19), (SKIPS_ITS_PADDING_TOKEN, 1)], ids=["mark", "id"]
)
def test_a_text_is_padded_with_an_id_that_leaves_no_trace(tmp_path, graph, padding):
    path = write(tmp_path, graph, table=(9, 4), kernel=(4, 4, 3), bias=(4,))
    assert convert(path, tmp_path, to="tflite_static", static_lengths=[8]).passed
    assert read_manifest(tmp_path / "static").inputs["ids"].padding == padding
    for ids in ([[3]], [[0, 1, 8, 2, 0], [5, 5, 1, 1, 7]], [[*range(8)]]):
        feed = {"ids": np.array(ids)}
        assert_same(run(tmp_path / "static", feed), session(path)(feed))


# As in DeBERTa, a masked token sees no key, and so takes the mean of all. Here that is too faint for a comparison.
MASKS_ITS_QUERIES = """g (int64[n, s] ids, int64[n, s] mask) => (float[n, s, 4] y)
    <int64[1] one = {1}, int64[1] two = {2}, float lowest = {-3e38}, float little = {1e-6}> {
    x = Gather(table, ids) keys = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, keys) shown = Cast<to = 9>(mask)
    rows = Unsqueeze(shown, two) columns = Unsqueeze(shown, one) seen = And(rows, columns)
    masked = Where(seen, scores, lowest) weights = Softmax(masked) mixed = MatMul(weights, x)
    faint = Mul(mixed, little) y = Add(x, faint) }"""


@pytest.mark.parametrize("to", ["tflite_static", pytest.param("litertjs", marks=pytest.mark.node)])
def test_where_padding_changes_masked_tokens_only_whole_texts_are_padded(tmp_path, to):
    path = write(tmp_path, MASKS_ITS_QUERIES, table=(9, 4))
    [check] = convert(path, tmp_path, to=to, static_lengths=[8]).artifacts
    manifest = read_manifest(Path(check.path))
    assert (check.verdict, manifest.padded, manifest.inputs["mask"].usual) == ("passed", ["s"], 1)
    assert any("Give each text alone" in probe.message for probe in check.probes if probe.status == "raised")
    runner = open_runner(to, Path(check.path))
    for mask in ([[1, 1, 1]], [[1, 1, 1, 1, 1, 0, 0, 0]]):
        feed = {"ids": np.arange(len(mask[0]))[None], "mask": np.array(mask)}
        narrow = {name: values.astype(np.int32) for name, values in feed.items()}
        assert_same(runner.run(narrow), session(path)(feed))
    with pytest.raises(RuntimeError, match="past its table of 9" if to == "litertjs" else "out of bounds"):
        runner.run(narrow | {"ids": narrow["ids"] + 2})


def test_indices_that_are_computed_keep_shapes_fixed(tmp_path):
    graph = """g (float[n, s, 4] x) => (float[n, s, 1] best, float[n, s, 4] cleared) {
        at = ArgMax<axis = 2>(x) best = GatherElements<axis = 2>(x, at) less = Neg(best)
        cleared = ScatterElements<axis = 2>(x, at, less) }"""
    path = write(tmp_path, graph)
    written(path, tmp_path, static_lengths=[8])
    assert_same(run(tmp_path / "static", feed := {"x": normal(2, 5, 4)}), session(path)(feed))


def test_only_what_padding_leaves_unchanged_is_padded(tmp_path):
    """Padding changes a mean, as it does not a function of each element; and a softmax over the batch ties its rows."""
    path = write(
        tmp_path,
        """g (float[batch, a, 3] x, float[batch, b] z) => (float[batch, 1, 3] mean, bool[batch, b] high)
        <int64[1] axes = {1}, float half = {0.3}> {
            mean = ReduceMean(x, axes)
            shares = Softmax<axis = 0>(z)
            high = Greater(shares, half)
        }""",
    )
    notes = written(path, tmp_path, static_lengths=[4, 6]).notes
    manifest = read_manifest(tmp_path / "static")
    assert (manifest.padded, manifest.batch) == (["b"], None)
    assert any("only the exact sizes a = 4, 6, as ReduceMean node" in note for note in notes)
    feed = {"x": normal(1, 6, 3), "z": normal(1, 2)}
    assert_same(run(tmp_path / "static", feed), session(path)(feed))
    with pytest.raises(RuntimeError, match="no signature takes"):
        run(tmp_path / "static", feed | {"x": normal(1, 5, 3)})


def test_validation_changes_no_file(tmp_path):
    path = write(tmp_path, "g (float[n, s] x) => (float[n, s] y) { y = Relu(x) }")
    convert(path, tmp_path / "checked", to="tflite_static", static_lengths=[4])
    unchecked = written(path, tmp_path, static_lengths=[4], validate=False)
    assert read_manifest(unchecked.path).padded == ["s"]
    for file in unchecked.files:
        assert file.read_bytes() == (tmp_path / "checked" / "static" / file.name).read_bytes()


def test_a_size_that_depends_on_the_data_is_refused(tmp_path):
    path = write(tmp_path, "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    with pytest.raises(ConversionError, match="NonZero node .* depends on the data"):
        written(path, tmp_path)


def test_a_later_manifest_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(BadInputError, match="has version 2"):
        read_manifest(tmp_path)


def test_the_originals_rounding_is_measured_on_the_one_row_of_logits_that_is_served(tmp_path):
    options = make_options({"to": "tflite_static", "static_lengths": [8]})
    path = write_decoder(tmp_path, "blocks")
    validator = make_validator(prepare(path, options), options, tmp_path)
    artifact = written(path, tmp_path, static_lengths=[8])
    context = Context(validator.baseline, artifact, Worker(tmp_path), None, FIXED_SHAPE_PROBES)
    prompts = [probe for probe in context.expectations.probes if probe.expected and probe.sizes["s"] > 1]
    measure_sensitivity(prompts, context.oracle())
    assert len(prompts) > 4 and all(0 < probe.sensitivity["y"] < 1e-5 for probe in prompts)
