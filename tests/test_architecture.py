"""Imports go one way: each stage knows only those before it."""

import ast
import graphlib
import re
import sys
from collections import Counter

import pytest
from support import ROOT

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "onnxtf_shapefix"
ORDER = """errors results ir options system onnx_io analysis passes runtime generation quantise lowering tflite
formats inference converters validation search report model_folder preparing output_folder instrumented_builds
pipeline pair_pipeline api golden_files pytest_plugin testing cli onnx2tf __main__""".split()
MAY_IMPORT = {
    "onnx2tf": {"lowering/handlers.py", "converters/onnx2tf_writer.py"},
    "tensorflow": {"lowering", "tflite", "formats", "converters/onnx2tf_writer.py"},
    "onnxruntime": {"runtime/onnxruntime"},
}

# Elsewhere a module is named by `Deferred`, where this test can read it.
MAY_COMPUTE_IMPORTS = {
    "__init__.py", "system/deferred.py", "runtime/worker.py", "formats/__init__.py",
    "analysis/shapes/rules/__init__.py", "lowering/handlers.py", "lowering/ops/__init__.py",
}  # fmt: skip


def imports_of(relative):
    """(whether it is ours, the top-level name) of each import: plain, by `import_module`, or by `Deferred`."""
    tree = ast.parse((PACKAGE / relative).read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, len(relative.parts)):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ((bool(node.level), name.split(".")[0]) for name in names)
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func).rpartition(".")[2]
            if function not in ("Deferred", "import_module", "__import__"):
                continue
            if isinstance(node.args[0], ast.Constant):
                yield function == "Deferred", re.split("[.:]", node.args[0].value)[0]
            else:
                assert str(relative) in MAY_COMPUTE_IMPORTS, f"{relative} computes the name of a module"


@pytest.mark.parametrize("stage", ORDER)
def test_a_stage_imports_only_earlier_ones(stage):
    for path in [*PACKAGE.glob(f"{stage}.py"), *PACKAGE.glob(f"{stage}/**/*.py")]:
        relative = path.relative_to(PACKAGE)
        for is_ours, name in imports_of(relative):
            if is_ours:
                assert name == "__version__" or ORDER.index(name) <= ORDER.index(stage), f"{relative} imports {name}"
            else:
                assert any(map(relative.is_relative_to, MAY_IMPORT.get(name, {"."}))), f"{relative} imports {name}"


def files_imported_by(path):
    """The package's own files, at any depth of the file and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = [module / f"{alias.name}.py", module / alias.name / "__init__.py"]
                places += [module.with_suffix(".py"), module / "__init__.py"]
                yield next(place for place in places if place.is_file())


def test_no_files_import_each_other_in_a_circle():
    # The top module names its contents for type checkers, and loads them on first use.
    files = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"]
    graphlib.TopologicalSorter({path: set(files_imported_by(path)) for path in files}).prepare()


def test_the_oracle_runs_none_of_the_converters_expansions():
    for path in (PACKAGE / "runtime").rglob("*.py"):
        assert not [file for file in files_imported_by(path) if file.is_relative_to(PACKAGE / "passes/expand")], path


def test_every_deferred_function_exists():
    for path in PACKAGE.rglob("*.py"):
        for module, name in re.findall(r'Deferred\(\s*"([\w.]+):(\w+)"', path.read_text()):
            source = (PACKAGE / module.replace(".", "/")).with_suffix(".py").read_text()
            assert re.search(rf"^(def|class) {name}\b", source, re.M), f"{path} names {module}:{name}"


def test_what_is_imported_is_declared():
    setup = (ROOT / "setup.cfg").read_text().replace("-", "_")
    # protobuf is imported as google, and litert-lm-api as litert_lm.
    declared = {*re.findall(r"^    (\w+)", setup, re.M), *sys.stdlib_module_names, "google", "litert_lm"}
    for path in PACKAGE.rglob("*.py"):
        assert {name for is_ours, name in imports_of(path.relative_to(PACKAGE)) if not is_ours} <= declared, path


def test_every_module_has_a_place():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "js", "py"} == set(ORDER)


def test_no_two_classes_share_a_name():
    files = PACKAGE.rglob("*.py")
    names = Counter(name for file in files for name in re.findall(r"^class (\w+)", file.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []
