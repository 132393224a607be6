"""LiteRT files with built-in operators only.

TensorFlow's converter sees the large weights as inputs, which makes it fast and keeps tied weights
tied. They become constants in its result, from which the float16 file is derived too.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from ..job import Artifact, Job
from ..tracing import Trace, trace
from . import CAPABILITIES
from .converting import convert
from .flatbuffer import LiteModel, Operator
from .storage import write_at_width
from .workarounds import finished


def write(job: Job) -> list[Artifact]:
    lite, widths = _float_model(job), dict.fromkeys(job.options.weights or ("float32", "float16"))
    return [write_at_width(job, lite, width, job.folder / f"{job.stem}_{width}.tflite") for width in widths]


def write_float32(job: Job) -> list[Artifact]:
    return [_save(job, _float_model(job), "float32")]


def write_dynamic_range(job: Job) -> list[Artifact]:
    traced = trace(job, CAPABILITIES, inline_weights=True, quantised=True)
    return [_save(job, _quantised(traced), "dynamic_range_quant", _unquantised(job, traced))]


def write_integer(job: Job) -> list[Artifact]:
    traced = trace(job, CAPABILITIES, inline_weights=True, quantised=True)

    def samples() -> Iterator[list[np.ndarray]]:
        return ([feed[name] for name in traced.inputs] for feed in job.calibration)

    integer_io = {"inference_input_type": tf.int8, "inference_output_type": tf.int8}
    return [
        _save(job, _quantised(traced, representative_dataset=samples, **settings), name, _unquantised(job, traced))
        for name, settings in (("integer_quant", {}), ("full_integer_quant", integer_io))
    ]


def _save(job: Job, lite: LiteModel, kind: str, unquantised: Path | None = None) -> Artifact:
    path = job.folder / f"{job.stem}_{kind}.tflite"
    lite.write(path)
    return Artifact("tflite", path, (path,), unquantised)


def _unquantised(job: Job, traced: Trace) -> Path:
    """For the validator only. The converter folds constants, so it alone knows the weights that it rounded."""
    if not (path := job.folder / "unquantised").exists():
        convert(traced).write(path)
    return path


def _quantised(traced: Trace, **settings: Any) -> LiteModel:
    return finished(traced, convert(traced, optimizations=[tf.lite.Optimize.DEFAULT], **settings))


def _float_model(job: Job) -> LiteModel:
    traced = trace(job, CAPABILITIES)
    lite = convert(traced)
    for values in traced.weights.values():
        lite.make_constant(0, len(traced.inputs), lite.add_buffer(values.nbytes, lambda values=values: values))  # type: ignore[misc]
    _use_fully_connected(lite)
    return finished(traced, lite)


def _use_fully_connected(lite: LiteModel) -> None:
    """The converter would have chosen this much faster kernel, had it known that the weights are constant."""
    for graph in lite.model.subgraphs:
        for operator in graph.operators:
            if lite.kind(operator) != Operator.BATCH_MATMUL:
                continue
            weights, options = graph.tensors[operator.inputs[1]], operator.builtinOptions
            if weights.buffer in lite.streamed and len(weights.shape) == 2 and options.adjY and not options.adjX:
                operator.opcodeIndex = lite.opcode(Operator.FULLY_CONNECTED, 6)
                operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
                operator.builtinOptions = schema.FullyConnectedOptionsT()
                operator.builtinOptions.keepNumDims = True
                operator.inputs.append(-1)
