"""The pieces that all attention operators share. Everything here is float32, and [batch, heads, length, depth]."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...ir.builder import Size, Value
from .expansion import Expansion

LOWEST = float(np.finfo(np.float32).min)
_HEADS_FIRST = [0, 2, 1, 3]


def split_heads(e: Expansion, x: Value, heads: int, depth: Size) -> Value:
    return e.transpose(e.call("Reshape", x, e.vector([0, 0, heads, depth])), _HEADS_FIRST)


def join_heads(e: Expansion, x: Value, width: Size) -> Value:
    return e.call("Reshape", e.transpose(x, _HEADS_FIRST), e.vector([0, 0, width]))


def additive_mask(e: Expansion, visible: Value, hidden: float = LOWEST) -> Value:
    """Return what to add to the scores so that only these keys are seen."""
    return e.where(visible, 0.0, float(hidden))


def sees_any(e: Expansion, visible: Value) -> Value:
    """Return 1 for each query that sees a key, else 0."""
    return e.call("ReduceMax", e.cast(visible, np.float32), [-1])


def soft_cap(e: Expansion, scores: Value, cap: float) -> Value:
    return e.call("Tanh", scores / cap) * cap if cap > 0 else scores


@dataclass(frozen=True)
class Heads:
    """Query heads, of which each group shares one key and value. A group's queries are stacked as extra rows."""

    e: Expansion
    count: Size
    groups: Size
    length: Value  # of the queries

    def scores(self, query: Value, key: Value, scale: float) -> Value:
        return self.matmul(query * scale, self.e.transpose(key, [0, 1, 3, 2]))

    def matmul(self, rows: Value, matrix: Value) -> Value:
        """Multiply each head's rows by its group's matrix."""
        e = self.e
        members = 1 if self.count is self.groups else self.count // self.groups
        if isinstance(members, int) and members == 1:
            return e.call("MatMul", rows, matrix)
        stacked = self.length * members
        product = e.call("MatMul", e.call("Reshape", rows, e.vector([0, self.groups, stacked, 0])), matrix)
        return e.call("Reshape", product, e.vector([0, self.count, self.length, 0]))
