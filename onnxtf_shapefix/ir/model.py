"""A model in memory, and the ways to walk and extend its graph.

Tensor and node names are unique across all subgraphs, nodes are in execution order,
and there are no Constant nodes: a constant is a `gs.Constant` wherever it is used.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._suffixes: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self.taken.add(name)
        return name


@dataclass
class Model:
    graph: gs.Graph
    opset: int
    header: onnx.ModelProto  # IR version, other opsets and metadata; no graph
    file_nodes: int = 0  # how many nodes the file has, Constant nodes included
    files: tuple[Path, ...] = ()  # the .onnx file and its external data
    tensor_names: Names = field(default_factory=Names)
    node_names: Names = field(default_factory=Names)

    def constant(self, values: Any, dtype: Any = None, name: str = "const") -> gs.Constant:
        return gs.Constant(self.tensor_names.claim(name), np.asarray(values, dtype))

    def variable(self, name: str) -> gs.Variable:
        return gs.Variable(self.tensor_names.claim(name))


def subgraphs(node: gs.Node) -> list[gs.Graph]:
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def all_graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    """Yield a graph and its subgraphs, outer ones first. A graph may be edited when it is yielded."""
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        pending += reversed([inner for node in current.nodes for inner in subgraphs(node)])


def all_nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    for current in all_graphs(graph):
        yield from current.nodes


def graph_output_names(graph: gs.Graph) -> set[str]:
    """Return the names of the outputs of a graph and of all its subgraphs."""
    return {tensor.name for current in all_graphs(graph) for tensor in current.outputs}


def all_constants(graph: gs.Graph) -> list[gs.Constant]:
    found = {t.name: t for node in all_nodes(graph) for t in node.inputs if isinstance(t, gs.Constant)}
    return list(found.values())


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """An input, or None where an optional one is left out."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def set_operands(node: gs.Node, start: int, tensors: Sequence[gs.Tensor]) -> None:
    for index, tensor in enumerate(tensors, start):
        while len(node.inputs) <= index:
            node.inputs.append(gs.Variable.empty())
        if node.inputs[index] is not tensor:
            node.inputs[index] = tensor


def producer(tensor: gs.Tensor | None, *ops: str) -> gs.Node | None:
    """The node that makes a tensor, if it is one of `ops` (or any, when none is given)."""
    node = tensor.inputs[0] if tensor is not None and tensor.inputs else None
    return node if node is not None and (not ops or node.op in ops) else None


def uncopied(tensor: gs.Tensor) -> gs.Tensor:
    """The operand of the Identity that makes a tensor, or else the tensor itself."""
    return copy.inputs[0] if (copy := producer(tensor, "Identity")) else tensor


def replace_uses(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make the nodes that read one tensor read another."""
    for consumer in list(old.outputs):
        consumer.inputs = [new if tensor is old else tensor for tensor in consumer.inputs]


def detach(node: gs.Node) -> None:
    node.inputs.clear()
    node.outputs.clear()


def describe(node: gs.Node) -> str:
    return f"{node.op} node {node.name!r}"


def onnx_type(dtype: Any) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def numpy_type(code: int) -> np.dtype:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def is_float(dtype: Any) -> bool:
    """True for bfloat16 and the 8-bit floats too, which numpy does not count as floats."""
    return dtype is not None and "float" in np.dtype(dtype).name


def bit_width(dtype: Any) -> int:
    """Bits for each element in a file. numpy gives the types below a byte a whole one."""
    narrow = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
    return narrow.get(np.dtype(dtype).name, 8 * np.dtype(dtype).itemsize)
