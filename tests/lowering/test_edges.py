"""A sample of scripts/edge_sweep.py: operators on edge values, in each runtime, against onnxruntime."""

import pytest
from edge_sweep import FAMILIES, Sweep, Trial

from onnxtf_shapefix.options import Options
from onnxtf_shapefix.runtime.worker import Worker

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"])
def test_operators_at_their_edges(tmp_path, monkeypatch, runtime, family, step):
    if family == "after a selection":  # TensorFlow's default depends on the processor
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    sweep, worker = Sweep(FAMILIES[family], FAMILIES[family].cases[::step]), Worker(tmp_path)
    try:
        findings = sweep.findings(Trial(runtime, worker, Options()))
    finally:
        worker.stop()
    assert sweep.answers and [str(found) for found in findings if not found.is_listed] == []
