"""Passes that are a table of rules: for each operator, a function from a node to the values that replace it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..analysis.shapes.context import UnknownError
from ..ir.builder import INT64, Builder, Size, UnknownTypeError, Value
from ..ir.model import operand
from ..ir.rewrite import rewrite_nodes
from ..results import Change
from .manager import Pass


class RewriteContext(Builder):
    """A builder for the replacement of one node, with what the analysis knows of that node.

    A question that the analysis cannot answer raises UnknownError or UnknownTypeError.
    """

    def __init__(self, analysis: Analysis, node: gs.Node, parent: Builder) -> None:
        super().__init__(analysis.model, node.name, parent)
        self.analysis, self.node = analysis, node
        self.known = analysis.context(node)
        self.attr, self.has = self.known.attr, self.known.has

    @property
    def in_subgraph(self) -> bool:
        return self.graph is not self.model.graph

    def dtype_of(self, tensor: gs.Tensor) -> np.dtype | None:
        return super().dtype_of(tensor) or self.analysis.info(tensor).dtype

    def input(self, index: int = 0) -> Value:
        return self.value(self.node.inputs[index])

    def inputs(self) -> list[Any]:
        """Return every operand, with None for one that is left out."""
        return [self.input(index) if self.has(index) else None for index in range(len(self.node.inputs))]

    def constant(self, index: int) -> np.ndarray | None:
        tensor = operand(self.node, index)
        return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None

    def rank(self, index: int = 0) -> int:
        return len(self.known.shape(index))

    def result_shape(self, index: int = 0) -> list[int | None]:
        if (shape := self.analysis.info(self.node.outputs[index]).static_shape) is None:
            raise UnknownError
        return shape

    def dim(self, axis: int, index: int = 0) -> Size:
        """Return a dim of an operand: a number if it is static, and otherwise read at run time."""
        dim = self.known.shape(index)[axis]
        return dim if isinstance(dim, int) else self.size(self.input(index), axis % self.rank(index))

    def dims(self, index: int = 0) -> list[Size]:
        return [self.dim(axis, index) for axis in range(self.rank(index))]

    def element(self, index: int, position: int) -> Size:
        """Return one element of an operand that is a vector of integers."""
        known = self.known.ints(index)[position]
        return known if isinstance(known, int) else self.cast(self.call("Gather", self.input(index), position), INT64)

    def again(self, *operands: Any, **attrs: Any) -> list[Value]:
        """Apply the node's operator to other operands. `attrs` are added to its own."""
        return self.results(self.node.op, len(self.node.outputs), *operands, **self.node.attrs | attrs)


# It returns a value for each of the node's outputs, or None to leave the node alone.
Rule = Callable[[RewriteContext], Any]


class Rules:
    """At most one rule for each standard operator, applied once to every node of every graph."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._table: dict[str, Rule] = {}

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._table |= dict.fromkeys(ops, rule)
            return rule

        return register

    def as_pass(self) -> Pass:
        return Pass(self.name, self._run)

    def _run(self, analysis: Analysis) -> list[Change]:
        def rewrite(builder: Builder, node: gs.Node) -> Change | None:
            if node.domain or node.op not in self._table:
                return None
            context = RewriteContext(analysis, node, builder)
            try:
                results = self._table[node.op](context)
            except (UnknownError, UnknownTypeError):  # a later stage takes the node as it is, or refuses it
                results = None
            if results is None:
                context.discard()
                return None
            context.replace(node, results)
            return Change(self.name, node.name, f"{node.op} is rewritten")

        return rewrite_nodes(analysis.model, rewrite)
