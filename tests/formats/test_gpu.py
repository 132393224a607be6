"""Static files are fit for LiteRT's GPU accelerator. scripts/test_gpu runs the tests that ask the real one."""

import contextlib
import json
import os

import numpy as np
import pytest
from fused_nodes import Fed, Random, write_node
from support import normal, session, write
from test_static import written
from tiny_decoders import write_decoder

from onnxtf_shapefix import ConversionError, convert, validate
from onnxtf_shapefix.formats.tflite_static.gpu_usage import gpu_words
from onnxtf_shapefix.formats.tflite_static.manifest import read_manifest
from onnxtf_shapefix.formats.tflite_static.runner import LoadedFile
from onnxtf_shapefix.formats.tflite_static.stored_weights import has_quantised_tensors
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.runtime.runner import RemoteRunner
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.system.deferred import Deferred
from onnxtf_shapefix.tflite.flatbuffer import LiteModel
from onnxtf_shapefix.tflite.gpu_lookups import restore_block_lookups
from onnxtf_shapefix.tflite.gpu_ranges import write_float16_simulation
from onnxtf_shapefix.tflite.graph import Operator, Type

needs_accelerator = pytest.mark.skipif(not os.environ.get("SHAPEFIX_GPU"), reason="run it with scripts/test_gpu")

IDS = np.random.default_rng(0).integers(0, 64, (1, 8), np.int32)
MASK = np.array([[1, 1, 1, 0, 1, 1, 0, 0]], np.int32)
_ATTENTION = """
    turned = Transpose<perm = [0, 2, 1]>(h)
    scores = MatMul(h, turned)
    shown = Cast<to = 1>(mask)
    hidden = Sub(one, shown)
    bias = Mul(hidden, lowest)
    masked = Add(scores, bias)
    weights = Softmax<axis = -1>(masked)
    y = MatMul(weights, h)"""
_RMS_NORM = """
    squares = Mul(x, x)
    mean = ReduceMean(squares, last)
    total = Add(mean, epsilon)
    size = Sqrt(total)
    y = Div(x, size)"""
_CONSTANTS = """<float one = {1}, float lowest = {-3.4028235e38}, float epsilon = {1e-12}, int64[1] last = {-1},
  int64 axis = {1}, int64[2] flat = {8, 64}, int64[1] eight = {8}>"""


def _model(body, shape="[1, 8, 64]", kind="float"):
    return f"g (int32[1, 8] ids, int32[1, 8] mask) => ({kind}{shape} y) {_CONSTANTS} {{ {body} }}"


def _outliers():
    """Rows from 0.001 to 3000 in size, and one of zeros."""
    table = normal(64, 64) * np.geomspace(1e-3, 1e3, 64, dtype=np.float32)[:, None]
    table[IDS[0, 2]] = 0
    return table


# Each gave NaN or zeros in float16.
OVERFLOWS = {
    "a mask of the lowest float": (_model("h = Gather(table, ids)" + _ATTENTION), {"table": (64, 64)}),
    "squares in a normalisation": (_model("x = Gather(table, ids)" + _RMS_NORM), {"table": _outliers()}),
    "a residual stream": (
        _model(
            """h = Gather(table, ids)
            up = MatMul(h, first)
            active = Relu(up)
            down = MatMul(active, second)
            x = Add(h, down)
            y = LayerNormalization(x, gain)"""
        ),
        {"table": (64, 64), "first": normal(64, 32) * 300, "second": normal(32, 64) * 30, "gain": (64,)},
    ),
}
# The accelerator refused each of these, died on it, or miscomputed it. The last item is --weights.
FORMS = {
    "a 4-bit table": (_model("y = Gather(table, ids)"), {"table": (96, 64)}, "int4"),
    "a float16 table": (_model("y = Gather(table, ids)"), {"table": (2048, 64)}, "float16"),
    "an integer matmul that drops an axis": (
        _model("h = Gather(table, ids)\nrows = Reshape(h, flat)\ny = Gemm(rows, weight, bias)", "[8, 64]"),
        {"table": (64, 64), "weight": (64, 64), "bias": (64,)},
        "int8",
    ),
    "a lookup at constant ids": (
        _model("h = Gather(table, ids)\nrows = Gather(table, places)\ny = Add(h, rows)"),
        {"table": (2048, 64), "places": np.arange(2040, 2048)[None]},
        "int8",
    ),
    "a constant times a tensor": (
        _model("h = Gather(table, ids)\ny = MatMul(mixing, h)", "[1, 4, 64]"),
        {"table": (64, 64), "mixing": (4, 8)},
        "float32",
    ),
    "a sum of many tensors": (
        _model(
            "h = Gather(table, ids)\ns0 = Gather<axis = 2>(h, i0)\n"
            + "".join(f"t{n} = Gather<axis = 2>(h, i{n})\ns{n} = Add(s{n - 1}, t{n})\n" for n in range(1, 56))
            + "y = Neg(s55)",
            "[1, 8, 2]",
        ),
        {"table": (64, 64)} | {f"i{n}": np.array([n + 2, n]) for n in range(56)},
        "float32",
    ),
    "a matmul that shares an operand among the heads": (
        _model(
            "h = Gather(table, ids)\nq = Reshape(h, heads)\nk = Transpose<perm = [0, 2, 1]>(h)\n"
            "shared = Reshape(k, one_head)\ny = MatMul(q, shared)",
            "[1, 4, 8, 32]",
        ),
        {"table": (64, 64), "heads": np.array([1, 4, 8, 16]), "one_head": np.array([1, 1, 16, 32])},
        "float32",
    ),
    "a scatter": (
        _model(
            "h = Gather(table, ids)\nbest, at = TopK(h, two)\nlow = Neg(best)\n"
            "y = ScatterElements<axis = 2>(h, at, low)"
        ),
        {"table": (64, 64), "two": np.array([2])},
        "float32",
    ),
    "five axes": (
        _model(
            """h = Gather(table, ids)
            heads = Reshape(h, five)
            moved = Transpose<perm = [2, 0, 3, 1, 4]>(heads)
            y = Gather(moved, axis)""",
            "[1, 4, 8, 8]",
        ),
        {"table": (64, 64), "five": np.array([1, 8, 2, 4, 8])},
        "float32",
    ),
    "integer sums, vectors and choices": (
        _model(
            """forward = CumSum(mask, axis)
            backward = CumSum<exclusive = 1, reverse = 1>(ids, axis)
            both = Mul(forward, backward)
            vector = Reshape(both, eight)
            large = Sub(offsets, vector)
            keep = Cast<to = 9>(mask)
            y = Where(keep, large, column)""",
            "[3, 8]",
            "int32",
        ),
        {"offsets": np.arange(8, dtype=np.int32) * 10007, "column": np.int32([[1], [2], [3]])},
        "float32",
    ),
}


def _convert(folder, graph, weights, precision="float32", **options):
    path = write(folder, graph, **weights)
    return path, written(path, folder, weights=[precision], **options)


def _call(file, **feed):
    [key] = file.runners
    narrow = {
        name: values.astype(np.int32 if values.dtype.kind == "i" else np.float32) for name, values in feed.items()
    }
    return file.call(key, {name: narrow[name] for name in file.input_shapes(key)})["y"]


def _error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", OVERFLOWS)
def test_what_overflowed_is_exact_in_float32_and_close_in_float16(tmp_path, case):
    path, artifact = _convert(tmp_path, *OVERFLOWS[case])
    assert read_manifest(artifact.path).gpu == "float16"
    assert any("residual stream is divided" in note for note in artifact.notes) == (case == "a residual stream")
    write_float16_simulation(LiteModel.read(artifact.files[0]), tmp_path / "rounded.tflite")
    for mask in (MASK, MASK * 0):  # a row that is hidden whole attends to all tokens alike
        expected = session(path)({"ids": IDS, "mask": mask})["y"]
        np.testing.assert_allclose(_call(LoadedFile(artifact.files[0]), ids=IDS, mask=mask), expected, 1e-4, 1e-5)
        assert 1e-5 < _error(_call(LoadedFile(tmp_path / "rounded.tflite"), ids=IDS, mask=mask), expected) < 5e-3


@pytest.mark.parametrize("case", FORMS)
def test_a_replaced_form_keeps_its_values(tmp_path, case):
    (tmp_path / "off").mkdir()
    _, before = _convert(tmp_path / "off", *FORMS[case], gpu="off")
    _, after = _convert(tmp_path, *FORMS[case], check_gpu_delegate=True)
    assert read_manifest(before.path).gpu == "unchecked"
    assert "it has no operator that the GPU accelerator is known to refuse" in after.notes
    old, new = (_call(LoadedFile(artifact.files[0]), ids=IDS, mask=MASK) for artifact in (before, after))
    np.testing.assert_allclose(new, old, 1e-5, 1e-6)
    assert after.files[0].stat().st_size < before.files[0].stat().st_size + 8000  # no weight is stored twice
    main = LiteModel.read(after.files[0]).main
    tables = [main.tensors[op.inputs[1]] for op in main.operators if op.kind == Operator.EMBEDDING_LOOKUP]
    assert not any(table.quantization.details for table in tables)
    assert any(table.type == Type.INT4 for table in tables) == (case == "a 4-bit table")


def test_no_operator_computes_on_constants_alone(tmp_path):
    """As T5's table of distances, this is too large for TensorFlow's converter to fold."""
    graph = """g (float[1, s, 1] x) => (float[s, s] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        shape = Shape(x) length = Gather(shape, one) keys = Range(zero, length, one) rows = Unsqueeze(keys, last)
        distances = Sub(rows, keys) bias = Gather(table, distances) column = Gather(x, zero) y = Add(bias, column) }"""
    path, artifact = _convert(tmp_path, graph, {"table": (1024,)}, static_lengths=[512])
    lite, x = LiteModel.read(artifact.files[0]), normal(1, 512, 1)
    for operator in lite.main.operators:
        assert not all(lite.is_constant(lite.main.tensors[index]) for index in operator.inputs)
    np.testing.assert_allclose(_call(LoadedFile(artifact.files[0]), x=x), session(path)({"x": x})["y"], 1e-6, 1e-6)
    assert artifact.files[0].stat().st_size < 1.1 * 4 * 512**2


def test_a_code_book_is_looked_up_before_the_weight_is_quantised(tmp_path):
    random = Random()
    operands = [Fed(random(2, 128)), random.below(256, 256 * 64, dtype=np.uint8), random(512)]
    path, _ = write_node(tmp_path, "MatMulBnb4", operands, K=128, N=256, block_size=64, quant_type=1)
    main = LiteModel.read(written(path, tmp_path, weights=["int8"]).files[0]).main
    [product] = [operator for operator in main.operators if operator.kind == Operator.FULLY_CONNECTED]
    assert main.tensors[product.inputs[1]].type == Type.INT8


@pytest.mark.parametrize("case", ["a 4-bit table", "a float16 table"])
def test_validation_can_restore_a_lookup(tmp_path, case):
    _, artifact = _convert(tmp_path, *FORMS[case])
    restore_block_lookups(lite := LiteModel.read(artifact.files[0]))
    lite.write(tmp_path / "restored.tflite")
    stored, restored = (
        _call(LoadedFile(path), ids=IDS, mask=MASK) for path in (artifact.files[0], tmp_path / "restored.tflite")
    )
    np.testing.assert_allclose(restored, stored, 1e-6, strict=True)


def test_masks_stay_strong_where_scores_grow_with_the_input(tmp_path):
    graph = f"g (float[1, 8, 64] h, int32[1, 8] mask) => (float[1, 8, 64] y) {_CONSTANTS} {{ {_ATTENTION} }}"
    path, artifact = _convert(tmp_path, graph, {})
    feed = {"h": normal(1, 8, 64) * 300, "mask": MASK}
    np.testing.assert_allclose(_call(LoadedFile(artifact.files[0]), **feed), session(path)(feed)["y"], 1e-4, 1e-3)
    assert read_manifest(artifact.path).gpu == "float32"


def test_large_scores_are_blamed_and_not_the_mask_that_they_keep_strong(tmp_path):
    graph = _model(f"h = Gather(table, ids) {_ATTENTION}")
    notes = _convert(tmp_path, graph, {"table": normal(64, 64) * 10})[1].notes
    assert any("not in float16: MatMul" in note and "gives attention scores of" in note for note in notes)


_GROWS = "g (float[1, 8] x) => (float[1, 8] y) { wide = Mul(x, factor)\n[growth] y = Exp(wide) }"
_CANCELS = "g (float[1, 8] x) => (float[1, 8] y) { far = Add(x, offset)\nrounded = Abs(far)\ny = Sub(rounded, offset) }"


@pytest.mark.parametrize(
    ("graph", "weights", "reason"),
    [
        (_GROWS, {"factor": np.float32(20)}, "'growth'.* reaches"),
        (_CANCELS, {"offset": np.float32(3000)}, "rounding puts its output 'y' off"),
    ],
)
def test_what_float16_cannot_hold_is_refused_for_it_by_name(tmp_path, graph, weights, reason):
    path, artifact = _convert(tmp_path, graph, weights)
    assert read_manifest(artifact.path).gpu == "float32"
    assert gpu_words(artifact.path)["in_float32"] == "True"
    assert any(note.startswith("warning: on a GPU it must run in float32") for note in artifact.notes)
    with pytest.raises(ConversionError, match=f"cannot run in float16 on a GPU: .*{reason}.* Use --gpu float32"):
        written(path, tmp_path, gpu="float16")


def test_a_feed_that_overflows_forces_float32_and_exposes_a_false_manifest(tmp_path):
    np.savez(feed := tmp_path / "feed.npz", x=np.full((1, 8), 15, np.float32))
    path, plain = _convert(tmp_path, _GROWS, {"factor": np.float32(1.01)})
    assert read_manifest(plain.path).gpu == "float16"
    [check] = validate(path, plain.path, feeds=[feed]).artifacts
    assert check.verdict == "failed"
    assert "it cannot run in float16 on a GPU: one EXP" in check.reason
    assert read_manifest(written(path, tmp_path, feeds=[feed]).path).gpu == "float32"


@pytest.mark.parametrize(
    ("bias", "positions", "precision"),
    [("alibi by key", 24, "float16"), ("alibi by key", 1024, "float32"), ("alibi from the end", 1024, "float16")],
)
@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_growing_bias_rules_out_float16_for_a_long_cache(tmp_path, bias, positions, precision, weights):
    """As BLOOM's: at 511.5, float16 has steps of a quarter."""
    path = write_decoder(tmp_path, bias, positions, copies=2)
    artifact = written(path, tmp_path, static_lengths=[1], weights=[weights])
    assert has_quantised_tensors(artifact.path) == (weights == "int8")
    assert read_manifest(artifact.path).gpu == precision


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("offset", "precision"), [(1, "float16"), (300, "float32")])
def test_integer_weights_are_held_to_the_same_rounding_error_as_floats(tmp_path, weights, offset, precision):
    """Near 300, float16 has steps of a quarter, which puts values of about 1 off by 7%."""
    graph = """g (float[8, 128] x) => (float[8, 128] y) {
        h = MatMul(x, first)
        raised = Add(h, offset)
        positive = Abs(raised)
        lowered = Sub(positive, offset)
        y = MatMul(lowered, second)
    }"""
    matrices = np.random.default_rng(0).normal(0, 128**-0.5, (2, 128, 128)).astype(np.float32)
    constants = {"first": matrices[0], "second": matrices[1], "offset": np.float32(offset)}
    artifact = _convert(tmp_path, graph, constants, weights)[1]
    assert has_quantised_tensors(artifact.path)
    assert read_manifest(artifact.path).gpu == precision


def test_the_report_names_a_refused_operator(tmp_path):
    graph = "g (float[4, 8] x) => (int64[4, 1] y) { y = ArgMin<axis = 1>(x) }"
    notes = _convert(tmp_path, graph, {}, check_gpu_delegate=True)[1].notes
    assert [note for note in notes if note.startswith("GPU")] == ["GPU: 1 x ARG_MIN: it has no such kernel"]


@needs_accelerator
@pytest.mark.parametrize("case", [*OVERFLOWS, *FORMS])
def test_the_accelerator_runs_it_whole_in_float16(tmp_path, case):
    _, artifact = _convert(tmp_path, *(OVERFLOWS | FORMS)[case])
    worker = Worker(tmp_path)  # the accelerator hangs in a process that has loaded TensorFlow
    with contextlib.ExitStack() as stack:
        stack.callback(worker.stop)
        on_gpu = RemoteRunner(worker, Deferred("formats.tflite_static.gpu_runner:GpuRunner"), artifact.path, Options())
        assert on_gpu.call("placement").left_on_cpu == 0
        actual = on_gpu.run({"ids": IDS, "mask": MASK})["y"]
    expected = _call(LoadedFile(artifact.files[0]), ids=IDS, mask=MASK)
    assert _error(actual, expected) <= (0.02 if expected.dtype.kind == "f" else 0)


@needs_accelerator
def test_validation_asks_the_accelerator_in_both_precisions(tmp_path):
    path = write_decoder(tmp_path, "sliding window")
    [check] = convert(path, tmp_path / "out", to="tflite_static", static_lengths=[8]).artifacts
    ran = [result for result in check.checks if "GPU accelerator" in result.name]
    assert [(result.name[-7:], result.verdict) for result in ran] == [("float32", "passed"), ("float16", "passed")]
    assert not any("stay on the CPU" in note for note in check.notes)
    assert "enforce_f32=False" in check.usage


@needs_accelerator
def test_the_accelerator_exposes_a_false_manifest_and_says_what_stays_on_the_cpu(tmp_path):
    graph = _CANCELS.replace("y = Sub(rounded, offset)", "near = Sub(rounded, offset)\nfirst = ArgMin<axis = 1>(x)")
    graph = graph.replace("(float[1, 8] y)", "(float[1, 8] near, int64[1, 1] first)")
    path, artifact = _convert(tmp_path, graph, {"offset": np.float32(3000)})
    [honest] = validate(path, artifact.path).artifacts
    assert honest.verdict == "passed"
    assert any("stay on the CPU: ARG_MIN" in note for note in honest.notes)
    stored = json.loads(artifact.files[1].read_text())
    artifact.files[1].write_text(json.dumps(stored | {"gpu": "float16"}))
    [check] = validate(path, artifact.path).artifacts
    assert check.verdict == "failed"
    assert "under the GPU accelerator in float16: near: off by" in check.reason
