"""Files as people have them, and files that are not models at all."""

import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from support import ALBERT, GPT2, command, session, write

from onnxtf_shapefix import BadInputError, ShapefixError, convert, fix, inspect
from onnxtf_shapefix.cli.main import main
from onnxtf_shapefix.ir.signature import artifact_names
from onnxtf_shapefix.onnx_io import reading
from onnxtf_shapefix.onnx_io.exporter import to_proto
from onnxtf_shapefix.onnx_io.feed_files import read_feed_file


def external(folder, one_file=True):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        onnx.load(ALBERT),
        folder / "model.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="weights.bin",
    )
    return folder / "model.onnx"


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_linked_as_in_a_hugging_face_cache(tmp_path, one_file):
    external(tmp_path / "blobs", one_file)
    (snapshot := tmp_path / "snapshots é" / "main rev").mkdir(parents=True)
    for index, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{index}")))
        (snapshot / file.name).chmod(0o444)
    snapshot.chmod(0o555)
    before = sorted(snapshot.iterdir())
    assert fix(snapshot / "model.onnx", tmp_path / "ö ut" / "fixed.onnx").report.passed
    assert sorted(snapshot.iterdir()) == before


@pytest.mark.heavy
def test_an_awkward_graph(tmp_path):
    """Odd and colliding names, unused and initialised inputs, outputs that are inputs or constants, a new IR."""
    tensor, node = onnx.helper.make_tensor_value_info, onnx.helper.make_node
    names = ["onnx::Add_1", "a.b", "a_b", "entrée 1", "unused", "w"]
    nodes = [
        node("Add", ["t", "w"], ["/a/B:0"], "same"),
        node("Sum", names[:4], ["t"], "same"),
        node("Neg", ["t"], ["<b>/a/B"], ""),
    ]
    outputs = [tensor(name, 1, None) for name in ("/a/B:0", "<b>/a/B", "a.b", "w")]
    inputs = [tensor(name, 1, [3] if name == "w" else ["n", 3]) for name in names]
    graph = onnx.helper.make_graph(
        nodes, "g", inputs, outputs, [onnx.numpy_helper.from_array(np.ones(3, np.float32), "w")]
    )
    onnx.save(
        onnx.helper.make_model(graph, ir_version=99, opset_imports=[onnx.helper.make_opsetid("", 9)]),
        tmp_path / "mé del.onnx",
    )
    formats = "saved_model,tflite" + ",tfjs" * bool(os.environ.get("CI"))
    report = convert(tmp_path / "mé del.onnx", tmp_path / "out", to=formats, html=tmp_path / "report.html")
    assert report.renamed == {
        "onnx::Add_1": "onnx_Add_1",
        "a.b": "a.b_1",
        "entrée 1": "entree_1",
        "/a/B:0": "a_B_0",
        "<b>/a/B": "b_a_B",
    }
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_mapped_names_never_collide():
    names = ["a b", "a_b", "a.b", "A_b", "a:b", "é", "e", "", "1", "self", "入力", "出力"]
    assert len({name.replace(".", "_").lower() for name in artifact_names(names).values()}) == len(names)


@pytest.mark.parametrize("opset", [9, 11, 12, 13])
def test_old_opsets(tmp_path, opset):
    sliced = "Slice<starts=[1], ends=[9], axes=[1]>(p)" if opset < 10 else "Slice(p, one, nine, one)"
    rest = (
        "u = Unsqueeze<axes=[1]>(s) y = ReduceSum<axes=[2]>(u)"
        if opset < 13
        else "u = Unsqueeze(s, one) y = ReduceSum(u, one)"
    )
    graph = f"g (float[n, seq, 4] x) => (float[] y) {{ p = Softmax<axis=1>(x) s = {sliced} {rest} }}"
    assert fix(write(tmp_path, graph, opset, one=[1], nine=[9]), tmp_path / "fixed.onnx").report.passed


def test_a_folder_of_models(tmp_path):
    (folder := tmp_path / "export").mkdir()
    shutil.copy(ALBERT, folder / "encoder.onnx")
    (folder / "decoder.onnx").write_bytes(b"")
    done = command("-i", folder, "-o", tmp_path / "out", "--to", "onnx")
    assert done.returncode == 2 and "1 of 2 models converted" in done.stdout
    assert (tmp_path / "out/encoder/encoder_fixed.onnx").exists()


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", "")


def saved_as_ort(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(ALBERT, options)


def relocated(path, location):
    model = onnx.load(external(path.parent), load_external_data=False)
    next(tensor for tensor in model.graph.initializer if tensor.external_data).external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def nested(depth):
    body = "r0 = Identity(x)"
    for level in range(depth):
        body = f"""r{level + 1} = If(c) <then_branch = a () => (float[n] r{level}) {{ {body} }},
            else_branch = b () => (float[n] e{level}) {{ e{level} = Neg(x) }}>"""
    return f"g (float[n] x, bool c) => (float[n] r{depth}) {{ {body} }}"


BAD_FILES = {
    "does not exist": lambda path: None,
    "is empty": lambda path: path.write_bytes(b""),
    "is truncated": lambda path: path.write_bytes(GPT2.read_bytes()[:100_000]),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html><html></html>"),
    "onnxruntime's own .ort format": saved_as_ort,
    "zip archive, probably a PyTorch": zipped,
    "pickle, probably a PyTorch": lambda path: path.write_bytes(pickle.dumps({"weight": 1})),
    "weights.bin (No such file": lambda path: (external(path.parent), path.with_name("weights.bin").unlink()),
    "weights.bin is too short": lambda path: (external(path.parent), os.truncate(path.with_name("weights.bin"), 100)),
    "'../secret', outside the model's folder": lambda path: relocated(path, "../secret"),
    "'/secret', outside the model's folder": lambda path: relocated(path, "/secret"),
    "has a cycle": lambda path: write(path.parent, "g (float[n] x) => (float[n] y) { a = Add(x, y) y = Neg(a) }"),
    "nothing in the graph makes it": lambda path: write(path.parent, "g (float[n] x) => (float[n] y) { y = Neg(z) }"),
    "no input can get through MatMul": lambda path: write(
        path.parent, "g (float[n, 3] x) => (float[n] y) { y = MatMul(x, w) }", w=(4, 4)
    ),
    "has no type to cast to": lambda path: write(path.parent, "g (float[n] x) => (float[n] y) { y = Cast<to=0>(x) }"),
    "nested more than 24 deep": lambda path: write(path.parent, nested(25)),
}  # fmt: skip
BAD_ARGUMENTS = {
    "no input named 'ids'. It has: 'input_ids', 'attention_mask'": "--dynamic ids:1=seq",
    "axis 2 is out of range": "--dynamic input_ids:2=seq",
    "not INPUT:AXIS=DIM": "--dynamic input_ids",
    "no input named 'x'": "-k x",
    "no dynamic dim named 'seq'": "--dim seq=1,2",
    "no tensor named 't'": "-onimc t",
    "--to takes a list from": "--to coreml",
    "--lengths takes 1,7,64": "--lengths long",
    "unrecognized arguments": "--nonsense",
    "is declared": "-ois input_ids:1",
    "cannot read the feed": "--feed missing.npz",
    "-oiqt needs calibration data": "-oiqt",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file(tmp_path, capsys, message):
    BAD_FILES[message](tmp_path / "model.onnx")
    assert main(["-i", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument(tmp_path, capsys, message):
    assert main(["-i", str(GPT2), "-o", str(tmp_path / "out"), *BAD_ARGUMENTS[message].split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [("int64", 2.0, 1.7), ("int64", -3.0, np.nan), ("int32", 7, 2**40), ("uint8", 255, -1), ("bool", 1, 2),
     ("float16", -np.inf, 1e6)],
)  # fmt: skip
def test_a_feed_keeps_its_values_or_is_refused(tmp_path, kind, good, bad):
    model = reading.load(write(tmp_path, f"g ({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}"))
    np.savez(tmp_path / "good.npz", x=[good])
    np.testing.assert_array_equal(
        read_feed_file(tmp_path / "good.npz", model).inputs["x"], np.array([good], kind), strict=True
    )
    np.savez(tmp_path / "bad.npz", x=[good, bad])
    with pytest.raises(BadInputError, match=f"'x' holds {bad}, which the model's type for it, {kind}, cannot hold"):
        read_feed_file(tmp_path / "bad.npz", model)


def test_a_local_function_keeps_its_defaults(tmp_path):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    graph = f"""g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[n] d, float[n] e) {{
            a = local.Scale(x) b = local.Scale<by=5.0>(x) c = local.Passes(x) d = local.Passes<k=7.0>(x)
            e = local.Overrides(x) }}
        {header} Scale <by: float = 3.0> (x) => (y) {{ c = Constant<value_float: float = @by>() y = Mul(x, c) }}
        {header} Passes <k> (x) => (y) {{ y = local.Scale<by: float = @k>(x) }}
        {header} Overrides <k: float = 11.0> (x) => (y) {{ y = local.Passes<k: float = @k>(x) }}"""
    results = session(to_proto(reading.load(write(tmp_path, graph))))({"x": np.float32([1])})
    assert {name: values.item() for name, values in results.items()} == {"a": 3, "b": 5, "c": 3, "d": 7, "e": 11}


def test_bad_output_paths(tmp_path):
    model = shutil.copy(GPT2, tmp_path / "model.onnx")
    done = command("-i", model, "-o", model)
    assert done.returncode == 2 and "is a file" in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(BadInputError, match="never changed"):
        fix(model, model)
    assert model.read_bytes() == GPT2.read_bytes()


def test_limits(tmp_path, monkeypatch):
    functions = "".join(
        f'<domain: "local", opset_import: ["local" : 1]> F{i} (a) => (c) '
        f"{{ b = local.F{i + 1}(a) c = local.F{i + 1}(b) }}"
        for i in range(21)
    )
    with pytest.raises(BadInputError, match=f"more than {reading.MAX_NODES:,} nodes"):
        inspect(write(tmp_path, "g (float[n] x) => (float[n] y) { y = local.F0(x) }" + functions))
    huge = write(
        tmp_path,
        "g (float[n] x) => (float[] y) { c = ConstantOfShape(s) m = ReduceMax(c) y = Add(x, m) }",
        s=[10**6, 10**6],
    )
    assert fix(huge, tmp_path / "fixed.onnx", validate=False).nodes == 3


@pytest.mark.heavy
def test_corrupted_bytes_end_in_a_documented_exit_code(tmp_path):
    rng, content, codes = random.Random(0), ALBERT.read_bytes(), set()
    for attempt in range(int(os.environ.get("SHAPEFIX_SEEDS", 200))):
        damaged = bytearray(content)
        for _ in range(rng.choice([1, 1, 2, 8])):
            damaged[rng.choice([rng.randrange(40_000), -rng.randrange(1, 400)])] = rng.randrange(256)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            fix(tmp_path / "model.onnx", tmp_path / "fixed.onnx", validate=attempt % 10 == 0, lengths=[2, 3])
            codes.add(0)
        except ShapefixError as error:
            codes.add(error.exit_code)
    assert {0, 2} <= codes <= {0, 1, 2, 3}
