"""The dynamic dims that a model's inputs declare."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_graphsurgeon as gs

from ...errors import ConversionError
from ...ir.model import Names
from . import expr as ex
from .expr import Dim
from .info import Shape

_ANONYMOUS = {None, "?", "None", "-1", "*"}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
}  # fmt: skip


@dataclass
class InputDims:
    shapes: dict[str, Shape] = field(default_factory=dict)
    # Where each dim occurs, as (input, axis). Its size is read from the first place.
    places: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    # Dims whose declared name is a formula of others, such as "past + seq".
    formulas: dict[str, Dim] = field(default_factory=dict)


def input_dims(graph: gs.Graph, distrusted: frozenset[str] = frozenset()) -> InputDims:
    """Axes that share a declared name share a dim, unless that name is distrusted."""
    dims, names, chosen = InputDims(), Names(), dict[str, str]()
    for tensor in graph.inputs:
        if tensor.shape is None:
            raise ConversionError(
                f"input {tensor.name!r} declares no rank. Give its shape with -ois {tensor.name}:1,..."
            )
        names.taken |= {dim for dim in tensor.shape if isinstance(dim, str)}
    for tensor in graph.inputs:
        shape: list[Dim] = []
        for axis, declared in enumerate(tensor.shape):
            if isinstance(declared, int):
                shape.append(declared)
                continue
            if declared in _ANONYMOUS or (declared in distrusted and declared in chosen):
                name = _invent(names, tensor.name, axis)
            else:
                if declared not in chosen:
                    chosen[declared] = (
                        declared if re.fullmatch(r"[^\W\d]\w*", declared) else _invent(names, tensor.name, axis)
                    )
                name = chosen[declared]
            dims.places.setdefault(name, []).append((tensor.name, axis))
            shape.append(ex.symbol(name))
        dims.shapes[tensor.name] = tuple(shape)
    for declared, name in chosen.items():
        if declared != name and (formula := _parse(declared, set(dims.places))) is not None:
            dims.formulas[name] = formula
    used = {tensor.name for tensor in graph.inputs if any(node.op != "Shape" for node in tensor.outputs)}
    for places in dims.places.values():
        places.sort(key=lambda place: place[0] not in used)  # an unused input may be fed anything
    return dims


def _invent(names: Names, tensor: str, axis: int) -> str:
    return names.claim(re.sub(r"\W+", "_", tensor) + f"_dim{axis}")


def _parse(text: str, known: set[str]) -> Dim | None:
    def value(node: ast.AST) -> Any:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Name) and node.id in known:
            return ex.symbol(node.id)
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        raise KeyError

    try:
        return value(ast.parse(text[:200], mode="eval").body)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
