"""A fault is planted in one node's conversion, through the table of lowerings."""

import json

import numpy as np
import pytest
import tensorflow as tf
from support import GPT2, assert_same, command, fixed, in_process, session, tokens, write

from onnxtf_shapefix.errors import WorkerError
from onnxtf_shapefix.lowering import ops  # noqa: F401
from onnxtf_shapefix.lowering.op import LOWERINGS
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.validation.locate import locate
from onnxtf_shapefix.validation.metrics import FLOAT32
from onnxtf_shapefix.validation.probes.plan import Probe

pytestmark = pytest.mark.heavy

FAULTS = {
    "/model/transformer/h.0/attn/Softmax": lambda x: tf.reverse(x, [3]),
    "/model/transformer/h.1/mlp/c_fc/Gemm": lambda x: x * 1.01,
    "/model/transformer/h.1/ln_1/ReduceMean": lambda x: x + 0.1,
    "/model/transformer/h.0/attn/Reshape_1": lambda x: tf.reshape(x, tf.shape(x) + [0, 1, 0, 0]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_located_at_that_node(name, tmp_path, monkeypatch):
    model = fixed(GPT2)
    [op] = [node.op for node in model.graph.nodes if node.name == name]
    right, count = LOWERINGS["", op], iter(range(100))

    def planted(context):
        result = right(context)
        return (
            FAULTS[name](context.scope.tensor(result) if hasattr(result, "order") else result)
            if context.node.name == name
            else result
        )

    def converted(part):
        run = in_process(part, "saved_model", tmp_path / str(next(count)))

        def guarded(feed):
            try:
                return run(feed)
            except tf.errors.OpError as error:
                raise WorkerError(error.message) from None

        return guarded

    monkeypatch.setitem(LOWERINGS, ("", op), planted)
    fault = locate(
        model, model, Probe({"seq": 3}, "", tokens(1, 3)), FLOAT32, lambda m: session(to_proto(m)), converted, tmp_path
    )
    assert (fault.node, fault.op) == (name, op)
    [alone] = session(tmp_path / "node.onnx")(dict(np.load(tmp_path / "node_inputs.npz"))).values()
    assert list(alone.shape) == fault.expected_shape


def test_the_command_keeps_a_failed_artifact_apart_and_names_the_node(tmp_path):
    """-prf gives one node a wrong parameter, as a user's file might."""
    graph = "g (float[n, seq, 4] x) => (float[n, seq, 4] y) { t = Tanh(x) l = Softmax<axis=2>(t) y = Neg(l) }"
    entry = {"op_name": "Softmax", "param_target": "attributes", "param_name": "axis", "values": 1}
    (tmp_path / "prf.json").write_text(json.dumps({"operations": [entry]}))
    out = tmp_path / "out"
    done = command(
        "-i",
        write(tmp_path, graph),
        "-o",
        out,
        "--to",
        "saved_model",
        "-prf",
        tmp_path / "prf.json",
        "--html",
        tmp_path / "r.html",
    )
    assert done.returncode == 1 and "The first node that goes wrong is Softmax" in done.stdout
    assert {path.name for path in out.iterdir()} == {".shapefix_files.json", "shapefix_failed", "shapefix_report.json"}
    assert "The first node that goes wrong" in (tmp_path / "r.html").read_text()
    fault = json.loads((out / "shapefix_report.json").read_text())["artifacts"][0]["fault"]
    feed = dict(np.load(out / "shapefix_failed/saved_model_fault/node_inputs.npz"))
    assert fault["sizes"] == {"n": 1, "seq": 1}
    assert_same(session(out / fault["reproducer"])(feed), {"l": tf.nn.softmax(feed["t"]).numpy()})
