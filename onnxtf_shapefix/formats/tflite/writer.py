"""LiteRT files with built-in operators only.

TensorFlow's converter sees the large weights as inputs, which makes it fast and keeps tied weights
tied. They become constants in its result, from which the float16 file is derived too.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from ...errors import ConversionError, brief
from ...ir.model import all_nodes, describe
from ...lowering.dispatch import node_number
from ..job import Artifact, Job
from ..precision import encode, fingerprint
from ..tracing import Trace, trace
from . import CAPABILITIES
from .flatbuffer import LiteModel, Operator

_BINARY = {getattr(Operator, name) for name in "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU".split()}
_NEVER_DELEGATED = {Operator.TILE, Operator.GATHER, Operator.SELECT_V2, Operator.RANGE, Operator.FILL}


def write(job: Job) -> list[Artifact]:
    lite = _float_model(job)
    full = _save(job, lite, "float32")
    _halve_weights(job, lite)
    return [full, _save(job, lite, "float16")]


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
        _convert(traced).write(path)
    return path


def _quantised(traced: Trace, **settings: Any) -> LiteModel:
    return _finished(traced, _convert(traced, optimizations=[tf.lite.Optimize.DEFAULT], **settings))


def _convert(traced: Trace, **settings: Any) -> LiteModel:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced.function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.canonicalizing_inf_as_min_max_float = False  # an -inf mask must stay -inf
    for name, value in settings.items():
        setattr(converter, name, value)
    try:
        return LiteModel(converter.convert())
    except Exception as error:
        raise ConversionError(_explain(traced, str(error))) from error


def _explain(traced: Trace, message: str) -> str:
    nodes = list(all_nodes(traced.model.graph))
    lacking, graph = set(re.findall(r"'tf\.(\w+)' op is neither", message)), traced.function.graph.as_graph_def()
    found = {
        f"{describe(nodes[number])} needs {node.op}"
        for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def))
        if node.op in lacking and (number := node_number(node.name)) is not None
    }
    found = found or {f"an input's or output's type needs {op}" for op in lacking}
    cause = f"it has no built-in operator for this: {'; '.join(sorted(found)[:8])}" if found else brief(message, 500)
    return f"LiteRT cannot take this model: {cause}. Use --to saved_model, or export the model without those nodes."


def _float_model(job: Job) -> LiteModel:
    traced = trace(job, CAPABILITIES)
    lite = _convert(traced)
    for values in traced.weights.values():
        lite.make_constant(0, len(traced.inputs), lite.add_buffer(values.nbytes, lambda values=values: values))  # type: ignore[misc]
    _use_fully_connected(lite)
    return _finished(traced, lite)


def _finished(traced: Trace, lite: LiteModel) -> LiteModel:
    """Reading a run-time-sized output fails once it has shrunk to nothing; a copy of it is sized in advance."""
    _isolate_broadcasts(lite)
    main = lite.model.subgraphs[0]
    for position, tensor in enumerate(traced.model.graph.outputs):
        index = main.outputs[position]
        shared = index in main.inputs or index in main.outputs[:position]
        # A dim of an input, or a sum of such dims, is empty only if the input is.
        if shared or not all(dim and re.fullmatch(r"\w+( \+ \w+)*", str(dim)) for dim in tensor.shape or ()):
            main.outputs[position] = lite.copy_tensor(main, index, Operator.CAST)
    lite.set_signature(list(traced.inputs), list(traced.outputs))
    return lite


def _isolate_broadcasts(lite: LiteModel) -> None:
    """Keep XNNPACK from computing [batch, seq, n] * [batch, 1, n] in the second operand's memory.

    It does so when seq is 1, and keeps that plan for later, longer inputs, which come out wrong.
    It never reuses what it did not make, so the operand goes through a Tile, which it does not take over.
    """
    for graph in lite.model.subgraphs:
        operators, graph.operators = graph.operators, []
        makers = {int(index): lite.kind(operator) for operator in operators for index in operator.outputs}
        for operator in operators:
            for position, index in enumerate(operator.inputs if lite.kind(operator) in _BINARY else ()):
                own, result = (_declared_shape(graph.tensors[i]) for i in (index, operator.outputs[0]))
                spread = [
                    new for old, new in zip([1] * (len(result) - len(own)) + own, result, strict=False) if old == 1
                ]
                delegated = (
                    graph.tensors[index].type != schema.TensorType.INT32
                    and makers.get(index, Operator.TILE) not in _NEVER_DELEGATED
                )
                if delegated and -1 in spread and max(spread) <= 1:
                    operator.inputs[position] = lite.copy_tensor(graph, index, Operator.TILE)
            graph.operators.append(operator)


def _declared_shape(tensor: Any) -> list[int]:
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if shape is None else [int(dim) for dim in shape]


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


def _halve_weights(job: Job, lite: LiteModel) -> None:
    """Store weights as float16, each behind a Dequantize, as TensorFlow's converter does."""
    halved: dict[int, int | None] = {}
    for graph in lite.model.subgraphs:
        others, graph.operators = graph.operators, []
        for index, tensor in enumerate(list(graph.tensors)):
            if tensor.type != schema.TensorType.FLOAT32:
                continue
            if tensor.buffer not in halved:
                halved[tensor.buffer] = _halve_buffer(job, lite, tensor.buffer)
            if halved[tensor.buffer] is None:
                continue
            stored = copy.copy(tensor)
            stored.type, stored.buffer, stored.name = schema.TensorType.FLOAT16, halved[tensor.buffer], f"half_{index}"
            graph.tensors.append(stored)
            tensor.buffer = 0
            lite.append_operator(graph, Operator.DEQUANTIZE, 3, len(graph.tensors) - 1, index)
        graph.operators += others


def _halve_buffer(job: Job, lite: LiteModel, index: int) -> int | None:
    inline = lite.model.buffers[index].data
    if index in lite.streamed:
        values = np.asarray(lite.streamed[index][1]())
    elif inline is not None and len(inline):
        values = np.frombuffer(bytes(inline), np.float32)
    else:
        return None
    if fingerprint(values) not in job.reducible:
        return None
    lite.streamed.pop(index, None)
    lite.model.buffers[index] = schema.BufferT()
    return lite.add_buffer(values.nbytes // 2, lambda: encode(values, "float16"))
