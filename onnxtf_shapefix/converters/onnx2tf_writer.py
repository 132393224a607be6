"""Call unmodified `onnx2tf.convert`, and give what it makes the ONNX names and this package's file names.

It overwrites its input, reseeds the global generators and exits on an error. So it runs in the worker, on a copy.
"""

from __future__ import annotations

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx2tf.onnx2tf
import onnx_graphsurgeon as gs
import tensorflow as tf

from ..errors import ConversionError, brief
from ..formats.job import Artifact, Job
from ..formats.tflite.storage import write_at_width
from ..ir.model import Model, all_nodes
from ..ir.signature import keyword
from ..onnx_io.exporter import unpack
from ..passes.onnx2tf.interface import present
from ..quantise.precision import Fingerprint, fingerprint, is_reducible
from ..tflite.builder import Type
from ..tflite.flatbuffer import LiteModel
from .onnx2tf_route import FILE_KEYWORDS, keywords
from .rewritten import rewrite_into

_KERAS_FILES = {"output_h5": ("float32.h5", "float32.keras"), "output_keras_v3": ("float32_v3.keras",)}


def write(job: Job) -> list[Artifact]:
    options = job.options
    widths = {width: width for width in options.weights or ("float32", "float16")} if "tflite" in options.to else {}
    widths |= {"dynamic_range_quant": "int8"} if options.dynamic_range_quant else {}
    return _write(job, "saved_model" in options.to, widths)


def write_saved_model(job: Job) -> list[Artifact]:
    return _write(_without_extra_files(job), True, {})


def write_tflite(job: Job) -> list[Artifact]:
    return _write(_without_extra_files(job), False, {"float32": "float32"})


def _without_extra_files(job: Job) -> Job:
    passed = {name: value for name, value in job.options.handler_options.items() if name not in FILE_KEYWORDS}
    return replace(job, options=replace(job.options, handler_options=passed))


def _write(job: Job, saved_model: bool, widths: dict[str, str]) -> list[Artifact]:
    """`widths` is by the ending of each .tflite file's name."""
    model, passed = unpack(job.model), dict(job.options.handler_options)
    present(model, job.signature)
    direct = passed.pop("tflite_backend", None) == "flatbuffer_direct" and bool(widths)
    has_keras_files = any(map(passed.get, _KERAS_FILES))
    with tempfile.TemporaryDirectory() as scratch:
        source, made = Path(scratch, "model.onnx"), Path(scratch, "made")
        summary = rewrite_into(source, model, bool(widths), has_keras_files)
        settings, artifacts = keywords(model) | passed, list[Artifact]()
        if saved_model or has_keras_files or not direct:
            # Saving always includes two TFLite conversions, which take most of the time.
            keras = _convert(source, made, settings, save=has_keras_files or (bool(widths) and not direct))
            artifacts += [_save_model(job, model, keras)] if saved_model else []
        if direct:
            others = dict.fromkeys(_KERAS_FILES, False)
            _convert(source, made, settings | others | {"tflite_backend": "flatbuffer_direct"}, save=True)
        artifacts += _tflite_files(job, model, made, widths) if widths else []
        artifacts += _keras_files(job, made)
    return [replace(artifacts[0], notes=(summary, *artifacts[0].notes)), *artifacts[1:]]


def _convert(source: Path, folder: Path, settings: dict[str, Any], save: bool) -> Any:
    try:
        return onnx2tf.convert(
            str(source), output_folder_path=str(folder), disable_model_save=not save, verbosity="warn", **settings
        )
    except SystemExit:
        raise ConversionError("onnx2tf gave up on the model; -v debug shows its log.") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:
        place = f" at node {name!r}" if (name := getattr(error, "onnx_op_name", None)) else ""
        raise ConversionError(f"onnx2tf failed{place} ({type(error).__name__}: {brief(error)}).") from error


def _save_model(job: Job, model: Model, keras: Any) -> Artifact:
    """onnx2tf's Keras model, under a signature with names: its own has output_0, output_1 and so on."""
    specs = [
        tf.TensorSpec([dim if isinstance(dim, int) else None for dim in tensor.shape], tensor.dtype, tensor.name)
        for tensor in model.graph.inputs
    ]

    @tf.function(autograph=False, input_signature=specs)
    def serve(*tensors: Any) -> dict[str, tf.Tensor]:
        inputs = [tensor if tensor.shape.rank else tensor[None] for tensor in tensors]
        return dict(zip(job.signature.outputs.values(), tf.nest.flatten(keras(inputs)), strict=True))

    module, folder = tf.Module(), job.folder
    module.weights = list(keras.weights)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), {"serving_default": serve.get_concrete_function()}, options)
    files = (*sorted((folder / "variables").iterdir()), *folder.glob("fingerprint.pb"), folder / "saved_model.pb")
    return Artifact("saved_model", folder, files)


def _tflite_files(job: Job, model: Model, made: Path, widths: dict[str, str]) -> list[Artifact]:
    """Fewer bits are derived from its float32 file: its own float16 one also rounds masks and epsilons."""
    lite = LiteModel((made / "model_float32.tflite").read_bytes())
    main, signature = lite.model.subgraphs[0], lite.model.signatureDefs[0]

    def in_order(entries: list[Any], tensors: list[Any]) -> list[int]:
        indices = {keyword(entry.name.decode()).lower(): int(entry.tensorIndex) for entry in entries}
        return [indices[keyword(tensor.name).lower()] for tensor in tensors]

    main.inputs = in_order(signature.inputs, model.graph.inputs)
    main.outputs = in_order(signature.outputs, model.graph.outputs)
    for index, tensor in zip(main.inputs, model.graph.inputs, strict=True):
        if not tensor.shape:  # onnx2tf declares a scalar as a vector
            main.tensors[index].shape, main.tensors[index].shapeSignature = [], None
    lite.set_signature(list(job.signature.inputs.values()), list(job.signature.outputs.values()))
    if "float16" in widths:
        job = replace(job, reducible=job.reducible - _folded_in_part(unpack(job.model), lite, job.reducible))
    artifacts = [
        write_at_width(job, lite, width, job.folder / f"{job.stem}_{ending}.tflite") for ending, width in widths.items()
    ]
    if job.options.handler_options.get("output_weights"):
        artifacts[0] = _with_side_files(job, artifacts[0], [_required(made, "float32_weights.h5", "output_weights")])
    return artifacts


def _folded_in_part(model: Model, lite: LiteModel, unchanged: frozenset[Fingerprint]) -> set[Fingerprint]:
    """Tied weights that may have been merged with a scale for one reader. No oracle could round for the other alone."""
    tensors = (tensor for graph in lite.model.subgraphs for tensor in graph.tensors)
    stored = {
        fingerprint(lite.contents(t, np.float32)) for t in tensors if t.type == Type.FLOAT32 and lite.is_constant(t)
    }
    changed_sizes = {size for size, _, _ in stored - unchanged}
    operands = (t.values for node in all_nodes(model.graph) for t in node.inputs if isinstance(t, gs.Constant))
    readers = Counter(
        fingerprint(values) for values in operands if values.size in changed_sizes and is_reducible(values)
    )
    return {weight for weight, count in readers.items() if count > 1}


def _keras_files(job: Job, made: Path) -> list[Artifact]:
    artifacts = []
    for option, endings in _KERAS_FILES.items():
        for ending in endings if job.options.handler_options.get(option) else ():
            path = _adopt(job, _required(made, ending, option))
            artifacts.append(Artifact("keras", path, (path,)))
    if job.options.handler_options.get("output_h5"):
        parts = sorted([*made.glob("model_float32.json"), *made.glob("model_float32.weights.*")])
        artifacts[0] = _with_side_files(job, artifacts[0], parts)
    return artifacts


def _required(made: Path, ending: str, option: str) -> Path:
    """onnx2tf only logs a failure to save."""
    if not (path := made / f"model_{ending}").is_file():
        raise ConversionError(f"Keras could not save this model for --{option}; -v debug shows why. Leave it out.")
    return path


def _adopt(job: Job, path: Path) -> Path:
    return path.rename(job.folder / (job.stem + path.name.removeprefix("model")))


def _with_side_files(job: Job, artifact: Artifact, paths: list[Path]) -> Artifact:
    files = [_adopt(job, path) for path in paths]
    note = f"beside it, and not run, as they are no whole model: {', '.join(file.name for file in files)}"
    return replace(artifact, files=(*files, *artifact.files), notes=(*artifact.notes, note))
