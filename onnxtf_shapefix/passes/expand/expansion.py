"""The builder that an operator's expansion works with, and the decorator that registers an expansion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.info import Shape
from ...errors import BadInputError
from ...ir.builder import Builder, Size, UnknownTypeError, Value
from ...ir.model import describe, operand, producer
from ...ir.operators import MICROSOFT, declare

# Expansions are written for this opset, the first with 4-bit blocks.
OPSET = 21
_Function = TypeVar("_Function", bound=Callable[..., Any])


class RefusedError(Exception):
    """A valid form of the operator that is not supported. The message names the form."""


class UnknownInputError(RefusedError):
    """The expansion needs a rank, a size or a type that the analysis does not have."""

    def __init__(self, what: str) -> None:
        super().__init__(f"on an input whose {what} is known only at run time")


def expands(*ops: str, domain: str = MICROSOFT) -> Callable[[_Function], _Function]:
    """Register a function as the expansion of these operators.

    It takes an Expansion, then the node's inputs in order, then its attributes by keyword, and returns a Value for
    each output. A node with an input, an attribute or an output that the function lacks is refused by name.
    """

    def decorate(function: _Function) -> _Function:
        declare(ops, domain=domain, expansion=function)
        return function

    return decorate


def refuse_any(**forms: Any) -> None:
    """Refuse the node if it has one of these inputs, or sets one of these attributes."""
    for name, value in forms.items():
        if value:
            raise RefusedError(f"with {name}")


def standard_attributes(op: str, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return attributes that are passed on to a standard operator. Refuse any that it lacks."""
    _refuse_unknown(attrs, onnx.defs.get_schema(op, OPSET).attributes)
    return attrs


def keywords_for(function: Callable[..., Any], attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return attributes that are passed on to a function. Refuse any that it has no keyword for."""
    parameters = inspect.signature(function).parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        _refuse_unknown(attrs, {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY})
    return attrs


def _refuse_unknown(attrs: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in attrs:
        if name not in known:
            raise RefusedError(f"with the attribute {name}")


class Expansion(Builder):
    """Builds the nodes that replace one node, and knows the shapes and types of that node's inputs.

    The expansions of one graph have one `parent`, so all layers share one mask and one table of angles.
    """

    def __init__(self, analysis: Analysis, node: gs.Node, parent: Builder) -> None:
        super().__init__(analysis.model, node.name, parent)
        self.analysis, self.node = analysis, node
        self.notes: list[str] = []  # for the user

    def run(self, function: Callable[..., Any]) -> None:
        """Replace the node by what `function` builds. After a RefusedError the graph is as it was."""
        try:
            results = self._results_of(function)
        except RefusedError:
            self.discard()
            raise
        self.replace(self.node, results)

    def has_output(self, index: int) -> bool:
        return index < len(self.node.outputs) and bool(self.node.outputs[index].name)

    def require(self, condition: Any, problem: str) -> None:
        """Report a node that onnxruntime rejects too as bad input."""
        if not condition:
            raise BadInputError(f"{describe(self.node)} is not valid: {problem}. Export the model again.")

    # What is known of the node's own inputs.

    def dtype_of(self, tensor: gs.Tensor) -> np.dtype | None:
        known = super().dtype_of(tensor)
        return self.analysis.info(tensor).dtype if known is None else known

    def shape(self, x: Value) -> Shape:
        if (shape := self.analysis.info(x.tensor).shape) is None:
            raise UnknownInputError("rank")
        return shape

    def rank(self, x: Value) -> int:
        return len(self.shape(x))

    def static_dim(self, x: Value, axis: int = -1) -> int:
        """Return a dim that belongs to the architecture, such as the size of a head."""
        self.require(-self.rank(x) <= axis < self.rank(x), f"{x.name!r} has too few axes")
        if not isinstance(size := self.shape(x)[axis], int):
            raise UnknownInputError("width")
        return size

    def length(self, x: Value, axis: int) -> Value:
        """Read a dim at run time, even a static one, which `--dynamic` may yet free.

        It is read from the first tensor that has it, so that the layers share all that follows from it.
        """
        dim = self.shape(x)[axis]
        return self.size(x, axis) if isinstance(dim, int) else self.once(("length", dim), lambda: self.size(x, axis))

    def dim(self, x: Value, axis: int) -> Size:
        """Return a dim as a number if it is static, and read it at run time otherwise."""
        return dim if isinstance(dim := self.shape(x)[axis], int) else self.length(x, axis)

    def declare_sizes(self, x: Value, sizes: Mapping[int, int]) -> None:
        """If `x` is an input of the model, make these axes static: a file may give a symbol where one size works."""
        self.require(self.rank(x) > max(sizes), f"{x.name!r} has too few axes")
        tensor = x.tensor
        while node := producer(tensor, "Cast", "Identity"):  # a float16 model may keep a float32 interface
            tensor = node.inputs[0]
        if tensor.shape and any(tensor is given for given in self.model.graph.inputs):
            tensor.shape = [d if isinstance(d, int) else sizes.get(axis, d) for axis, d in enumerate(tensor.shape)]

    # Small pieces of graph.

    def float32(self, x: Value) -> Value:
        """Cast to float32, in which onnxruntime's kernels compute the narrower floats too."""
        if x.dtype == np.float64:
            raise RefusedError("in float64")
        return self.cast(x, np.float32)

    def sum(self, x: Value, *terms: Value | None) -> Value:
        """Add the terms that are given."""
        for term in terms:
            x = x if term is None else x + term
        return x

    def rows(self, table: Value, indices: Value) -> Value:
        """Gather rows of a table, in float32."""
        return self.cast(self.call("Gather", table, indices), np.float32)

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        ends = np.cumsum(sizes).tolist()
        return [self.slice(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def _results_of(self, function: Callable[..., Any]) -> list[Value | None]:
        try:
            found = function(self, *self._operands(function), **self._attributes(function))
        except UnknownTypeError:
            raise UnknownInputError("type") from None
        results = found if isinstance(found, list) else [found]
        for index in filter(self.has_output, range(len(self.node.outputs))):
            if index >= len(results) or results[index] is None:
                raise RefusedError(f"with output {index}")
        return results

    def _operands(self, function: Callable[..., Any]) -> list[Value | None]:
        formal = [p for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        del formal[0]
        for index in range(len(formal), len(self.node.inputs)):
            if operand(self.node, index) is not None:
                raise RefusedError(f"with input {index}")
        given = [operand(self.node, index) for index in range(len(formal))]
        for parameter, tensor in zip(formal, given, strict=True):
            self.require(tensor is not None or "None" in parameter.annotation, f"it lacks the input {parameter.name}")
        return [None if tensor is None else self.value(tensor) for tensor in given]

    def _attributes(self, function: Callable[..., Any]) -> Mapping[str, Any]:
        for name, parameter in inspect.signature(function).parameters.items():
            is_required = parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            self.require(not is_required or name in self.node.attrs, f"it lacks the attribute {name}")
        return keywords_for(function, self.node.attrs)
