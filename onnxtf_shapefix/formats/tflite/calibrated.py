"""The files of -oiqt, in which activations are integers too. TensorFlow's quantiser makes them, from samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...errors import ConversionError, brief
from ...tflite.flatbuffer import LiteModel
from ...tflite.graph import OPERATOR_NAMES, Operator, Type
from ..job import Artifact, Job, Precision
from ..tracing import trace
from . import CAPABILITIES
from .converter import convert, finish_dynamic


def write_calibrated(job: Job) -> list[Artifact]:
    traced = trace(job, CAPABILITIES, inline_weights=True, quantised=True)
    # For the validator only. The converter folds constants, so it alone knows the weights that it rounded.
    unquantised = job.folder / "unquantised"
    convert(traced).write(unquantised)

    def samples() -> Iterator[list[np.ndarray]]:
        return ([feed[name] for name in traced.inputs] for feed in job.calibration)

    def write(ending: str, interface: tf.DType, **settings: Any) -> Artifact:
        settings |= {"inference_input_type": interface, "inference_output_type": interface}
        lite = convert(traced, optimizations=[tf.lite.Optimize.DEFAULT], representative_dataset=samples, **settings)
        notes = _float_operators(lite)
        path = job.folder / f"{job.stem}_{ending}.tflite"
        finish_dynamic(lite, traced).write(path)
        return Artifact("tflite", path, (path,), unquantised, notes=notes, precision=Precision.CALIBRATED)

    artifacts = [write("integer_quant", tf.float32), write("full_integer_quant", tf.int8)]
    sets = tf.lite.OpsSet
    wide = tf.lite.TargetSpec([sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8, sets.TFLITE_BUILTINS])
    for ending, interface in (
        ("integer_quant_with_int16_act", tf.float32),
        ("full_integer_quant_with_int16_act", tf.int16),
    ):
        try:
            artifacts.append(write(ending, interface, target_spec=wide))
        except ConversionError as error:  # the 16-bit quantiser is experimental, and onnx2tf goes on without it too
            note = f"there is no {ending} file: {brief(error.__cause__ or error)}"
            artifacts[0] = replace(artifacts[0], notes=(*artifacts[0].notes, note))
    return artifacts


def _float_operators(lite: LiteModel) -> tuple[str, ...]:
    kinds = Counter(
        OPERATOR_NAMES[operator.kind]
        for graph in lite.subgraphs
        for operator in graph.operators
        if operator.kind not in (Operator.QUANTIZE, Operator.DEQUANTIZE)
        if any(
            graph.tensors[index].type == Type.FLOAT32 for index in (*operator.inputs, *operator.outputs) if index >= 0
        )
    )
    listing = ", ".join(f"{count} {name}" for name, count in sorted(kinds.items()))
    return (f"warning: it holds float operators, which integer-only hardware cannot run: {listing}",) if kinds else ()
