"""The pieces that all attention operators share. Everything here is float32, and [batch, heads, length, depth]."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .expansion import Expansion, Size, Tensor

LOWEST = float(np.finfo(np.float32).min)
_HEADS_FIRST = [0, 2, 1, 3]


def split_heads(e: Expansion, x: Tensor, heads: int, depth: Size) -> Tensor:
    return e.op("Transpose", e.op("Reshape", x, e.vector(0, 0, heads, depth)), perm=_HEADS_FIRST)


def join_heads(e: Expansion, x: Tensor, width: Size) -> Tensor:
    return e.op("Reshape", e.op("Transpose", x, perm=_HEADS_FIRST), e.vector(0, 0, width))


def hiding(e: Expansion, visible: Tensor, value: float = LOWEST) -> Tensor:
    """What to add to the scores so that only these keys are seen."""
    return e.op("Where", visible, 0.0, float(value))


def sees_any(e: Expansion, visible: Tensor) -> Tensor:
    """1 for each query that sees a key, else 0."""
    return e.op("ReduceMax", e.cast(visible, np.float32), [-1])


def capped(e: Expansion, scores: Tensor, cap: float) -> Tensor:
    return e.op("Mul", e.op("Tanh", e.op("Div", scores, float(cap))), float(cap)) if cap > 0 else scores


@dataclass(frozen=True)
class Heads:
    """Query heads, of which each group shares one key and value. A group's queries are stacked as extra rows."""

    e: Expansion
    count: Size
    groups: Size
    length: Tensor  # of the queries

    def scores(self, query: Tensor, key: Tensor, scale: float) -> Tensor:
        return self._product(self.e.op("Mul", query, float(scale)), self.e.op("Transpose", key, perm=[0, 1, 3, 2]))

    def mix(self, weights: Tensor, value: Tensor) -> Tensor:
        return self._product(weights, value)

    def _product(self, rows: Tensor, matrix: Tensor) -> Tensor:
        e = self.e
        members = 1 if self.count is self.groups else e.over(self.count, self.groups)
        if isinstance(members, int) and members == 1:
            return e.op("MatMul", rows, matrix)
        stacked = e.times(self.length, members)
        product = e.op("MatMul", e.op("Reshape", rows, e.vector(0, self.groups, stacked, 0)), matrix)
        return e.op("Reshape", product, e.vector(0, self.count, self.length, 0))


def within_table(e: Expansion, positions: Tensor, length: Tensor, table: Tensor) -> Tensor:
    """The same [batch, length] positions. As in onnxruntime, there may be no more of them than the table has rows."""
    return e.op("Add", positions, e.op("Gather", e.op("Expand", 0, e.vector(e.dim(table, 0))), e.count(length)))


def rotated(e: Expansion, x: Tensor, cos: Tensor, sin: Tensor, half: int, depth: int, interleaved: int) -> Tensor:
    """Turn `half` pairs of each head's numbers. The angles broadcast against [batch, heads, length, half].

    Each number becomes itself * cos + its partner * sin, with the sign in the table, which all layers share.
    """
    turning = x if 2 * half == depth else e.cut(x, 3, 0, 2 * half)
    cos, sin = e.op("Concat", cos, cos, axis=3), e.op("Concat", e.op("Neg", sin), sin, axis=3)
    if interleaved:
        columns = np.arange(2 * half)
        cos, sin = (e.op("Gather", table, columns // 2 + columns % 2 * half, axis=3) for table in (cos, sin))
        partners = e.op("Gather", turning, columns ^ 1, axis=3)
    else:
        partners = e.op("Concat", *e.pieces(turning, 3, [half, half])[::-1], axis=3)
    turned = e.op("Add", e.op("Mul", turning, cos), e.op("Mul", partners, sin))
    return turned if 2 * half == depth else e.op("Concat", turned, e.cut(x, 3, 2 * half, depth), axis=3)
