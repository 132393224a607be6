"""How a rule is written: a function from one node, as a `Site`, to the tensors that replace its results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.context import UnknownError
from ...errors import ConversionError
from ...ir.model import Builder, all_graphs, describe, detach, numpy_type, onnx_type, operand
from ...ir.operators import Trait, names_with
from ...results import Change

INT64 = np.dtype(np.int64)
TO_THE_END = np.iinfo(np.int64).max
_AXES_AS_OPERAND = 18  # the opset from which every reduction takes its axes as an operand


def _arithmetic(op: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    def apply(self: Term, other: Any) -> Term:
        neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op)
        if isinstance(other, int | float) and other == neutral and (not swapped or op in ("Add", "Mul")):
            return self
        return self.site.combine(op, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor on which Python's operators build nodes. A number beside it takes its type."""

    site: Site
    tensor: gs.Tensor
    dtype: np.dtype

    __array_ufunc__ = None  # so that `array + term` comes here
    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", swapped=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", swapped=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # of sizes, which are not negative
    __mod__, __rmod__ = _arithmetic("Mod"), _arithmetic("Mod", swapped=True)
    __lt__, __le__ = _arithmetic("Less"), _arithmetic("LessOrEqual")
    __gt__, __ge__ = _arithmetic("Greater"), _arithmetic("GreaterOrEqual")
    __and__, __or__ = _arithmetic("And"), _arithmetic("Or")


Size = int | Term  # a Term here is an int64 scalar


class Site:
    """One node, what the analysis knows of it, and the nodes that are to replace it."""

    def __init__(self, analysis: Analysis, node: gs.Node, in_subgraph: bool) -> None:
        self.analysis, self.node, self.in_subgraph = analysis, node, in_subgraph
        self.context, self.builder = analysis.context(node), Builder(analysis.model, node.name)
        self.attr, self.has = self.context.attr, self.context.has

    def term(self, tensor: gs.Tensor) -> Term:
        if (dtype := self.analysis.info(tensor).dtype) is None:
            raise UnknownError
        return Term(self, tensor, dtype)

    def input(self, index: int = 0) -> Term:
        return self.term(self.node.inputs[index])

    def inputs(self) -> list[Any]:
        return [self.input(index) if operand(self.node, index) else None for index in range(len(self.node.inputs))]

    def constant(self, index: int) -> np.ndarray | None:
        tensor = operand(self.node, index)
        return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None

    def rank(self, index: int = 0) -> int:
        return len(self.context.shape(index))

    def result_shape(self, index: int = 0) -> list[int | None]:
        if (shape := self.analysis.info(self.node.outputs[index]).static_shape) is None:
            raise UnknownError
        return shape

    def dim(self, axis: int, index: int = 0) -> Size:
        known = self.context.shape(index)[axis]
        return known if isinstance(known, int) else self.measure(self.input(index), axis % self.rank(index))

    def dims(self, index: int = 0) -> list[Size]:
        return [self.dim(axis, index) for axis in range(self.rank(index))]

    def measure(self, x: Term, axis: int) -> Term:
        return self.op("Gather", self.op("Shape", x), axis)

    def element(self, index: int, position: int) -> Size:
        """Of an operand that is a vector of integers."""
        known = self.context.ints(index)[position]
        return known if isinstance(known, int) else self.cast(self.op("Gather", self.input(index), position), INT64)

    def op(self, op: str, *operands: Any, **attrs: Any) -> Term:
        """Plain numbers and lists become int64 constants."""
        tensors = [self.builder.tensor(item.tensor if isinstance(item, Term) else item) for item in operands]
        dtype: np.dtype
        if op in ("Shape", "Size"):
            dtype = INT64
        elif op in _PREDICATES:
            dtype = np.dtype(bool)
        elif op == "Cast":
            dtype = numpy_type(attrs["to"])
        else:
            dtype = getattr(operands[1 if op == "Where" else 0], "dtype", INT64)
        return Term(self, self.builder.op(op, *tensors, **attrs), dtype)

    def again(self, *operands: Any, **attrs: Any) -> list[Term]:
        """The same operator on other operands. `attrs` are added to its own."""
        first = self.op(self.node.op, *operands, **self.node.attrs | attrs)
        copy = self.builder.nodes[-1]
        copy.outputs.extend([self.builder.model.variable(copy.name) for _ in self.node.outputs[1:]])
        dtypes = [self.analysis.info(tensor).dtype or first.dtype for tensor in self.node.outputs]
        return [Term(self, tensor, dtype) for tensor, dtype in zip(copy.outputs, dtypes, strict=True)]

    def combine(self, op: str, *operands: Any) -> Term:
        """Plain numbers take the type of the other operands."""
        dtype = next(item.dtype for item in operands if hasattr(item, "dtype"))
        return self.op(op, *(item if isinstance(item, Term) else np.asarray(item, dtype) for item in operands))

    def where(self, condition: Term, chosen: Any, otherwise: Any) -> Term:
        dtype = next((item.dtype for item in (chosen, otherwise) if hasattr(item, "dtype")), INT64)
        choices = (item if isinstance(item, Term) else np.asarray(item, dtype) for item in (chosen, otherwise))
        return self.op("Where", condition, *choices)

    def minimum(self, a: Any, b: Any) -> Any:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.combine("Min", a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.combine("Max", a, b)

    def cast(self, x: Any, dtype: Any) -> Any:
        if not isinstance(x, Term):
            return np.asarray(x).astype(dtype)
        return x if x.dtype == dtype else self.op("Cast", x, to=onnx_type(dtype))

    def vector(self, sizes: Sequence[Size]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64)
        parts = [[size] if isinstance(size, int) else self.unsqueeze(size, 0) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def reshape(self, x: Any, sizes: Sequence[Size]) -> Term:
        return self.op("Reshape", x, self.vector(sizes), allowzero=1)

    def unsqueeze(self, x: Any, *axes: int) -> Any:
        return reduce(lambda y, axis: self.op("Unsqueeze", y, [axis]), sorted(axes), x)

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def cut(self, x: Any, axis: int, start: Size, end: Size, step: int = 1) -> Term:
        return self.op("Slice", x, self.vector([start]), self.vector([end]), [axis], [step])

    def filled(self, sizes: Any, value: int, dtype: Any) -> Term:
        made = self.op("ConstantOfShape", sizes, value=gs.Constant("value", np.full(1, value, dtype)))
        return Term(self, made.tensor, np.dtype(dtype))

    def positions(self, count: Size, trailing: int = 0) -> Term:
        """0, 1, 2, ... with that many axes of 1 after it."""
        return self.unsqueeze(self.op("Range", 0, count, 1), *range(1, trailing + 1))

    def reduce(self, op: str, x: Any, axes: Sequence[int], keep: bool = True) -> Term:
        if op == "ReduceSum" or self.context.opset >= _AXES_AS_OPERAND:
            return self.op(op, x, list(axes), keepdims=int(keep))
        return self.op(op, x, axes=list(axes), keepdims=int(keep))

    def refusal(self, reason: str) -> ConversionError:
        return ConversionError(f"onnx2tf cannot convert {describe(self.node)}: {reason}.")


_PREDICATES = frozenset(names_with(Trait.COMPARES))
# None leaves the node alone.
Rule = Callable[[Site], Any]


def product(sizes: Sequence[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


@dataclass(eq=False)
class Rules:
    """A pass: at most one rule for each operator, applied once to every node of every graph."""

    step: str
    table: dict[str, Rule] = field(default_factory=dict)

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.table |= dict.fromkeys(ops, rule)
            return rule

        return register

    def __call__(self, analysis: Analysis) -> list[Change]:
        changes, main = [], analysis.model.graph
        for graph in list(all_graphs(main)):
            nodes = []
            for node in graph.nodes:
                rule = None if node.domain else self.table.get(node.op)
                replacement = _apply(rule, Site(analysis, node, graph is not main)) if rule else None
                nodes += replacement or [node]
                if replacement:
                    changes.append(Change(self.step, node.name, f"{node.op} is rewritten"))
            graph.nodes = nodes
        return changes


def _apply(rule: Rule, site: Site) -> list[gs.Node] | None:
    try:
        results = rule(site)
    except UnknownError:  # onnx2tf may still get it right, and validation will tell
        results = None
    if results is None:
        for unused in site.builder.nodes:
            detach(unused)
        return None
    outputs, made = list(site.node.outputs), {id(node) for node in site.builder.nodes}
    detach(site.node)
    for old, new in zip(outputs, results if isinstance(results, list) else [results], strict=False):
        if not old.name:
            continue
        tensor = site.builder.tensor(new.tensor if isinstance(new, Term) else new)
        if tensor.inputs and id(maker := tensor.inputs[0]) in made and not tensor.outputs:
            maker.outputs[[output.name for output in maker.outputs].index(tensor.name)] = old
        else:
            site.builder.op("Identity", tensor, out=old)
    return site.builder.nodes
