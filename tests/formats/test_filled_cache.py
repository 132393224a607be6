"""Attention over the filled part of a cache, as the file in a LiteRT-LM bundle has it."""

import contextlib
import os

import numpy as np
import onnx
import pytest
from support import session
from test_static import job_for
from tiny_decoders import VOCABULARY, all_logits, write_decoder

from onnxtf_shapefix import validate
from onnxtf_shapefix.formats.tflite_static.runner import StaticRunner, open_decoder
from onnxtf_shapefix.formats.tflite_static.writer import write_folder
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.passes.specialise.convention import Convention
from onnxtf_shapefix.runtime.runner import RemoteRunner
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.system.deferred import Deferred
from onnxtf_shapefix.tflite.builder import GraphEditor
from onnxtf_shapefix.tflite.flatbuffer import LiteModel, Operator

pytestmark = pytest.mark.older

LENGTH = 150  # no multiple of what the filled part is rounded to
IDS = np.random.default_rng(0).integers(0, VOCABULARY, LENGTH).tolist()


def write_static(folder, bias="alibi from the end"):
    path = write_decoder(folder, bias, LENGTH)
    convention = Convention(attends_to_filled_part=True)
    return path, write_folder(job_for(path, folder, static_lengths=[8]), "tflite_static", folder / "static", convention)


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    return write_static(tmp_path_factory.mktemp("filled"))


def feed_after(past, fresh):
    caches = np.random.default_rng(past).standard_normal((2, 1, 2, past, 4), np.float32)
    return {"x": np.array([IDS[:fresh]]), "c0": caches[0], "c1": caches[1]}


def test_steps_and_chunks_are_right_at_every_length(static):
    path, artifact = static
    decoder, expected = open_decoder(artifact.path), all_logits(path, IDS)
    assert decoder.plan.transposed_caches == ["c1"]
    for size in (1, 6, 9):  # steps; padded chunks; full chunks
        decoder.reset()
        for end in range(size, LENGTH + 1, size):
            np.testing.assert_allclose(decoder.feed(IDS[end - size : end]), expected[end - 1], 1e-4, 1e-5)


def test_an_output_that_is_a_copy_of_the_cache_gives_only_new_entries_too(tmp_path):
    model = onnx.load(path := write_decoder(tmp_path, "blocks", LENGTH))
    for output in model.graph.output[1:]:
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [f"copy of {output.name}"]))
        output.name = f"copy of {output.name}"
    expected = all_logits(path, IDS[:20])
    onnx.save(model, path)
    convention = Convention(returns_whole_caches=False)
    write_folder(job_for(path, tmp_path, static_lengths=[8]), "tflite_static", tmp_path / "static", convention)
    decoder = open_decoder(tmp_path / "static")
    assert decoder.plan.cache_axes == {"c0": 2, "c1": 2}
    np.testing.assert_allclose(decoder.feed(IDS[:20]), expected[-1], 1e-4, 1e-5)


def test_a_callers_caches_keep_the_onnx_layout(static):
    path, artifact = static
    feed = feed_after(70, 9)
    actual, expected = StaticRunner(artifact.path, Options()).run(feed), session(path)(feed)
    for name, values in (expected | {"y": expected["y"][:, -1:]}).items():
        np.testing.assert_allclose(actual[name], values, 1e-4, 1e-5)


def test_nothing_past_the_filled_part_is_read_by_a_step(static):
    path, decoder = static[0], open_decoder(static[1].path)
    decoder.feed(IDS[:100])
    for name in decoder.plan.caches:
        decoder.held[name] = decoder.held[name].copy()
        decoder.plan.swap_layout(name, decoder.held[name])[:, :, 128:] = np.nan
    np.testing.assert_allclose(decoder.feed(IDS[100:101]), all_logits(path, IDS[:101])[-1], 1e-4, 1e-5)


def test_validation_finds_a_cut_that_is_too_short_only_in_a_long_text(tmp_path):
    path, artifact = write_static(tmp_path)
    assert validate(path, artifact.path).passed
    lite = LiteModel.read(file := artifact.files[0])
    for graph in lite.subgraphs[len(lite.model.signatureDefs) :]:
        [limit] = [operator for operator in graph.operators if operator.kind == Operator.MINIMUM]
        limit.inputs[1] = GraphEditor(lite, graph).constant(LENGTH - 32)
    lite.replace_file(file)
    [check] = validate(path, artifact.path).artifacts
    assert check.verdict == "failed" and check.objections[0].topic == "outputs"


@pytest.mark.skipif(not os.environ.get("SHAPEFIX_GPU"), reason="run it with scripts/test_gpu")
def test_the_accelerator_runs_it_whole(static, tmp_path):
    path, artifact = static
    with contextlib.ExitStack() as stack:
        stack.callback((worker := Worker(tmp_path)).stop)
        on_gpu = RemoteRunner(worker, Deferred("formats.tflite_static.gpu_runner:GpuRunner"), artifact.path, Options())
        assert on_gpu.call("placement").left_on_cpu == 0
        for feed in (feed_after(0, 9), feed_after(70, 9), feed_after(LENGTH - 1, 1)):
            actual, expected = on_gpu.run(feed), session(path)(feed)
            for name, values in (expected | {"y": expected["y"][:, -1:]}).items():
                assert np.linalg.norm(actual[name] - values) < 0.02 * np.linalg.norm(values)
