"""A run replaces or deletes only what it can show that it wrote."""

from pathlib import Path

import pytest
from support import write

from onnxtf_shapefix import BadInputError, convert, fix

RELU = "g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_folders_that_look_like_ours_are_kept(tmp_path):
    model = write(tmp_path, RELU)
    mine = [put(tmp_path / ".shapefix-cache/notes.txt"), put(tmp_path / "shapefix_failed/report.md")]
    fix(model, tmp_path / "fixed.onnx")
    convert(model, tmp_path / ".shapefix-out", to="onnx", html=tmp_path / "report.html")
    convert(model, tmp_path, to="onnx")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert (tmp_path / ".shapefix-out/model_fixed.onnx").is_file()


@pytest.mark.parametrize(("name", "to"), [("static/manifest.json", "tflite_static"), ("shapefix_report.json", "onnx")])
def test_a_users_file_in_the_way_stops_the_run(tmp_path, name, to):
    mine = put(tmp_path / "site" / name, '{"name": "My app"}')
    with pytest.raises(BadInputError, match="would be replaced, and it is not as this tool wrote it"):
        convert(write(tmp_path, RELU), tmp_path / "site", to=to, validate=False)
    assert [path for path in (tmp_path / "site").rglob("*") if path.is_file()] == [mine]
    assert mine.read_text() == '{"name": "My app"}'


def test_our_file_is_replaced_until_the_user_edits_it(tmp_path):
    model, folder = write(tmp_path, RELU), tmp_path / "out"
    for _ in range(2):
        [check] = convert(model, folder, to="onnx").artifacts
    put(Path(check.path), "edited")
    with pytest.raises(BadInputError, match="model_fixed.onnx would be replaced"):
        convert(model, folder, to="onnx")
    assert Path(check.path).read_text() == "edited"


def test_a_folder_from_before_the_ledger_is_ours_by_its_report(tmp_path):
    model, folder = write(tmp_path, RELU), tmp_path / "out"
    convert(model, folder, to="onnx")
    (folder / ".shapefix_files.json").unlink()
    assert convert(model, folder, to="onnx").set_aside == []


def test_onnx2tfs_file_is_moved_aside(tmp_path):
    theirs = put(tmp_path / "out/model_float32.tflite", "onnx2tf's")
    report = convert(write(tmp_path, RELU), tmp_path / "out", to="tflite", weights=["float32"], validate=False)
    assert report.set_aside == [str(tmp_path / "out/shapefix_replaced/1/model_float32.tflite")]
    assert Path(report.set_aside[0]).read_text() == "onnx2tf's"
    assert theirs.read_bytes()[4:8] == b"TFL3"
