"""Mixtures of experts in validation: the experts that were reached, and near ties between two of them."""

import numpy as np
import onnx
import pytest
from fused_nodes import Random
from support import heavy, parse, session, spoil_conversions

from onnxtf_shapefix import ValidationError, convert, pipeline, validate
from onnxtf_shapefix.analysis.dataflow import Flow
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.ir.model import all_constants
from onnxtf_shapefix.onnx_io.exporter import clone
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.validation.comparator import run_comparison
from onnxtf_shapefix.validation.comparison import Comparison, LoadedCandidate
from onnxtf_shapefix.validation.io_mapping import AdaptedRunner
from onnxtf_shapefix.validation.metrics import FLOAT32
from onnxtf_shapefix.validation.probes.plan import Probe
from onnxtf_shapefix.validation.reference.expectations import outline, with_probes
from onnxtf_shapefix.validation.reference.routers import find_routers

F = np.float32
FUSED = 'mixed = com.microsoft.MoE <k = 1, normalize_routing_weights = 1> (x, scores, up, "", down)'
# As an exporter writes it: every expert runs, and a mask keeps the chosen one's result.
PLAIN = """top, which = TopK(scores, one)  is_own = Equal(which, experts)  mask = Cast <to = 1> (is_own)
    results = Einsum <equation = "ni,eoi->neo"> (x, up)
    mixed = Einsum <equation = "ne,neo->no"> (mask, results)"""


def mixture(layer, bias=(0, 0, 0, 0), **changed):
    """Each token's result depends on all before it, as in a decoder."""
    graph = f"""g (float[n, 8] x) => (float[n, 8] y) {{
        squashed = Tanh(x)  raw = MatMul(squashed, gate)  scores = Add(raw, bias)  {layer}
        y = CumSum(mixed, zero) }}"""
    random = Random()
    weights = {"gate": np.eye(8, 4, dtype=F), "up": random(4, 8, 8), "down": random(4, 8, 8), "bias": F(bias)}
    weights |= {"zero": np.array(0), "one": [1], "experts": np.arange(4)} | changed
    model = parse(graph, **{name: values for name, values in weights.items() if f" {name}" in graph})
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("layer", [FUSED, *heavy(PLAIN)], ids=["fused", "plain"])
def test_a_near_tie_fails_no_right_file_and_hides_no_fault(tmp_path, layer):
    x = Random(1)(12, 8)
    x[[2, 7], :4] = 0.5, 0.500002, -1, -1  # two tokens for which experts 0 and 1 all but tie
    x[9, :4] = 0.5, 0.51, -1, -1  # and one for which they do not
    baseline = pipeline.make_validator(
        prepare(saved(mixture(layer), tmp_path), Options()), Options(), tmp_path
    ).baseline
    probe = Probe({"n": 12}, "", {"x": x}, expected=session(mixture(layer))({"x": x}))

    def outcome(bias, change=lambda y: y):
        run, known = session(mixture(layer, (bias, 0, 0, 0))), with_probes(outline(baseline.flow), [probe])
        assert not np.allclose(run(probe.feed)["y"], probe.expected["y"], atol=0.1)
        candidate = LoadedCandidate(lambda feed: {"y": change(run(feed)["y"])})
        [check] = run_comparison(Comparison("", candidate, known, FLOAT32, baseline.oracle())).probes
        return check.status

    assert outcome(5e-6) == "match"
    # The tie moves the last token by far more than this fault does.
    assert outcome(5e-6, lambda y: np.concatenate([y[:-1], y[-1:] * F(1.02)])) == "mismatch"
    assert outcome(0.02) == "mismatch"  # a router that is wrong


@pytest.mark.heavy
def test_the_experts_are_counted_and_one_that_no_probe_reaches_is_forced_or_named(tmp_path, monkeypatch):
    path = saved(mixture(FUSED, (0, -50, 0, 0)), tmp_path)
    [check] = convert(path, tmp_path / "out", to="onnx").artifacts
    reached = {goal.case: goal.reached for goal in check.coverage if goal.kind == "expert"}
    assert reached == {"0": "by probes", "1": "cut out", "2": "by probes", "3": "by probes"}
    [check] = validate(path, check.path).artifacts
    assert check.verdict == "unverified" and "nothing compared expert 1 of the router" in check.reason

    def spoilt(model, pack=pipeline.pack):
        copy = clone(model)
        [expert] = [node for node in copy.graph.nodes if node.name.endswith("expert_1/If")]
        weight = max(all_constants(expert.attrs["then_branch"]), key=lambda constant: constant.values.size)
        weight.values = weight.values * F(1.05)
        return pack(copy)

    spoil_conversions(monkeypatch, spoilt)
    with pytest.raises(ValidationError, match="failed: in an instrumented copy"):
        convert(path, tmp_path / "out", to="onnx")


@pytest.mark.heavy
def test_integer_kernels_may_choose_another_expert_but_not_be_wrong(tmp_path, monkeypatch):
    layer = """s{0} = MatMul(x{0}, gate)
        e{0} = com.microsoft.MoE <k = 1, normalize_routing_weights = 1> (x{0}, s{0}, up, "", down)
        x{1} = LpNormalization(e{0})"""
    layers = " ".join(layer.format(index, index + 1) for index in range(3))
    graph = f"g (float[n, 64] h) => (float[n, 64] x3) {{ x0 = MatMul(h, w) {layers} }}"
    model = parse(graph, w=(64, 64), gate=(64, 4), up=(4, 64, 64), down=(4, 64, 64))
    model.opset_import.add(domain="com.microsoft", version=1)
    path, run = saved(model, tmp_path), AdaptedRunner.run

    def converted(change):
        def changed(self, feed):
            """Change the outputs of the file with integers, or of its copy. A float copy is far larger."""
            outputs, file = run(self, feed), self.runner._request[1]
            is_integer = file.name.endswith("int4.tflite") and file.stat().st_size < 100_000
            return {name: change(y, file) if is_integer else y for name, y in outputs.items()}

        monkeypatch.setattr(AdaptedRunner, "run", changed)
        return convert(path, tmp_path / "out", to="tflite", weights="int4", max_loss=1, lengths=[1, 2, 3, 2000])

    def rerouted(y, file):
        return -y if len(y) == 1 and b"fixed_routing" not in file.read_bytes() else y

    [check] = converted(rerouted).artifacts
    assert any("sent a token to another expert" in note for note in check.notes)
    # Among many tokens the simulation reroutes some, which is a larger error than this.
    with pytest.raises(ValidationError, match="failed: with the routing fixed, at n="):
        converted(lambda y, file: y * F(1.15) if len(y) > 1000 else y)


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, w)  top, i = TopK(s, one)  y = Gather(labels, i)",
        """t = Transpose(x)  s = MatMul(x, t)  top, i = TopK(s, one)  kept = ScatterElements <axis = 1> (s, i, top)
        y = MatMul(kept, x)""",
    ],
    ids=["a classifier", "sparse attention"],
)
def test_another_topk_is_no_router(tmp_path, body):
    model = parse(f"g (float[8, 8] x) => (float[8, ?] y) {{ {body} }}", w=(8, 4), labels=(4,), one=[1])
    assert not find_routers(Flow(analyse(load(saved(model, tmp_path)))))
