"""Static files of models that carry state of a fixed size, take embeddings, or meet LiteRT.js's limits."""

import json

import numpy as np
import onnx
import pytest
from support import assert_same, normal, parse, session, write
from test_static import STATIC, run, written
from tiny_decoders import write_decoder

from onnxtf_shapefix import ConversionError, convert
from onnxtf_shapefix.analysis.decoder import find_decoder
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.formats.tflite_static.manifest import read_manifest
from onnxtf_shapefix.formats.tflite_static.signatures import specialise
from onnxtf_shapefix.ir.padding import Padding
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.passes.join_embeddings import join_embeddings
from onnxtf_shapefix.passes.specialise.check_value import add_check_value
from onnxtf_shapefix.passes.specialise.convention import Convention
from onnxtf_shapefix.pipeline import make_baseline
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.tflite.flatbuffer import LiteModel
from onnxtf_shapefix.tflite.graph import Operator
from onnxtf_shapefix.validation.static.probes import decoder_probes

pytestmark = pytest.mark.older

# Four states, each of which leaves the axis of tokens in another way: a window, a product, a Scan and a Loop.
RECURRENT = """g (int64[n, s] ids, int64[1] num_logits_to_keep, float[n, 2, 4] past_window, float[n, 4, 4] past_sum,
                  float[n, 4] past_scan, float[n, 4] past_loop)
  => (float[n, k, 30] logits, float[n, 2, 4] present_window, float[n, 4, 4] present_sum, float[n, 4] present_scan,
      float[n, 4] present_loop, float[n, s, 4] hidden)
  <int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-2}, int64[1] end = {9223372036854775807},
   int64 axis = {1}, bool yes = {1}> {
    x = Gather(table, ids)
    joined = Concat<axis = 1>(past_window, x)
    present_window = Slice(joined, back, end, one)
    earlier = Slice(joined, zero, back, one)
    h = Add(x, earlier)
    columns = Transpose<perm = [0, 2, 1]>(h)
    outer = MatMul(columns, h)
    present_sum = Add(past_sum, outer)
    present_scan, scanned = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = b (float[n, 4] old, float[n, 4] row) => (float[n, 4] new, float[n, 4] out) {
            both = Add(old, row) new = Tanh(both) out = Identity(new) }>(past_scan, h)
    shape = Shape(ids)
    count = Gather(shape, axis)
    present_loop = Loop<body = c (int64 i, bool on, float[n, 4] was) => (bool still, float[n, 4] now) {
        still = Identity(on) token = Gather<axis = 1>(h, i) mixed = Sub(token, was) now = Sin(mixed)
    }>(count, yes, past_loop)
    hidden = Add(h, scanned)
    start = Neg(num_logits_to_keep)
    kept = Slice(hidden, start, end, one)
    logits = MatMul(kept, head)
}"""
WEIGHTS = {"table": (30, 4), "head": (4, 30)}


def specialised(path, convention, padding=None, precision="float32", **options):
    options = make_options(options)
    prepared = prepare(path, options)
    model = prepared.fixed(options)[0]
    job = Job(
        b"", signature_of(model), path.parent, "m", options, decoder=prepared.decoder, padding=padding or Padding()
    )
    return specialise(job, model, precision, convention)


def test_a_padded_chunk_leaves_each_state_at_the_last_real_token(tmp_path):
    path = write(tmp_path, RECURRENT, **WEIGHTS)
    folder = written(path, tmp_path, static_lengths=[8], cache_length=32).path
    decoder = read_manifest(folder).decoder
    assert decoder.pads_chunks and len(decoder.states) == 4 and decoder.other_outputs == ["hidden"]
    shapes = {"past_window": (1, 2, 4), "past_sum": (1, 4, 4), "past_scan": (1, 4), "past_loop": (1, 4)}
    for length in (1, 6, 9, 15):  # a step; a padded chunk; a full one; both
        feed = {"ids": np.arange(3, 3 + length)[None], "num_logits_to_keep": np.array([1])}
        feed |= {name: normal(*shape) for name, shape in shapes.items()}
        expected = session(path)(feed)
        assert_same(run(folder, feed), expected | {"hidden": expected["hidden"][:, -1:]})
    runner = STATIC.runner(folder, make_options({}))
    runner.give_every_position()
    assert_same(runner.run(feed), expected)


def test_a_state_that_cannot_skip_padding_gets_only_full_chunks(tmp_path):
    highest = "top = ReduceMax(h, one) present_sum = Max(past_sum, top)"
    path = write(tmp_path, RECURRENT.replace("present_sum = Add(past_sum, outer)", highest), **WEIGHTS)
    manifest = specialised(path, Convention(), cache_length=40).manifest
    assert not manifest.decoder.pads_chunks and manifest.chunks == [32]
    # An engine that pads as it likes can be given no chunk but one token.
    engine = specialised(path, Convention(pads_every_chunk=True), cache_length=40).manifest
    assert list(engine.signatures) == ["decode", "prefill_1"]


def test_what_a_loop_reads_for_its_other_results_does_not_rule_out_padding(tmp_path):
    """Linear attention is a loop over blocks of tokens, and its queries never reach its state."""
    graph = """g (int64[n, s] ids, float[n, 1, 4, 4] past_state)
        => (float[n, s, 30] logits, float[n, 1, 4, 4] present_state) {
        x = Gather(table, ids) q = Tanh(x) k = Sin(x)
        y, present_state = com.microsoft.LinearAttention<q_num_heads = 1, kv_num_heads = 1, update_rule = "linear">(
            q, k, x, past_state)
        logits = MatMul(y, head) }"""
    path = write(tmp_path, graph, **WEIGHTS)
    assert specialised(path, Convention(), cache_length=40).manifest.decoder.pads_chunks


def test_a_joined_decoder_takes_ids_and_a_callers_own_embeddings(tmp_path):
    graph = """g (float[n, s, 4] inputs_embeds, float[n, s, 2, 4] extra, float[n, 1, p, 4] past)
        => (float[n, s, 30] logits, float[n, 1, t, 4] present) <int64[1] one = {1}, int64[1] two = {2}> {
        rows = ReduceSum<keepdims = 0>(extra, two) h = Add(inputs_embeds, rows) new = Unsqueeze(h, one)
        present = Concat<axis = 2>(past, new) logits = MatMul(h, table) }"""
    front = """g (int64[a, b] input_ids) => (float[a, b, 4] inputs_embeds, float[a, b, 2, 4] extra) {
        rows = Gather(table, input_ids) inputs_embeds = Neg(rows) extra = Gather(layers, input_ids) }"""
    decoder, embedder = parse(graph, table=(4, 30)), parse(front, 14, table=(30, 4), layers=(30, 2, 4))
    for name, proto in (("decoder", decoder), ("embedder", embedder)):
        onnx.save(proto, tmp_path / f"{name}.onnx")
    joined = load(tmp_path / "decoder.onnx")
    join_embeddings(joined, load(tmp_path / "embedder.onnx"))
    purposes = {"input_ids": "tokens", "inputs_embeds": "embeddings", "past": "cache"}
    assert find_decoder(analyse(joined)).purposes == purposes
    own, past = normal(1, 3, 4), normal(1, 1, 2, 4)
    made = session(embedder)({"input_ids": np.array([[7, 0, 29]])})
    made["inputs_embeds"][0, 1] = own[0, 1]
    actual = session(to_proto(joined))({"input_ids": np.array([[7, -1, 29]]), "inputs_embeds": own, "past": past})
    assert_same(actual, session(decoder)(made | {"past": past}))


def test_a_decoder_is_probed_with_a_full_cache_and_on_both_sides_of_a_threshold(tmp_path):
    steeper = "long = Greater(total, limit)\ngain = Where(long, lowest, nought)\nbias = Mul(slopes, gain)"
    path = write_decoder(tmp_path, "limit = Constant<value = int64 {23}>()\n" + steeper)
    manifest, options = specialised(path, Convention(), static_lengths=[4]).manifest, make_options({})
    [scenario] = make_baseline(prepare(path, options), options, tmp_path).scenarios
    sizes = {(probe.sizes["p"], probe.sizes["s"]) for probe in decoder_probes(scenario, manifest, ())}
    assert {(0, 23), (0, 24), (22, 1), (23, 1), (0, 40)} <= sizes


def test_a_streaming_models_state_is_named_in_its_manifest(tmp_path):
    graph = """g (float[5, 1, 4] x, float[1, 1, 6] h) => (float[5, 1, 1, 6] all, float[1, 1, 6] last) {
        all, last = GRU<hidden_size = 6>(x, w, u, , , h) }"""
    path = write(tmp_path, graph, w=(1, 18, 4), u=(1, 18, 6))
    assert specialised(path, Convention()).manifest.states == {"h": "last"}


def test_what_litertjs_has_no_room_for_loses_signatures_or_is_refused(tmp_path):
    """The weight stands for 576 MB, and is never made."""
    graph = """g (float[1, s, 12000] x) => (float[1, s, 12000] y) <int64[2] size = {12000, 12000}> {
        w = Expand(row, size) y = MatMul(x, w) }"""
    path, browser = write(tmp_path, graph, row=(12000,)), Convention(for_browser=True)
    padding = Padding(dims=("s",))
    assert list(specialised(path, browser, padding).manifest.signatures) == ["length_128", "length_512"]
    with pytest.raises(ConversionError, match=r"about 2\.\d GB in LiteRT.js.* --weights int8, or fewer"):
        specialised(path, browser, padding, static_lengths=[4, 8, 16])
    assert len(specialised(path, browser, padding, "int8").manifest.signatures) == 3
    assert len(specialised(path, Convention(), padding).manifest.signatures) == 3


def test_a_browsers_file_has_the_gelu_kernel_and_no_slow_form_for_its_check_value(tmp_path):
    graph = """g (float[1, 8, 16] x) => (float[1, 8, 16] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}, float tiny = {1e-5}, int64[1] last = {-1}> {
        h = MatMul(x, w) scaled = Div(h, root) erf = Erf(scaled) sum = Add(erf, one) both = Mul(h, sum)
        gelu = Mul(both, half) squares = Mul(gelu, gelu) mean = ReduceMean(squares, last) raised = Add(mean, tiny)
        size = Sqrt(raised) y = Div(gelu, size) }"""
    path, feed = write(tmp_path, graph, w=(16, 16)), {"x": normal(1, 8, 16)}
    convert(path, tmp_path, to="litertjs", validate=False)
    kinds = {operator.kind for operator in LiteModel.read(tmp_path / "litertjs/model.tflite").main.operators}
    assert Operator.GELU in kinds and Operator.ROUND not in kinds
    assert_same(run(tmp_path / "litertjs", feed), session(path)(feed))


def test_a_manifest_with_added_fields_opens(tmp_path):
    manifest = specialised(write_decoder(tmp_path, "blocks"), Convention(has_check=True)).manifest
    stored = json.loads(manifest.write(tmp_path).read_text())
    for record in (stored, stored["decoder"], stored["inputs"]["x"]):
        record["added_later"] = [1]
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    assert read_manifest(tmp_path) == manifest


def test_the_check_value_waits_for_the_logits_and_for_no_cache_before_them(tmp_path):
    found = specialised(write_decoder(tmp_path, "blocks"), Convention(returns_whole_caches=False), static_lengths=[4])
    awaited = {}
    for key, model in found.signatures:
        count = len(model.graph.nodes)
        add_check_value(model, "check_in", "check_out")
        awaited[key] = {node.inputs[0].name for node in model.graph.nodes[count:] if node.op == "Slice"}
    assert awaited == {"decode": {"y"}, "prefill_4": {"d0", "d1"}}
