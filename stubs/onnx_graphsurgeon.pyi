# The part of onnx-graphsurgeon that this package uses, which ships no types.
# It is narrower than the library: here a node's outputs, and a graph's inputs and outputs, are never constants.

from collections.abc import Sequence
from typing import Any

class Tensor:
    name: str
    dtype: Any  # a numpy dtype, or None
    shape: Any  # a sequence of int, str or None; or None
    inputs: list[Node]  # its producer, if it has one
    outputs: list[Node]  # its consumers

class Variable(Tensor):
    def __init__(self, name: str, dtype: Any = None, shape: Sequence[int | str | None] | None = None) -> None: ...
    @staticmethod
    def empty() -> Variable: ...

class Constant(Tensor):
    values: Any  # an array, or ir.weights.Nibbles
    _values: Any
    def __init__(self, name: str, values: Any) -> None: ...

class Node:
    op: str
    name: str
    domain: str | None
    attrs: dict[str, Any]
    def __init__(
        self,
        op: str,
        name: str | None = None,
        attrs: dict[str, Any] | None = None,
        inputs: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
        domain: str | None = None,
    ) -> None: ...
    @property
    def inputs(self) -> list[Tensor]: ...
    @inputs.setter
    def inputs(self, tensors: Sequence[Tensor]) -> None: ...
    @property
    def outputs(self) -> list[Variable]: ...
    @outputs.setter
    def outputs(self, tensors: Sequence[Tensor]) -> None: ...

class Graph:
    name: str
    nodes: list[Node]
    def __init__(
        self,
        nodes: Sequence[Node] | None = None,
        inputs: Sequence[Tensor] | None = None,
        outputs: Sequence[Tensor] | None = None,
        name: str | None = None,
        opset: int | None = None,
    ) -> None: ...
    @property
    def inputs(self) -> list[Variable]: ...
    @inputs.setter
    def inputs(self, tensors: Sequence[Tensor]) -> None: ...
    @property
    def outputs(self) -> list[Variable]: ...
    @outputs.setter
    def outputs(self, tensors: Sequence[Tensor]) -> None: ...
    def cleanup(self) -> Graph: ...
    def toposort(self) -> Graph: ...
    def tensors(self) -> dict[str, Tensor]: ...
