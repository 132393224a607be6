"""GroupQueryAttention's cache. New rows go after each sequence's last real token, so padding is written over.

past      a b c . .          (. is right padding)
new       x
present   a b c x 0 0        Gather(Reshape(Concat(past, new, a row of zeros)), the row for each place)
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Value
from ...ir.model import Model, all_nodes, producer
from .expansion import Expansion


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of a cache and of its update. All but `start` are scalars."""

    batch: Value
    groups: int
    depth: int
    past_length: Value
    new_length: Value
    present_length: Value
    start: Value  # [batch, 1, 1]: where each sequence's new tokens go


def updated_rows(e: Expansion, past: Value, new: Value, layout: CacheLayout, places: Value) -> Value:
    """Return these places of the cache, once the new rows are in it."""
    zeros = e.call("Expand", np.zeros([], new.dtype), e.vector([layout.batch, layout.groups, 1, layout.depth]))
    joined = e.call("Concat", past, new, zeros, axis=2)
    return e.call("Gather", e.call("Reshape", joined, [-1, layout.depth]), _source_rows(e, layout, places))


def _source_rows(e: Expansion, layout: CacheLayout, places: Value) -> Value:
    """Find, for each [batch, group, place], its row in the flattened concatenation."""
    beyond = places - layout.start
    in_new = e.minimum(beyond, layout.new_length) + layout.past_length
    rows = e.where(beyond < 0, places, in_new)
    heads = e.reshape(e.positions(layout.batch * layout.groups), [layout.batch, layout.groups, 1])
    return heads * (layout.past_length + layout.new_length + 1) + rows


def _evicted(e: Expansion, tokens: Value, capacity: Value, window: int) -> Value:
    """Count the tokens that have left a windowed cache. When it is full, all but a window's worth go at once."""
    at_once = capacity - window + 1
    return e.combine("Max", tokens - window, 0) // at_once * at_once


def sliding_window(e: Expansion, layout: CacheLayout, lengths: Value, window: int) -> tuple[CacheLayout, Value, Value]:
    """Return a windowed cache's layout before any row is evicted, the position of its first row, and the rows to keep.

    The present has room for a window at least, so that a sequence can start from an empty cache.
    """
    capacity = e.maximum(layout.past_length, window)
    first = _evicted(e, layout.start, capacity, window)
    # The Gather changes no number, and fails if the past lacks rows that it should have.
    resident = e.call("Gather", e.positions(layout.past_length + 1), layout.start - first)
    kept = e.positions(capacity) + (_evicted(e, lengths, capacity, window) - first)
    return replace(layout, start=resident), first, kept


def append_plainly(model: Model) -> None:
    """Turn each such update of a growing cache into Concat(past, new), for a caller who never pads the past."""
    for node in all_nodes(model.graph):
        flat = producer(node.inputs[0], "Reshape") if node.op == "Gather" else None
        joined = producer(flat.inputs[0], "Concat") if flat and len(flat.outputs) == 1 else None  # a window has two
        if joined and len(joined.inputs) == 3 and joined.attrs["axis"] == 2 and _is_zeros(joined.inputs[2]):
            node.op, node.attrs, node.inputs = "Concat", {"axis": 2}, joined.inputs[:2]
    model.graph.cleanup()


def _is_zeros(tensor: gs.Tensor) -> bool:
    source = spread.inputs[0] if (spread := producer(tensor, "Expand")) else tensor
    return isinstance(source, gs.Constant) and not source.values.any()
