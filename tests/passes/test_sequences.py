"""Sequences become plain tensors, and loops of a fixed length are unrolled."""

import numpy as np
import pytest
from control_flow_programs import LOOPS, SEQUENCES, assert_computes, loop, program
from support import assert_same, fixed, heavy, in_process, normal, session, write

from onnxtf_shapefix import ConversionError, convert
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.ir.model import all_nodes
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.passes.shape_fix import fix_model


def operators(model):
    return {node.op for node in all_nodes(model.graph)}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence_becomes_plain_tensors(tmp_path, name):
    model = fixed(path := program(tmp_path, [SEQUENCES[name]]))
    assert not [op for op in operators(model) if "Sequence" in op]
    assert_computes(path, session(to_proto(model)))


@pytest.mark.parametrize("runtime", heavy("tflite", "saved_model", "tfjs"))
def test_every_sequence_runs(tmp_path, runtime):
    path = program(tmp_path, SEQUENCES.values())
    assert_computes(path, in_process(fixed(path), runtime, tmp_path / "out"))


def test_a_loop_that_only_appends_keeps_its_shapes(tmp_path):
    assert fixed(program(tmp_path, [SEQUENCES["appends always"]])).graph.outputs[0].shape == ["n", "seq", 4]


def test_a_position_out_of_range_still_raises(tmp_path):
    body = "start = SequenceConstruct(head)" + loop("start", "t = SequenceInsert(s, row)") + "y = SequenceAt(all, i3)"
    run = session(to_proto(fixed(program(tmp_path, [body]))))
    assert run({"x": normal(1, 3, 4)})["y0"].shape == (1, 1, 4)
    with pytest.raises(Exception, match="out of data bounds"):
        run({"x": normal(1, 2, 4)})


def test_items_of_different_ranks_are_refused_at_a_run_time_position(tmp_path):
    with pytest.raises(ConversionError, match="SequenceAt node .* items differ in rank"):
        fixed(program(tmp_path, ["a = SequenceConstruct(x, total) y = SequenceAt(a, some)"]))


def test_a_fused_operator_knows_the_ranks_of_chunks(tmp_path):
    layer = """s{1} = SplitToSequence<axis=-1>({0}, four) q{1} = SequenceAt(s{1}, a) k{1} = SequenceAt(s{1}, b)
        o{1} = Attention<is_causal=1>(q{1}, k{1}, k{1}) {1} = Concat<axis=-1>(o{1}, q{1})"""
    graph = f"g (float[n, 2, seq, 8] x) => (float[] y) {{ {layer.format('x', 'h')} {layer.format('h', 'y')} }}"
    model = fixed(path := write(tmp_path, graph, 23, four=np.array(4), a=np.array(0), b=np.array(-1)))
    assert "Attention" not in operators(model)
    feed = {"x": normal(2, 2, 5, 8)}
    assert_same(session(to_proto(model))(feed), session(path)(feed))


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_fixed_length_is_unrolled_into_static_shapes(tmp_path, name):
    model = fixed(path := program(tmp_path, [LOOPS[name]], "2, 5, 4"))
    fix_model(model, unroll_loops=True)
    analysis = analyse(model)
    assert not operators(model) & {"Loop", "Scan"}
    assert all(None not in analysis.info(t).static_shape for node in model.graph.nodes for t in node.outputs)
    assert_computes(path, session(to_proto(model)), [(2, 5, 4)])


def test_a_loop_that_the_data_may_stop_is_not_unrolled(tmp_path):
    body = LOOPS["stacked rows"].replace("d = Identity(c)", "").replace("out = Neg(t)", "out = Neg(t) d = Not(keep)")
    fix_model(model := fixed(program(tmp_path, [body], "2, 5, 4")), unroll_loops=True)
    assert "Loop" in operators(model)


@pytest.mark.heavy
def test_loops_and_recurrent_layers_reach_a_static_file(tmp_path):
    """The short ones are unrolled. The long ones stay loops, whose stacks must have a fixed size."""
    layers = [
        f"""w = Constant<value=float[{count}, {gates}, 4] {{{", ".join(map(str, normal(count * gates * 4)))}}}>()
        r = Constant<value=float[{count}, {gates}, 1] {{{", ".join(map(str, normal(count * gates)))}}}>()
        part = {source} y = {op}<hidden_size=1, direction="{direction}">(part, w, r)"""
        for op, gates, direction, count in (("GRU", 3, "bidirectional", 2), ("LSTM", 4, "reverse", 1))
        for source in ("Identity(x)", "Transpose<perm=[1, 0, 2]>(x)")
    ]
    path = program(tmp_path, [*layers, LOOPS["rows of integers and booleans"], LOOPS["a scan, backwards"]], "2, 70, 4")
    checks = convert(path, tmp_path / "out", to="tflite,litertjs", weights="float32").artifacts
    assert [check.verdict for check in checks] == ["passed", "passed"]
