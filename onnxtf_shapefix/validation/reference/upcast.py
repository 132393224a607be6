"""The original of a float16 model, computing in float32 as the artifacts do. Its constants keep their values.

before   y = Relu(MatMul(x, w))
after    y = Cast<to=float16>(Relu(MatMul(Cast<to=float>(x), Cast<to=float>(w))))
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from ...ir.builder import Builder
from ...ir.model import Model, all_constants, all_graphs
from ...ir.rewrite import wrap_output
from ...lowering.narrowing import casts_that_round
from ...onnx_io.exporter import clone
from ...runtime.runner import Tensors
from .instruments import PREFIX
from .oracle import Subject

_MOST_COPIED = 1 << 16
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def in_float32(subject: Subject) -> Subject:
    """What is computed from constants alone keeps the float16 value that the converter folds it to."""
    constants = ((name, info.constant) for name, info in subject.flow.analysis.infos.items())
    folded = {name: values for name, values in constants if values is not None and values.dtype == np.float16}
    rounded = set(casts_that_round(subject.flow.analysis))  # the artifacts keep these roundings
    original, model = (_widened(model, folded, rounded) for model in (subject.original, subject.model))
    return replace(subject, path=None, original=original, model=model)


def _widened(model: Model, folded: Tensors, rounded: set[str]) -> Model:
    model = clone(model)
    given = (*model.graph.inputs, *all_constants(model.graph))
    narrow = {*folded, *(tensor.name for tensor in given if tensor.dtype == np.float16)}
    for graph in all_graphs(model.graph):
        _widen_graph(Builder(model, PREFIX), graph, narrow, folded, rounded)
    for position, tensor in enumerate(model.graph.outputs):
        if tensor.dtype == np.float16 and tensor.name not in narrow:
            wrap_output(model, PREFIX, position, "Cast", to=TensorProto.FLOAT16)
    return model


def _widen_graph(builder: Builder, graph: gs.Graph, narrow: set[str], folded: Tensors, rounded: set[str]) -> None:
    copies = dict[str, gs.Tensor]()

    def wide(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name in narrow and tensor.name not in copies:
            # onnxruntime would fold in float32 and skip a Cast, and a float16 weight cannot be perturbed by 1 ULP.
            values = tensor.values if isinstance(tensor, gs.Constant) else folded.get(tensor.name)
            is_small = values is not None and values.size <= _MOST_COPIED
            copies[tensor.name] = (
                builder.tensor(np.array(values, np.float32))
                if is_small and not any(tensor is result for result in graph.outputs)
                else builder.op("Cast", tensor, to=TensorProto.FLOAT)
            )
        return copies.get(tensor.name, tensor)

    for node in graph.nodes:
        if not any(tensor.name in narrow for tensor in node.outputs):
            node.inputs = [wide(tensor) for tensor in node.inputs]
            if node.outputs[0].name in rounded and node.attrs.get("to") == TensorProto.FLOAT16:
                narrow.add(node.outputs[0].name)
            else:
                _widen_attributes(node)
        builder.nodes.append(node)
    if graph is not builder.model.graph:
        graph.outputs = [wide(tensor) for tensor in graph.outputs]
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor.dtype == np.float16:
                tensor.dtype = np.dtype(np.float32)
    graph.nodes = builder.nodes


def _widen_attributes(node: gs.Node) -> None:
    for name, value in node.attrs.items():
        if name in _TYPE_ATTRIBUTES and value == TensorProto.FLOAT16:
            node.attrs[name] = TensorProto.FLOAT
        elif isinstance(value, gs.Constant) and value.dtype == np.float16:
            node.attrs[name] = gs.Constant(value.name, value.values.astype(np.float32))
