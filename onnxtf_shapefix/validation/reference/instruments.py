"""Small edits to a copy of the model, by which the checks see into it or force its branches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model
from ...ir.rewrite import rewrite_nodes

PREFIX = "shapefix"


def add_input(model: Model, name: str, dtype: Any, shape: Sequence[int | None] | None) -> gs.Variable:
    tensor = gs.Variable(name, np.dtype(dtype), shape)
    model.tensor_names.taken.add(name)
    model.graph.inputs.append(tensor)
    return tensor


def rewrite_results(
    model: Model, names: Collection[str], change: Callable[[Builder, gs.Tensor, str], gs.Tensor]
) -> None:
    """Each of these tensors, which nodes make, becomes a function of what it was.

    before   y = Op(x)
    after    old = Op(x)    y = change(old)
    """

    def rewrite(builder: Builder, node: gs.Node) -> None:
        builder.keep(node)
        for index, tensor in enumerate(list(node.outputs)):
            if tensor.name in names:
                node.outputs[index] = old = model.variable(f"{PREFIX}/before")
                builder.op("Identity", change(builder, old, tensor.name), out=tensor)

    rewrite_nodes(model, rewrite, PREFIX)


def table_lookup(builder: Builder, table: np.ndarray, shape: gs.Tensor, start: gs.Tensor | None = None) -> gs.Tensor:
    """A tensor of this shape that holds the table over and over: the same on every runtime, and at any size."""
    count = builder.op("ReduceProd", shape, keepdims=0)
    places = builder.op("Range", 0, count, 1)
    places = places if start is None else builder.op("Add", places, start)
    values = builder.op("Gather", table, builder.op("Mod", places, len(table)))
    return builder.op("Reshape", values, shape, allowzero=1)
