"""Make an ONNX model compute in floats what LiteRT's integer kernels would.

before   MatMul(x, w)      after   MatMul(round(transform(x)), the rounded weight)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.builder import Builder, Value
from ..ir.model import Model, all_nodes, producer
from ..ir.operators import MICROSOFT
from ..ir.rewrite import rewrite_nodes
from .integers import IntegerWeight
from .model_weights import WEIGHT_OPERANDS, ModelWeight, reads_transposed
from .outliers import InputTransform, hadamard


@dataclass(frozen=True)
class StoredWeight:
    integers: IntegerWeight | None  # None for one in float16
    transform: InputTransform | None = None


def simulate(model: Model, stored: Mapping[ModelWeight, StoredWeight]) -> Callable[[gs.Constant], np.ndarray]:
    """Edit a clone of the model that the weights were found in.

    The new weights are empty placeholders. The function that is returned gives each constant's values, for saving.
    """
    weights = {node.name: weight for weight in stored for node in weight.readers}
    readers: dict[str, Callable[[], np.ndarray]] = {}

    def placeholder(read: Callable[[], np.ndarray]) -> gs.Constant:
        constant = model.constant(np.empty(0), name="simulated")
        readers[constant.name] = read
        return constant

    def real_values(builder: Builder, weight: ModelWeight) -> gs.Tensor:
        integers, transform = stored[weight].integers, stored[weight].transform
        is_plain = integers and integers.bits == 8 and integers.offsets is None and weight.matrix.values.ndim == 2
        if integers and is_plain and weight.dtype == np.float32 and (not transform or transform.changes_weight):
            # A quarter of the bytes to save.
            return builder.op("DequantizeLinear", placeholder(integers.read_codes), integers.scales[:, 0], axis=0)
        return placeholder(partial(_real_values, weight, stored[weight]))

    def rewrite(builder: Builder, node: gs.Node) -> None:
        if (weight := weights.get(node.name)) is None:
            return
        matrix = builder.once(weight, partial(real_values, builder, weight))
        if reads_transposed(node):
            matrix = builder.op("Transpose", matrix, perm=[1, 0])
        node.inputs[WEIGHT_OPERANDS[node.op]] = matrix
        if stored[weight].integers and node.op != "Gather":
            x = builder.cast(builder.value(node.inputs[0], weight.dtype), np.float32)
            if node.op == "Conv":
                x = _rounded(builder, x, list(range(1, weight.matrix.values.ndim)))
            else:
                x = _matmul_input(builder, x, stored[weight].transform)
            node.inputs[0] = builder.cast(x, weight.dtype).tensor

    rewrite_nodes(model, rewrite, "simulated", reuse=True)
    fuse_transposes(model, stored)
    return lambda constant: readers[constant.name]() if constant.name in readers else constant.values


def fuse_transposes(model: Model, weights: Iterable[ModelWeight]) -> None:
    """Let onnxruntime read each float32 weight as it lies. Its transposes take longer than a short text's matmuls."""
    names = {node.name for weight in weights if weight.dtype == np.float32 for node in weight.readers}
    for node in all_nodes(model.graph):
        if node.name in names and node.op == "MatMul" and (transpose := producer(node.inputs[1], "Transpose")):
            node.op, node.domain, node.attrs = "FusedMatMul", MICROSOFT, {"transB": 1}
            node.inputs[1] = transpose.inputs[0]
    model.graph.cleanup()


def _real_values(weight: ModelWeight, stored: StoredWeight) -> np.ndarray:
    values = weight.matrix.values
    if stored.integers is None:
        return np.asarray(values).astype(np.float16).astype(weight.dtype)
    matrix = stored.integers.dequantise()
    if stored.transform and not stored.transform.changes_weight:
        channels = stored.transform.split_channels
        matrix[:, channels] = np.asarray(values)[:, channels]
    return matrix.reshape(values.shape).astype(weight.dtype, copy=False)


def _matmul_input(builder: Builder, x: Value, transform: InputTransform | None) -> Value:
    if transform is None:
        return _rounded(builder, x, [-1])
    scaled = x * transform.multipliers
    if not transform.changes_weight:
        return _rounded(builder, scaled, [-1]) + (x - scaled)
    if block := transform.hadamard_block:
        blocks = builder.call("MatMul", builder.call("Reshape", scaled, [-1, block]), hadamard(block))
        scaled = builder.call("Reshape", blocks, builder.call("Shape", x))
    return _rounded(builder, scaled, [-1])


def _rounded(builder: Builder, x: Value, axes: list[int]) -> Value:
    """Round to 255 steps over a range that includes zero."""
    high = builder.maximum(builder.reduce("ReduceMax", x, axes), 0.0)
    low = builder.minimum(builder.reduce("ReduceMin", x, axes), 0.0)
    step = builder.maximum((high - low) / 255.0, 1e-30)
    return builder.call("Round", x / step) * builder.value(step)
