"""Each attention operator's expansion against onnxruntime's kernel, over its attributes and optional inputs."""

import numpy as np
import onnx
import pytest
from fused_nodes import (
    HAS_NEW_KERNELS,
    Fed,
    Random,
    assert_close,
    check_node,
    check_with_oracle,
    needs_new_kernels,
    run_expanded,
    write_node,
)
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import fixed, open_runner, session

import onnxtf_shapefix
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.passes.expand.cache import append_plainly

HEADS, GROUPS, DEPTH = 4, 2, 32


def grouped(lengths, fresh, held, packed=False, rotary=0, extras=(), dtype=np.float32):
    """The operands of a GroupQueryAttention whose sequences have these lengths, the new tokens included."""
    random, batch, total = Random(dtype=dtype), len(lengths), (held or 0) + fresh
    counts = [HEADS + 2 * GROUPS, 0, 0] if packed else [HEADS, GROUPS, GROUPS]
    operands = [Fed(random(batch, fresh, n * DEPTH), "b s") if n else None for n in counts]
    operands += [None if held is None else Fed(random(batch, GROUPS, held, DEPTH), "b . p depth") for _ in "kv"]
    operands += [Fed(np.int32(lengths) - 1, "b"), Fed(np.int32(total))]
    angles = random(20, rotary)
    operands += [np.cos(angles), np.sin(angles)] if rotary else [None, None]
    optional = {
        "positions": Fed(random.below(12, batch, fresh), "b s"),
        "bias": Fed(random(batch, HEADS, fresh, total), "b . s t"),
        "sink": random(HEADS),
    }
    return operands + [value if name in extras else None for name, value in optional.items()]


def check_grouped(folder, operands, outputs="y key value", **attrs):
    path, feed = write_node(
        folder, "GroupQueryAttention", operands, outputs, num_heads=HEADS, kv_num_heads=GROUPS, **attrs
    )
    # The oracle is the same kernel, told to keep off a prompt's padding.
    assert_close(run_expanded(path, feed), open_runner("onnx", path).run(feed))
    return path, feed


STEPS = {
    "prompt": ([5, 5], 5, 0),
    "no cache": ([4], 4, None),
    "padded prompt": ([7, 1, 4], 7, 0),
    "one token": ([1], 1, 0),
    "step after padding": ([7, 2, 5], 1, 6),
    "chunk": ([8], 3, 5),
}
GROUPED_FORMS = {
    "plain": ({}, {}),
    "packed, rotary": ({"packed": True, "rotary": 16}, {"do_rotary": 1, "scale": 0.3}),
    "partial, interleaved": ({"rotary": 8}, {"do_rotary": 1, "rotary_interleaved": 1}),
    "partial, capped": ({"rotary": 8}, {"do_rotary": 1, "softcap": 1.5}),
    "window": ({}, {"local_window_size": 3}),
    "positions, bias": ({"rotary": 16, "extras": ["positions", "bias"]}, {"do_rotary": 1, "softcap": 2.0}),
    "sink, window": ({"extras": ["sink"]}, {"local_window_size": 2}),
    "smooth": ({}, {"smooth_softmax": 1}),
    "float16": ({"packed": True, "rotary": 16, "dtype": np.float16}, {"do_rotary": 1}),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("form", GROUPED_FORMS)
def test_group_query_attention(tmp_path, form, step):
    layout, attrs = GROUPED_FORMS[form]
    check_grouped(tmp_path, grouped(*STEPS[step], **layout), **attrs)


def test_the_oracle_changes_nothing_but_the_padding(tmp_path):
    path, feed = check_grouped(tmp_path, grouped([6, 2], 6, 0, rotary=16), do_rotary=1)
    kernel, oracle = session(path)(feed), open_runner("onnx", path).run(feed)
    real = np.arange(6) < np.array([[6], [2]])
    assert_close(oracle | {"y": oracle["y"][real]}, kernel | {"y": kernel["y"][real]})


def test_a_window_of_two_holds_a_token_and_the_one_before(tmp_path):
    operands = grouped([4], 4, 0)
    operands[0].values[:] = 0
    operands[2].values[:] = np.arange(4)[:, None]
    path, feed = check_grouped(tmp_path, operands, local_window_size=2)
    np.testing.assert_allclose(run_expanded(path, feed)["y"][0, :, 0], [0, 0.5, 1.5, 2.5])


@needs_new_kernels
@pytest.mark.parametrize("attrs", [{"local_window_size": 2}, {"local_window_size": 3}, {"causal": 0}, {}])
def test_padding_is_as_in_the_newest_kernel(tmp_path, attrs):
    operands = grouped([8, 1, 4], 8, 0)
    check_node(tmp_path, "GroupQueryAttention", operands, "y k v", num_heads=HEADS, kv_num_heads=GROUPS, **attrs)


def test_query_and_key_norms_are_those_of_separate_nodes(tmp_path):
    """onnxruntime runs these inputs on GPUs only."""
    gains, plain = [Random(seed)(DEPTH) for seed in (1, 2)], grouped([5], 2, 3, rotary=16)
    settings = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1}
    with_norms = [*plain, None, None, *gains]
    actual = check_with_oracle(
        tmp_path, "GroupQueryAttention", with_norms, "y k v", has_kernel=False, qk_norm_epsilon=0.1, **settings
    )
    for item, gain in zip(plain, gains, strict=False):
        heads = item.values.reshape(1, 2, -1, DEPTH)
        item.values = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + np.float32(0.1)) * gain).reshape(1, 2, -1)
    path, feed = write_node(tmp_path, "GroupQueryAttention", plain, "y k v", **settings)
    assert_close(actual, session(path)(feed))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_norms_with_epsilons_of_their_own_on_a_packed_input(tmp_path, dtype):
    gains = [Random(seed, dtype)(DEPTH) for seed in (1, 2)]
    operands = [*grouped([5, 3], 5, 0, packed=True, rotary=16, dtype=dtype), None, None, *gains]
    check_grouped(tmp_path, operands, do_rotary=1, q_norm_epsilon=0.5, k_norm_epsilon=0.1, causal=1)


@pytest.mark.parametrize("step", ["padded prompt", "no cache", "step after padding", "chunk"])
@pytest.mark.parametrize("form", ["plain", "packed, rotary", "partial, interleaved", "positions, bias", "smooth"])
def test_attention_in_both_directions(tmp_path, form, step):
    layout, attrs = GROUPED_FORMS[form]
    settings = {"num_heads": HEADS, "kv_num_heads": GROUPS, "causal": 0, **attrs}
    check_with_oracle(tmp_path, "GroupQueryAttention", grouped(*STEPS[step], **layout), "y k v", **settings)


def test_a_cache_that_is_declared_fixed_is_written_in_place(tmp_path):
    operands = grouped([4, 2], 1, 9, rotary=16)
    operands[6] = Fed(np.int32(4))
    path, feed = write_node(
        tmp_path, "GroupQueryAttention", operands, "y k v", num_heads=HEADS, kv_num_heads=GROUPS, do_rotary=1
    )
    model = onnx.load(path)
    for present in model.graph.output[1:]:
        present.type.CopyFrom(model.graph.input[3].type)
    onnx.save(model, path)
    assert_close(run_expanded(path, feed), session(path)(feed))


# lengths, new tokens, capacity, and how many rows then hold a token, under a window of 3
WINDOWED = [
    ([2], 2, 5, [2]),
    ([7], 7, 5, [4]),
    ([6, 2, 5], 1, 5, [3, 2, 5]),
    ([7], 1, 5, [4]),
    ([9], 4, 5, [3]),
    ([12, 3], 1, 3, [3, 3]),
    ([5], 5, 0, [3]),
]


def windowed(folder, lengths, fresh, capacity):
    operands = grouped(lengths, fresh, capacity, rotary=16)
    operands[6] = Fed(np.int32(max(lengths)))
    return check_grouped(folder, operands, do_rotary=1, local_window_size=3, sliding_window_cache=1)


@pytest.mark.parametrize(("lengths", "fresh", "capacity", "resident"), WINDOWED)
def test_a_sliding_window_cache(tmp_path, lengths, fresh, capacity, resident):
    path, feed = windowed(tmp_path, lengths, fresh, capacity)
    actual = run_expanded(path, feed)
    assert actual["value"][:, 0].any(-1).sum(-1).tolist() == resident
    if capacity and HAS_NEW_KERNELS:  # they leave the other rows unwritten
        expected, is_resident = session(path)(feed), actual["value"] != 0
        assert_close(actual, expected | {name: np.where(is_resident, expected[name], 0) for name in ("key", "value")})


def test_a_windowed_cache_that_lacks_rows_is_an_error(tmp_path):
    path, feed = windowed(tmp_path, [6], 1, 3)
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run_expanded(path, feed | {name: feed[name][:, :, :2] for name in ("in3", "in4")})


def test_without_padding_the_cache_is_a_plain_concat(tmp_path):
    path, feed = check_grouped(tmp_path, grouped([8], 3, 5))
    append_plainly(model := fixed(path))
    assert [tensor.inputs[0].op for tensor in model.graph.outputs[1:]] == ["Concat", "Concat"]
    assert_close(session(to_proto(model))(feed), session(path)(feed))


def masks(total):
    random = Random(3)
    return {
        "none": None,
        "ends": Fed(np.int32([total, 2]), "b"),
        "ends and starts": Fed(np.int32([total, total - 1, 0, 1]), "twice"),
        "keys": Fed(np.int32([[1] * total, [1, 0, *[1] * (total - 3), 0]]), "b t"),
        "pairs": Fed(random.below(2, 2, 3, total, dtype=np.int32) | np.int32(np.arange(total) == 0), "b s t"),
    }


@pytest.mark.parametrize("mask", masks(3))
@pytest.mark.parametrize("form", ["plain", "cached", "uneven"])
def test_attention(tmp_path, form, mask):
    random, held = Random(), 2 * (form == "cached")
    attrs = {
        "plain": {"mask_filter_value": -3.0},
        "cached": {"unidirectional": 1, "scale": 0.2},
        "uneven": {"qkv_hidden_sizes": [8, 8, 20]},
    }[form]
    operands = [Fed(random(2, 3, 10), "b s"), random(10, 36) / 3, random(36), masks(3 + held)[mask]]
    operands.append(Fed(random(2, 2, 2, held, 6), ". b . p") if held else None)
    operands.append(Fed(random(1, 2, 3, 3), ". . s s") if form == "uneven" else None)
    check_node(tmp_path, "Attention", operands, "y present" if held else "y", num_heads=2, **attrs)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
@pytest.mark.parametrize("form", ["self", "cached", "cross", "cross in heads"])
def test_multi_head_attention(tmp_path, form, mask):
    random, held = Random(), 2 * (form == "cached")
    keys, dims = (5, "b k") if "cross" in form else (3, "b s")
    pair = [Fed(random(2, keys, 8), dims) for _ in "kv"]
    if form == "cross":
        pair[1] = Fed(random(2, keys, 12), dims)
    elif form == "cross in heads":
        pair = [Fed(random(2, 2, keys, 4), "b . k") for _ in "kv"]
    operands = [Fed(random(2, 3, 8), "b s"), *pair, random(28 if form == "cross" else 24), masks(keys + held)[mask]]
    operands.append(Fed(random(2, 1, 3, keys + held), "b . s t") if form != "self" else None)
    operands += [Fed(random(2, 2, held, 4), "b . p") if held else None for _ in "kv"]
    attrs = {"unidirectional": 1, "scale": 0.4} if held else {"mask_filter_value": -2.0}
    check_node(tmp_path, "MultiHeadAttention", operands, "y key value" if held else "y", num_heads=2, **attrs)


@pytest.mark.parametrize("queries", [1, 3])
def test_causal_attention_on_more_keys_than_queries(tmp_path, queries):
    random = Random()
    operands = [Fed(random(1, queries, 8), "b s"), Fed(random(1, 4, 8), "b k"), Fed(random(1, 4, 8), "b k")]
    check_node(tmp_path, "MultiHeadAttention", operands, "y key value scores", num_heads=2, unidirectional=1)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("held", [0, 2])
def test_quantised_attention(tmp_path, per_column, held):
    random, columns = Random(), (24,) * per_column
    operands = [Fed(random.below(256, 2, 3, 8, dtype=np.uint8), "b s"), random.below(256, 8, 24, dtype=np.uint8)]
    operands += [random(24), Fed(np.float32(0.01)), np.abs(random(*columns)) / np.float32(200), masks(3 + held)["keys"]]
    operands += [Fed(np.uint8(120)), random.below(256, *columns, dtype=np.uint8)]
    operands.append(Fed(random(2, 2, 2, held, 4), ". b . p") if held else None)
    check_node(tmp_path, "QAttention", operands, "y present" if held else "y", num_heads=2, unidirectional=held // 2)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("in_heads", [False, True])
@pytest.mark.parametrize("form", ["ids", "offset", "partial", "standard", "standard partial", "standard without ids"])
def test_rotary_embedding(tmp_path, form, in_heads, interleaved):
    random, half = Random(), 2 if "partial" in form else 4
    x = Fed(random(2, 3, 5, 8), "b . s") if in_heads else Fed(random(2, 5, 24), "b s")
    ids, tables = Fed(np.int64([3])) if form == "offset" else Fed(random.below(9, 2, 5), "b s"), random(2, 9, half)
    attrs = {"interleaved": interleaved} | ({"rotary_embedding_dim": 4, "num_heads": 3} if half == 2 else {})
    if "standard" not in form:
        check_node(tmp_path, "RotaryEmbedding", [x, ids, *tables], **attrs)
        return
    operands = [x, *(Fed(random(2, 5, 4), "b s") for _ in "cs")] if "without" in form else [x, *tables, ids]
    check_node(tmp_path, "RotaryEmbedding", operands, domain="", opset=23, **attrs | {"num_heads": 3})


def standard(in_heads, mask, held):
    random, total = Random(), 3 + held
    shapes = [(4, 8), (2, 8), (2, 6)]
    operands = [
        Fed(random(2, heads, 3, depth), f"b h{heads} s d{depth}")
        if in_heads
        else Fed(random(2, 3, heads * depth), "b s")
        for heads, depth in shapes
    ]
    kept = random(2, 1, 3, total) > 0
    kept[0, 0, 1] = False  # a query that sees no key
    values = {"boolean": kept, "added": np.where(kept, random(2, 1, 3, total), np.float32(-np.inf))}.get(mask)
    operands.append(None if values is None else Fed(values, "b . s t"))
    for depth in (8, 6):
        operands.append(Fed(random(2, 2, held, depth), f"b h2 p d{depth}" if in_heads else "b . p") if held else None)
    return operands, {"domain": "", "opset": 23} | ({} if in_heads else {"q_num_heads": 4, "kv_num_heads": 2})


@pytest.mark.parametrize("in_heads", [False, True])
@pytest.mark.parametrize("mask", [None, "boolean", "added"])
@pytest.mark.parametrize(("held", "attrs"), [(0, {}), (0, {"is_causal": 1}), (2, {"is_causal": 1, "scale": 0.2})])
def test_standard_attention(tmp_path, in_heads, mask, held, attrs):
    operands, settings = standard(in_heads, mask, held)
    actual = check_with_oracle(tmp_path, "Attention", operands, "y key value" if held else "y", **settings, **attrs)
    assert not mask or not np.moveaxis(actual["y"], -2, 1)[0, 1].any()


def test_a_query_in_left_padding_sees_no_later_key(tmp_path):
    q, mask = Fed(Random()(1, 1, 3, 3)), np.float32([[np.finfo(np.float32).min] * 2 + [0]] * 3)
    operands = [q, q, Fed(np.eye(3, dtype=np.float32)[None, None]), Fed(mask)]
    actual = check_with_oracle(tmp_path, "Attention", operands, has_kernel=False, domain="", opset=24, is_causal=1)
    assert actual["y"][0, 0].tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 0, 1]]


def test_a_dynamic_mask_of_opset_24_covers_the_cache_and_the_new_keys(tmp_path):
    operands, settings = standard(False, "boolean", 2)
    path, _ = write_node(tmp_path, "Attention", operands, "y key value", **settings | {"opset": 24})
    assert onnxtf_shapefix.inspect(path).relations == ["t == p + s"]


def test_the_soft_cap_comes_before_the_mask(tmp_path):
    q, k, v = Random()(3, 1, 2, 4, 8) * 3
    operands = [Fed(x, ". . s") for x in (q, k, v)]
    path, feed = write_node(tmp_path, "Attention", operands, domain="", opset=23, is_causal=1, softcap=2.0)
    weights = np.tril(np.exp(2 * np.tanh(q @ k.swapaxes(2, 3) / 8**0.5 / 2)))
    expected = {"y": (weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)}
    assert_close(run_expanded(path, feed), expected)
    assert_close(open_runner("onnx", path).run(feed), expected)


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("mask", [None, "boolean", "added"])
@pytest.mark.parametrize("nonpad", [False, True])
def test_standard_attention_of_opset_24(tmp_path, mode, mask, nonpad):
    operands, settings = standard(True, mask, 0)
    operands.append(Fed(np.int64([3, 2]), "b") if nonpad else None)
    settings |= {"opset": 24, "is_causal": 1, "softcap": 2.0, "qk_matmul_output_mode": mode}
    path, feed = write_node(tmp_path, "Attention", operands, "y . . scores", **settings)
    answers = [run_expanded(path, feed), open_runner("onnx", path).run(feed)]
    if HAS_NEW_KERNELS:
        answers.append(session(path)(feed))
    actual, *others = ({name: np.maximum(x, -1e30) for name, x in answer.items()} for answer in answers)
    for expected in others:
        assert_close(actual, expected)
