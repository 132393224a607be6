"""GroupQueryAttention's cache. New rows go after each sequence's last real token, so padding is written over.

past      a b c . .          (. is right padding)
new       x
present   a b c x 0 0        Gather(Reshape(Concat(past, new, a row of zeros)), the row for each place)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.model import Model, all_nodes, producer
from .expansion import Expansion, Tensor


@dataclass(frozen=True)
class Layout:
    """Sizes are scalars, and `start` is [batch, 1, 1]."""

    batch: Tensor
    groups: int
    depth: int
    held: Tensor  # the length of the past
    fresh: Tensor  # how many tokens are new
    length: Tensor  # of the present
    start: Tensor  # where each sequence's new tokens go


def updated(e: Expansion, past: Tensor, new: Tensor, layout: Layout, dtype: np.dtype) -> Tensor:
    zeros = e.op("Expand", np.zeros([], dtype), e.vector(layout.batch, layout.groups, 1, layout.depth))
    joined = e.op("Concat", past, new, zeros, axis=2)
    return e.op("Gather", e.op("Reshape", joined, [-1, layout.depth]), _source_rows(e, layout))


def _source_rows(e: Expansion, layout: Layout) -> Tensor:
    """For each [batch, group, place] of the present, its row in the flattened concatenation."""
    places = e.count(layout.length)
    beyond = e.op("Sub", places, layout.start)
    in_new = e.op("Add", e.op("Min", beyond, layout.fresh), layout.held)
    rows = e.op("Where", e.op("Less", beyond, 0), places, in_new)
    heads = e.reshape(e.count(e.op("Mul", layout.batch, layout.groups)), layout.batch, layout.groups, 1)
    return e.op("Add", e.op("Mul", heads, e.add(layout.held, layout.fresh, e.tensor(1))), rows)


def append_plainly(model: Model) -> None:
    """Turn each such update of a growing cache into Concat(past, new), for a caller who never pads the past."""
    for node in all_nodes(model.graph):
        flat = producer(node.inputs[0], "Reshape") if node.op == "Gather" else None
        joined = producer(flat.inputs[0], "Concat") if flat else None
        if joined and len(joined.inputs) == 3 and joined.attrs["axis"] == 2 and _is_zeros(joined.inputs[2]):
            node.op, node.attrs, node.inputs = "Concat", {"axis": 2}, joined.inputs[:2]
    model.graph.cleanup()


def _is_zeros(tensor: Tensor) -> bool:
    source = spread.inputs[0] if (spread := producer(tensor, "Expand")) else tensor
    return isinstance(source, gs.Constant) and not source.values.any()
