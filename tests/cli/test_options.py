"""Options are checked, parsed and cached from their one declaration."""

import numpy as np
import pytest

from onnxtf_shapefix import BadInputError
from onnxtf_shapefix.cli.arguments import options_from
from onnxtf_shapefix.cli.parser import parse
from onnxtf_shapefix.options import DECLARATIONS, make_options

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lengths": 7}, "lengths takes a list of whole numbers, not 7."),
        ({"lengths": [1.5]}, "lengths takes a list of whole numbers, not [1.5]."),
        ({"dims": {"seq": 3}}, "dims takes a dict from names to a list of whole numbers, not {'seq': 3}."),
        ({"batch_size": "1"}, "batch_size takes a whole number, not '1'."),
        ({"validate": "no"}, "validate takes True or False, not 'no'."),
        ({"lengths": [-1]}, "--lengths cannot hold a negative size."),
        ({"atol": float("nan")}, "--atol must be finite and not negative."),
        ({"browser": "firefox"}, "--browser is wasm, webgl, webgpu or cpu."),
    ],
)
def test_a_wrong_value_gets_a_clear_error(given, message):
    with pytest.raises(BadInputError) as caught:
        make_options(given)
    assert str(caught.value) == message


@pytest.mark.parametrize("name", DECLARATIONS)
def test_no_option_takes_just_anything(name):
    with pytest.raises(BadInputError, match=f"^{name} takes "):
        make_options({name: object()})


def test_flags_and_keywords_give_the_same_options():
    words = "-i m --to tflite,onnx --lengths 1,7 --dim a=b=2,5 -k x -kat y -cotoa 0.5 -b 2 --feed f.npz".split()
    keywords = {"to": "tflite, onnx", "lengths": np.array([1, 7]), "dims": {"a=b": range(2, 6, 3)}, "feeds": "f.npz"}
    keywords |= {"keep_layout": ["x", "y"], "atol": 0.5, "batch_size": np.int64(2)}
    assert make_options(options_from(vars(parse(words)))) == make_options(keywords)
