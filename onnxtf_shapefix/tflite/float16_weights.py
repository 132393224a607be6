"""Store the weights of a .tflite model as float16, each behind a Dequantize, as TensorFlow's converter does.

before   CONV_2D(x, float, bias)      after   ADD(CONV_2D(x, DEQUANTIZE(float16), DEQUANTIZE(zeros)), bias)

Biases stay exact. XNNPACK takes such an operator only if its weights and bias are stored alike, and LiteRT's own
kernels are several times slower, so the bias is added afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..ir.packed import PackedWeight
from ..quantise.precision import encode
from .builder import GraphEditor, editors
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Tensor, Type

Wanted = Callable[[int, Any], bool]  # takes a buffer and its values
_WITH_BIAS = (Operator.FULLY_CONNECTED, Operator.CONV_2D, Operator.DEPTHWISE_CONV_2D)


def store_as_float16(lite: LiteModel, wanted: Wanted) -> dict[int, Callable[[], Any]]:
    """Cast the wanted weights. Returns, for each new buffer, a function that gives its float32 source."""
    store = _Float16Store(lite, wanted)
    for editor in editors(lite):
        store.edit(editor)
    return store.sources


class _Float16Store:
    def __init__(self, lite: LiteModel, wanted: Wanted) -> None:
        self.lite, self.wanted = lite, wanted
        self.sources: dict[int, Callable[[], Any]] = {}
        self._buffers: dict[int, int | None] = {}  # by the buffer that each replaces

    def edit(self, editor: GraphEditor) -> None:
        operators, narrowed = editor.take_operators(), set()
        for index, tensor in enumerate(list(editor.graph.tensors)):
            if (buffer := self._float16_buffer(tensor)) is not None:
                narrowed.add(self._dequantise(editor, buffer, index))
        for operator in operators:
            if operator.kind in _WITH_BIAS and operator.inputs[1] in narrowed and _has_bias(operator):
                self._add_bias_after(editor, operator)
            else:
                editor.keep(operator)
        # A branch's result is copied before the runtime has sized it, if a Dequantize of a constant makes it.
        outputs = editor.graph.outputs
        outputs[:] = [editor.copy(index) if index in narrowed else index for index in outputs]

    def _float16_buffer(self, tensor: Tensor) -> int | None:
        if tensor.type != Type.FLOAT32 or not self.lite.is_constant(tensor):
            return None
        if tensor.buffer not in self._buffers:
            values, shape = self.lite.contents(tensor, np.float32), () if tensor.shape is None else tensor.shape
            is_wanted = self.wanted(
                tensor.buffer, values if isinstance(values, PackedWeight) else values.reshape(shape)
            )
            self._buffers[tensor.buffer] = self._store(values) if is_wanted else None
        return self._buffers[tensor.buffer]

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

    def _add_bias_after(self, editor: GraphEditor, operator: LiteOp) -> None:
        bias = operator.inputs[2]
        if operator.kind == Operator.FULLY_CONNECTED:
            operator.inputs[2] = -1
        else:  # a convolution must have one
            zeros = self._store(np.zeros(editor.shape(bias), np.float32))
            operator.inputs[2] = self._dequantise(editor, zeros, editor.like(bias))
        editor.keep(operator)
        editor.add_after(operator, bias, editor.like(operator.outputs[0]))


def _has_bias(operator: LiteOp) -> bool:
    return len(operator.inputs) > 2 and operator.inputs[2] >= 0
