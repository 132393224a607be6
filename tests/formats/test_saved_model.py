"""A SavedModel as its users load it: from Keras 3, under XLA, and from any folder."""

import json
from string import Template

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, fixed, in_process, normal, session, write

from onnxtf_shapefix.formats.saved_model import FORMAT

GRAPH = """g (int64[n, seq] ids, float[n, seq, 1] "scale/0") => (float[n, seq, 64] y) {
    rows = Add(ids, one) e = Gather(table, rows) y = Mul(e, "scale/0") }"""
IDS, SCALE = np.array([[1, 2, 98]]), normal(1, 3, 1)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    path = write(folder, GRAPH, one=np.array(1), table=(100, 64))
    in_process(fixed(path), "saved_model", folder / "out")
    return str(folder / "out"), session(path)({"ids": IDS, "scale/0": SCALE})


@pytest.mark.parametrize("endpoint", ["serve", "serving_default"])
def test_keras_calls_it_with_a_dict_or_a_list(converted, endpoint):
    folder, expected = converted
    layer = keras.layers.TFSMLayer(folder, call_endpoint=endpoint)
    names = list(tf.saved_model.load(folder).signatures["serving_default"].structured_input_signature[1])
    assert_same(layer(dict(zip(sorted(names), (IDS, SCALE), strict=True))), expected)
    inputs = [keras.Input([None], dtype="int64"), keras.Input([None, 1])]
    assert_same(keras.Model(inputs, layer(inputs)).predict([IDS, SCALE], verbose=0), expected)


def test_an_index_out_of_range_gets_no_answer_even_under_xla(converted):
    folder, expected = converted
    model = tf.saved_model.load(folder)
    compiled = tf.function(lambda ids: model.serve([ids, tf.constant(SCALE)]), jit_compile=True)
    assert_same(compiled(IDS), expected)
    for outside in (IDS + 1, IDS - 103):
        assert np.isnan(compiled(outside)["y"]).all()
        with pytest.raises(tf.errors.InvalidArgumentError, match="each index is in range|is not in"):
            model.serve([outside, SCALE])


def test_a_folder_whose_name_looks_like_a_pattern(tmp_path):
    path = write(tmp_path, "g (float[n, 300] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(300, 64))
    run = in_process(fixed(path), "saved_model", tmp_path / "model [1]" / "out*")
    assert_same(run(feed := {"x": normal(2, 300)}), session(path)(feed))
    usage, folder = FORMAT.usage, tmp_path / "model [1]" / "out*"
    words = {"path": json.dumps(str(folder)), "inputs": '"x": tf.ones([3, 300])'}
    exec(Template(usage.template).substitute(usage.fill(folder), **words), pasted := {})
    assert pasted["outputs"]["y"].shape == (3, 64)
