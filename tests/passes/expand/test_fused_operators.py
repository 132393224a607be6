"""The other fused operators against onnxruntime's kernels, and the forms that are refused."""

import numpy as np
import onnx
import pytest
from fused_nodes import INT4, UINT4, Fed, Random, assert_close, check_node, check_with_oracle, run_expanded, write_node
from support import fixed, open_runner, parse, session

from onnxtf_shapefix.errors import BadInputError, ConversionError
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.passes.opsets import raise_opset

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16])


@FLOATS
@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_layer_normalisation(tmp_path, axis, dtype):
    random = Random(dtype=dtype)
    operands = [Fed(random(2, 3, 8) * dtype(300), "b"), random(*(2, 3, 8)[axis:])]  # the squares overflow float16
    check_node(tmp_path, "SimplifiedLayerNormalization", operands, domain="", opset=14, axis=axis, epsilon=0.1)


@FLOATS
@pytest.mark.parametrize("settings", [1, 2, 3])
@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize("kind", ["", "Simplified"])
def test_skip_layer_normalisation(tmp_path, kind, skip, settings, dtype):
    random = Random(dtype=dtype)
    operands = [Fed(random(2, 3, 8), "b"), Fed(random(*skip)), *random(min(settings, 2 if kind else 3), 8)]
    check_node(tmp_path, f"Skip{kind}LayerNormalization", operands, "y . . sum", epsilon=0.01)


@pytest.mark.parametrize("given", ["", "segments mask", "positions", "segments mask positions"])
def test_embed_layer_normalisation(tmp_path, given):
    random = Random()

    def ids(limit, name):
        return Fed(random.below(limit, 2, 4, dtype=np.int32), "b s") if name in given else None

    operands = [ids(9, ""), ids(2, "segments"), random(9, 8), random(6, 8), random(2, 8) if "seg" in given else None]
    operands += [*random(2, 8), ids(2, "mask"), ids(6, "positions")]
    check_node(tmp_path, "EmbedLayerNormalization", operands, "y lengths sum", epsilon=0.01)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("has_segments", [False, True])
def test_quantised_embed_layer_normalisation(tmp_path, has_segments, dtype):
    random = Random()
    ids, segments, mask = (Fed(random.below(limit, 2, 4, dtype=np.int32), "b s") for limit in (9, 2, 2))
    weights = [random.below(256, *shape, dtype=dtype) for shape in ((9, 8), (6, 8), (2, 8), (8,), (8,))]
    operands = [ids, segments, *weights, mask, *np.abs(random(5)) / 100, *random.below(256, 5, dtype=dtype)]
    for index in () if has_segments else (1, 4, 10, 15):
        operands[index] = None
    check_node(tmp_path, "QEmbedLayerNormalization", operands, "y lengths", epsilon=0.01)


def test_the_layer_normalisation_of_before_opset_17_becomes_standard(tmp_path):
    random = Random()
    check_node(tmp_path, "LayerNormalization", [Fed(random(2, 8), "b"), *random(2, 8)], domain="", opset=12)


@pytest.mark.parametrize(
    ("op", "has_bias", "attrs"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_the_gelu_family(tmp_path, op, has_bias, attrs):
    random = Random()
    check_node(tmp_path, op, [Fed(random(2, 3, 8) * 3, "b s"), *[random(8)] * has_bias], **attrs)


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(tmp_path, flags):
    random, names = Random(), ("transA", "transB", "transBatchA", "transBatchB")
    attrs = {name: flags >> index & 1 for index, name in enumerate(names)}
    check_node(tmp_path, "FusedMatMul", [Fed(random(3, 3, 3, 3)), Fed(random(3, 3, 3, 3))], alpha=0.5, **attrs)


@pytest.mark.parametrize(("activation", "numbers"), [("Relu", []), ("Clip", [0.1, 0.6]), ("HardSigmoid", [0.3, 0.4])])
def test_fused_conv(tmp_path, activation, numbers):
    random, attrs = Random(), {"activation_params": numbers} if numbers else {}
    operands = [Fed(random(1, 2, 5, 5), "b . h w"), random(3, 2, 3, 3), random(3), Fed(random(1, 3, 5, 5), "b . h w")]
    check_node(tmp_path, "FusedConv", operands, activation=activation, pads=[1] * 4, **attrs)


def test_fused_gemm(tmp_path):
    random = Random()
    operands = [Fed(random(2, 4), "b"), random(3, 4), random(3)]
    check_node(tmp_path, "FusedGemm", operands, activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=0.5)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_quantised_products(tmp_path, op, optional, per_column):
    random, columns = Random(), (5,) * per_column
    weights, scale = random.below(256, 8, 5, dtype=np.uint8), np.abs(random(*columns)) / np.float32(100)
    zero, bias = (random.below(256, *columns, dtype=np.uint8), random(5)) if optional else (None, None)
    if op == "DynamicQuantizeMatMul":
        operands = [Fed(random(2, 3, 8), "b s"), weights, scale, zero, bias]
    else:
        x, own_zero = Fed(random.below(256, 2, 3, 8, dtype=np.uint8), "b s"), Fed(np.uint8(99)) if optional else None
        operands = [x, weights, Fed(np.float32(0.02)), scale, own_zero, zero, bias]
    check_node(tmp_path, op, operands)


@pytest.mark.parametrize("per_gate", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_dynamically_quantised_lstm(tmp_path, direction, per_gate):
    random, ways = Random(), 1 + (direction == "bidirectional")
    shape = (ways, 16) if per_gate else (ways,)
    operands = [Fed(random(5, 2, 6), "s b"), *(random.below(256, ways, n, 16, dtype=np.uint8) for n in (6, 4))]
    operands += [random(ways, 32) / 3, Fed(np.int32([5, 3]), "b"), *(Fed(random(ways, 2, 4), ". b") for _ in "hc")]
    operands.append(random(ways, 12) / 3)
    for _ in "wr":
        operands += [(2 + random.below(4, *shape, dtype=np.float32)) / 1000, np.full(shape, 120, np.uint8)]
    path, feed = write_node(tmp_path, "DynamicQuantizeLSTM", operands, "y h c", hidden_size=4, direction=direction)
    actual = run_expanded(path, feed)
    assert_close(actual, session(path)(feed), 0.02)  # the kernel rounds its input and its state to 8 bits
    assert_close(actual, open_runner("onnx", path).run(feed))


def test_onnxruntimes_own_quantisers(tmp_path):
    scale, zero = np.float32([0.01, 0.02]), np.uint16([300, 40000])
    check_node(tmp_path, "QuantizeLinear", [Fed(Random()(3, 2), "b"), scale, zero], opset=14)
    check_node(tmp_path, "DequantizeLinear", [Fed(np.uint16([[5, 7], [9, 60000]]), ". b"), scale, zero], axis=0)


def n_bits(bits, width, zero_points, rows=6, dtype=np.float32):
    random, blocks = Random(dtype=dtype), -(-width // 32)
    zeros = {
        "packed": random.below(256, rows, -(-blocks * bits // 8), dtype=np.uint8),
        "float": random(rows, blocks) + dtype(2 ** (bits - 1)),
    }.get(zero_points)
    codes, scales = random.below(256, rows, blocks, 4 * bits, dtype=np.uint8), random(rows, blocks) / dtype(2**bits)
    operands = [Fed(random(2, 3, width), "b s"), codes, scales.ravel() if width % 32 else scales, zeros, None]
    return [*operands, random(rows) if zero_points else None], {"K": width, "N": rows, "bits": bits, "block_size": 32}


@pytest.mark.parametrize("width", [64, 77, 96])
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(2, None), (4, None), (8, None), (2, "packed"), (4, "packed"), (8, "packed"), (4, "float")],
)
def test_matmul_n_bits(tmp_path, bits, zero_points, width):
    if bits == 2:
        pytest.importorskip("onnxruntime", "1.26", "older kernels have no 2-bit form")
    operands, attrs = n_bits(bits, width, zero_points)
    check_node(tmp_path, "MatMulNBits", operands, opset=14, **attrs)


def test_matmul_n_bits_in_float16(tmp_path):
    operands, attrs = n_bits(4, 64, "packed", dtype=np.float16)
    check_node(tmp_path, "MatMulNBits", operands, **attrs)


def test_accuracy_level_does_not_round_the_oracle(tmp_path):
    operands, attrs = n_bits(4, 64, None)
    path, feed = write_node(tmp_path, "MatMulNBits", operands, **attrs)
    exact = session(path)(feed)
    write_node(tmp_path, "MatMulNBits", operands, accuracy_level=4, **attrs)
    assert_close(run_expanded(path, feed), exact)
    assert_close(open_runner("onnx", path).run(feed), exact)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "width"), [(4, 64), (4, 96), (8, 64)])
def test_gather_from_packed_bytes(tmp_path, bits, width, has_zeros):
    random, blocks = Random(), width // 32
    operands = [random.below(256, 7, width * bits // 8, dtype=np.uint8), Fed(np.int64([[0, -1, 3]]), "b s")]
    operands += [random(7, blocks), random.below(256, 7, -(-blocks * bits // 8), dtype=np.uint8) if has_zeros else None]
    check_with_oracle(tmp_path, "GatherBlockQuantized", operands, bits=bits, block_size=32)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [UINT4, INT4], ids=str)
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 0), (0, 0), (-1, -1)])
def test_gather_from_4_bit_types(tmp_path, gather_axis, quantize_axis, dtype, has_zeros):
    random, blocks = Random(), [40, 40]
    blocks[quantize_axis] = 3
    operands = [random.below(16, 40, 40).astype(dtype), Fed(np.int32([39, 0, 17]), "s"), random(*blocks)]
    operands.append(random.below(16, *blocks).astype(dtype) if has_zeros else None)
    attrs = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    check_node(tmp_path, "GatherBlockQuantized", operands, **attrs)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("width", [64, 40])
def test_matmul_bnb4(tmp_path, quant_type, width):
    random, rows = Random(), 6
    operands = [
        Fed(random(2, width), "b"),
        random.below(256, rows * width // 2, dtype=np.uint8),
    ]
    operands.append(random(-(-rows * width // 64)))
    check_node(tmp_path, "MatMulBnb4", operands, K=width, N=rows, block_size=64, quant_type=quant_type)


def test_fused_nodes_in_both_branches_of_an_if(tmp_path):
    graph = """g (float[b, 8] x, bool flag) => (float[b, 8] y) {
        y = If (flag) <
            then_branch = a () => (float[b, 8] u) { u = com.microsoft.BiasGelu(x, gain) },
            else_branch = b () => (float[b, 8] v) { v = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain) }>
    }"""
    (model := parse(graph, 14, gain=(8,))).opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path := tmp_path / "model.onnx")
    for flag in (True, False):
        feed = {"x": Random()(2, 8), "flag": np.array(flag)}
        assert_close(run_expanded(path, feed), session(path)(feed))


def test_raising_the_opset_keeps_the_answers(tmp_path):
    graph = """g (float[b, 4, 6, 2] x, float[b, 2, 2, 2] grid)
        => (float mean, float left, float sampled, float spectrum, float boxes)
        <float[1, 4] rois = {0.5, 0.5, 1.5, 4}, int64[1] which = {0}> {
        mean = ReduceMean <axes = [1, 3]> (x)
        left, right = Split <axis = 1> (x)
        sampled = GridSample <mode = "bicubic"> (x, grid)
        spectrum = DFT (x)
        boxes = RoiAlign (x, rois, which)
    }"""
    feed = {"x": Random()(1, 4, 6, 2), "grid": Random()(1, 2, 2, 2)}
    for opset, text in (
        (17, graph),
        (14, graph.replace('GridSample <mode = "bicubic"> (x, grid)', "Neg(grid)").replace("DFT", "Abs")),
    ):
        onnx.save(parse(text, opset), tmp_path / "model.onnx")
        raise_opset(model := load(tmp_path / "model.onnx"), 21)
        assert_close(session(to_proto(model))(feed), session(tmp_path / "model.onnx")(feed))


X = Fed(np.zeros((1, 2, 48), np.float32), "b s")
LENGTHS = [None] * 4 + [Fed(np.int32([1]), "b"), Fed(np.int32(2))]


@pytest.mark.parametrize(
    ("op", "operands", "outputs", "attrs", "named"),
    [
        ("GroupQueryAttention", [X, *LENGTHS], "y", {"k_quant_type": "PER_TENSOR"}, "with k_quant_type"),
        ("GroupQueryAttention", [X, *LENGTHS, *[None] * 9, LENGTHS[4]], "y", {}, "with query_seqlens"),
        ("GroupQueryAttention", [X, *LENGTHS], "y", {"of_the_future": 0}, "with the attribute of_the_future"),
        ("FastGelu", [X, None, X], "y", {}, "with input 2"),
        ("SkipLayerNormalization", [X, X, np.ones(48, np.float32)], "y mean", {}, "with output 1"),
    ],
)
def test_a_form_that_is_not_taken_is_refused_by_name(tmp_path, op, operands, outputs, attrs, named):
    heads = {"num_heads": 1, "kv_num_heads": 1} if "Attention" in op else {}
    path, _ = write_node(tmp_path, op, operands, outputs, **heads, **attrs)
    with pytest.raises(ConversionError, match=f"{op} {named}.*'fused'"):
        fixed(path)


@pytest.mark.parametrize(
    ("change", "problem"), [({"N": 7}, "do not fit"), ({"K": 0}, "positive"), ({"N": None}, "lacks")]
)
def test_a_node_that_is_not_valid_is_bad_input(tmp_path, change, problem):
    operands, attrs = n_bits(4, 64, None)
    path, _ = write_node(tmp_path, "MatMulNBits", operands, **attrs | change)
    with pytest.raises(BadInputError, match=f"MatMulNBits node 'fused' is not valid: .*{problem}"):
        fixed(path)
