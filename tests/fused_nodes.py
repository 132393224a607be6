"""Models of one fused node, and the comparison of their expansion with onnxruntime's kernel."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from packaging.version import Version
from support import fixed, open_runner, session

from onnxtf_shapefix.ir.model import all_nodes
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.runtime.onnxruntime import corrections

MICROSOFT = "com.microsoft"
HAS_NEW_KERNELS = Version(onnxruntime.__version__) >= Version("1.32")  # see scripts/test_newest_onnxruntime
needs_new_kernels = pytest.mark.skipif(not HAS_NEW_KERNELS, reason="older kernels lack this form or get it wrong")
UINT4, INT4 = (helper.tensor_dtype_to_np_dtype(code) for code in (onnx.TensorProto.UINT4, onnx.TensorProto.INT4))


class Fed:
    """An input of the model. `dims` names its dynamic axes, with a dot for a static one, as in "b s ."."""

    def __init__(self, values, dims=""):
        self.values, names = np.asarray(values), dims.split()
        names += ["."] * (self.values.ndim - len(names))
        self.shape = [size if name == "." else name for name, size in zip(names, self.values.shape, strict=True)]


class Random:
    def __init__(self, seed=0, dtype=np.float32):
        self.generator, self.dtype = np.random.default_rng(seed), dtype

    def __call__(self, *shape):
        return self.generator.standard_normal(shape).astype(self.dtype)

    def below(self, limit, *shape, dtype=np.int64):
        return self.generator.integers(0, limit, shape).astype(dtype)


def write_node(folder, op, operands, outputs="y", domain=MICROSOFT, opset=21, **attrs):
    """An operand is a Fed, an array (a weight) or None. A dot among the outputs leaves one out. Gives a feed too."""
    names = ["" if item is None else f"in{index}" for index, item in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    fed = {name: item for name, item in named.items() if isinstance(item, Fed)}
    results = [name.strip(".") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "fused", domain=domain, **attrs)],
        "one_node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(item.values.dtype), item.shape)
            for name, item in fed.items()
        ],
        [_result(name) for name in results if name],
        [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in named.items() if name and name not in fed],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx", {name: item.values for name, item in fed.items()}


def _result(name):
    """onnxruntime infers the type of every output but the scores."""
    is_typed = name == "scores"
    return helper.make_tensor_value_info(name, 1, None) if is_typed else helper.make_empty_tensor_value_info(name)


def run_expanded(path, feed):
    model = fixed(path)
    assert not any(node.domain for node in all_nodes(model.graph))
    onnx.checker.check_model(proto := to_proto(model), full_check=True)
    return session(proto)(feed)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        limit = 1e-2 if values.dtype == np.float16 else tolerance
        np.testing.assert_allclose(actual[name], values, limit, limit, equal_nan=False, err_msg=name)


def check_node(folder, op, operands, outputs="y", tolerance=2e-5, **settings):
    path, feed = write_node(folder, op, operands, outputs, **settings)
    assert_close(run_expanded(path, feed), session(path)(feed), tolerance)


def oracles(path, feed):
    """The oracle's answers, and those of the forms that it keeps for the oldest onnxruntime."""
    with mock.patch.object(corrections, "is_older_than", lambda *version: True):
        oldest = open_runner("onnx", path)
    return [open_runner("onnx", path).run(feed), oldest.run(feed)]


def check_with_oracle(folder, op, operands, outputs="y", tolerance=2e-5, has_kernel=True, **settings):
    """The expansion and the oracle agree, and so does the newest onnxruntime if it is installed and `has_kernel`."""
    path, feed = write_node(folder, op, operands, outputs, **settings)
    actual = run_expanded(path, feed)
    for expected in oracles(path, feed):
        assert_close(actual, expected, tolerance)
        if has_kernel and HAS_NEW_KERNELS:
            assert_close(expected, session(path)(feed), tolerance)
    return actual
