"""int8 and int4 TFLite files: what they store, that right ones pass, and that planted faults do not."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from converted import Converted
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from support import normal, open_runner, parse, session, write

from onnxtf_shapefix import BadInputError, convert
from onnxtf_shapefix.quantise.integers import from_floats
from onnxtf_shapefix.tflite import flatbuffer
from onnxtf_shapefix.tflite.flatbuffer import Operator
from onnxtf_shapefix.validation.quantised import dequantised_copies

pytestmark = pytest.mark.older

Type = schema.TensorType
TIED = """g (int64[n, seq] ids) => (float[n, seq, 300] logits) {
    x = Gather(table, ids) up = MatMul(x, first) biased = Add(up, bias) h = Tanh(biased) y = MatMul(h, second)
    head = Transpose(table) logits = MatMul(y, head) }"""
TIED_WEIGHTS = {"table": (300, 64), "first": (64, 96), "bias": (96,), "second": (96, 64)}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return Converted(write(tmp_path_factory.mktemp("tied"), TIED, **TIED_WEIGHTS), weights="int8,int4")


def test_only_the_widths_asked_for_are_written_and_a_tied_table_is_stored_once(tied):
    assert sorted(path.name for path in tied.folder.glob("model_*")) == ["model_int4.tflite", "model_int8.tflite"]
    assert tied.stored(Type.INT8) == [(300, 64)] and sorted(tied.stored(Type.INT4)) == [(64, 96), (96, 64)]
    assert tied.artifact.notes == ("1 of 3 weights are int8: 4 bits do not fit them, or cost too much",)
    assert tied.artifact.path.stat().st_size < 40_000  # the weights are 126,000 bytes in float32


def test_a_right_file_passes_at_every_size_and_its_loss_is_reported_apart(tied):
    check = tied.check()
    assert check.verdict == "passed", check.reason
    assert len({probe.sizes["seq"] for probe in check.probes if probe.status == "match"}) > 5
    assert check.quality.measured_on == "120 tokens of its own text" and check.quality.kl_divergence > 1e-3


def _weight(lite, kind):
    return next(tensor for tensor in lite.model.subgraphs[0].tensors if tensor.type == kind)


def _edit(lite, tensor, dtype, change):
    values = np.array(lite.contents(tensor, dtype))
    change(values)
    lite.streamed[tensor.buffer] = values.nbytes, lambda: values


def one_channel_scale(lite):
    parameters = _weight(lite, Type.INT8).quantization
    parameters.scale = parameters.scale * np.where(np.arange(300) == 123, 1.01, 1).astype(np.float32)


def one_block_scale(lite):
    scales = lite.model.subgraphs[0].tensors[_weight(lite, Type.INT4).quantization.details.scales]
    _edit(lite, scales, np.float16, lambda values: np.multiply.at(values, 17, 1.02))


def swapped_nibbles(lite):
    def swap(pairs):
        pairs[64:80] = pairs[64:80] << 4 | pairs[64:80] >> 4

    _edit(lite, _weight(lite, Type.INT4), np.uint8, swap)


def shifted_block(lite):
    def shift(pairs):
        pairs[16:32] = pairs[:16]

    _edit(lite, _weight(lite, Type.INT4), np.uint8, shift)


@pytest.mark.parametrize("plant", [one_channel_scale, one_block_scale, swapped_nibbles, shifted_block])
def test_a_fault_in_one_row_or_block_is_caught(tied, plant, tmp_path):
    plant(lite := tied.read())
    lite.write(tmp_path / "faulty.tflite")
    with pytest.raises(dequantised_copies.WrongWeightError, match=r"in (row 123|block (17|4|1))$"):
        dequantised_copies.check_weights(tmp_path / "faulty.tflite", tied.artifact.source_weights)


def wrong_bias(lite):
    bias = next(t for t in lite.model.subgraphs[0].tensors if t.type == Type.FLOAT32 and list(t.shape) == [96])
    _edit(lite, bias, np.float32, lambda values: np.add.at(values, 5, 0.02))


@pytest.mark.parametrize(("plant", "reason"), [(one_block_scale, "the weight"), (wrong_bias, "float weights put back")])
def test_a_fault_far_smaller_than_the_rounding_fails_the_file(tied, plant, reason):
    check = tied.check_with(plant)
    assert check.verdict == "failed" and reason in check.reason


def test_a_fault_that_only_the_integer_kernels_show_is_caught(tied):
    """LiteRT's lookup applies a scale for each row, but a tensor's zero point is one that no kernel here takes."""

    def add_zero_points(lite):
        _weight(lite, Type.INT8).quantization.zeroPoint = np.full(300, 9)

    check = tied.check_with(add_zero_points)
    assert check.verdict == "failed" and check.objections[0].topic in ("outputs", "loading")


def blocks(folder, block, zero_points, columns=128):
    """A tied table in 4-bit blocks, with scales of both signs."""
    random = np.random.default_rng(block)
    graph = f"""g (int64[n, seq] ids) => (float[n, seq, 80] logits) {{
        table = DequantizeLinear<axis=1, block_size={block}>(codes, scales, zeros)
        x = Gather(table, ids) head = Transpose(table) logits = MatMul(x, head) }}"""
    groups = (80, -(-columns // block))
    model = parse(graph, 21, scales=(random.integers(-128, 128, groups) / 4096).astype(np.float32))
    zeros = random.integers(0, 16, groups) if zero_points else np.full(groups, 8)
    for name, values in {"codes": random.integers(0, 16, (80, columns)), "zeros": zeros}.items():
        model.graph.initializer.append(onnx.helper.make_tensor(name, onnx.TensorProto.UINT4, values.shape, values.flat))
    model.ir_version = 10
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(("block", "zero_points", "columns"), [(32, False, 128), (64, True, 160)])
def test_blocks_keep_their_integers_with_negative_scales_and_zero_points(tmp_path, block, zero_points, columns):
    converted = Converted(path := blocks(tmp_path, block, zero_points, columns))
    assert [artifact.path.stem for artifact in converted.artifacts] == ["model_float32", "model_float16", "model_int4"]
    assert converted.stored(Type.INT4) == [(80, columns)] and converted.artifact.notes == ()
    feed = {"ids": np.arange(80).reshape(4, 20)}
    expected = session(path)(feed)["logits"]
    np.testing.assert_allclose(converted.as_floats()(feed)["logits"], expected, atol=1e-5)
    actual = open_runner("tflite", converted.artifact.path).run(feed)["logits"]
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("zero_points", "narrow"), [(False, {(80, 8)}), (True, set())])
def test_offsets_are_int8_only_where_that_hardly_moves_the_weight(tmp_path, zero_points, narrow):
    converted = Converted(path := blocks(tmp_path, 32, zero_points, 256), weights="int4")
    assert set(converted.stored(Type.INT8)) == narrow
    feed = {"ids": np.arange(80).reshape(4, 20)}
    expected = session(path)(feed)["logits"]
    stored = converted.as_floats()(feed)["logits"]
    assert np.linalg.norm(stored - expected) < (2e-3 if narrow else 1e-5) * np.linalg.norm(expected)
    actual = open_runner("tflite", converted.artifact.path).run(feed)["logits"]
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert converted.check().verdict == "passed"


@pytest.mark.parametrize("has_matmul", [True, False])
def test_a_runtime_that_would_misread_int4_refuses_the_file(tmp_path, has_matmul):
    """scripts/test_older_litert installs such a runtime, and names its folder."""
    lookup = "g (int64[n] ids) => (float[n, 128] rows) { rows = Gather(table, ids) }"
    path = blocks(tmp_path, 32, False) if has_matmul else write(tmp_path, lookup, table=(80, 128))
    converted = Converted(path, weights="int4")
    assert converted.stored(Type.INT4) == [(80, 128)]
    codes = converted.read().model.operatorCodes
    assert (Operator.FULLY_CONNECTED, 14) in {(code.builtinCode, code.version) for code in codes}
    if older := os.environ.get("SHAPEFIX_OLDER_LITERT"):
        code = "import sys; from ai_edge_litert.interpreter import Interpreter; Interpreter(sys.argv[1])"
        arguments, environment = [sys.executable, "-c", code, converted.artifact.path], {"PYTHONPATH": older}
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        assert done.returncode == 1 and "Didn't find op for builtin opcode" in done.stderr


def test_blocks_that_litert_cannot_hold_are_said_to_be_rounded_again(tmp_path):
    converted = Converted(blocks(tmp_path, 16, True), weights="int4")
    assert converted.stored(Type.INT8) == [(80, 128)] and "rounded (again)" in converted.artifact.notes[-1]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_model_goes_onto_the_integer_kernels(tmp_path, per_channel):
    graph = """g (int64[n, seq] ids) => (float[n, seq, 64] y) {
        x = Gather(table, ids) up = MatMul(x, first) biased = Add(up, bias) h = Tanh(biased) y = MatMul(h, second) }"""
    path = write(tmp_path, graph, **TIED_WEIGHTS)
    quantize_dynamic(
        path, path, per_channel=per_channel, weight_type=QuantType.QInt8 if per_channel else QuantType.QUInt8
    )
    converted = Converted(path, weights="int8")
    lite = converted.read()
    kinds = [operator.kind for operator in lite.model.subgraphs[0].operators]
    assert Operator.ROUND not in kinds and Operator.EMBEDDING_LOOKUP in kinds
    assert sorted(converted.stored(Type.INT8)) == [(64, 96), (96, 64), (300, 64)] and converted.artifact.notes == ()
    check = converted.check()
    assert check.verdict == "passed" and check.quality.top1_agreement > 0.9, check.reason


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_a_statically_quantised_convolution_keeps_its_integers(tmp_path, form):
    graph = """g (float[n, 32, h, w] image) => (float[n, 16, h, w] y) {
        a = Conv<pads=[1, 1, 1, 1]>(image, kernel, bias) y = Relu(a) }"""
    path = write(tmp_path, graph, kernel=(16, 32, 3, 3), bias=(16,))
    samples = iter([{"image": normal(2, 32, 8, 8)}])
    quantize_static(path, path, SimpleNamespace(get_next=lambda: next(samples, None)), form)
    converted = Converted(path, weights="int8")
    lite, initializers = converted.read(), {t.name: t for t in onnx.load(path).graph.initializer}
    own = onnx.numpy_helper.to_array(initializers["kernel_quantized"]).transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(lite.contents(_weight(lite, Type.INT8), np.int8), own.reshape(-1))
    assert converted.check().verdict == "passed"


def test_the_search_for_scales_beats_rounding_to_the_largest_value():
    weights = normal(64, 256)
    blocks = weights.reshape(-1, 32)
    step = np.abs(blocks).max(1, keepdims=True) / 7
    plain = np.linalg.norm(blocks - np.rint(blocks / step) * step) / np.linalg.norm(blocks)
    assert from_floats(lambda: weights, 4).error < 0.92 * plain


def test_awkward_weights_pass_their_own_check(tmp_path):
    random = np.random.default_rng(0)
    first = random.standard_t(2, (64, 96)).astype(np.float32) * np.logspace(-12, 2, 96, dtype=np.float32)
    first[:, 7], first[:32, 9], first[:, 11] = 0, 0, -3
    second = normal(96, 64) * np.logspace(-9, 0, 64, dtype=np.float32)
    converted = Converted(
        write(tmp_path, TIED, **TIED_WEIGHTS | {"first": first, "second": second}), weights="int8,int4"
    )
    errors = [
        dequantised_copies.check_weights(artifact.path, artifact.source_weights) for artifact in converted.artifacts
    ]
    assert errors[0] < 0.03 < errors[1] < 0.11


@pytest.mark.parametrize(
    ("keys", "width", "halved"), [("MatMul(positions, flipped)", 16, 0), ("Slice(w, zero, sixteen)", 80, 1)]
)
def test_a_weight_that_is_also_folded_raises_no_alarm(tmp_path, keys, width, halved):
    """TensorFlow's converter folds the small product, and the rewrite the slice. Both see unrounded weights."""
    graph = f"""g (float[n, {width}] x) => (float[n, 16] y) <int64[1] zero = {{0}}, int64[1] sixteen = {{16}}> {{
        flipped = Transpose(w) keys = {keys} queries = MatMul(x, flipped) y = Gemm<transB=1>(queries, keys) }}"""
    path = write(tmp_path, graph, w=(width, width), positions=(width, width))
    converted = Converted(path, weights="float16")
    assert len(converted.stored(Type.FLOAT16)) == halved
    assert (check := converted.check()).verdict == "passed", check.reason
    assert max(output.error for probe in check.probes[:4] for output in probe.outputs) < 5e-5


def test_looked_up_positions_survive_a_batch_after_one_long_text(tmp_path):
    graph = """g (int64[n, seq] ids, int64[1, seq] places) => (float[n, seq, 64] y) {
        x = Gather(table, ids) p = Gather(positions, places) both = Add(p, x) y = Tanh(both) }"""
    path = write(tmp_path, graph, table=(300, 64), positions=(300, 64))
    converted = Converted(path, weights="int8")
    assert converted.stored(Type.INT8) == [(300, 64)] * 2
    run = open_runner("tflite", converted.artifact.path).run
    for batch, length in [(1, 160), (32, 5)]:
        feed = {"ids": np.arange(160).reshape(batch, length), "places": np.arange(length)[None]}
        np.testing.assert_allclose(run(feed)["y"], session(path)(feed)["y"], atol=0.03)


def test_float16_products_with_biases_all_run_in_xnnpack(tmp_path):
    graph = """g (float[n, 16, 8, 8] x) => (float[n, 32] y) {
        full = Conv(x, w, b) kept = Relu(full) each = Conv<group=16>(kept, v, b) pooled = GlobalAveragePool(each)
        rows = Flatten(pooled) product = Gemm(rows, k, c) y = Relu(product) }"""
    path = write(tmp_path, graph, w=(16, 16, 3, 3), v=(16, 1, 3, 3), b=(16,), k=(16, 32), c=(32,))
    converted, partitions = Converted(path, weights="float32,float16"), []
    for artifact in converted.artifacts:
        (interpreter := open_runner("tflite", artifact.path).interpreter).allocate_tensors()
        partitions.append(sum(operator["op_name"] == "DELEGATE" for operator in interpreter._get_ops_details()))
    assert partitions == [1, 1] and {(16, 3, 3, 16), (1, 3, 3, 16), (32, 16)} < set(converted.stored(Type.FLOAT16))
    assert (check := converted.check()).verdict == "passed", check.reason


def test_edited_files_keep_their_constants_aligned_and_name_the_runtime_that_they_need(tied):
    for artifact, release in zip(tied.artifacts, ["2.18.0", "2.21.0"], strict=True):
        content = np.fromfile(artifact.path, np.uint8)
        model = schema.Model.GetRootAs(content, 0)
        buffers = [
            buffer.DataAsNumpy() for buffer in map(model.Buffers, range(model.BuffersLength())) if buffer.DataLength()
        ]
        assert {(data.ctypes.data - content.ctypes.data) % 16 for data in buffers} == {0}
        assert model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().tobytes().rstrip(b"\0").decode() == release


def test_past_the_flatbuffers_limit_weights_are_offsets_into_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(flatbuffer, "_FLATBUFFER_LIMIT", 1000)
    converted = Converted(path := write(tmp_path, TIED, **TIED_WEIGHTS), weights="float32,float16,int4")
    feed = {"ids": np.arange(300).reshape(3, 100)}
    expected = session(path)(feed)["logits"]
    for artifact, error in zip(converted.artifacts, [1e-5, 2e-3, 0.25], strict=True):
        model = schema.Model.GetRootAs(artifact.path.read_bytes(), 0)
        assert sum(model.Buffers(index).Offset() > 1 for index in range(model.BuffersLength())) >= 3
        actual = open_runner("tflite", artifact.path).run(feed)["logits"]
        assert np.linalg.norm(actual - expected) < error * np.linalg.norm(expected)
    assert 0.05 < dequantised_copies.check_weights(converted.artifact.path, converted.artifact.source_weights) < 0.11


def test_the_loss_is_measured_on_the_users_text(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = "the quick brown fox jumps over a lazy dog".split()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))  # a tokenizer.json beside the model would be found
    (tmp_path / "story.txt").write_text(" ".join(words * 3))
    path = write(tmp_path, TIED, **TIED_WEIGHTS)
    options = {"to": "tflite", "weights": "int8", "text": tmp_path / "story.txt"}
    with pytest.raises(BadInputError, match="--tokenizer"):
        convert(path, tmp_path / "out", **options)
    [check] = convert(path, tmp_path / "out", tokenizer=tmp_path / "words.json", **options).artifacts
    assert check.quality.measured_on == "story.txt" and check.quality.metric == "KL divergence"
    assert 0 < abs(check.quality.perplexity / check.quality.reference_perplexity - 1) < 0.1
    assert sorted(file.name for file in (tmp_path / "out").glob("[!.]*")) == [
        "model_int8.tflite",
        "shapefix_report.json",
        "text",
    ]
