import json
import subprocess
import sys

import numpy as np
import pytest
from support import ALBERT, GPT2, GPT2_CACHE, command, write

from onnxtf_shapefix import inspect

pytestmark = pytest.mark.quick

B, S = "batch_size", "sequence_length"


def test_gpt2_findings():
    result = inspect(GPT2)
    layer = {
        f.node.split("h.0/")[1]: (f.op, f.expression)
        for f in result.findings
        if "h.0/attn" in f.node and "c_" not in f.node
    }
    assert layer == {
        "attn/Split": ("Split", f"[{B}, {S}, 96] into [32, 32, 32] on axis 2"),
        **{f"attn/Reshape{n}": ("Reshape", f"[{B}, {S}, 32] -> [{B}, {S}, 4, 8]") for n in ("", "_1", "_2")},
        "attn/Slice_3": ("Slice", f"[1, 1, 64, 64] at [:, :, 0:{S}, :]"),
        "attn/Slice_4": ("Slice", f"[1, 1, {S}, 64] at [:, :, :, 0:{S}]"),
        "attn/Reshape_3": ("Reshape", f"[{B}, {S}, 4, 8] -> [{B}, {S}, 32]"),
    }
    assert (result.dims, result.bounds, result.relations) == ([B, S], [f"{S} <= 64"], [])


def test_a_cache_relates_the_mask_to_both_lengths():
    result = inspect(GPT2_CACHE)
    assert result.relations == [f"total_length == past_length + {S}"]
    assert result.bounds == [f"past_length + {S} <= 64"]
    assert result.outputs[1].shape == [B, 4, f"past_length + {S}", 8]
    assert f"[1, 1, 64, 64] at [:, :, past_length:past_length + {S}, :]" in [f.expression for f in result.findings]


def test_albert_slices_its_buffers_by_the_length():
    result = inspect(ALBERT)
    assert {f.expression for f in result.findings if f.op == "Slice"} == {f"[1, 48] at [:, 0:{S}]"}
    assert result.bounds == [f"{S} <= 48"]


@pytest.mark.parametrize(
    ("nodes", "shape", "bounds"),
    [
        ("y = Slice(x, zero, eight, one)", ["n", "min(seq, 8)", 4], []),
        ("h = Div(length, two) y = Slice(x, zero, h, one)", ["n", "seq // 2", 4], []),
        ("y = Slice(x, one, end, one, two)", ["n", "(seq + 1 - min(seq, 1)) // 2", 4], []),
        ("y = Concat<axis=1>(x, x)", ["n", "2*seq", 4], []),
        ("y = Flatten<axis=2>(x)", ["n*seq", 4], []),
        ("t = Slice(table, zero, length, zero) y = Add(x, t)", ["n", "seq", 4], ["seq <= 16"]),
        ("y = Gather<axis=1>(x, two)", ["n", 1, 4], ["seq >= 3"]),
        ("i = NonZero(x) y = Cast<to=1>(i)", [3, "?"], []),
        (
            "f = Cast<to=1>(length) h = Mul(f, half) c = Ceil(h) e = Cast<to=7>(c) y = ConstantOfShape(e)",
            ["(seq + 1) // 2"],
            [],
        ),
    ],
)
def test_expressions(tmp_path, nodes, shape, bounds):
    numbers = {"zero": [0], "one": [1], "two": [2], "eight": [8], "end": [2**63 - 1], "half": np.float32(0.5)}
    graph = f"g (float[n, seq, 4] x) => (float[7, 7] y) {{ length = Shape<start=1, end=2>(x) {nodes} }}"
    result = inspect(write(tmp_path, graph, table=(16, 4), **numbers))
    assert (result.outputs[0].shape, result.bounds) == (shape, bounds)


def test_unnamed_and_negative_dims_are_dynamic(tmp_path):
    result = inspect(write(tmp_path, "g (float[?, 4] x, float[-1, 4] z) => (float[1] y) { y = Concat<axis=0>(x, z) }"))
    assert result.outputs[0].shape == ["x_dim0 + z_dim0", 4]


def test_a_mask_misnamed_after_the_ids_is_set_apart(tmp_path):
    graph = """g (float[n, past, 4] cache, float[n, seq, 4] x, float[n, seq, 1] mask) => (float[1] y) {
        all = Concat<axis=1>(cache, x)  y = Mul(all, mask) }"""
    assert inspect(write(tmp_path, graph)).relations == ["mask_dim1 == past + seq"]


def test_the_command_groups_layers_and_gives_json():
    assert "Split   /model/transformer/h.*/attn/Split (x2)" in command("inspect", "-i", GPT2).stdout
    data = json.loads(command("inspect", "-i", GPT2, "--json").stdout)
    assert (data["version"], data["bounds"]) == (1, [f"{S} <= 64"])


def test_it_imports_no_tensorflow():
    code = (
        "import sys, onnxtf_shapefix as s; s.inspect(sys.argv[1]); print({'tensorflow', 'onnx2tf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, GPT2], text=True) == "set()\n"
