"""A TF.js graph model: model.json, and the weights in 4 MB shards."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from ...errors import ConversionError
from ...ir.packed import PackedWeight
from ...ir.weights import release_pages
from ...quantise.precision import contiguous, encode, fingerprint
from ..javascript_module import write_model_module
from ..job import Artifact, Job, Precision
from ..tracing import trace
from . import CAPABILITIES
from .byte_weights import ByteWeight, WeightEditor, by_tensor
from .graph import legalise

_SHARD_BYTES = 4 << 20
_DTYPES = {"float32": "DT_FLOAT", "int32": "DT_INT32", "bool": "DT_BOOL"}


def write(job: Job) -> list[Artifact]:
    traced = trace(job, CAPABILITIES)
    ends = [*traced.inputs.values(), *traced.outputs.values()]
    graph = ends[-1].graph.as_graph_def()
    weights = legalise(graph, traced.model, [tensor.op.name for tensor in ends])
    for node in graph.node:
        if node.name in traced.weights:
            node.op, weights[node.name] = "Const", traced.weights[node.name]
            del node.attr["shape"]
    WeightEditor(graph, weights, [tensor.op.name for tensor in ends]).store_as_bytes(partial(_may_round, job, "uint8"))
    folder = job.folder / "tfjs"
    folder.mkdir()
    entries: list[dict[str, Any]] = []
    shards = _write_shards(folder, (_stored(job, name, values, entries) for name, values in weights.items()))
    topology = MessageToDict(graph)
    for function in topology.get("library", {}).get("function", ()):
        function["signature"].setdefault("inputArg", [])  # JSON leaves an empty list out, and TF.js expects it
    document = {
        "format": "graph-model",
        "generatedBy": tf.__version__,
        "convertedBy": f"onnxtf-shapefix, onnx2tf {version('onnx2tf')}",
        "signature": {"inputs": _described(traced.inputs), "outputs": _described(traced.outputs)},
        "userDefinedMetadata": {"structuredOutputKeys": list(traced.outputs), **_for_module(job)},
        "modelTopology": topology,
        "weightsManifest": [{"paths": [shard.name for shard in shards], "weights": entries}],
    }
    (folder / "model.json").write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")
    in_blocks = sum(isinstance(values, PackedWeight) for values in weights.values())
    notes = (f"{in_blocks} weights are stored as float32, as TF.js has no scales for blocks",) if in_blocks else ()
    precision = Precision.EXACT if job.options.tfjs_weights == "float32" else Precision.ROUNDED_WEIGHTS
    files = (*shards, *write_model_module("tfjs", folder, job.text), folder / "model.json")
    return [Artifact("tfjs", folder, files, notes=notes, precision=precision)]


def _for_module(job: Job) -> dict[str, Any]:
    """What model.mjs needs to know to generate, or to carry a streaming model's state."""
    inputs, outputs = job.signature.inputs, job.signature.outputs
    return {
        "decoder": asdict(job.decoder.renamed(inputs, outputs)) if job.decoder else None,
        "states": {inputs[state]: outputs[output] for state, output in job.states.items()},
    }


def _described(tensors: dict[str, tf.Tensor]) -> dict[str, Any]:
    described = {}
    for name, tensor in tensors.items():
        if tensor.dtype.name not in _DTYPES:
            raise ConversionError(f"{name!r} has type {tensor.dtype.name}, which TF.js lacks. Use another format.")
        shape = MessageToDict(tensor.shape.as_proto())
        described[name] = {"name": tensor.name, "dtype": _DTYPES[tensor.dtype.name], "tensorShape": shape}
    return described


def _may_round(job: Job, storage: str, values: Any) -> bool:
    is_float_array = isinstance(values, np.ndarray) and values.dtype == np.float32 and values.size > 0
    return job.options.tfjs_weights == storage and is_float_array and fingerprint(values) in job.reducible


def _stored(job: Job, name: str, values: Any, entries: list[dict[str, Any]]) -> np.ndarray:
    """The bytes to store for a weight; its manifest entry is appended."""
    entry: dict[str, Any] = {"name": name, "dtype": "float32"}
    if _may_round(job, "uint8", values):  # a constant inside a function
        values = by_tensor(values)
    if isinstance(values, ByteWeight):
        scale = float(values.scale.item())
        entry["quantization"] = {
            "dtype": "uint8",
            "original_dtype": "float32",
            "min": -values.zero * scale,
            "scale": scale,
        }
        entry["quantization"] |= {"exact": True} if values.is_exact else {}
        values = values.codes
    elif values.dtype in (np.int8, np.uint8):
        low = int(np.iinfo(values.dtype).min)
        entry |= {"dtype": "int32", "quantization": {"dtype": "uint8", "min": low, "scale": 1}}
        values = values.view(np.uint8) + np.uint8(-low)
    elif _may_round(job, "float16", values):
        entry["quantization"] = {"dtype": "float16", "original_dtype": "float32"}
        values = encode(values, "float16")
    else:
        entry["dtype"] = values.dtype.name
    entries.append(entry | {"shape": list(values.shape)})
    return contiguous(values)


def _write_shards(folder: Path, arrays: Iterable[np.ndarray]) -> list[Path]:
    shards: list[Path] = []
    pending = bytearray()

    def flush() -> None:
        shards.append(folder / f"shard{len(shards)}")
        shards[-1].write_bytes(pending)
        pending.clear()

    for values in arrays:
        data = values.reshape(-1).view(np.uint8).data
        while len(data):
            room = _SHARD_BYTES - len(pending)
            pending += data[:room]
            data = data[room:]
            if len(pending) == _SHARD_BYTES:
                flush()
        release_pages()
    if pending or not shards:
        flush()
    return [shard.rename(folder / f"group1-shard{n}of{len(shards)}.bin") for n, shard in enumerate(shards, 1)]
