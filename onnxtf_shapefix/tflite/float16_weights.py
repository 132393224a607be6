"""Store the weights of a .tflite model as float16, each behind a Dequantize, as TensorFlow's converter does.

before   CONV_2D(x, float, bias)      after   ADD(CONV_2D(x, DEQUANTIZE(half), DEQUANTIZE(zeros)), bias)

Biases stay exact. XNNPACK takes a product only if its weights and bias are stored alike, and LiteRT's own kernels are
several times slower, so the bias is added afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ir.packed import PackedWeight
from ..quantise.precision import encode
from .builder import GraphEditor, Type, options_of
from .flatbuffer import LiteModel, Operator

_PRODUCTS = (Operator.FULLY_CONNECTED, Operator.CONV_2D, Operator.DEPTHWISE_CONV_2D)


def halve_weights(lite: LiteModel, wanted: Callable[[Any], bool]) -> dict[int, Callable[[], Any]]:
    """Returns, for each new buffer, a function that gives the floats which it stands for."""
    halver = _Halver(lite, wanted)
    for graph in lite.model.subgraphs:
        halver.edit(GraphEditor(lite, graph))
    return halver.sources


class _Halver:
    def __init__(self, lite: LiteModel, wanted: Callable[[Any], bool]) -> None:
        self.lite, self.wanted = lite, wanted
        self.sources: dict[int, Callable[[], Any]] = {}
        self._halves: dict[int, int | None] = {}  # by the buffer that each replaces

    def edit(self, editor: GraphEditor) -> None:
        operators, halved = editor.take_operators(), set()
        for index, tensor in enumerate(list(editor.graph.tensors)):
            if (buffer := self._half_of(tensor)) is not None:
                halved.add(self._dequantise(editor, buffer, index))
        for operator in operators:
            if self.lite.kind(operator) in _PRODUCTS and operator.inputs[1] in halved and _has_bias(operator):
                self._add_bias_after(editor, operator)
            else:
                editor.graph.operators.append(operator)

    def _half_of(self, tensor: Any) -> int | None:
        if tensor.type != Type.FLOAT32 or not self.lite.is_constant(tensor):
            return None
        if tensor.buffer not in self._halves:
            values, shape = self.lite.contents(tensor, np.float32), () if tensor.shape is None else tensor.shape
            is_wanted = self.wanted(values if isinstance(values, PackedWeight) else values.reshape(shape))
            self._halves[tensor.buffer] = self._store(values) if is_wanted else None
        return self._halves[tensor.buffer]

    def _store(self, values: Any) -> int:
        buffer = self.lite.add_buffer(values.nbytes // 2, lambda: encode(np.asarray(values), "float16"))
        self.sources[buffer] = partial(np.asarray, values)
        return buffer

    def _dequantise(self, editor: GraphEditor, buffer: int, result: int) -> int:
        tensors = editor.graph.tensors
        stored = copy.copy(tensors[result])
        stored.type, stored.buffer, stored.name = Type.FLOAT16, buffer, f"half_{result}".encode()
        tensors.append(stored)
        tensors[result].buffer = 0
        return editor.op(Operator.DEQUANTIZE, [len(tensors) - 1], result, version=3)

    def _add_bias_after(self, editor: GraphEditor, product: Any) -> None:
        bias, [result], options = product.inputs[2], product.outputs, product.builtinOptions
        shape, channels = editor.shape(result), editor.shape(bias)
        if self.lite.kind(product) == Operator.FULLY_CONNECTED:
            product.inputs[2] = -1
        else:  # a convolution must have one
            zeros = self._store(np.zeros(channels, np.float32))
            product.inputs[2] = self._dequantise(editor, zeros, editor.tensor(channels))
        adding = options_of(schema.AddOptionsT, fusedActivationFunction=options.fusedActivationFunction)
        options.fusedActivationFunction, product.outputs = schema.ActivationFunctionType.NONE, [editor.tensor(shape)]
        editor.graph.operators.append(product)
        editor.op(Operator.ADD, [*product.outputs, bias], result, adding)


def _has_bias(product: Any) -> bool:
    return len(product.inputs) > 2 and product.inputs[2] >= 0
