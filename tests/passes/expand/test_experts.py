"""MoE and QMoE: each expansion against the oracle's form and the newest kernel."""

import numpy as np
import pytest
from fused_nodes import HAS_NEW_KERNELS, Fed, Random, assert_close, check_with_oracle, write_node
from support import fixed, session

from onnxtf_shapefix.errors import ConversionError
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.passes.expand.dense_experts import compute_every_expert, count_expert_weights

EXPERTS, WIDTH, INNER = 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
LIMITED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
WITH_KERNELS = [{}, *({"activation_type": name} for name in ("gelu", "silu", "identity")), SWIGLU, SWIGLU | LIMITED]


def tokens(random, is_packed=False):
    x = Fed(random(6, WIDTH), "n") if is_packed else Fed(random(2, 3, WIDTH), "b s")
    return [x, Fed(random(6, EXPERTS), "n")]


def layer_shapes(attrs, has_third=False):
    is_fused = attrs.get("activation_type") in ("swiglu", "geglu") and not has_third
    return [(INNER * (1 + is_fused), WIDTH), (WIDTH, INNER), (INNER, WIDTH)][: 2 + has_third]


def floats(random, attrs, has_bias=True, has_third=False, is_packed=False):
    operands = tokens(random, is_packed)
    for rows, columns in layer_shapes(attrs, has_third):
        operands += [random(EXPERTS, rows, columns) / 8, random(EXPERTS, rows) if has_bias else None]
    return operands


def integers(random, attrs, bits=(4, 4), block=0, has_zeros=False, has_third=False):
    operands, zeros = tokens(random), []
    for (rows, columns), width in zip(layer_shapes(attrs, has_third), bits, strict=True):
        blocks = (rows, columns // block) if block else (rows,)
        operands.append(random.below(256, EXPERTS, rows, columns * width // 8, dtype=np.uint8))
        operands += [random(EXPERTS, *blocks) / (4 * 2**width), random(EXPERTS, rows)]
        zeros.append(random.below(256, EXPERTS, *blocks[:-1], -(-blocks[-1] * width // 8), dtype=np.uint8))
    return [*operands, *[None] * (11 - len(operands)), *(zeros if has_zeros else [])]


@pytest.mark.parametrize("seed", range(12))
def test_float_experts(tmp_path, seed):
    attrs = WITH_KERNELS[seed % 6] | {"k": [1, 2, 3, EXPERTS][seed % 4], "normalize_routing_weights": seed // 6}
    random = Random(seed, np.float16 if seed == 11 else np.float32)
    check_with_oracle(tmp_path, "MoE", floats(random, attrs, seed % 3 > 0, is_packed=seed % 5 == 0), **attrs)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("block", [0, 16, 32])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantised_experts(tmp_path, bits, block, has_zeros):
    attrs = SWIGLU | LIMITED | {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": int(has_zeros)}
    attrs |= {"block_size": block} if block else {}
    operands = integers(Random(bits), attrs, (bits, bits), block, has_zeros)
    # On these blocks the newest kernel rounds the activations to 8 bits.
    is_rounded = HAS_NEW_KERNELS and (bits, block) in [(2, 32), (8, 16), (8, 32)]
    check_with_oracle(tmp_path, "QMoE", operands, tolerance=0.02 if is_rounded else 2e-5, **attrs)


@pytest.mark.parametrize("attrs", WITH_KERNELS[:4], ids=str)
def test_quantised_experts_without_a_gate(tmp_path, attrs):
    check_with_oracle(tmp_path, "QMoE", integers(Random(), attrs), k=2, **attrs)


@pytest.mark.parametrize("bits", [(2, 4), (3, 4)])
def test_layers_with_bits_of_their_own(tmp_path, bits):
    attrs = SWIGLU | {"k": 2, "block_size": 32, "expert_weight_bits": bits[0], "fc2_expert_weight_bits": bits[1]}
    operands = integers(Random(), attrs, bits, 32)
    check_with_oracle(tmp_path, "QMoE", operands, has_kernel=False, weights_prepacked=0, **attrs)


@pytest.mark.parametrize("normalises", [0, 1])
def test_routing_weights_apart_from_the_scores(tmp_path, normalises):
    random = Random()
    operands = [*integers(random, SWIGLU), None, None, None, Fed(random(6, EXPERTS) + 1, "n")]
    check_with_oracle(tmp_path, "QMoE", operands, k=3, normalize_routing_weights=normalises, **SWIGLU)


def test_of_equal_scores_the_last_experts_win(tmp_path):
    operands = floats(Random(), {})
    operands[1].values[:] = np.rint(operands[1].values / 2)
    operands[1].values[0] = 0
    operands[4][:], operands[5][:] = 0, np.eye(EXPERTS, WIDTH)  # so that the result is the routing weights
    actual = check_with_oracle(tmp_path, "MoE", operands, k=2, normalize_routing_weights=1)
    assert actual["y"][0, 0, :EXPERTS].tolist() == [0, 0, 0, 0.5, 0.5]


def test_every_expert_can_be_computed_without_an_if(tmp_path):
    path, feed = write_node(tmp_path, "QMoE", integers(Random(), SWIGLU, block=32), k=2, block_size=32, **SWIGLU)
    model = fixed(path)
    expected = session(to_proto(model))(feed)
    assert [node.op for node in model.graph.nodes].count("If") == EXPERTS
    assert 1 <= count_expert_weights(model) / (EXPERTS * 3 * WIDTH * INNER) < 1.1
    compute_every_expert(model)
    assert "If" not in [node.op for node in model.graph.nodes]
    assert_close(session(to_proto(model))(feed), expected)


def _silu(x):
    return x / (1 + np.exp(-x))


def _gelu(x):
    return x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2


# No CPU kernel has these. Each has its attributes, and the schema's formula on the first layer and the third.
FOR_GPUS = {
    "halves": (SWIGLU | {"swiglu_fusion": 2}, lambda h, _: _silu(h[:INNER]) * h[INNER:]),
    "geglu": ({"activation_type": "geglu", "swiglu_fusion": 1}, lambda h, _: _gelu(h[::2]) * h[1::2]),
    "relu2": ({"activation_type": "relu2"}, lambda h, _: np.maximum(h, 0) ** 2),
    "late limit": (
        SWIGLU | {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
        lambda h, _: np.minimum(_silu(h[::2]), 0.5) * h[1::2].clip(-0.5, 0.5),
    ),
    "third layer": ({"activation_type": "silu"}, lambda h, up: _silu(h) * up),
    "third layer, swiglu": ({"activation_type": "swiglu", "activation_beta": 1.0}, lambda h, up: _silu(h) * (up + 1)),
}


@pytest.mark.parametrize("form", FOR_GPUS)
def test_forms_that_only_gpu_kernels_have(tmp_path, form):
    (attrs, formula), has_third = FOR_GPUS[form], "third" in form
    x, scores, *weights = operands = floats(Random(), attrs, has_third=has_third, is_packed=True)
    actual = check_with_oracle(tmp_path, "MoE", operands, has_kernel=False, normalize_routing_weights=1, **attrs)
    for token, expert, result in zip(x.values, scores.values.argmax(1), actual["y"], strict=True):
        w1, b1, w2, b2, *third = (stacked[expert] for stacked in weights)
        up = third[0] @ token + third[1] if has_third else None
        np.testing.assert_allclose(result, w2 @ formula(w1 @ token + b1, up) + b2, 1e-4, 1e-4)


def test_a_quantised_third_layer(tmp_path):
    attrs = {"activation_type": "silu", "k": 2, "block_size": 16}
    operands = integers(Random(), attrs, (4, 4, 4), 16, has_zeros=True, has_third=True)
    check_with_oracle(tmp_path, "QMoE", operands, has_kernel=False, **attrs)


@pytest.mark.parametrize(
    ("attrs", "named"), [({"quant_type": "fp4"}, "fp4 weights"), ({"use_sparse_mixer": 1}, "use_sparse_mixer")]
)
def test_a_form_of_experts_that_is_not_taken_is_refused_by_name(tmp_path, attrs, named):
    with pytest.raises(ConversionError, match=f"QMoE with {named}"):
        fixed(write_node(tmp_path, "QMoE", integers(Random(), {}), **attrs)[0])
