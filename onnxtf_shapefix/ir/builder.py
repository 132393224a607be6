"""Build ONNX nodes: one at a time, or by arithmetic on values.

    builder = Builder(model, node.name)
    x = builder.value(node.inputs[0], np.float32)
    builder.replace(node, x * builder.call("Sigmoid", 1.702 * x))

`op` returns a bare tensor, to store in the graph. Every other method returns a `Value`. An operand may be a tensor,
a Value, an array, None for one that is left out, or Python numbers: integers become int64, and floats float32.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from .model import Model, detach, numpy_type, onnx_type, replace_uses
from .schemas import dtype_source

INT64 = np.dtype(np.int64)
BOOL = np.dtype(bool)
TO_THE_END = np.iinfo(np.int64).max  # as the end of a Slice
_AXES_AS_OPERAND = 18  # the opset from which every reduction takes its axes as an operand
_NEWEST_OPSET = onnx.defs.onnx_opset_version()  # a pass may build a node before it raises the opset
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_Made = TypeVar("_Made")


class UnknownTypeError(Exception):
    """The element type of a value is needed, and the builder was not told it."""


def _arithmetic(op: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        is_neutral = isinstance(other, int | float) and other == _NEUTRAL.get(op)
        if is_neutral and (not swapped or op in ("Add", "Mul")):
            return self
        return self.builder.combine(op, other, self) if swapped else self.builder.combine(op, self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor on which Python's operators build nodes. A number beside it takes its type."""

    builder: Builder
    tensor: gs.Tensor

    __array_ufunc__ = None  # so that `array + value` comes here
    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", swapped=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", swapped=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # for sizes: Div rounds a negative quotient up
    __mod__, __rmod__ = _arithmetic("Mod"), _arithmetic("Mod", swapped=True)
    __lt__, __le__ = _arithmetic("Less"), _arithmetic("LessOrEqual")
    __gt__, __ge__ = _arithmetic("Greater"), _arithmetic("GreaterOrEqual")
    __and__, __or__ = _arithmetic("And"), _arithmetic("Or")

    def __neg__(self) -> Value:
        return self.builder.call("Neg", self)

    def __invert__(self) -> Value:
        return self.builder.call("Not", self)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def dtype(self) -> np.dtype:
        if (dtype := self.builder.dtype_of(self.tensor)) is None:
            raise UnknownTypeError(self.name)
        return dtype


Size = int | Value  # a Value here is an int64 scalar


class Builder:
    """Collects new nodes in `nodes`, in execution order, and names them `prefix/Op`.

    With a `parent`, it adds to the parent's nodes and shares its memo. With `reuse`, which children inherit, a constant
    or a node that was built already is not built again.
    """

    def __init__(self, model: Model, prefix: str, parent: Builder | None = None, reuse: bool = False) -> None:
        self.model, self.prefix = model, prefix
        self.graph: gs.Graph = parent.graph if parent else model.graph  # where the nodes are to go
        self.nodes: list[gs.Node] = parent.nodes if parent else []
        self._reuse: bool = parent._reuse if parent else reuse
        self._memo: dict[Hashable, Any] = parent._memo if parent else {}
        self._dtypes: dict[str, np.dtype | None] = parent._dtypes if parent else {}
        self._start = self._mark()

    # Nodes and constants.

    def op(
        self, op: str, *operands: Any, out: gs.Variable | None = None, name: str | None = None, **attrs: Any
    ) -> gs.Variable:
        """Add a node with one result. `out` is an existing tensor that the node is to produce from now on."""
        return self._node(op, 1, operands, attrs, out, name).outputs[0]

    def call(self, op: str, *operands: Any, **attrs: Any) -> Value:
        """As `op`, but the result is a Value."""
        return self.value(self.op(op, *operands, **attrs))

    def results(self, op: str, count: int, *operands: Any, domain: str | None = None, **attrs: Any) -> list[Value]:
        """Add a node with `count` results. `domain` is for an operator that is not standard."""
        node = self._node(op, count, operands, attrs)
        node.domain = domain
        return [self.value(tensor) for tensor in node.outputs]

    def tensor(self, operand: Any) -> gs.Tensor:
        """Turn an operand into a tensor."""
        if isinstance(operand, Value):
            return operand.tensor
        if isinstance(operand, gs.Tensor):
            return operand
        if operand is None:
            return gs.Variable.empty()
        values = np.asarray(operand)
        if not isinstance(operand, np.ndarray | np.generic):
            values = np.asarray(operand, np.float32 if values.dtype.kind == "f" and values.size else np.int64)

        def make() -> gs.Tensor:
            return self.model.constant(values, name=f"{self.prefix}/const")

        return self.once((values.dtype.name, values.shape, values.tobytes()), make) if self._reuse else make()

    def value(self, operand: Any, dtype: Any = None) -> Value:
        """Turn an operand into a Value. `dtype` states the type of a tensor that was not built here."""
        tensor = self.tensor(operand)
        if dtype is not None:
            self._dtypes[tensor.name] = np.dtype(dtype)
        return Value(self, tensor)

    def dtype_of(self, tensor: gs.Tensor) -> np.dtype | None:
        """Return a tensor's element type, if it is a constant, was built here or was stated."""
        return tensor.values.dtype if isinstance(tensor, gs.Constant) else self._dtypes.get(tensor.name)

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """Call `make` the first time that this graph asks for `key`, and return that result ever after."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    # Placing them.

    @property
    def built(self) -> list[gs.Node]:
        """The nodes added since this builder was made."""
        return self.nodes[self._start[0] :]

    def keep(self, *nodes: gs.Node) -> None:
        """Place existing nodes here, so that what is built next comes after them."""
        self.nodes.extend(nodes)

    def replace(self, node: gs.Node, results: Any) -> None:
        """Remove a node, and compute its outputs from `results`: one operand, or a list. They keep their names."""
        outputs = list(node.outputs)
        detach(node)
        fresh = {tensor.name for made in self.built for tensor in made.outputs}
        renamed: dict[str, gs.Tensor] = {}
        for output, result in zip(outputs, results if isinstance(results, list) else [results], strict=False):
            if not output.name:
                continue
            tensor = self.tensor(result)
            if tensor.name in fresh and tensor.name not in renamed:
                replace_uses(tensor, output)
                producer = tensor.inputs[0]
                producer.outputs = [output if made is tensor else made for made in producer.outputs]
                renamed[tensor.name] = output
            else:
                self.op("Identity", renamed.get(tensor.name, tensor), out=output)

    def discard(self) -> None:
        """Undo all that was built since this builder was made."""
        for node in self._take_since(self._start):
            detach(node)

    def subgraph(self, inputs: Sequence[Any], build: Callable[..., Sequence[Any]]) -> gs.Graph:
        """Build a branch or a body. `build` takes a Value for each dtype in `inputs`, and returns the results."""
        mark = self._mark()
        formal = [self.value(self.model.variable(f"{self.prefix}/state"), dtype) for dtype in inputs]
        outputs = [self.op("Identity", result, out=self.model.variable(self.prefix)) for result in build(*formal)]
        for tensor in (*(value.tensor for value in formal), *outputs):
            tensor.dtype = self.dtype_of(tensor)
        nodes = self._take_since(mark)
        return gs.Graph(nodes, [value.tensor for value in formal], outputs, "body", opset=self.model.opset)

    def loop(self, trips: Size, initial: Sequence[Any], step: Callable[..., Sequence[Any]]) -> list[Value]:
        """Add a Loop. `step` takes the counter and the state, and returns the next state, then any rows to stack."""
        state = [self.value(item) for item in initial]
        dtypes = [INT64, BOOL, *(value.dtype for value in state)]
        body = self.subgraph(dtypes, lambda counter, going, *carried: [going, *step(counter, *carried)])
        for tensor in (*body.inputs[:2], body.outputs[0]):
            tensor.shape = []
        results = self.results("Loop", len(body.outputs) - 1, trips, np.array(True), *state, body=body)
        return [self.value(result, inner.dtype) for result, inner in zip(results, body.outputs[1:], strict=True)]

    def branch(
        self, condition: Any, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
    ) -> list[Value]:
        """Add an If. Each function builds a branch and returns its results."""
        first, second = self.subgraph([], then), self.subgraph([], otherwise)
        results = self.results("If", len(first.outputs), condition, then_branch=first, else_branch=second)
        return [self.value(result, inner.dtype) for result, inner in zip(results, first.outputs, strict=True)]

    # Common pieces of graph.

    def combine(self, op: str, *operands: Any) -> Value:
        """As `call`, but plain numbers and arrays take the type of the other operands."""
        return self.call(op, *self._alike(operands))

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Value:
        return self.call("Where", condition, *self._alike([chosen, otherwise]))

    def minimum(self, a: Any, b: Any) -> Any:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.combine("Min", a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.combine("Max", a, b)

    def cast(self, x: Any, dtype: Any) -> Value:
        """Add a Cast, unless `x` is known to have that type or is a plain number or array."""
        if not isinstance(x, Value | gs.Tensor):
            return self.value(np.asarray(x).astype(dtype))
        known = self.dtype_of(self.tensor(x))
        return self.value(x) if known is not None and known == dtype else self.call("Cast", x, to=onnx_type(dtype))

    def size(self, x: Any, axis: int) -> Value:
        """Read a dim at run time, as a scalar."""
        return self.call("Gather", self.op("Shape", x), axis)

    def vector(self, sizes: Sequence[Any]) -> Value:
        """Join integers and int64 scalars into a vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.value(list(sizes))
        parts = [[size] if isinstance(size, int) else self.unsqueeze(size, 0) for size in sizes]
        return self.value(parts[0]) if len(parts) == 1 else self.call("Concat", *parts, axis=0)

    def reshape(self, x: Any, sizes: Sequence[Any]) -> Value:
        return self.call("Reshape", x, self.vector(sizes), allowzero=1)

    def unsqueeze(self, x: Any, *axes: int) -> Value:
        """Insert axes of size 1, one node for each, as onnx2tf needs."""
        for axis in sorted(axes):
            x = self.op("Unsqueeze", x, [axis])
        return self.value(x)

    def transpose(self, x: Any, order: Sequence[int]) -> Value:
        return self.value(x) if list(order) == sorted(order) else self.call("Transpose", x, perm=list(order))

    def slice(self, x: Any, axis: int, start: Any, end: Any, step: int | None = None) -> Value:
        steps = [] if step is None else [[step]]
        return self.call("Slice", x, self.vector([start]), self.vector([end]), [axis], *steps)

    def full(self, shape: Any, fill: Any, dtype: Any) -> Value:
        """Make a tensor that holds one number. `shape` is a vector."""
        return self.value(self.op("ConstantOfShape", shape, value=gs.Constant("value", np.full(1, fill, dtype))), dtype)

    def positions(self, count: Any, trailing: int = 0) -> Value:
        """Count 0, 1, ... count - 1, with `trailing` axes of size 1 after that axis."""
        return self.unsqueeze(self.op("Range", 0, count, 1), *range(1, trailing + 1))

    def reduce(self, op: str, x: Any, axes: Sequence[int], keep: bool = True) -> Value:
        """Add a reduction, in the form of the model's opset."""
        if op == "ReduceSum" or self.model.opset >= _AXES_AS_OPERAND:
            return self.call(op, x, list(axes), keepdims=int(keep))
        return self.call(op, x, axes=list(axes), keepdims=int(keep))

    def _alike(self, operands: Sequence[Any]) -> list[Any]:
        tensors = [item for item in operands if isinstance(item, Value | gs.Tensor)]
        if len(tensors) == len(operands):
            return tensors
        arrays = (item.dtype for item in operands if isinstance(item, np.ndarray | np.generic))
        dtype = self.value(tensors[0]).dtype if tensors else next(arrays, None)
        if dtype is None:
            dtype = np.dtype(np.float32) if any(isinstance(item, float) for item in operands) else INT64
        return [item if isinstance(item, Value | gs.Tensor) else np.asarray(item, dtype) for item in operands]

    def _node(
        self,
        op: str,
        count: int,
        operands: Sequence[Any],
        attrs: dict[str, Any],
        out: gs.Variable | None = None,
        name: str | None = None,
    ) -> gs.Node:
        inputs = [self.tensor(operand) for operand in operands]

        def make() -> gs.Node:
            claimed = self.model.node_names.claim(name or f"{self.prefix}/{op}")
            first = self.model.variable(claimed) if out is None else out
            first.inputs.clear()
            node = gs.Node(
                op, claimed, attrs, inputs, [first, *(self.model.variable(claimed) for _ in range(1, count))]
            )
            self.nodes.append(node)
            for index, tensor in enumerate(node.outputs):
                self._dtypes[tensor.name] = self._result_dtype(node, index)
            return node

        if not self._reuse or out is not None or any(isinstance(a, gs.Graph | gs.Tensor) for a in attrs.values()):
            return make()
        return self.once((op, count, tuple(tensor.name for tensor in inputs), repr(attrs)), make)

    def _result_dtype(self, node: gs.Node, index: int) -> np.dtype | None:
        if node.op == "Cast":
            return numpy_type(node.attrs["to"])
        source = dtype_source(node.op, None, _NEWEST_OPSET, index)
        if isinstance(source, int):
            return self.dtype_of(node.inputs[source]) if source < len(node.inputs) else None
        return source

    def _mark(self) -> tuple[int, int]:
        return len(self.nodes), len(self._memo)

    def _take_since(self, mark: tuple[int, int]) -> list[gs.Node]:
        node_count, memo_count = mark
        taken = self.nodes[node_count:]
        del self.nodes[node_count:]
        while len(self._memo) > memo_count:
            self._memo.popitem()
        return taken


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)
