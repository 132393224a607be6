"""TF.js weights in one byte each: a scale for each channel, and no arithmetic on a weight in each call."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from support import assert_same, fixed, in_process, normal, session, write

from onnxtf_shapefix import convert

pytestmark = [pytest.mark.node, pytest.mark.heavy]


def work_on_weights(folder):
    """The operators that read nothing but constants, one of them large."""
    document = json.loads((folder / "tfjs" / "model.json").read_text())
    sizes = {entry["name"]: np.prod(entry["shape"]) for entry in document["weightsManifest"][0]["weights"]}
    reads = [
        (node["op"], [sizes.get(name) for name in node.get("input", ())]) for node in document["modelTopology"]["node"]
    ]
    return [op for op, operands in reads if operands and None not in operands and max(operands) > 4096]


def download(folder):
    return sum(shard.stat().st_size for shard in (folder / "tfjs").glob("*.bin"))


def test_one_large_channel_does_not_cost_the_others_their_precision(tmp_path):
    graph = """g (int64[n, seq] ids) => (float[n, seq, 300] logits) {
        x = Gather(table, ids) channels = Transpose<perm=[0, 2, 1]>(x)
        mixed = Conv<pads=[1, 1]>(channels, kernel) each = Conv<pads=[1, 1], group=64>(mixed, depthwise)
        y = Transpose<perm=[0, 2, 1]>(each) head = Transpose(table) logits = MatMul(y, head) }"""
    weights = {"table": normal(300, 64), "kernel": normal(64, 64, 3), "depthwise": normal(64, 1, 3)}
    weights["table"][299] *= 40
    weights["kernel"][5] *= 40
    weights["depthwise"][5] /= 40
    [check] = convert(write(tmp_path, graph, **weights), tmp_path, to="tfjs", tfjs_weights="uint8").artifacts
    assert check.verdict == "passed" and check.quality.top1_agreement > 0.9
    assert work_on_weights(tmp_path) == [] and download(tmp_path) < 1.15 * sum(w.size for w in weights.values())


@pytest.mark.parametrize("kind", ["dynamic", "static by channel"])
def test_a_quantised_models_bytes_become_floats_once_as_they_load(tmp_path, kind):
    graph = """g (float[n, 48, h, w] image) => (float[n, 400] y) {
        a = Conv(image, kernel) pooled = GlobalMaxPool(a) rows = Flatten(pooled) y = MatMul(rows, head) }"""
    path = write(tmp_path, graph, kernel=(48, 48, 3, 3), head=(48, 400))
    feed = {"image": normal(2, 48, 5, 6)}
    if kind == "dynamic":
        quantize_dynamic(path, path, weight_type=QuantType.QUInt8)
    else:
        samples = iter([feed])
        quantize_static(path, path, SimpleNamespace(get_next=lambda: next(samples, None)), per_channel=True)
    assert_same(in_process(fixed(path), "tfjs", tmp_path / "out")(feed), session(path)(feed))
    assert work_on_weights(tmp_path / "out") == [] and download(tmp_path / "out") < 45_000
