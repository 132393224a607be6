"""Insert nodes that depend on the freed dims, and keep the list of what was changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.dims import input_dims
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.facts import Facts
from ...ir.builder import Builder
from ...ir.model import Model, onnx_type
from ...ir.rewrite import rewrite_nodes
from ...results import FrozenNode
from ..arithmetic import DimArithmetic, settle_names


class Editor:
    def __init__(self, model: Model) -> None:
        self.model, self.repaired = model, list[FrozenNode]()
        self.only_shape_operands = True
        self.arithmetic = DimArithmetic(model, input_dims(model.graph), Facts([]))
        self._rewriters: dict[str, NodeRewriter] = {}

    def before(self, node: gs.Node) -> NodeRewriter:
        if node.name not in self._rewriters:
            self._rewriters[node.name] = NodeRewriter(self, node)
        return self._rewriters[node.name]

    def finish(self) -> None:
        rewrite_nodes(self.model, lambda builder, node: builder.keep(*self.before(node).nodes))
        self.arithmetic.insert()
        settle_names(self.model)


class NodeRewriter(Builder):
    """Builds nodes just before one node."""

    def __init__(self, editor: Editor, node: gs.Node) -> None:
        super().__init__(editor.model, f"{node.name}/freed")
        self.editor, self.node = editor, node

    def record(self, frozen: str, became: str, is_shape_operand: bool = False) -> None:
        """Add a change to the report. `is_shape_operand` marks the sizes of a Reshape, a Split or a Slice."""
        self.editor.only_shape_operands &= is_shape_operand
        self.editor.repaired.append(FrozenNode(self.node.name, self.node.op, frozen, [became]))

    def dim(self, dim: Dim, dtype: Any = np.int64) -> gs.Tensor:
        return self.editor.arithmetic.tensor([dim], [], dtype)

    def dims(self, dims: Sequence[Dim]) -> gs.Tensor:
        return self.editor.arithmetic.vector(dims)

    def convert(self, tensor: gs.Tensor, source: Any, target: Any) -> gs.Tensor:
        return tensor if np.dtype(source) == target else self.op("Cast", tensor, to=onnx_type(target))

    def indices(self, length: Dim, axis: int = 0, rank: int = 1, dtype: Any = np.int64) -> gs.Tensor:
        """0, 1, 2, ... along one axis, and 1 long in the others."""
        steps = self.op("Range", 0, self.dim(length), 1)
        spread = self.op("Unsqueeze", steps, [other for other in range(rank) if other != axis]) if rank > 1 else steps
        return self.convert(spread, np.int64, dtype)

    def capped(self, tensor: gs.Tensor, dims: Sequence[Dim], axis: int, start: Dim, end: Dim) -> gs.Tensor:
        """A slice that raises unless its shape is `dims`. Past the end a Slice is merely short: a Reshape checks it."""
        sliced = self.op("Slice", tensor, self.dims([start]), self.dims([end]), [axis])
        return self.op("Reshape", sliced, self.dims(dims), allowzero=1)
