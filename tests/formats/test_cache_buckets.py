"""Attention over the filled part of a cache, as the files for LiteRT.js and LiteRT-LM have it."""

import contextlib
import os
from dataclasses import replace

import numpy as np
import pytest
from support import session
from test_static import job_for
from tiny_decoders import VOCABULARY, all_logits, write_decoder

from onnxtf_shapefix import convert, validate
from onnxtf_shapefix.formats.tflite_static.manifest import read_manifest
from onnxtf_shapefix.formats.tflite_static.runner import StaticRunner, open_decoder
from onnxtf_shapefix.formats.tflite_static.writer import write_folder
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.passes.specialise.convention import Convention
from onnxtf_shapefix.runtime.runner import RemoteRunner
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.system.deferred import Deferred
from onnxtf_shapefix.tflite.builder import GraphEditor
from onnxtf_shapefix.tflite.cache_buckets import bucket_lengths
from onnxtf_shapefix.tflite.flatbuffer import LiteModel, Operator

pytestmark = pytest.mark.older

LENGTH, BUCKETS = 320, [64, 128, 192]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, LENGTH).tolist()


def write_static(folder, bias="alibi by key", **convention):
    path = write_decoder(folder, bias, LENGTH)
    convention = Convention(attends_in_buckets=True, **convention)
    return path, write_folder(job_for(path, folder, static_lengths=[8]), "tflite_static", folder / "static", convention)


@pytest.fixture(scope="module", params=[True, False], ids=["whole caches", "new entries"])
def static(request, tmp_path_factory):
    return write_static(tmp_path_factory.mktemp("buckets"), returns_whole_caches=request.param)


def feed_after(past, fresh):
    caches = np.random.default_rng(past).standard_normal((2, 1, 2, past, 4), np.float32)
    return {"x": np.array([IDS[:fresh]]), "c0": caches[0], "c1": caches[1]}


def test_buckets_waste_little_and_end_where_the_whole_cache_is_faster():
    assert bucket_lengths(96) == [] and bucket_lengths(LENGTH) == BUCKETS
    lengths = bucket_lengths(8192)
    assert len(lengths) < 30 and 0.55 < lengths[-1] / 8192 <= 0.65
    assert all(longer <= 1.125 * shorter + 64 for shorter, longer in zip(lengths, lengths[1:], strict=False))


def test_steps_and_chunks_are_right_on_both_sides_of_every_bucket(static):
    path, artifact = static
    decoder, expected = open_decoder(artifact.path), all_logits(path, IDS)
    assert decoder.plan.buckets == BUCKETS and decoder.plan.transposed_caches == ["c1"]
    for size in (1, 6, 9):  # steps; padded chunks; full chunks, which straddle the buckets' ends
        decoder.reset()
        for end in range(size, LENGTH + 1, size):
            np.testing.assert_allclose(decoder.feed(IDS[end - size : end]), expected[end - 1], 1e-4, 1e-5)


def test_a_callers_caches_keep_the_onnx_layout(static):
    path, artifact = static
    feed = feed_after(70, 9)
    actual, expected = StaticRunner(artifact.path, Options()).run(feed), session(path)(feed)
    for name, values in (expected | {"y": expected["y"][:, -1:]}).items():
        np.testing.assert_allclose(actual[name], values, 1e-4, 1e-5)


def test_nothing_past_the_bucket_is_read(static):
    path, artifact = static
    decoder = open_decoder(artifact.path)
    decoder.feed(IDS[:100])
    for name in decoder.plan.caches:
        decoder.held[name] = decoder.held[name].copy()
        decoder.plan.swap_layout(name, decoder.held[name])[:, :, 128:] = np.nan
    np.testing.assert_allclose(decoder.feed(IDS[100:110]), all_logits(path, IDS[:110])[-1], 1e-4, 1e-5)


def test_validation_finds_a_step_that_is_wrong_in_one_bucket(tmp_path):
    path, artifact = write_static(tmp_path)
    assert validate(path, artifact.path).passed
    lite = LiteModel.read(file := artifact.files[0])
    for graph in lite.subgraphs:
        for operator in graph.operators:
            left = graph.tensors[operator.inputs[0]].dims
            if operator.kind == Operator.BATCH_MATMUL and left[2:] == [2, 192]:  # the values, for a step's two heads
                graph.producers()[operator.inputs[1]].inputs[1] = GraphEditor(lite, graph).constant([0, 0, 0, 1])
    lite.replace_file(file)
    manifest = read_manifest(artifact.path)
    replace(manifest, bytes=file.stat().st_size).write(artifact.path)
    [check] = validate(path, artifact.path).artifacts
    assert check.verdict == "failed" and check.objections[0].topic == "outputs"


@pytest.mark.node
@pytest.mark.parametrize("browser", [None, pytest.param("webgpu", marks=[pytest.mark.browser, pytest.mark.heavy])])
def test_litertjs_passes_at_every_bucket(tmp_path, browser):
    path = write_decoder(tmp_path, "sliding window", LENGTH)
    [check] = convert(path, tmp_path / "out", to="litertjs", static_lengths=[8], browser=browser).artifacts
    assert check.verdict == "passed", check.reason
    assert read_manifest(tmp_path / "out/litertjs").decoder.transposed_caches == ["c1"]
    assert {bucket - 1 for bucket in BUCKETS} <= {probe.sizes["p"] for probe in check.probes if probe.status == "match"}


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
