"""Variations on a quantised .tflite file, which tell the loss from rounding apart from a wrong conversion."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...tflite.flatbuffer import LiteModel
from ...tflite.graph import LiteOp, Operator, Subgraph

STORED_AS: dict[int, Any] = {
    getattr(schema.TensorType, name.upper()): np.dtype(name) for name in ("int8", "int16", "int32", "int64", "float32")
}
_SAMPLE = 4096
# From a quantised constant's values and its step, the values that take its place.
Restore = Callable[[np.ndarray, np.ndarray], np.ndarray]


def read(path: Path) -> LiteModel:
    return LiteModel(path.read_bytes())


def is_quantised(tensor: Any) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale is not None


def constant_values(lite: LiteModel, tensor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the real values of a constant, and the step between those that it could hold."""
    stored = lite.contents(tensor, STORED_AS[tensor.type])
    stored = stored.reshape(() if tensor.shape is None else tensor.shape)
    if not is_quantised(tensor):
        return stored, np.zeros([])
    parameters = tensor.quantization
    spread = [-1 if axis == parameters.quantizedDimension % stored.ndim else 1 for axis in range(stored.ndim)]
    step, zero = (np.reshape(part, spread).astype(np.float32) for part in (parameters.scale, parameters.zeroPoint))
    return np.asarray((stored - zero) * step, np.float32), step


def in_floats(lite: LiteModel, restore: Restore = lambda values, step: values) -> LiteModel:
    """Make the same operators compute in float32."""

    def contents(tensor: Any) -> np.ndarray:
        return restore(*constant_values(lite, tensor))

    for graph in lite.model.subgraphs:
        for tensor in filter(is_quantised, graph.tensors):
            if lite.is_constant(tensor):
                size = 4 * int(np.prod(() if tensor.shape is None else tensor.shape))
                tensor.buffer = lite.add_buffer(size, partial(contents, copy.copy(tensor)))
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
        for operator in graph.operators:
            if operator.kind in (Operator.QUANTIZE, Operator.DEQUANTIZE):
                lite.set_kind(operator, Operator.CAST)
                operator.set_options(None)
    return lite


def write_unrounded(path: Path, float_model: Path, unrounded: Path) -> None:
    """Write the file in float32, with each constant put back as it is in `float_model`, if it is that one rounded."""
    source, originals = read(float_model), defaultdict(list)
    for tensor in (tensor for graph in source.model.subgraphs for tensor in graph.tensors):
        if tensor.type == schema.TensorType.FLOAT32 and source.is_constant(tensor):
            values = constant_values(source, tensor)[0].reshape(-1)
            originals[values.size].append(values)

    def restore(values: np.ndarray, step: np.ndarray) -> np.ndarray:
        stride = max(values.size // _SAMPLE, 1) | 1
        sample = values.reshape(-1)[::stride].astype(np.float64)
        for original in sorted(originals[values.size], key=lambda other: np.abs(other[::stride] - sample).sum()):
            # Half a step from rounding, and half from moving the zero point onto a whole number.
            if (np.abs(original.reshape(values.shape) - values) <= step + 1e-6 * np.abs(values)).all():
                return np.asarray(original)
        return values

    in_floats(read(path), restore).write(unrounded)


def expose_all(lite: LiteModel) -> LiteModel:
    """Make an output of every tensor of the main graph that is not a constant, named by `result_name`."""
    main = lite.model.subgraphs[0]
    inputs = [main.tensors[index].name.decode() for index in main.inputs]
    main.outputs = [*main.inputs, *_readable_results(main)]
    lite.set_signature(inputs, list(map(result_name, main.outputs)))
    return lite


def cut_apart(lite: LiteModel) -> LiteModel:
    """Make each operator take the others' results from an input of the same name, after "given_"."""
    main, given = lite.model.subgraphs[0], dict[int, int]()
    results = _readable_results(main)
    varying = {*main.inputs, *results}
    for operator in main.operators:
        for index in varying.intersection(operator.inputs) - given.keys():
            given[index] = len(main.tensors)
            main.tensors.append(copy.copy(main.tensors[index]))
        operator.inputs = [given.get(index, index) for index in operator.inputs]
    main.inputs, main.outputs = list(given.values()), results
    lite.set_signature([f"given_{result_name(index)}" for index in given], list(map(result_name, results)))
    return lite


def _readable_results(graph: Subgraph) -> list[int]:
    """Leave out the vectors that size arithmetic counts with. LiteRT cannot read one of those when it is empty."""

    def counts(operator: LiteOp, index: int) -> bool:
        tensor = graph.tensors[index]
        is_vector = tensor.type == schema.TensorType.INT32 and tensor.dims == [-1]
        return is_vector and operator.kind in (Operator.RANGE, Operator.STRIDED_SLICE)

    return [index for operator in graph.operators for index in operator.outputs if not counts(operator, index)]


def result_name(index: int) -> str:
    return f"tensor_{index}"
