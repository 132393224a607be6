"""TFLite files as LiteRT's CompiledModel runs them. scripts/test_newest_litert runs the tests that are skipped here."""

import os
import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import (
    ALBERT,
    GPT2,
    GPT2_CACHE,
    ROOT,
    assert_same,
    command,
    fixed,
    in_process,
    normal,
    session,
    tokens,
    write,
)

from onnxtf_shapefix.formats.tflite.compiled_runner import CompiledRunner
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.runtime.runner import NotInstalledError

pytestmark = pytest.mark.older

CNN = """g (float[n, 3, h, w] x) => (float[] y, float[] map) {
    c = Conv<strides=[2, 2]>(x, kernel) r = Relu(c) map = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    p = GlobalAveragePool(map) f = Flatten(p) y = MatMul(f, classes) }"""
# Its sizes subtract, divide, and take remainders, minima and maxima.
SLICES = """g (float[n, 4, h, w] x) => (float[] inner, float[] last, float[] odd, float[] half, float[] rest) {
    channels = Slice(x, one, three, one) inner = Slice(channels, two, back, two) last = Slice(x, back, end, three)
    odd = Slice(x, one, end, three, two) height = Shape<start=2, end=3>(x) middle = Div(height, two)
    half = Slice(x, middle, end, two) remainder = Mod(height, three) rest = Slice(x, remainder, end, two) }"""
# The sizes of its outputs are known only as it runs.
LATE = """g (float[n, seq, 4] x) => (float[] halves, float[] kept, int64[] size) {
    length = Shape<start=1, end=2>(x) half = Div(length, two) halves = Slice(x, zero, half, one)
    g = Greater(x, limit) i = NonZero(g) t = Transpose(i) kept = GatherND(x, t) size = Shape(x) }"""


def cached(batch, length, past):
    feed = tokens(batch, length) | {"attention_mask": np.ones((batch, past + length), np.int64)}
    feed["position_ids"] = np.tile(np.arange(past, past + length), (batch, 1))
    inputs = fixed(GPT2_CACHE).graph.inputs
    return {t.name: feed[t.name] if t.name in feed else normal(batch, t.shape[1], past, t.shape[3]) for t in inputs}


def case(name, folder):
    """A model, and feeds that grow and shrink."""
    if name == "cnn":
        feeds = [{"x": normal(*shape)} for shape in [(1, 3, 9, 9), (2, 3, 20, 31), (1, 3, 3, 4)]]
        return write(folder, CNN, kernel=(4, 3, 3, 3), classes=(4, 5)), feeds
    if name == "slices":
        feeds = [{"x": normal(*shape)} for shape in [(1, 4, 9, 8), (2, 4, 20, 31), (1, 4, 1, 1), (1, 4, 5, 2)]]
        return write(folder, SLICES, one=[1], two=[2], three=[3], back=[-3], end=[2**63 - 1]), feeds
    if name == "late":
        feeds = [{"x": normal(*shape)} for shape in [(1, 4, 4), (3, 9, 4), (1, 1, 4), (2, 5, 4)]]
        return write(folder, LATE, zero=[0], one=[1], two=[2], limit=np.float32(0)), feeds
    if name == "cache":
        return GPT2_CACHE, [cached(1, 3, 0), cached(2, 1, 5)]
    feeds = [tokens(1, 4), tokens(2, 30), tokens(1, 1)]
    if name == "albert":
        return ALBERT, [feed | {"token_type_ids": feed["attention_mask"] * 0} for feed in feeds]
    return GPT2, feeds


def converted(name, folder):
    """The file, and each feed with its answers, by the file's names."""
    path, feeds = case(name, folder)
    model, oracle = fixed(path), session(path)
    in_process(model, "tflite", folder)
    names = signature_of(model)
    return folder / "model_float32.tflite", [
        (
            {new: feed[old] for old, new in names.inputs.items()},
            {names.outputs[old]: values for old, values in oracle({old: feed[old] for old in names.inputs}).items()},
        )
        for feed in feeds
    ]


def compiled(path):
    try:
        return CompiledRunner(path, Options())
    except NotInstalledError as error:
        (pytest.fail if os.environ.get("SHAPEFIX_NEWEST_LITERT") else pytest.skip)(str(error))


@pytest.mark.parametrize("name", ["cnn", "slices", "gpt2", "cache", "albert"])
def test_outputs_have_their_shapes_before_anything_runs(tmp_path, name):
    path, probes = converted(name, tmp_path)
    interpreter = Interpreter(str(path))
    for feed, expected in probes:
        for detail in interpreter.get_input_details():
            interpreter.resize_tensor_input(detail["index"], feed[detail["name"]].shape)
        interpreter.allocate_tensors()
        shapes = {detail["name"]: tuple(detail["shape"]) for detail in interpreter.get_output_details()}
        assert shapes == {name: values.shape for name, values in expected.items()}


def test_a_dim_times_itself_is_not_counted_out(tmp_path):
    """A start of unknown sign gives sizes with such products. Counting to one of them here would take gigabytes."""
    graph = """g (float[1, total] mask, float[1, fresh] x) => (float[] y) {
        end = Shape<start=1>(mask) count = Shape<start=1>(x) start = Sub(end, count)
        last = Slice(mask, start, end, one) length = Shape<start=1>(last) rest = Sub(end, length)
        first = Slice(mask, zero, rest, one) y = Concat<axis=1>(last, first) }"""
    path = write(tmp_path, graph, zero=[0], one=[1])
    in_process(fixed(path), "tflite", tmp_path)
    interpreter, feed = (
        Interpreter(str(tmp_path / "model_float32.tflite")),
        {"mask": normal(1, 900), "x": normal(1, 700)},
    )
    assert_same(interpreter.get_signature_runner()(**feed), session(path)(feed))
    assert max(np.prod(detail["shape"]) for detail in interpreter.get_tensor_details()) <= 2 * (900 + 700)


@pytest.fixture(scope="module")
def can_resize(tmp_path_factory):
    compiled(converted("cnn", tmp_path_factory.mktemp("cnn"))[0])


@pytest.mark.parametrize("name", ["cnn", "slices", "gpt2", "cache", "albert", "late"])
def test_it_fills_the_buffers(can_resize, tmp_path, name):
    path, probes = converted(name, tmp_path)
    runner = compiled(path)
    for feed, expected in probes:
        assert_same(runner.run(feed), expected)


def test_the_code_to_paste_is_safe_where_sizes_are_late(can_resize, tmp_path):
    path, probes = converted("late", tmp_path)
    code = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/compiled-model.md").read_text(), re.M | re.S)[-1]
    exec(code, pasted := {})
    run = pasted["load"](str(path))
    for feed, expected in probes:
        assert_same(run(feed), expected)


def test_it_refuses_a_size_past_the_bound(can_resize, tmp_path):
    runner = compiled(converted("gpt2", tmp_path)[0])
    with pytest.raises(RuntimeError, match="Failed to"):
        runner.run(tokens(1, 65))


def test_the_command_checks_both_ways_of_running(can_resize, tmp_path):
    done = command("-i", GPT2_CACHE, "-o", tmp_path, "--to", "tflite", "--weights", "float32,float16,int8")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "shapefix_report.json").read_text().count("matched under CompiledModel too") == 3
