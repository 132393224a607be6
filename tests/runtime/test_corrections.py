"""The oracle's own forms: right by themselves, named in the report, and no part of the converter."""

import ast

import numpy as np
import onnx
import pytest
from fused_nodes import HAS_NEW_KERNELS, Fed, Random, assert_close, write_node
from support import ROOT, open_runner, session


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("length", [None, 8, 9, 5, 14])
def test_the_inverse_real_dft_is_numpys(tmp_path, length, opset):
    spectrum = Random()(2, 3, 5, 2)
    operands = [Fed(spectrum, "b . n"), None if length is None else np.int64(length)]
    axis = {"axis": 2} if opset < 20 else {}  # from opset 20 it is the default
    path, feed = write_node(tmp_path, "DFT", operands, domain="", opset=opset, inverse=1, onesided=1, **axis)
    expected = {"y": np.fft.irfft(spectrum[..., 0] + 1j * spectrum[..., 1], length)[..., None].astype(np.float32)}
    assert_close(open_runner("onnx", path).run(feed), expected)
    if HAS_NEW_KERNELS and length in (None, 8, 9):  # at other lengths it neither cuts nor pads the spectrum rightly
        assert_close(session(path)(feed), expected)


@pytest.mark.parametrize(("shape", "axis", "opset"), [((2, 3, 4), -1, 13), ((2, 3, 4), 1, 13), ((2, 3, 4), 1, 11)])
def test_the_quantised_softmax_is_the_kernels_to_a_step(tmp_path, shape, axis, opset):
    operands = [Fed(Random().below(256, *shape, dtype=np.uint8)), np.float32(0.02), np.uint8(99)]
    path, feed = write_node(tmp_path, "QLinearSoftmax", [*operands, np.float32(1 / 256), np.uint8(0)], axis=axis)
    model = onnx.load(path)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    onnx.save(model, path)
    np.testing.assert_allclose(open_runner("onnx", path).run(feed)["y"].astype(int), session(path)(feed)["y"], atol=1)


def test_the_notes_name_the_operator_that_has_a_form_of_its_own(tmp_path):
    path, _ = write_node(tmp_path, "GatedAdd", [Fed(Random()(2, width), "b") for width in (8, 8, 1)])
    [note] = open_runner("onnx", path).interface.notes
    assert note.startswith("GatedAdd was compared with the oracle's own form of it, written apart from the converter's")


def test_the_oracle_imports_none_of_the_converters_forms():
    for path in (ROOT / "onnxtf_shapefix" / "runtime").rglob("*.py"):
        modules = [
            node.module or "" for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
        ]
        assert {module for module in modules if module.startswith("passes")} <= {"passes.opsets"}, path
