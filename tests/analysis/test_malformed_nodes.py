"""A malformed node is the file's fault, and a rule that crashes is ours."""

import numpy as np
import pytest
from support import write

from onnxtf_shapefix import BadInputError, inspect
from onnxtf_shapefix.errors import InternalError
from onnxtf_shapefix.ir.operators import OPERATORS

pytestmark = pytest.mark.quick

RELU = "y = Relu(x)"
IN_A_BRANCH = """y = If(c) <then_branch = a () => (float[] p) { p = Relu(x) },
                            else_branch = b () => (float[] q) { q = Neg(x) }>"""


def model_with(folder, nodes):
    graph = f"g (float[n, 3, 4] x, bool c) => (float[] y) {{ {nodes} }}"
    return write(folder, graph, one=[1], pair=[1, 2], matrix=(4, 4), kernel=(2, 3, 1), zero=np.float32(0))


@pytest.mark.parametrize("nodes", [RELU, IN_A_BRANCH], ids=["main graph", "branch"])
@pytest.mark.parametrize("error", [TypeError, IndexError, ValueError, ZeroDivisionError, AttributeError])
def test_a_rule_that_crashes_is_our_bug(tmp_path, monkeypatch, nodes, error):
    def crash(context):
        raise error("planted")

    monkeypatch.setattr(OPERATORS["", "Relu"], "rule", crash)
    with pytest.raises(InternalError, match=f"Relu node .*{error.__name__}: planted.*a bug in onnxtf") as caught:
        inspect(model_with(tmp_path, nodes))
    assert caught.value.exit_code == 3


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = Gemm(x, matrix)", "operand 0 has rank 3, and must have rank 2"),
        ("y = Tile(x, pair)", "has 2 elements, and must have 3"),
        ("y = Slice(x, one, pair)", "differ in number"),
        ("y = Pad(x, pair)", "has 2 elements, and must have 6"),
        ("y, i = TopK(x, pair)", "has 2 elements, and must have 1"),
        ("y = Conv<strides=[0]>(x, kernel)", "strides has an element that is not positive"),
        ("y = Conv<strides=[1, 1]>(x, kernel)", "strides has 2 elements"),
        ("y = DepthToSpace<blocksize=2>(x)", "must have rank 4"),
        ("y = Range(zero, zero, zero)", "its step is 0"),
        ('y = Einsum<equation="ab->a">(x)', "'ab' is for an operand of rank 3"),
    ],
)
def test_a_malformed_node_is_bad_input(tmp_path, nodes, reason):
    with pytest.raises(BadInputError, match=f"no input can get through .*{reason}.*Export the model again"):
        inspect(model_with(tmp_path, nodes))
