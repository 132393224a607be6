"""Bring each quantised weight into a form in which a writer gets it whole, as integers and scales.

before   Gather(codes, ids) -> DequantizeLinear          after   DequantizeLinear(codes) -> Gather(., ids)
before   DequantizeLinear(matrix), by tensor or by axis  after   the same, with each channel as one block
before   DequantizeLinear(kernel or bias)                after   a constant
"""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import analyse
from ..ir.builder import Builder
from ..ir.limits import WEIGHT_BYTES
from ..ir.model import Model, all_nodes, bit_width, operand, producer, set_operands
from ..ir.rewrite import redirect, rewrite_nodes
from .simplify.constant_folding import fold_constants
from .simplify.redundant_nodes import merge_repeats

# operator: the position of its integer weights
_READERS = {
    "DequantizeLinear": 0,
    "MatMulInteger": 1,
    "ConvInteger": 1,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
    "QGemm": 3,
}


def own_width(model: Model) -> str | None:
    """Return the precision that most of a quantised model's weights have, counting only those of 8 bits or fewer."""
    elements = Counter[str]()
    for node in all_nodes(model.graph):
        codes = node.inputs[_READERS[node.op]] if node.op in _READERS else None
        if lookup := producer(codes, "Gather"):
            codes = lookup.inputs[0]
        if isinstance(codes, gs.Constant) and len(codes.shape) > 1 and _is_narrow_integer(codes):
            elements["int4" if bit_width(codes.dtype) <= 4 else "int8"] += codes.values.size
    return max(elements, key=elements.__getitem__, default=None)


def _is_narrow_integer(codes: gs.Constant) -> bool:
    return "int" in np.dtype(codes.dtype).name and bit_width(codes.dtype) <= 8


def expose_integer_weights(model: Model) -> None:
    fold_constants(analyse(model))
    rewrite_nodes(model, _dequantise_table)
    folded = {}
    for node in all_nodes(model.graph):
        if node.op != "DequantizeLinear" or node.attrs.get("block_size") or not _are_constant(node.inputs):
            continue
        if _gives_indices(node):
            continue
        codes = node.inputs[0]
        assert isinstance(codes, gs.Constant)
        if len(codes.shape) == 2 and _is_narrow_integer(codes) and 4 * codes.values.size >= WEIGHT_BYTES:
            _as_blocks(model, node)
        elif "int" in np.dtype(codes.dtype).name:
            scale, zero = _parameters(node)
            values = (np.asarray(codes.values).astype(np.float32) - zero) * scale
            folded[node.outputs[0].name] = model.constant(values, node.inputs[1].dtype, f"{codes.name}/floats")
    redirect(model, folded)
    merge_repeats(model)
    model.graph.cleanup()


def _gives_indices(node: gs.Node) -> bool:
    """Whether its codes select from a code book, as NF4's do. Then they are no weight themselves."""
    casts = node.outputs[0].outputs
    return bool(casts) and all(
        cast.op == "Cast" and any(reader.op == "Gather" for reader in cast.outputs[0].outputs) for cast in casts
    )


def _are_constant(tensors: list[gs.Tensor]) -> bool:
    return all(isinstance(tensor, gs.Constant) for tensor in tensors if tensor.name)


def _dequantise_table(builder: Builder, node: gs.Node) -> None:
    lookup = producer(node.inputs[0], "Gather") if node.op == "DequantizeLinear" else None
    if lookup and _are_constant([lookup.inputs[0], *node.inputs[1:]]) and _values(node.inputs[1]).size == 1:
        table = builder.op(node.op, lookup.inputs[0], *node.inputs[1:])
        builder.replace(node, builder.op("Gather", table, lookup.inputs[1], **lookup.attrs))


def _values(tensor: gs.Tensor) -> np.ndarray:
    assert isinstance(tensor, gs.Constant)
    return tensor.values


def _parameters(node: gs.Node) -> list[np.ndarray]:
    """Return the scale and the zero point, shaped to broadcast against the codes."""
    rank, zero = len(node.inputs[0].shape), operand(node, 2)
    spread = [-1 if axis == node.attrs.get("axis", 1) % rank else 1 for axis in range(rank)]
    parts = (_values(node.inputs[1]), _values(zero) if zero else 0)
    return [np.asarray(part).astype(np.float32).reshape(spread) for part in parts]


def _as_blocks(model: Model, node: gs.Node) -> None:
    shape, (scale, zero) = node.inputs[0].shape, _parameters(node)
    channels = node.attrs.get("axis", 1) % 2 if scale.size > 1 else _channel_axis(node.outputs[0])
    each = [size if axis == channels else 1 for axis, size in enumerate(shape)]
    scale, zero = np.broadcast_to(scale, each), np.broadcast_to(zero, each)
    dtypes = node.inputs[1].dtype, node.inputs[0].dtype
    set_operands(node, 1, [model.constant(np.array(part), t) for part, t in zip((scale, zero), dtypes, strict=True)])
    node.attrs |= {"axis": 1 - channels, "block_size": int(shape[1 - channels])}


def _channel_axis(matrix: gs.Tensor) -> int:
    """Return the axis that its first reader does not sum over."""
    reader = next(iter(matrix.outputs), None)
    if reader is not None and reader.op == "Transpose":
        return 1 - _channel_axis(reader.outputs[0])
    return int(reader is not None and reader.op in ("MatMul", "Gemm") and not reader.attrs.get("transB"))
