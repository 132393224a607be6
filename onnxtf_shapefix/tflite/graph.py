"""The tensors, operators and subgraphs of a .tflite model: the schema's own objects, with types and helpers.

An operator names its tensors by their indices in its subgraph, as in the file. -1 is an operand that is left out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from ai_edge_litert import schema_py_generated as schema

Operator = schema.BuiltinOperator
Type = schema.TensorType
OPERATOR_NAMES: dict[int, str] = {code: name for name, code in vars(Operator).items() if isinstance(code, int)}
_Record = TypeVar("_Record")
_Dim = TypeVar("_Dim")


def operators_named(names: str) -> frozenset[int]:
    return frozenset(getattr(Operator, name) for name in names.split())


def record(kind: type[_Record], /, **fields: Any) -> _Record:
    """Make one of the schema's objects, such as an operator's options."""
    made = kind()
    vars(made).update(fields)
    return made


def integers(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]


def swap_last_two(dims: Sequence[_Dim]) -> list[_Dim]:
    return [*dims[:-2], dims[-1], dims[-2]]


class Tensor(schema.TensorT):
    name: bytes | None
    type: int
    buffer: int

    @property
    def dims(self) -> list[int]:
        """The shape, with -1 for a dynamic dim."""
        return integers(self.shape if self.shapeSignature is None else self.shapeSignature)

    @property
    def size(self) -> int:
        """The number of elements of a constant."""
        return math.prod(integers(self.shape))


class LiteOp(schema.OperatorT):
    kind: int  # one of Operator. LiteModel.set_kind changes it
    inputs: list[int]
    outputs: list[int]

    @property
    def has_activation(self) -> bool:
        return bool(getattr(self.builtinOptions, "fusedActivationFunction", 0))

    def set_options(self, options: Any) -> None:
        name = "NONE" if options is None else type(options).__name__.removesuffix("T")
        self.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        self.builtinOptions = options


class Subgraph(schema.SubGraphT):
    tensors: list[Tensor]
    operators: list[LiteOp]
    inputs: list[int]
    outputs: list[int]

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def producers(self) -> dict[int, LiteOp]:
        return {index: operator for operator in self.operators for index in operator.outputs}

    def consumers(self) -> defaultdict[int, list[LiteOp]]:
        found = defaultdict[int, list[LiteOp]](list)
        for operator in self.operators:
            for index in operator.inputs:
                found[index].append(operator)
        return found


def typed_subgraph(graph: Any, kinds: list[int]) -> Subgraph:
    """Wrap a subgraph that the schema unpacked. `kinds` has the kind of each of the model's operator codes."""
    typed = record(Subgraph, **vars(graph))
    typed.tensors = [record(Tensor, **vars(tensor)) for tensor in graph.tensors or []]
    typed.operators = [record(LiteOp, **vars(op), kind=kinds[op.opcodeIndex]) for op in graph.operators or []]
    parts: list[Subgraph | LiteOp] = [typed, *typed.operators]
    for part in parts:
        part.inputs = integers(part.inputs)
        part.outputs = integers(part.outputs)
    return typed
