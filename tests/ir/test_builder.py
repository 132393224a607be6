"""The builder and the walk, checked by running what they build in onnxruntime."""

import numpy as np
import onnx
import pytest
from support import normal, session, write

from onnxtf_shapefix.errors import InternalError
from onnxtf_shapefix.ir.builder import UnknownTypeError
from onnxtf_shapefix.ir.model import all_nodes
from onnxtf_shapefix.ir.rewrite import rewrite_nodes, wrap_output
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.passes.manager import Pass, PassManager
from onnxtf_shapefix.results import Change

pytestmark = pytest.mark.quick

TWO_RELUS = "g (float[n, 3] x) => (float[n, 3] y) { h = Relu(x)  y = Relu(h) }"
RELU_IN_A_BRANCH = """g (float[n, 3] x, bool c) => (float[n, 3] y) {
    y = If<then_branch = a () => (float[n, 3] t) { t = Relu(x) },
           else_branch = b () => (float[n, 3] e) { e = Neg(x) }>(c)
}"""
X = normal(2, 3)


def run(model, **feed):
    onnx.checker.check_model(proto := to_proto(model))
    return session(proto)({"x": X, **feed})["y"]


def on_relu(compute):
    def rewrite(builder, node):
        if node.op == "Relu":
            builder.replace(node, compute(builder, builder.value(node.inputs[0], np.float32)))

    return rewrite


def test_arithmetic_replaces_a_node_inside_a_branch(tmp_path):
    model = load(write(tmp_path, RELU_IN_A_BRANCH))
    rewrite_nodes(model, on_relu(lambda builder, x: builder.where(x > 0, 2 - x, -x / 4)))
    np.testing.assert_allclose(run(model, c=np.array(True)), np.where(X > 0, 2 - X, -X / 4))


def test_a_built_loop_is_not_walked_again(tmp_path):
    def relu_and_halve_thrice(builder, x):
        return builder.loop(3, [x], lambda _, state: [builder.call("Relu", state) / 2])

    model = load(write(tmp_path, TWO_RELUS))
    rewrite_nodes(model, on_relu(relu_and_halve_thrice))
    np.testing.assert_allclose(run(model), X.clip(0) / 64)


def test_reuse_builds_a_repeated_node_once(tmp_path):
    def add_width(builder, x):
        return x + builder.cast(builder.size(builder.model.graph.inputs[0], 1), np.float32)

    model = load(write(tmp_path, TWO_RELUS))
    rewrite_nodes(model, on_relu(add_width), reuse=True)
    assert [node.op for node in all_nodes(model.graph)] == ["Shape", "Gather", "Cast", "Add", "Add"]
    np.testing.assert_allclose(run(model), X + 3 + 3)


def test_discarding_leaves_the_graph_as_it_was(tmp_path):
    def give_up(builder, node):
        untyped = builder.call("Abs", node.inputs[0])
        with pytest.raises(UnknownTypeError):
            untyped + 1
        builder.discard()
        return node.op

    model = load(write(tmp_path, TWO_RELUS))
    assert rewrite_nodes(model, give_up, reuse=True) == ["Relu", "Relu"]
    assert [len(node.inputs[0].outputs) for node in model.graph.nodes] == [1, 1]


def test_a_wrapped_output_keeps_its_name(tmp_path):
    model = load(write(tmp_path, TWO_RELUS))
    wrap_output(model, "interface", 0, "Cast", dtype=np.int32, to=onnx.TensorProto.INT32)
    np.testing.assert_array_equal(run(model), X.clip(0).astype(np.int32), strict=True)


def test_the_manager_analyses_again_only_after_a_change(tmp_path):
    manager, seen = PassManager(load(write(tmp_path, TWO_RELUS))), []

    def reporting(*changes):
        return Pass("watching", lambda analysis: seen.append(analysis) or list(changes))

    assert not manager.run(reporting(), reporting(Change("step", "node", "why", declined=True)))
    assert manager.run(reporting(Change("step", "node", "what")), reporting())
    assert [analysis is seen[0] for analysis in seen] == [True, True, True, False]


def test_a_crash_names_its_pass_and_is_our_bug(tmp_path):
    with pytest.raises(InternalError, match="the pass 'counting' crashed .TypeError.*bug in onnxtf-shapefix"):
        PassManager(load(write(tmp_path, TWO_RELUS))).run(Pass("counting", len))
