"""Seeded property tests. SHAPEFIX_SEEDS=5000 runs more of them."""

import itertools
import os
import random

import onnx
import pytest
from frozen_programs import ASKED, CAPPED, REBUILT, export
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from random_graphs import Chain
from support import assert_same, fixed, in_process, normal, session

from onnxtf_shapefix import ConversionError, inspect
from onnxtf_shapefix.analysis.shapes import expr as ex
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.analysis.shapes.facts import Constraint, Facts
from onnxtf_shapefix.errors import InternalError
from onnxtf_shapefix.onnx_io.exporter import clone, pack, to_proto
from onnxtf_shapefix.onnx_io.importer import import_model
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.onnx_io.tensors import TensorReader
from onnxtf_shapefix.passes.shape_fix import fix_model

USUAL_SEEDS = 200
SEEDS = int(os.environ.get("SHAPEFIX_SEEDS", USUAL_SEEDS))
REFUSALS = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)
SIZES = [(1, 1), (2, 2), (1, 3), (3, 4), (2, 7), (1, 12)]


def assert_counts(actual, expected):
    """How many graphs went which way is known for the usual seeds."""
    assert SEEDS != USUAL_SEEDS or actual == expected


def answers(model, sizes=SIZES):
    """What onnxruntime gives, at each of the sizes that it accepts."""
    run, infos = session(model), analyse(import_model(model, TensorReader(None))).infos.values()
    # Given an empty tensor, these kernels crash onnxruntime or return uninitialised memory.
    fragile = any(node.op_type in ("MatMul", "Pad", "ReduceMean", "Split", "Trilu") for node in model.graph.node)
    for batch, seq in sizes:
        dims = {dim for info in infos for dim in info.shape or ()}
        if fragile and not all(Constraint(dim - 1, False).holds({"batch": batch, "seq": seq}) for dim in dims):
            continue
        try:
            outputs = run(feed := {"x": normal(batch, seq, 4)})
        except REFUSALS:
            continue
        yield {"batch": batch, "seq": seq}, feed, outputs


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def freeze(chain, traced):
    """The chain at one size, with all that does not depend on x's values folded into constants."""
    varying, folded = {"x"}, []
    for node in chain.nodes:
        (varying.update if node.op_type != "Shape" and varying.intersection(node.input) else folded.extend)(node.output)
    probe = chain.model()
    probe.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in folded)
    values = session(probe)({"x": normal(2, traced, 4)})
    model = chain.model((2, traced, 4))
    del model.graph.node[:]
    model.graph.node.extend(node for node in chain.nodes if node.output[0] in varying)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values[name], name) for name in folded)
    return model


def test_expressions_keep_their_value_and_proofs_hold():
    rng, facts = random.Random(0), Facts(["a", "b"])
    facts.require_at_least(9, ex.symbol("a") + ex.symbol("b"))

    def build(depth):
        if not depth:
            leaf = rng.choice(["a", "b", rng.randint(-4, 6)])
            return (leaf, lambda sizes: leaf) if isinstance(leaf, int) else (ex.symbol(leaf), lambda sizes: sizes[leaf])
        (x, f), (y, g), n = build(depth - 1), build(rng.randrange(depth)), rng.choice([2, 3, 4, -2])
        return rng.choice([
            lambda: (x + y, lambda s: f(s) + g(s)), lambda: (x - y, lambda s: f(s) - g(s)),
            lambda: (x * y, lambda s: f(s) * g(s)), lambda: (x // n, lambda s: f(s) // n),
            lambda: (facts.minimum(x, y), lambda s: min(f(s), g(s))),
            lambda: (facts.maximum(x, y), lambda s: max(f(s), g(s))),
        ])()  # fmt: skip

    for _ in range(3 * SEEDS):
        expression, value = build(3)
        proved = facts.at_least(expression)
        for a, b in itertools.product(range(0, 10), (0, 1, 4)):
            if a + b <= 9:
                assert ex.substitute(expression, {"a": a, "b": b}) == value({"a": a, "b": b}), expression
                assert not proved or value({"a": a, "b": b}) >= 0, expression


def test_the_analysis_gives_the_shapes_that_onnxruntime_produces(tmp_path):
    solved = compared = 0
    for seed in range(SEEDS):
        chain = Chain(seed)
        analysis = analyse(load(saved(chain.model(), tmp_path)))
        for sizes, _, outputs in answers(chain.model(outputs=chain.data)):
            assert all(constraint.holds(sizes) for constraint in analysis.requirements), seed
            for name, values in outputs.items():
                for dim, size in (
                    zip(analysis.infos[name].shape, values.shape, strict=True) if name in analysis.infos else ()
                ):
                    compared, solved = compared + 1, solved + ex.is_known(dim)
                    assert not ex.is_known(dim) or ex.substitute(dim, sizes) == size, (seed, name, dim, sizes)
    assert_counts((solved, compared), (14734, 14734))


def test_the_fixed_graph_equals_the_original_and_is_final(tmp_path):
    unrunnable = 0
    for seed in range(SEEDS):
        original = Chain(seed).model()
        if not (known := list(answers(original, [*SIZES, (2, 0)]))):
            unrunnable += 1
            continue
        model = load(saved(original, tmp_path))
        fix_model(model)
        onnx.checker.check_model(to_proto(model))
        run = session(to_proto(model))
        for _, feed, outputs in known:
            assert_same(run(feed), outputs)
        fix_model(again := clone(model))
        assert pack(again) == pack(model), seed
    assert_counts(unrunnable, 11)


def test_random_graphs_convert(tmp_path, runtime):
    converted = 0
    for seed in range(SEEDS // 20):
        original = Chain(seed, tame=True).model()
        known = [answer for answer in answers(original) if all(values.size for values in answer[2].values())]
        if len(known) > 1:
            converted += 1
            run = in_process(fixed(saved(original, tmp_path)), runtime, tmp_path / str(seed))
            for _, feed, outputs in known:
                assert_same(run(feed), outputs)
    assert_counts(converted, 10)


def test_a_frozen_graph_is_freed_or_refused_but_never_wrong(tmp_path):
    freed = refused = 0
    for seed in range(SEEDS):
        chain, traced = Chain(seed, tame=True), (8, 11, 12, 13)[seed % 4]
        if not any(
            all(values.size for values in outputs.values()) for _, _, outputs in answers(chain.model(), [(2, traced)])
        ):
            continue
        frozen = freeze(chain, traced)
        try:
            run = session(to_proto(fixed(saved(frozen, tmp_path), **FREE)))
        except ConversionError as error:
            assert not isinstance(error, InternalError), seed
            refused += 1
            continue
        freed += 1
        for _, feed, outputs in answers(chain.model(), [(2, traced), (2, 5), (2, 6), (2, 17)]):
            assert_same(run(feed), outputs)
    assert_counts((freed, refused), (105, 92))


FREE = {"dynamic": ["x:1=seq"], "assume": True}
TRACED = (12, 16, 21)


def is_right(run, program, lengths=(5, 8, 13, 37)):
    for length in lengths:
        feed = {"x": normal(1, length, 4)}
        expected = session(export(program, length))(feed)
        try:
            assert_same(run(feed), expected)
        except (AssertionError, *REFUSALS):
            return False
    return True


@pytest.mark.parametrize("kind", REBUILT)
def test_a_formula_is_rebuilt_for_any_length(tmp_path, kind):
    for traced in TRACED:
        model = fixed(saved(export(REBUILT[kind], traced), tmp_path), **FREE)
        assert is_right(session(to_proto(model)), REBUILT[kind], (3, 8, traced, 150)), traced


@pytest.mark.parametrize("kind", ASKED)
def test_what_follows_the_length_is_asked_about_and_one_reading_is_right(tmp_path, kind):
    for traced in TRACED:
        path = saved(export(ASKED[kind], traced), tmp_path)
        questions = [node for node in inspect(path, **FREE).frozen if len(node.readings) > 1]
        with pytest.raises(ConversionError, match="Pick one"):
            fixed(path, **FREE)
        keys = [question.node for question in questions]
        picks = itertools.product(*(range(1, len(question.readings) + 1) for question in questions))
        models = (fixed(path, readings=dict(zip(keys, pick, strict=True)), **FREE) for pick in picks)
        assert any(is_right(session(to_proto(model)), ASKED[kind]) for model in models), traced


@pytest.mark.parametrize("kind", CAPPED)
def test_a_table_gives_a_plain_bound_and_raises_past_it(tmp_path, kind):
    for traced in TRACED:
        path = saved(export(CAPPED[kind], traced), tmp_path)
        result, run = inspect(path, **FREE), session(to_proto(fixed(path, **FREE)))
        assert (result.bounds, result.relations) == ([f"seq <= {traced}"], [])
        assert is_right(run, CAPPED[kind], (2, 7, traced))
        with pytest.raises(REFUSALS, match="Reshape"):
            run({"x": normal(1, traced + 1, 4)})


@pytest.mark.parametrize("kind", ["ALiBi", "dilated mask", "logarithm of distance", "sinusoids", "full sort"])
def test_rebuilt_formulas_convert(tmp_path, runtime, kind):
    model = fixed(saved(export(REBUILT[kind], 12), tmp_path), **FREE)
    assert is_right(in_process(model, runtime, tmp_path / "out"), REBUILT[kind], (1, 5, 37))
