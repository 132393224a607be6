"""What programs and files from the released version rely on. tests/released was written by that version."""

import json
from dataclasses import fields
from inspect import signature
from pkgutil import resolve_name

import pytest
from support import ALBERT, GPT2_CACHE, ROOT, write

import onnxtf_shapefix
from onnxtf_shapefix import results, testing
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.cli.onnx2tf_flags import FLAGS
from onnxtf_shapefix.cli.parser import build_parser
from onnxtf_shapefix.options import Options

pytestmark = pytest.mark.quick

STORED = ROOT / "tests/released"
RELEASED = json.loads((STORED / "interface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_functions_keep_their_arguments(name):
    assert name.rpartition(".")[2] in (*onnxtf_shapefix.__all__, *testing.__all__)
    assert RELEASED["functions"][name] == [
        f"{p.name}:{p.kind.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in signature(resolve_name(name)).parameters.values()
    ]


def test_exceptions_keep_their_exit_codes():
    for name, code in RELEASED["exceptions"].items():
        error = getattr(onnxtf_shapefix, name)
        assert error.exit_code == code and issubclass(error, onnxtf_shapefix.ShapefixError)


def test_options_keep_their_names_and_defaults():
    defaults = {name: getattr(Options(), name) for name in RELEASED["options"]}
    assert json.loads(json.dumps(defaults)) == RELEASED["options"]


@pytest.mark.parametrize("name", RELEASED["results"])
def test_results_keep_their_fields_in_order(name):
    released = RELEASED["results"][name]
    assert [field.name for field in fields(getattr(results, name))][: len(released)] == released


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags_still_work(command):
    taken = {flag: action.nargs for action in build_parser(command)._actions for flag in action.option_strings}
    refused = {spelling for flag in FLAGS if flag.fate == "refused" for spelling in (flag.short, flag.long)}
    assert RELEASED["flags"][command].items() <= taken.items() and refused.isdisjoint(RELEASED["flags"][command])


def test_exit_codes(tmp_path):
    def code(nodes, *flags):
        path = write(tmp_path, f"g (float[n] x) => (float[n] y) {{ {nodes} }}")
        return main(["-i", str(path), "-o", str(tmp_path / "out"), *flags])

    assert code("y = Neg(x)", "--to", "onnx") == 0
    assert code("y = Neg(x)", "--to", "onnx", "--lengths", "3") == 1
    assert code("y = Neg(missing)") == 2
    assert code("y = local.Magic(x)") == 3


def test_a_report_keeps_every_field_with_its_type(tmp_path):
    def require_kept(old, new, path):
        assert type(new) is type(old) or None in (old, new) or {type(old), type(new)} == {int, float}, path
        if isinstance(old, dict):
            for key, value in old.items():
                require_kept(value, new[key], f"{path}.{key}")
        elif isinstance(old, list) and old:
            require_kept(old[0], new[0], f"{path}[0]")

    onnxtf_shapefix.convert(ALBERT, tmp_path, to="onnx", lengths=[2, 3])
    old, new = (json.loads(path.read_text()) for path in (STORED / "report_v1.json", tmp_path / results.REPORT_NAME))
    require_kept(old, new, "report")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_golden_file_still_judges(version):
    testing.assert_matches_golden(STORED / f"gpt2_cache_golden_v{version}.npz", GPT2_CACHE)


def test_a_stored_static_folder_still_generates():
    """The tokens are those that the release which wrote it gave."""
    assert list(onnxtf_shapefix.Generator(STORED / "static_v1").generate([5, 9, 200, 31, 7], 8)) == [
        57,
        57,
        135,
        35,
        35,
        35,
        35,
        35,
    ]
