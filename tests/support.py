"""Models in ONNX's text syntax, the oracle, and the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from onnxtf_shapefix.converters.onnx2tf_route import is_too_old

ROOT = Path(__file__).parents[1]
GPT2, GPT2_CACHE, GPT2_STATIC, ALBERT = (
    ROOT / "models" / f"{name}.onnx" for name in ("gpt2-tiny", "gpt2-tiny-cache", "gpt2-tiny-static", "albert-tiny")
)
COMMAND = [sys.executable, "-m", "onnxtf_shapefix"]


needs_onnx2tf_2 = pytest.mark.skipif(is_too_old(), reason="--converter onnx2tf needs onnx2tf 2")


def heavy(*values):
    return [pytest.param(value, marks=pytest.mark.heavy) for value in values]


def parse(graph, opset=18, **weights):
    """A weight is an array, or a shape to fill at random."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>\n{graph}')
    random = np.random.default_rng(0)
    for name, values in weights.items():
        values = random.standard_normal(values, np.float32) * np.float32(0.3) if isinstance(values, tuple) else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def write(folder, graph, opset=18, **weights):
    onnx.save(parse(graph, opset, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def plant(monkeypatch, folder, graph, **weights):
    """Make the rewrite give this graph, as a bug in it might. The oracle still runs the user's file."""
    from onnxtf_shapefix.onnx_io.reading import load
    from onnxtf_shapefix.preparing import Prepared

    onnx.save(parse(graph, **weights), folder / "planted.onnx")
    monkeypatch.setattr(Prepared, "fixed", lambda self, options: (load(folder / "planted.onnx"), []))


def spoil_conversions(monkeypatch, spoilt):
    """Give every conversion, of the model and of its instrumented copies, what `spoilt` packs."""
    for module in ("pipeline", "instrumented_builds"):
        monkeypatch.setattr(f"onnxtf_shapefix.{module}.pack", spoilt)


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    loaded = onnxruntime.InferenceSession(str(model) if isinstance(model, Path) else model.SerializeToString(), options)
    names = [output.name for output in loaded.get_outputs()]
    return lambda feed: dict(zip(names, loaded.run(None, feed), strict=True))


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 256, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def assert_same(actual, expected):
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        np.testing.assert_allclose(actual[name], values, 1e-3, 1e-4, err_msg=name)


def command(*arguments, **settings):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **settings)


def open_runner(runtime, path):
    from onnxtf_shapefix.formats import format_named
    from onnxtf_shapefix.options import Options

    return format_named(runtime).runner(path, Options())


def in_process(model, runtime, folder):
    """Convert as the worker does, but here, which saves loading TensorFlow again. Gives a function of a feed."""
    from onnxtf_shapefix.formats import format_named
    from onnxtf_shapefix.formats.job import Job
    from onnxtf_shapefix.ir.signature import signature_of
    from onnxtf_shapefix.onnx_io.exporter import pack
    from onnxtf_shapefix.runtime.runner import Port
    from onnxtf_shapefix.validation.io_mapping import AdaptedRunner

    folder.mkdir(parents=True, exist_ok=True)
    job = Job(pack(model), signature_of(model), folder, "model")
    [artifact] = format_named(runtime).write_exactly(job)
    sides = (model.graph.inputs, model.graph.outputs)
    inputs, outputs = ({tensor.name: Port(str(tensor.dtype), None) for tensor in side} for side in sides)
    return AdaptedRunner(
        open_runner(runtime, artifact.path), inputs, outputs, job.signature, format_named(runtime).narrows_types
    ).run


def fixed(path, **options):
    from onnxtf_shapefix.options import make_options
    from onnxtf_shapefix.preparing import prepare

    return prepare(path, make_options(options)).fixed(make_options(options))[0]
