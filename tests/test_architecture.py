"""Imports go one way: each stage knows only those before it."""

import ast

import pytest
from support import ROOT

PACKAGE = ROOT / "onnxtf_shapefix"
ORDER = """errors results ir options system onnx_io shapes passes lowering formats
decoding validation report preparing publishing pipeline api pytest_plugin testing cli __main__""".split()
MAY_IMPORT = {
    "onnx2tf": {"lowering/handlers.py"},
    "tensorflow": {"lowering", "formats"},
    "onnxruntime": {"formats/onnx"},
}


@pytest.mark.parametrize("stage", ORDER)
def test_a_stage_imports_only_earlier_ones(stage):
    for path in [*PACKAGE.glob(f"{stage}.py"), *PACKAGE.glob(f"{stage}/**/*.py")]:
        relative = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(relative.parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    assert name == "__version__" or ORDER.index(name) <= ORDER.index(stage), (
                        f"{relative} imports {name}"
                    )
            elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                library = (getattr(node, "module", None) or node.names[0].name).split(".")[0]
                assert any(map(relative.is_relative_to, MAY_IMPORT.get(library, {"."}))), (
                    f"{relative} imports {library}"
                )


def test_every_module_has_a_place():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "js", "py"} == set(ORDER)
