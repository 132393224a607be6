"""Fit a formula to a constant's values along one axis, to within rounding, and build it again as nodes.

[0.81, 0.9, 1]             becomes   Exp(a + b * position)
a Hann window              becomes   a + b * Cos(w * position)
a sinusoidal table         becomes   a * Sin(w * position) + b * Cos(w * position), with a w for each column
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs
from numpy.polynomial import polynomial

from ..graph_edits import NodeRewriter
from .forms import rounding_of, rows_of

# A fit needs this many more positions than it has parameters, or anything would fit.
_SPARE_POSITIONS = 2
_MOST_WAVE_COLUMNS = 64


@dataclass(frozen=True)
class Link:
    """A function that is applied to a polynomial, as an operator and in numpy, and its inverse."""

    name: str
    op: str
    apply: Callable[[np.ndarray], np.ndarray]
    undo: Callable[[np.ndarray], np.ndarray]


_POLYNOMIAL = Link("a polynomial", "Identity", np.positive, np.positive)
EXPONENTIAL = Link("an exponential", "Exp", np.exp, np.log)
_LINKS = (
    _POLYNOMIAL,
    EXPONENTIAL,
    Link("a reciprocal", "Reciprocal", np.reciprocal, np.reciprocal),
    Link("a square root", "Sqrt", np.sqrt, np.square),
    Link("a logarithm", "Log", np.log, np.exp),
)


@dataclass(frozen=True)
class Wave:
    frequency: np.ndarray
    sine: np.ndarray
    cosine: np.ndarray


@dataclass(frozen=True)
class Curve:
    """sign * link(polynomial) + waves. Each array has a number for each column."""

    coefficients: Sequence[np.ndarray] = ()  # the lowest power first
    link: Link = _POLYNOMIAL
    sign: float = 1.0
    waves: Sequence[Wave] = field(default=())

    @property
    def name(self) -> str:
        return "a sinusoid" if self.waves else self.link.name

    def at(self, positions: np.ndarray) -> np.ndarray:
        column = positions[:, None]
        result = self.sign * self.link.apply(
            sum((c * column**n for n, c in enumerate(self.coefficients)), 0.0 * column)
        )
        for wave in self.waves:
            result = (
                result + wave.sine * np.sin(wave.frequency * column) + wave.cosine * np.cos(wave.frequency * column)
            )
        return result

    def build(self, rewriter: NodeRewriter, positions: gs.Tensor, shape: Sequence[int], dtype: np.dtype) -> gs.Tensor:
        """The curve as nodes. `shape` is that of one row, with a 1 for the axis of the positions."""

        def spread(parameter: np.ndarray) -> np.ndarray:
            return np.broadcast_to(parameter, int(np.prod(shape))).reshape(shape).astype(dtype)

        terms = []
        if self.coefficients:
            value = rewriter.tensor(spread(self.coefficients[-1]))
            for coefficient in self.coefficients[-2::-1]:
                value = rewriter.op("Add", rewriter.op("Mul", value, positions), spread(coefficient))
            value = rewriter.op(self.link.op, value)
            terms.append(value if self.sign > 0 else rewriter.op("Neg", value))
        for wave in self.waves:
            angles = rewriter.op("Mul", positions, spread(wave.frequency))
            parts = (("Sin", wave.sine), ("Cos", wave.cosine))
            terms += [
                rewriter.op("Mul", rewriter.op(op, angles), spread(weight)) for op, weight in parts if weight.any()
            ]
        total, *rest = terms
        for term in rest:
            total = rewriter.op("Add", total, term)
        return total


def _fits(curve: Curve, rows: np.ndarray, positions: np.ndarray, rounding: float) -> bool:
    # An angle is rounded before its sine is taken.
    angles = sum((np.abs(wave.frequency) * positions[:, None] for wave in curve.waves), 0.0)
    slack = rounding * np.abs(rows).max(axis=0) * (1 + angles / 4)
    return bool((np.abs(curve.at(positions) - rows) <= slack).all())


def fit_curve(values: np.ndarray, axis: int, first: int = 0) -> Curve | None:
    """The first curve that fits, if any. `first` is the position of the first row."""
    if values.dtype.kind != "f" or not np.isfinite(values).all():
        return None
    rows = rows_of(values, axis).astype(np.float64)
    positions, rounding = np.arange(len(rows), dtype=np.float64) + first, rounding_of(values.dtype)
    with np.errstate(all="ignore"):
        candidates = (curve for fit in (_linked_polynomials, _windows) for curve in fit(rows, positions))
        return next((curve for curve in candidates if _fits(curve, rows, positions, rounding)), None)


def _linked_polynomials(rows: np.ndarray, positions: np.ndarray) -> Iterator[Curve]:
    for degree in (1, 2):
        for link in _LINKS if len(rows) > degree + _SPARE_POSITIONS else ():
            sign = -1.0 if link is not _POLYNOMIAL and (rows <= 0).all() else 1.0
            straightened = link.undo(sign * rows)
            # A long decay ends in zeros, which have no logarithm.
            usable = np.isfinite(straightened).all(axis=1) & (
                (np.abs(rows) > 1e-30).all(axis=1) | (link is not EXPONENTIAL)
            )
            if usable.sum() > degree + _SPARE_POSITIONS:
                coefficients = polynomial.polyfit(positions[usable], straightened[usable], degree)
                if link.op == "Sqrt":  # rounding must not take the root of 0 below it
                    coefficients[0] = np.maximum(coefficients[0], 0)
                yield Curve(list(coefficients), link, sign)


def _windows(rows: np.ndarray, positions: np.ndarray) -> Iterator[Curve]:
    """One wave of any frequency, as in Hann's and Hamming's windows, or two that fit the length, as in Blackman's."""
    if rows.shape[1] > _MOST_WAVE_COLUMNS or len(rows) < 4 + _SPARE_POSITIONS:
        return
    rises = np.diff(rows, axis=0)  # of a wave, rise[n - 1] + rise[n + 1] = 2 * cos(w) * rise[n]
    cosines = ((rises[:-2] + rises[2:]) * rises[1:-1]).sum(axis=0) / (2 * np.square(rises[1:-1]).sum(axis=0) + 1e-300)
    yield _with_frequencies(rows, positions, [np.arccos(np.clip(cosines, -1, 1))])
    for period in (len(rows), len(rows) - 1):
        for harmonics in ((0.5,), (1,), (1, 2)) if len(rows) >= 5 + _SPARE_POSITIONS else ():
            yield _with_frequencies(
                rows, positions, [np.full(rows.shape[1], 2 * np.pi * n / period) for n in harmonics]
            )


def _with_frequencies(rows: np.ndarray, positions: np.ndarray, frequencies: list[np.ndarray]) -> Curve:
    columns = []
    for index, column in enumerate(rows.T):
        basis = [function(frequency[index] * positions) for frequency in frequencies for function in (np.sin, np.cos)]
        columns.append(np.linalg.lstsq(np.stack([np.ones(len(rows)), *basis], axis=1), column, rcond=1e-4)[0])
    offset, *weights = np.array(columns).T
    return Curve([offset], waves=[Wave(*wave) for wave in zip(frequencies, weights[::2], weights[1::2], strict=True)])


def fit_sinusoids(values: np.ndarray, axis: int, others: Sequence[np.ndarray]) -> Curve | None:
    """A table of sines and cosines. A slow cosine is 1 throughout, so its frequency is read from its sine.

    That is in the next column, in the table's other half, or in one of `others`, as with rotary positions.
    """
    if values.dtype.kind != "f" or values.dtype.itemsize < 4 or values.shape[axis] < 2 + _SPARE_POSITIONS:
        return None
    rows = rows_of(values, axis).astype(np.float64)
    positions, rounding = np.arange(len(rows), dtype=np.float64), rounding_of(values.dtype)
    partners = [rows_of(other, axis) for other in others]
    if rows.shape[1] % 2 == 0:
        partners += [np.roll(rows, rows.shape[1] // 2, axis=1), rows[:, np.arange(rows.shape[1]) ^ 1]]
    for partner in partners:
        with np.errstate(all="ignore"):
            radii = np.hypot(rows, partner)
        if not np.isfinite(radii).all() or not np.allclose(radii, radii[0], rtol=rounding, atol=0):
            continue
        phase, frequency = polynomial.polyfit(positions, np.unwrap(np.arctan2(rows, partner), axis=0), 1)
        wave = Wave(np.abs(frequency), radii[0] * np.cos(phase) * np.sign(frequency), radii[0] * np.sin(phase))
        if np.allclose(rows[0] * partner[0], 0, rtol=0, atol=0):  # it starts at an angle of 0, exactly
            wave = replace(wave, sine=partner[0] * np.sign(frequency), cosine=rows[0])
        if _fits(curve := Curve(waves=[wave]), rows, positions, rounding):
            return curve
    return None
