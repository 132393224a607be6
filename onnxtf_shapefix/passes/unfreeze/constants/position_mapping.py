"""A formula is known at the traced length. At another, which traced position does each position stand for?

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
from ..graph_edits import Site


@dataclass(frozen=True)
class Anchoring:
    """(position + lead) * (size - spare) / (length - spare) - lead if it is stretched, else position + shift / 2."""

    shift: Dim = 0  # doubled, as a centre may lie between two positions
    is_stretched: bool = False
    lead: float = 0.0
    spare: int = 0

    def place(self, site: Site, positions: gs.Tensor, length: Dim, size: int, dtype: np.dtype) -> gs.Tensor:
        if self.is_stretched:
            steps = site.op("Max", site.size(length - self.spare, dtype), np.asarray(1, dtype))
            scale, lead = site.op("Div", np.asarray(size - self.spare, dtype), steps), np.asarray(self.lead, dtype)
            if not self.lead:
                return site.op("Mul", positions, scale)
            return site.op("Sub", site.op("Mul", site.op("Add", positions, lead), scale), lead)
        if self.shift == 0:
            return positions
        if (whole := ex.exact_quotient(self.shift, 2)) is not None:
            return site.op("Add", positions, site.size(whole, dtype))
        return site.op("Add", positions, site.op("Mul", site.size(self.shift, dtype), np.asarray(0.5, dtype)))


Readings = dict[str, Anchoring]
FROM_START: Readings = {"it counts from a fixed start": Anchoring()}


def from_end(length: Dim, size: int) -> Readings:
    return {f"its start moves with {length}": Anchoring((size - length) * 2)}


def ahead(length: Dim, size: int) -> Readings:
    """arange(seq, 2 * seq)"""
    return {f"its start grows with {length}": Anchoring((length - size) * 2)}


def stretched(length: Dim, spares: Iterable[int] = (0, 1)) -> Readings:
    return {f"its step is divided by {length - spare}": Anchoring(is_stretched=True, spare=spare) for spare in spares}


def stretched_inwards(length: Dim) -> Readings:
    return {
        f"it is a function of (position + {lead:g}) / {length}": Anchoring(is_stretched=True, lead=lead)
        for lead in (1.0, 0.5)
    }


def centred(length: Dim, size: int, is_whole: bool) -> Readings:
    readings = {f"it is centred on position {length // 2}": Anchoring((size // 2 - length // 2) * 2)}
    return readings if is_whole else readings | {"it is centred on the middle": Anchoring(size - length)}


def every_anchoring(length: Dim, size: int, is_whole: bool = False) -> Readings:
    """`is_whole` leaves out those that would put a position between two integers."""
    between = {} if is_whole else stretched(length) | stretched_inwards(length)
    return FROM_START | from_end(length, size) | between | centred(length, size, is_whole)


def spans_a_unit(steps: np.ndarray, count: int, rounding: float = 1e-5) -> bool:
    """Whether `count` of these steps make 1, 2, pi or 2 pi in every column: they were divided by the length."""
    spans = np.abs(steps) * count
    return any(np.allclose(spans, unit, rtol=rounding, atol=0) for unit in (1, 2, math.pi, 2 * math.pi))
