"""Read the narrow weights of a .tflite model, and store them as the float32 values that they stand for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from .builder import editors
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Subgraph, Tensor, Type


def codes_and_scales(lite: LiteModel, graph: Subgraph, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Read the codes, with a row for each scale, and the scales as a column."""
    if tensor.type == Type.FLOAT16:
        return lite.contents(tensor, np.float16).reshape(1, -1), np.ones((1, 1), np.float32)
    codes, parameters = lite.contents(tensor, np.int8), tensor.quantization
    if tensor.type == Type.INT8:
        return codes.reshape(len(parameters.scale), -1), parameters.scale[:, None]
    scales = lite.contents(graph.tensors[parameters.details.scales], np.float16).astype(np.float32)
    return np.stack([codes << 4 >> 4, codes >> 4], 1).reshape(-1, parameters.details.blockSize), scales[:, None]


def real_values(lite: LiteModel, graph: Subgraph, tensor: Tensor) -> np.ndarray:
    codes, scales = codes_and_scales(lite, graph, tensor)
    return np.asarray(codes * scales, np.float32)


def runs_on_integer_kernel(graph: Subgraph, operator: LiteOp) -> bool:
    """Whether it is a product with integer weights, whose kernel rounds its float input to 8 bits."""
    is_product = operator.kind in (Operator.FULLY_CONNECTED, Operator.CONV_2D)
    return is_product and graph.tensors[operator.inputs[1]].type in (Type.INT4, Type.INT8)


def widen_weights(
    lite: LiteModel,
    chosen: Callable[[Subgraph], Iterable[Tensor]],
    read: Callable[[Subgraph, Tensor], np.ndarray],
) -> None:
    """Make the `chosen` weights of each subgraph float32. `read` gives one's values, when the file is written."""
    buffers: dict[int, int] = {}
    for editor in editors(lite):
        graph = editor.graph
        for tensor in chosen(graph):
            if tensor.buffer not in buffers:
                buffers[tensor.buffer] = lite.add_buffer(4 * tensor.size, partial(read, graph, copy.copy(tensor)))
            tensor.buffer, tensor.type, tensor.quantization = buffers[tensor.buffer], Type.FLOAT32, None
        for operator in editor.take_operators():
            if operator.kind == Operator.DEQUANTIZE and editor.type(operator.inputs[0]) == Type.FLOAT32:
                graph.tensors[operator.outputs[0]].buffer = graph.tensors[operator.inputs[0]].buffer
            else:
                editor.keep(operator)


def on_float_kernels(lite: LiteModel) -> LiteModel:
    """A copy that multiplies by the same weights without rounding its activations, as a GPU does."""

    def multiplied(graph: Subgraph) -> list[Tensor]:
        weights = {operator.inputs[1] for operator in graph.operators if runs_on_integer_kernel(graph, operator)}
        return [graph.tensors[index] for index in sorted(weights)]

    widen_weights(widened := lite.copy(), multiplied, partial(real_values, lite))
    widened.drop_unused_buffers()
    return widened
