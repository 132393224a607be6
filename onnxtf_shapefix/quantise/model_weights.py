"""Find the weights of an ONNX model that integer kernels could take, each with the nodes that read it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.limits import WEIGHT_BYTES
from ..ir.model import Model, all_nodes, bit_width, is_float, producer
from ..ir.operators import Trait, has
from ..ir.packed import PackedWeight
from .selection import KernelWeight

# operator: the position of its weight
WEIGHT_OPERANDS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0}
_MATMULS = ("MatMul", "Gemm")


@dataclass(frozen=True, eq=False)
class ModelWeight:
    name: str
    dtype: np.dtype  # in which the graph reads it
    matrix: KernelWeight
    readers: tuple[gs.Node, ...]

    @property
    def matmul_inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.inputs[0].name for node in self.readers if node.op in _MATMULS))


def reads_transposed(node: gs.Node) -> bool:
    """Whether a node takes its weight with the output channels last."""
    return node.op == "MatMul" or (node.op == "Gemm" and not node.attrs.get("transB"))


def find_weights(model: Model) -> list[ModelWeight]:
    """List them in the order of their first use. A matrix that is read along both of its axes is listed twice."""
    readers: dict[tuple[str, bool], list[gs.Node]] = {}
    tensors: dict[str, gs.Tensor] = {}
    for node in filter(_has_integer_kernel, all_nodes(model.graph)):
        tensor, is_transposed = node.inputs[WEIGHT_OPERANDS[node.op]], reads_transposed(node)
        while (transpose := producer(tensor, "Transpose")) and list(transpose.attrs.get("perm", [1, 0])) == [1, 0]:
            tensor = transpose.inputs[0]
            is_transposed = not is_transposed
        tensors[tensor.name] = tensor
        readers.setdefault((tensor.name, is_transposed), []).append(node)
    found, outputs = [], {tensor.name for tensor in model.graph.outputs}
    for (name, is_transposed), nodes in readers.items():
        values, dtype = _values(tensors[name])
        ops = {node.op for node in nodes}
        if values is None or not values.size or values.ndim not in ((3, 4) if "Conv" in ops else (2,)):
            continue
        values = values.transpose((1, 0)) if is_transposed else values
        is_last = any(node.op in _MATMULS and _ends_in(node, outputs) for node in nodes)
        matrix = KernelWeight(
            values, values.shape[0], not ops.isdisjoint(_MATMULS), "Gather" in ops, "Conv" in ops, is_last
        )
        is_second = is_transposed and (name, False) in readers
        found.append(ModelWeight(f"{name} (transposed)" if is_second else name, dtype, matrix, tuple(nodes)))
    return found


def _has_integer_kernel(node: gs.Node) -> bool:
    if node.op not in WEIGHT_OPERANDS or node.domain:
        return False
    return not node.attrs.get("transA") and node.attrs.get("group", 1) == 1 and node.attrs.get("axis", 0) == 0


def _ends_in(node: gs.Node, outputs: set[str]) -> bool:
    """Whether a result becomes an output through nothing but a bias and a change of shape or type."""
    result = node.outputs[0]

    def passes_on(reader: gs.Node) -> bool:
        is_bias = reader.op == "Add" and any(isinstance(tensor, gs.Constant) for tensor in reader.inputs)
        return is_bias or reader.op == "Cast" or has(reader, Trait.REARRANGES)

    return result.name in outputs or any(passes_on(reader) and _ends_in(reader, outputs) for reader in result.outputs)


def _values(tensor: gs.Tensor) -> tuple[Any, Any]:
    """Return a weight and the type that the graph reads it in, or None twice."""
    if isinstance(tensor, gs.Constant):
        return (tensor.values, tensor.values.dtype) if is_float(tensor.values.dtype) else (None, None)
    node = producer(tensor, "DequantizeLinear")
    operands = [operand for operand in node.inputs if operand.name] if node else []
    constants = [operand.values for operand in operands if isinstance(operand, gs.Constant)]
    if node is None or len(constants) < len(operands):
        return None, None
    if not _is_in_blocks(node, constants[0]):
        return None, None
    # A small one is lowered to floats.
    return packed_weight(node, *constants) or np.asarray(_in_blocks(node, *constants)), constants[1].dtype


def packed_weight(node: gs.Node, codes: Any, scales: Any, zero_points: Any = None) -> PackedWeight | None:
    """Return the result of a DequantizeLinear of these constants, if it is a large matrix of integers in blocks."""
    is_packed = _is_in_blocks(node, codes) and 4 * codes.size >= WEIGHT_BYTES
    return _in_blocks(node, codes, scales, zero_points) if is_packed else None


def _is_in_blocks(node: gs.Node, codes: Any) -> bool:
    return bool(node.attrs.get("block_size")) and codes.ndim == 2 and not is_float(codes.dtype)


def _in_blocks(node: gs.Node, codes: Any, scales: Any, zero_points: Any = None) -> PackedWeight:
    if zero_points is None:
        zero_points = np.zeros((1, 1))
    down_columns = node.attrs.get("axis", 1) % 2 == 0
    by_row, scales, zero_points = (part.T if down_columns else part for part in (codes, scales, zero_points))
    rows, columns = by_row.shape
    return PackedWeight(
        lambda: _as_integers(np.asarray(by_row)), rows, columns, bit_width(codes.dtype), node.attrs["block_size"],
        scales.astype(np.float32), zero_points.astype(np.float32), down_columns,
    )  # fmt: skip


def _as_integers(codes: np.ndarray) -> np.ndarray:
    """Return them in one of numpy's own types, whose arithmetic is many times faster."""
    if codes.dtype.name == "uint4":
        return codes.view(np.uint8)
    return codes if codes.dtype.kind in "iu" else codes.astype(np.int32)
