"""GroupQueryAttention's cache. New rows go after each sequence's last real token, so padding is written over.

past      a b c . .          (. is right padding)
new       x
present   a b c x 0 0        Gather(Reshape(Concat(past, new, a row of zeros)), the row for each place)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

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


def updated(e: Expansion, past: Tensor, new: Tensor, layout: Layout, places: Tensor, dtype: np.dtype) -> Tensor:
    """These places of the cache, once the new rows are in it."""
    zeros = e.op("Expand", np.zeros([], dtype), e.vector(layout.batch, layout.groups, 1, layout.depth))
    joined = e.op("Concat", past, new, zeros, axis=2)
    return e.op("Gather", e.op("Reshape", joined, [-1, layout.depth]), _source_rows(e, layout, places))


def _source_rows(e: Expansion, layout: Layout, places: Tensor) -> Tensor:
    """For each [batch, group, place], its row in the flattened concatenation."""
    beyond = e.op("Sub", places, layout.start)
    in_new = e.op("Add", e.op("Min", beyond, layout.fresh), layout.held)
    rows = e.op("Where", e.op("Less", beyond, 0), places, in_new)
    heads = e.reshape(e.count(e.op("Mul", layout.batch, layout.groups)), layout.batch, layout.groups, 1)
    return e.op("Add", e.op("Mul", heads, e.add(layout.held, layout.fresh, e.tensor(1))), rows)


def evicted(op: Callable[..., Tensor], tokens: Tensor, capacity: Tensor, window: int) -> Tensor:
    """How many of so many tokens have left a windowed cache. When it is full, all but a window's worth go at once."""
    spare = op("Sub", capacity, window)
    batches = op("Div", op("Max", op("Sub", tokens, window), 0), op("Add", spare, 1))
    return op("Mul", batches, op("Add", spare, 1))


def sliding(e: Expansion, layout: Layout, lengths: Tensor, window: int) -> tuple[Layout, Tensor, Tensor]:
    """For a windowed cache: its layout before any row is evicted, the position of its first row, and the rows to keep.

    It has room for a window at least, so that a text can start from an empty one.
    """
    capacity = e.op("Max", layout.held, window)
    first = evicted(e.op, layout.start, capacity, window)
    # The Gather changes no number, and fails if the past lacks rows that it should have.
    resident = e.op("Gather", e.count(e.op("Add", layout.held, 1)), e.op("Sub", layout.start, first))
    kept = e.op("Add", e.count(capacity), e.op("Sub", evicted(e.op, lengths, capacity, window), first))
    return replace(layout, start=resident), first, kept


def append_plainly(model: Model) -> None:
    """Turn each such update of a growing cache into Concat(past, new), for a caller who never pads the past."""
    for node in all_nodes(model.graph):
        flat = producer(node.inputs[0], "Reshape") if node.op == "Gather" else None
        joined = producer(flat.inputs[0], "Concat") if flat and len(flat.outputs) == 1 else None  # a window has two
        if joined and len(joined.inputs) == 3 and joined.attrs["axis"] == 2 and _is_zeros(joined.inputs[2]):
            node.op, node.attrs, node.inputs = "Concat", {"axis": 2}, joined.inputs[:2]
    model.graph.cleanup()


def _is_zeros(tensor: Tensor) -> bool:
    source = spread.inputs[0] if (spread := producer(tensor, "Expand")) else tensor
    return isinstance(source, gs.Constant) and not source.values.any()
