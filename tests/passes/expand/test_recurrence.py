"""The operators of hybrid decoders: each expansion against the oracle's form and the newest kernel."""

import itertools

import numpy as np
import onnx
import pytest
from fused_nodes import Fed, Random, check_with_oracle, write_node
from support import fixed, parse, session

from onnxtf_shapefix.errors import BadInputError, ConversionError
from onnxtf_shapefix.onnx_io.exporter import to_proto

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16])


@pytest.mark.parametrize("seed", range(16))
def test_causal_conv(tmp_path, seed):
    random = Random(seed, np.float16 if seed == 15 else np.float32)
    is_last, has_past, has_bias = (seed >> bit & 1 for bit in range(3))
    length, taps, dilation = (int(random.generator.choice(n)) for n in ([1, 2, 9], [1, 2, 4, 4], [1, 1, 3]))

    def sequence(count, name):
        return Fed(random(2, count, 3, 2), f"b {name}") if is_last else Fed(random(2, 6, count), f"b . {name}")

    operands = [sequence(length, "s"), random(6, 1, taps), random(6) if has_bias else None]
    operands.append(sequence((taps - 1) * dilation, ".") if has_past else None)
    attrs = {"activation": ["none", "silu", "swish"][seed % 3], "dilation": dilation, "channels_last": is_last}
    check_with_oracle(tmp_path, "CausalConvWithState", operands, "y state", ndim=1, state_window=0, **attrs)


def attention(random, length, heads=(2, 2, 2), per_key=False, has_past=True, beta_heads=None):
    """`heads` counts those of the query, the key and the state."""
    query_heads, key_heads, state_heads = heads
    keys = random(2, length, key_heads, 8)
    keys = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(2, length, key_heads * 8)
    decay = -np.abs(random(2, length, state_heads * (8 if per_key else 1))) / 4
    beta = 1 / (1 + np.exp(random(2, length, beta_heads or state_heads)))
    operands = [Fed(x, "b s") for x in (random(2, length, query_heads * 8), keys, random(2, length, state_heads * 6))]
    operands += [Fed(random(2, state_heads, 8, 6), "b") if has_past else None, Fed(decay, "b s"), Fed(beta, "b s")]
    return operands, {"q_num_heads": query_heads, "kv_num_heads": state_heads}


RULES = ["linear", "gated", "delta", "gated_delta"]
HEADS = [(2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 1, 4), (3, 1, 1)]


@pytest.mark.parametrize(("seed", "form"), list(enumerate(itertools.product(RULES, HEADS))), ids=str)
def test_linear_attention(tmp_path, seed, form):
    (rule, heads), length = form, [1, 7, 32, 33, 70, 2][seed % 6]
    operands, attrs = attention(Random(seed), length, heads, seed % 2, seed % 3 > 0, 1 if seed % 4 == 0 else None)
    attrs |= {"update_rule": rule, "scale": 0.3 * (seed % 2), "state_window": 0, "chunk_size": 16}
    check_with_oracle(tmp_path, "LinearAttention", operands, "y state", 1e-4, **attrs)


def test_linear_attention_in_float16(tmp_path):
    operands, attrs = attention(Random(dtype=np.float16), 40)
    check_with_oracle(tmp_path, "LinearAttention", operands, "y state", **attrs)


@pytest.mark.parametrize("per_key", [False, True])
@pytest.mark.parametrize("hazard", ["one token repeats", "the state is wiped", "strong then weak decay"])
def test_a_chunk_loses_no_digits(tmp_path, hazard, per_key):
    operands, attrs = attention(Random(), 64, per_key=per_key)
    _, key, _, _, decay, beta = (item.values for item in operands)
    if hazard == "one token repeats":
        key[:], decay[:], beta[:] = key[:, :1], 0, 1
    elif hazard == "the state is wiped":
        decay[:, 5::20] = -np.inf
    else:
        decay[:, :16] = -190
    check_with_oracle(tmp_path, "LinearAttention", operands, "y state", **attrs)


def test_a_prompt_takes_one_turn_of_the_loop_for_32_tokens(tmp_path):
    operands, attrs = attention(Random(), 70)
    path, feed = write_node(tmp_path, "LinearAttention", operands, "y state", **attrs)
    model = fixed(path)
    [loop] = [node for node in model.graph.nodes if node.op == "Loop"]
    loop.inputs[0].dtype, loop.inputs[0].shape = np.dtype(np.int64), []
    model.graph.outputs = [loop.inputs[0]]
    assert list(session(to_proto(model))(feed).values()) == [3]


@FLOATS
@pytest.mark.parametrize("has_beta", [False, True])
def test_linear_attention_gate(tmp_path, has_beta, dtype):
    random = Random(dtype=dtype)
    operands = [Fed(random(2, 5, 3) * dtype(40), "b s"), Random(1)(3), -np.exp(Random(2)(3))]
    operands += [Fed(random(2, 5, 3) * dtype(40), "b s")] * has_beta
    check_with_oracle(tmp_path, "LinearAttentionGate", operands, "decay beta" if has_beta else "decay")


@FLOATS
@pytest.mark.parametrize("shape", [(2, 3, 12), (5, 4), (2, 3, 2, 8)])
@pytest.mark.parametrize("attrs", [{}, {"activation": "sigmoid", "epsilon": 0.3}, {"activation": "swish"}], ids=str)
def test_gated_rms_norm(tmp_path, attrs, shape, dtype):
    random = Random(dtype=dtype)
    operands = [Fed(random(*shape), "b"), random(4), Fed(random(*shape) * dtype(3), "b")]
    check_with_oracle(tmp_path, "GatedRMSNorm", operands, **attrs)


@FLOATS
def test_gated_add(tmp_path, dtype):
    random = Random(dtype=dtype)
    check_with_oracle(tmp_path, "GatedAdd", [Fed(random(2, 3, width), "b s") for width in (8, 8, 1)])


@pytest.mark.parametrize("seed", range(16))
def test_multimodal_rotary_embedding(tmp_path, seed):
    random = Random(seed, np.float16 if seed == 15 else np.float32)
    layout, interleaved, in_heads, is_partial = (seed >> bit & 1 for bit in range(4))
    x = Fed(random(2, 3, 5, 24), "b . s") if in_heads else Fed(random(2, 5, 72), "b s")
    sections = [[3, 3, 2], [0, 7, 1], [8, 0, 0]][seed % 3] if is_partial else [[4, 5, 3], [7, 2, 3]][seed // 2 % 2]
    operands = [x, Fed(random.below(9, 3, 2, 5), ". b s"), *random(2, 9, sum(sections))]
    attrs = {"mrope_section": sections, "mrope_layout": layout, "interleaved": interleaved, "num_heads": 3}
    attrs |= {"rotary_embedding_dim": 16 * is_partial, "scale": [1.0, 0.5][seed % 5 == 0]}
    check_with_oracle(tmp_path, "MRotaryEmbedding", operands, **attrs)


def test_a_form_for_cuda_alone_is_refused_by_name(tmp_path):
    operands, attrs = attention(Random(), 3, has_past=False)
    path, _ = write_node(tmp_path, "LinearAttention", operands, "y state", state_window=2, **attrs)
    with pytest.raises(ConversionError, match="LinearAttention with state_window"):
        fixed(path)


def test_a_state_of_another_size_is_bad_input(tmp_path):
    random = Random()
    operands = [Fed(random(1, 4, 5), "b . s"), random(4, 1, 3), None, Fed(random(1, 4, 3), "b")]
    with pytest.raises(BadInputError, match=r"its state is not \[batch, 4, 2\]"):
        fixed(write_node(tmp_path, "CausalConvWithState", operands, "y state")[0])


def test_the_unknown_operator_is_named_and_not_the_nodes_after_it(tmp_path):
    graph = """g (float[b, s, 8] x) => (float[b, s, 8] y) {
        unknown = com.microsoft.OfTheFuture(x)
        normed = com.microsoft.SkipSimplifiedLayerNormalization(unknown, x, gain)
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (normed, normed, normed)
    }"""
    (model := parse(graph, gain=(8,))).opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ConversionError, match=r"cannot be converted: com\.microsoft\.OfTheFuture\. The first"):
        fixed(tmp_path / "model.onnx")
