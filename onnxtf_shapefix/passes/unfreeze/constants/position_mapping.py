"""Map the positions at another length onto the traced ones, at which a formula is known.

                       12 positions    6 positions
from a fixed start     0 1 ... 11      0 1 2 3 4 5
from the end           0 1 ... 11      6 7 8 9 10 11
stretched              0 1 ... 11      0 2 4 6 8 10
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ....analysis.shapes import expr as ex
from ....analysis.shapes.expr import Dim
from ..graph_edits import NodeRewriter


@dataclass(frozen=True)
class PositionMapping:
    """(position + lead) * (size - spare) / (length - spare) - lead if it is stretched, else position + shift / 2."""

    shift: Dim = 0  # doubled, as a centre may lie between two positions
    is_stretched: bool = False
    lead: float = 0.0
    spare: int = 0

    def place(self, rewriter: NodeRewriter, positions: gs.Tensor, length: Dim, size: int, dtype: np.dtype) -> gs.Tensor:
        if self.is_stretched:
            steps = rewriter.op("Max", rewriter.dim(length - self.spare, dtype), np.asarray(1, dtype))
            scale, lead = rewriter.op("Div", np.asarray(size - self.spare, dtype), steps), np.asarray(self.lead, dtype)
            if not self.lead:
                return rewriter.op("Mul", positions, scale)
            return rewriter.op("Sub", rewriter.op("Mul", rewriter.op("Add", positions, lead), scale), lead)
        if self.shift == 0:
            return positions
        if (whole := ex.exact_quotient(self.shift, 2)) is not None:
            return rewriter.op("Add", positions, rewriter.dim(whole, dtype))
        return rewriter.op(
            "Add", positions, rewriter.op("Mul", rewriter.dim(self.shift, dtype), np.asarray(0.5, dtype))
        )


Candidates = dict[str, PositionMapping]
FROM_START: Candidates = {"it counts from a fixed start": PositionMapping()}


def from_end(length: Dim, size: int) -> Candidates:
    return {f"its start moves with {length}": PositionMapping((size - length) * 2)}


def ahead(length: Dim, size: int) -> Candidates:
    """arange(seq, 2 * seq)"""
    return {f"its start grows with {length}": PositionMapping((length - size) * 2)}


def stretched(length: Dim, spares: Iterable[int] = (0, 1)) -> Candidates:
    return {
        f"its step is divided by {length - spare}": PositionMapping(is_stretched=True, spare=spare) for spare in spares
    }


def stretched_inwards(length: Dim) -> Candidates:
    return {
        f"it is a function of (position + {lead:g}) / {length}": PositionMapping(is_stretched=True, lead=lead)
        for lead in (1.0, 0.5)
    }


def centred(length: Dim, size: int, is_whole: bool) -> Candidates:
    candidates = {f"it is centred on position {length // 2}": PositionMapping((size // 2 - length // 2) * 2)}
    return candidates if is_whole else candidates | {"it is centred on the middle": PositionMapping(size - length)}


def every_mapping(length: Dim, size: int, is_whole: bool = False) -> Candidates:
    """All the mappings. `is_whole` leaves out those that would put a position between two integers."""
    between = {} if is_whole else stretched(length) | stretched_inwards(length)
    return FROM_START | from_end(length, size) | between | centred(length, size, is_whole)


def spans_a_unit(steps: np.ndarray, count: int, rounding: float = 1e-5) -> bool:
    """Whether `count` of these steps make 1, 2, pi or 2 pi in every column: they were divided by the length."""
    spans = np.abs(steps) * count
    return any(np.allclose(spans, unit, rtol=rounding, atol=0) for unit in (1, 2, math.pi, 2 * math.pi))
