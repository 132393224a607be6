"""The simple functions of a length that an exporter folds into one number, and how to tell that it did."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.expr import Dim
from .graph_edits import NodeRewriter

FLOAT32_ROUNDING = 5e-7


def is_round(number: float, digits: int = 3, rounding: float = FLOAT32_ROUNDING) -> bool:
    """Whether a person might have typed it."""
    return math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=rounding)


def is_plain(number: float, rounding: float = FLOAT32_ROUNDING) -> bool:
    """Round, or a root of a power of two, as ALiBi's slopes are."""
    if is_round(number, rounding=rounding):
        return True
    sixteenths = 16 * math.log2(abs(number))
    return abs(sixteenths - round(sixteenths)) < 64 * rounding


@dataclass(frozen=True)
class Formula:
    """(length / over) ** power, or its logarithm to that power."""

    length: Dim
    size: int  # what `length` was when traced
    power: float = 1.0
    is_logarithm: bool = False
    over: Dim = 1
    over_size: int = 1

    @property
    def traced(self) -> float:
        base = self.size / self.over_size
        return float((math.log(base) if self.is_logarithm else base) ** self.power)

    def __str__(self) -> str:
        base = str(self.length) if self.over == 1 else f"{_bracketed(self.length)} / {_bracketed(self.over)}"
        if self.is_logarithm:
            base = f"log({base})"
        if abs(self.power) == 0.5:
            base = f"sqrt({base})"
        elif abs(self.power) != 1:
            base = f"{_bracketed(base)} ** {abs(self.power):g}"
        return base if self.power > 0 else f"1 / {_bracketed(base)}"

    def times(self, factor: float) -> str:
        if math.isclose(factor, 1, rel_tol=1e-5):
            return str(self)
        if self.power < 0:
            return f"{factor:.6g}{str(self).removeprefix('1')}"
        return f"{factor:.6g} * {_bracketed(self)}"

    def rescale(self, rewriter: NodeRewriter, tensor: gs.Tensor, dtype: np.dtype) -> gs.Tensor:
        """Take the traced value out of a tensor and put the actual one in. 12 / 12 * seq is exact."""
        exact = np.promote_types(dtype, np.float32)
        value = rewriter.dim(self.length, exact)
        if self.over != 1:
            value = rewriter.op("Div", value, rewriter.dim(self.over, exact))
        if self.is_logarithm:
            value = rewriter.op("Log", value)
        if abs(self.power) != 1:
            value = rewriter.op("Pow", value, np.asarray(abs(self.power), exact))
        undo, redo = ("Div", "Mul") if self.power > 0 else ("Mul", "Div")
        traced = np.asarray(self.traced if self.power > 0 else 1 / self.traced, exact)
        return rewriter.convert(
            rewriter.op(redo, rewriter.op(undo, rewriter.convert(tensor, dtype, exact), traced), value), exact, dtype
        )


def _bracketed(term: object) -> str:
    text = str(term)
    is_call = text.endswith(")") and text.partition("(")[0].isalpha()
    return text if " " not in text and "*" not in text or is_call else f"({text})"


def common_formulas(length: Dim, size: int) -> list[Formula]:
    """The usual formulas, which are also matched with an unexplained factor."""
    bases = [(length, size), (length - 1, size - 1)]
    formulas = [Formula(base, n, power) for base, n in bases for power in (1.0, -1.0) if n > 1]
    if size > 1:
        formulas += [Formula(length, size, power) for power in (0.5, -0.5)]
        formulas += [Formula(length, size, power, is_logarithm=True) for power in (1.0, -1.0)]
    return formulas


def rare_formulas(length: Dim, size: int) -> list[Formula]:
    if size <= 2:
        return []
    bases = [(length + 1, size + 1), (length // 2, size // 2), (ex.ceil_div(length, 2), (size + 1) // 2)]
    bases += [(length * (length + step), size * (size + step)) for step in (0, 1, -1)]
    formulas = [Formula(base, n, power) for base, n in bases for power in (1.0, -1.0) if n > 1]
    formulas += [Formula(length + step, size + step, power) for step in (-1, 1) for power in (0.5, -0.5)]
    formulas += [Formula(length, size, power) for power in (0.25, -0.25)]
    logarithms = [(0, 0.5), (0, -0.5), (1, 1.0), (1, -1.0)]
    formulas += [Formula(length + step, size + step, power, is_logarithm=True) for step, power in logarithms]
    for top, bottom in ((0, -1), (-1, 0), (0, 1), (1, 0), (-1, 1)):  # Bessel's correction, a moving average's decay
        formulas += [
            Formula(length + top, size + top, power, False, length + bottom, size + bottom) for power in (1.0, 0.5)
        ]
    return formulas


def matching_formulas(
    number: float, formulas: Iterable[Formula], factors: Iterable[float], rounding: float
) -> list[Formula]:
    """The formulas that give this number when multiplied by one of the factors. Earlier factors come first."""
    ratios = [(formula, abs(number) / formula.traced) for formula in formulas]
    found = (
        formula for factor in factors for formula, ratio in ratios if math.isclose(ratio, factor, rel_tol=rounding)
    )
    return list(dict.fromkeys(found))
