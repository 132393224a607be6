"""The passes for onnx2tf: each keeps the model's meaning, and without it unmodified onnx2tf goes wrong."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx2tf_models import MODELS
from support import assert_same, fixed, needs_onnx2tf_2, open_runner, session, write

from onnxtf_shapefix import BadInputError, convert, fix
from onnxtf_shapefix.converters.onnx2tf_route import is_too_old, keywords
from onnxtf_shapefix.passes import onnx2tf as passes
from onnxtf_shapefix.passes.onnx2tf.model_file import save_for_onnx2tf

pytestmark = pytest.mark.older

PASSES = [step.name for step in (*passes.DECOMPOSITIONS, *passes.FORMS)]
EVERY_MODEL = [(group, name) for group, models in MODELS.items() for name in models]
SIZES = [{"n": 2, "m": 5}, {"n": 1, "m": 2}, {"n": 4, "m": 4}, {"n": 3, "m": 9}]
# The second makes XNNPACK plan its memory anew, and the third fits in that plan.
REPLANNING = [{"n": 2, "m": 30}, {"n": 5, "m": 1}, {"n": 2, "m": 4}]
# The second call's offset into a cache is the first one's distance from that cache to its new part.
GROWING = [{"n": 1, "m": 1}, {"n": 20, "m": 1}]


def rewritten(folder, group, name, without=()):
    graph, opset, weights = MODELS[group][name]
    original = write(folder, graph, opset, **weights)
    model = fixed(original)
    passes.rewrite_for_onnx2tf(model, True, without)
    save_for_onnx2tf(model, folder / "rewritten.onnx")
    return original, model


def assert_same_as(original, run, sizes=SIZES):
    random, oracle = np.random.default_rng(0), session(original)
    for size in sizes:
        feed = {}
        for given in onnx.load(original).graph.input:
            kind = given.type.tensor_type
            values = random.standard_normal([size.get(dim.dim_param, dim.dim_value) for dim in kind.shape.dim], "f")
            feed[given.name] = np.asarray(values > 0 if kind.elem_type == onnx.TensorProto.BOOL else values)
        actual, expected = run(feed), oracle(feed)
        assert_same(actual, expected)
        for name in (name for name, values in expected.items() if values.dtype.kind != "f"):
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


kept_runner = cache(open_runner)


@pytest.fixture(scope="module", autouse=True)
def tensorflow_left_as_found():
    """onnx2tf seeds TensorFlow and makes it deterministic, for the whole process, which later tests of noise share."""
    yield
    import tensorflow as tf
    from tensorflow.python.framework.config import disable_op_determinism

    disable_op_determinism()
    tf.random.set_seed(None)


def run_tflite(path, feed):
    return kept_runner("tflite", path).run(feed)


def through_onnx2tf(folder, model, to_litert):
    """A function of a feed: onnx2tf's Keras model, or its .tflite file."""
    import onnx2tf
    import tensorflow as tf

    settings = {"output_folder_path": str(folder), "disable_model_save": not to_litert, "verbosity": "error"}
    keras = onnx2tf.convert(str(folder / "rewritten.onnx"), **settings, **keywords(model))
    if to_litert:
        # Without the passes, XNNPACK writes past its buffers, which would take this process down.
        apart, path = ProcessPoolExecutor(1, get_context("spawn")), folder / "rewritten_float32.tflite"
        return lambda feed: apart.submit(run_tflite, path, {k: np.atleast_1d(v) for k, v in feed.items()}).result()
    traced = tf.function(keras, [[tf.TensorSpec(x.shape, x.dtype) for x in keras.inputs]], autograph=False)

    def run(feed):
        results = tf.nest.flatten(traced([np.atleast_1d(values) for values in feed.values()]))
        return {tensor.name: result.numpy() for tensor, result in zip(model.graph.outputs, results, strict=True)}

    return run


def test_every_pass_has_models():
    assert set(PASSES) == set(MODELS)


@pytest.mark.parametrize(("group", "name"), EVERY_MODEL)
def test_the_rewrite_is_standard_onnx_with_the_same_meaning(tmp_path, group, name):
    original, _ = rewritten(tmp_path, group, name)
    onnx.checker.check_model(tmp_path / "rewritten.onnx")
    optimised = onnxruntime.InferenceSession(tmp_path / "rewritten.onnx")  # as its users would load it
    names = [output.name for output in optimised.get_outputs()]
    assert_same_as(original, lambda feed: dict(zip(names, optimised.run(None, feed), strict=True)))


@needs_onnx2tf_2
@pytest.mark.parametrize("group", [group for group in PASSES if group != "empty inputs"])
def test_onnx2tf_is_right_with_the_pass_and_not_without(tmp_path, group):
    name, to_litert = next(iter(MODELS[group])), group in passes.FOR_LITERT_ONLY
    sizes = {"LiteRT's broadcasts": REPLANNING, "LiteRT's copies": GROWING}.get(group, SIZES)

    def is_right(without):
        # The check for empty inputs hides the shapes that the converter would fold the transposes by.
        hiding = ["empty inputs"] if group == "LiteRT's transposes" else []
        original, model = rewritten(tmp_path, group, name, [*without, *hiding])
        try:
            assert_same_as(original, through_onnx2tf(tmp_path, model, to_litert), sizes)
        except (Exception, SystemExit):
            if without:  # onnx2tf fails in many ways, which change with its version
                return False
            raise
        return True

    assert is_right(without=[]) and not is_right(without=[group])


@needs_onnx2tf_2
def test_an_empty_batch_raises_before_a_convolution(tmp_path):
    import tensorflow as tf

    original, model = rewritten(tmp_path, "empty inputs", "a batch before a convolution")
    run = through_onnx2tf(tmp_path, model, to_litert=False)
    assert_same_as(original, run)
    with pytest.raises(tf.errors.InvalidArgumentError, match="tensor with 0 values"):
        run({"x": np.zeros((0, 4, 5), np.float32)})


@needs_onnx2tf_2
@pytest.mark.slow
@pytest.mark.parametrize("to_litert", [False, True], ids=["keras", "tflite"])
@pytest.mark.parametrize(("group", "name"), EVERY_MODEL)
def test_onnx2tf_converts_every_form(tmp_path, group, name, to_litert):
    original, model = rewritten(tmp_path, group, name)
    assert_same_as(original, through_onnx2tf(tmp_path, model, to_litert))


@needs_onnx2tf_2
def test_keras_gives_up_its_configuration_before_the_first_weight(tmp_path):
    import onnx2tf

    graph = "g (float[n, m, 4] late, float[n, m, 4] x) => (float[n, m, 4] y) { p = MatMul(x, w) y = Mul(p, late) }"
    model = fixed(original := write(tmp_path, graph, w=(4, 4)))
    passes.rewrite_for_onnx2tf(model, True, keras_config=False)
    save_for_onnx2tf(model, path := tmp_path / "rewritten.onnx")
    keras = onnx2tf.convert(str(path), output_folder_path=str(tmp_path), verbosity="error", **keywords(model))
    with pytest.raises(TypeError, match="non-JSON-serializable") as caught:
        keras.get_config()
    names = [layer.name for layer in keras.layers]
    assert names.index(str(caught.value).split()[1]) < next(at for at, name in enumerate(names) if "matmul" in name)
    assert_same_as(original, lambda feed: run_tflite(tmp_path / "rewritten_float32.tflite", feed))


def test_convolutions_stay_and_are_not_transposed_in_between(tmp_path):
    _, model = rewritten(tmp_path, "convolutions", "residual", without=["empty inputs"])  # which has Reshapes too
    kinds = [node.op for node in model.graph.nodes]
    assert (kinds.count("Conv"), kinds.count("Reshape"), kinds.count("Transpose")) == (2, 1, 1)


@pytest.mark.skipif(not is_too_old(), reason="it is about onnx2tf 1")
def test_onnx2tf_1_is_refused_with_the_reason(tmp_path):
    path = write(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    with pytest.raises(BadInputError, match="transposes every tensor.*Python 3.12"):
        convert(path, tmp_path / "out", converter="onnx2tf")
    [check] = fix(path, tmp_path / "fixed.onnx", for_converter="onnx2tf:tflite").report.artifacts
    assert check.verdict == "passed" and any("Use onnx2tf 2" in note for note in check.notes)
