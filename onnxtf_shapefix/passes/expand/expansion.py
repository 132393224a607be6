"""One node as its expansion sees it, and the decorator that gives an operator its expansion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.info import Shape
from ...errors import BadInputError
from ...ir.model import Builder, describe, detach, is_float, onnx_type, operand, producer
from ...ir.operators import MICROSOFT, declare

# Expansions are written for this opset, the first with 4-bit blocks.
OPSET = 21
Tensor: TypeAlias = gs.Tensor
Size: TypeAlias = gs.Tensor | int  # a tensor is an int64 scalar
# What the expansions of one graph have made so far, so that all layers share one mask and one table of angles.
Shared = dict[Hashable, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class RefusedError(Exception):
    """A valid form of the operator that is not taken. The message names the form."""


def expands(*ops: str, domain: str = MICROSOFT) -> Callable[[_Function], _Function]:
    """The function takes an Expansion, then the node's inputs in order, then its attributes by keyword.

    It gives a tensor for each output. An input, an attribute or an output that it lacks is refused by name.
    """

    def decorate(function: _Function) -> _Function:
        declare(ops, domain=domain, expansion=function)
        return function

    return decorate


def refuse_any(**forms: Any) -> None:
    """Refuse the node if it has one of these inputs, or sets one of these attributes."""
    for name, value in forms.items():
        if isinstance(value, gs.Tensor) or value:
            raise RefusedError(f"with {name}")


def _refuse_others(attrs: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in attrs:
        if name not in known:
            raise RefusedError(f"with the attribute {name}")


class Expansion:
    def __init__(self, analysis: Analysis, node: gs.Node, shared: Shared) -> None:
        self.analysis, self.node, self.shared = analysis, node, shared
        self.builder = Builder(analysis.model, node.name)
        self.notes: list[str] = []  # for the user
        self._output_names = {tensor.name for tensor in node.outputs}

    def run(self, function: Callable[..., Any]) -> list[gs.Node]:
        """The nodes that take this one's place. After a RefusedError the graph is as it was."""
        known = len(self.shared)
        try:
            found = function(self, *self._operands(function), **self._attributes(function))
            results = dict(enumerate(found if isinstance(found, list) else [found]))
            wanted = {index: tensor for index, tensor in enumerate(self.node.outputs) if tensor.name}
            if missing := [index for index in wanted if results.get(index) is None]:
                raise RefusedError(f"with output {missing[0]}")
        except RefusedError:
            for made in self.builder.nodes:
                detach(made)
            while len(self.shared) > known:
                self.shared.popitem()
            raise
        detach(self.node)
        delivered: dict[str, Tensor] = {}
        for index, tensor in wanted.items():
            self._deliver(delivered.get(results[index].name, results[index]), tensor)
            delivered[results[index].name] = tensor
        return self.builder.nodes

    def op(self, op: str, *operands: Any, **attrs: Any) -> gs.Variable:
        """A standard node. A Python float becomes a float32 constant, and integers become an int64 one."""
        return self.results(op, 1, *operands, **attrs)[0]

    def results(self, op: str, count: int, *operands: Any, **attrs: Any) -> list[gs.Variable]:
        tensors = [self.tensor(item) for item in operands]
        key = op, tuple(tensor.name for tensor in tensors), repr(attrs)
        if key not in self.shared:
            first = self.builder.op(op, *tensors, **attrs)
            self.shared[key] = self.builder.nodes[-1]
            self.shared[key].outputs.extend([self.analysis.model.variable(first.name) for _ in range(count - 1)])
        return list(self.shared[key].outputs)

    def attributes_of(self, op: str, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Attributes that are passed on to a standard operator, which must have them all."""
        _refuse_others(attrs, onnx.defs.get_schema(op, OPSET).attributes)
        return attrs

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def wants(self, index: int) -> bool:
        return index < len(self.node.outputs) and bool(self.node.outputs[index].name)

    def require(self, condition: Any, problem: str) -> None:
        """For what onnxruntime rejects too."""
        if not condition:
            raise BadInputError(f"{describe(self.node)} is not valid: {problem}. Export the model again.")

    # What is known of the node's own inputs.

    def shape(self, x: Tensor) -> Shape:
        if (shape := self.analysis.info(x).shape) is None:
            raise RefusedError("on an input whose rank is known only at run time")
        return shape

    def rank(self, x: Tensor) -> int:
        return len(self.shape(x))

    def width(self, x: Tensor, axis: int = -1) -> int:
        """A dim that belongs to the architecture, such as the size of a head."""
        self.require(-self.rank(x) <= axis < self.rank(x), f"{x.name!r} has too few axes")
        if not isinstance(size := self.shape(x)[axis], int):
            raise RefusedError("on an input whose width is known only at run time")
        return size

    def dtype(self, x: Tensor) -> np.dtype:
        if (dtype := self.analysis.info(x).dtype) is None:
            raise RefusedError("on an input whose type is unknown")
        return dtype

    def pin(self, x: Tensor, sizes: Mapping[int, int]) -> None:
        """A model's input may declare a symbol on an axis where only one size works. It then gets that size."""
        self.require(self.rank(x) > max(sizes), f"{x.name!r} has too few axes")
        while node := producer(x, "Cast", "Identity"):  # a float16 model may keep a float32 interface
            x = node.inputs[0]
        if not x.inputs and any(x is tensor for tensor in self.analysis.model.graph.inputs):
            x.shape = [dim if isinstance(dim, int) else sizes.get(axis, dim) for axis, dim in enumerate(x.shape)]

    # Small pieces of graph.

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        known = self.analysis.info(x).dtype
        return x if known is not None and known == dtype else self.op("Cast", x, to=onnx_type(dtype))

    def wide(self, x: Tensor) -> Tensor:
        """An input in float32, in which onnxruntime's kernels compute the narrower floats too."""
        if is_float(self.dtype(x)) and self.dtype(x).itemsize > 4:
            raise RefusedError("in float64")
        return self.cast(x, np.float32)

    def like(self, result: Tensor, x: Tensor) -> Tensor:
        """A float32 result in the type of an input."""
        return result if self.dtype(x) == np.float32 else self.cast(result, self.dtype(x))

    def add(self, x: Tensor, *terms: Tensor | None) -> Tensor:
        for term in terms:
            x = x if term is None else self.op("Add", x, term)
        return x

    def size(self, x: Tensor, axis: int) -> Tensor:
        """A dim as a scalar. Lengths are always read at run time: `--dynamic` may yet free a static one."""
        return self.op("Gather", self.op("Shape", x), axis)

    def length(self, x: Tensor, axis: int) -> Tensor:
        """An input's dim, read from the first tensor that has it, so that the layers share all that follows from it."""
        dim = self.shape(x)[axis]
        return self.size(x, axis) if isinstance(dim, int) else self.once(("length", dim), lambda: self.size(x, axis))

    def dim(self, x: Tensor, axis: int) -> Size:
        """An input's width, as a number where it is one."""
        return dim if isinstance(dim := self.shape(x)[axis], int) else self.length(x, axis)

    def times(self, a: Size, b: Size) -> Size:
        return a * b if isinstance(a, int) and isinstance(b, int) else self.op("Mul", a, b)

    def over(self, a: Size, b: Size) -> Size:
        return a // b if isinstance(a, int) and isinstance(b, int) else self.op("Div", a, b)

    def rows(self, table: Tensor, indices: Tensor) -> Tensor:
        """Rows of an input, in float32."""
        found = self.op("Gather", table, indices)
        return found if self.dtype(table) == np.float32 else self.cast(found, np.float32)

    def vector(self, *sizes: Size) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return self.tensor(sizes)
        parts = [[size] if isinstance(size, int) else self.op("Unsqueeze", size, [0]) for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x: Tensor, *sizes: Size) -> Tensor:
        return self.op("Reshape", x, self.vector(*sizes), allowzero=1)

    def cut(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return self.op("Slice", x, [start], [stop], [axis])

    def pieces(self, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        ends = np.cumsum(sizes).tolist()
        return [self.cut(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def count(self, size: Size) -> Tensor:
        """0, 1, ... size - 1."""
        return self.op("Range", 0, size, 1)

    def tensor(self, item: Any) -> Tensor:
        if item is None or isinstance(item, gs.Tensor):
            return self.builder.tensor(item)
        is_typed = isinstance(item, np.ndarray | np.generic)
        values = np.asarray(item, None if is_typed else np.float32 if isinstance(item, float) else np.int64)
        return self.once((values.dtype.name, values.shape, values.tobytes()), lambda: self.builder.tensor(values))

    def _operands(self, function: Callable[..., Any]) -> list[Tensor | None]:
        formal = [p for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        del formal[0]
        for index in range(len(formal), len(self.node.inputs)):
            if operand(self.node, index) is not None:
                raise RefusedError(f"with input {index}")
        given = [operand(self.node, index) for index in range(len(formal))]
        for parameter, tensor in zip(formal, given, strict=True):
            self.require(tensor is not None or "None" in parameter.annotation, f"it lacks the input {parameter.name}")
        return given

    def _attributes(self, function: Callable[..., Any]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters.values()
        formal = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            _refuse_others(self.node.attrs, formal)
        for name, parameter in formal.items():
            is_optional = parameter.default is not parameter.empty
            self.require(is_optional or name in self.node.attrs, f"it lacks the attribute {name}")
        return dict(self.node.attrs)

    def _deliver(self, result: Tensor, output: gs.Variable) -> None:
        """The node's own output tensor takes the place of a new one, so that its name lives on."""
        is_new = result.inputs and any(result.inputs[0] is made for made in self.builder.nodes)
        if not is_new or result.name in self._output_names:
            self.builder.op("Identity", result, out=output)
            return
        for user in list(result.outputs):
            user.inputs = [output if tensor is result else tensor for tensor in user.inputs]
        maker = result.inputs[0]
        maker.outputs = [output if tensor is result else tensor for tensor in maker.outputs]
