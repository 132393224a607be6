"""Constants that are a formula of the position.

[0, 1, ..., 11]            becomes   Range(0, seq)
linspace(0, 1, 12)         becomes   ambiguous: does the step stay, or is it divided by seq - 1?
0.9 ** [11, ..., 1, 0]     becomes   ambiguous: does it count from the start, or from the end?
[0, ..., 0, 1]             becomes   ambiguous: is the 1 at 11, or at seq - 1?
a sinusoidal table         becomes   Sin and Cos of Range(0, seq) * frequencies, assumed
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ....analysis.shapes.expr import Dim
from ..ambiguities import Assumed, Resolver
from ..counts import resolve_position
from ..graph_edits import NodeRewriter
from ..scaling_formulas import is_plain, is_round
from . import position_mapping
from .curves import Curve
from .forms import Ramp, rounding_of

# Some models count their positions from 1 or 2, past the padding's index.
_USUAL_FIRST_POSITIONS = (0, 1, 2)


@dataclass(frozen=True)
class Constant:
    """A constant that is being rebuilt: what it was, and the dims that it is to have."""

    rewriter: NodeRewriter
    resolver: Resolver
    values: np.ndarray
    dims: Sequence[Dim]

    @property
    def exact(self) -> np.dtype:
        """The type to compute in: float16 cannot count past 2048."""
        dtype = self.values.dtype
        return np.promote_types(dtype, np.float32) if dtype.kind == "f" else dtype

    def positions(self, axis: int, dtype: np.dtype | type = np.int64) -> gs.Tensor:
        return self.rewriter.indices(self.dims[axis], axis, self.values.ndim, dtype)

    def placed(self, axis: int, chosen: position_mapping.PositionMapping) -> gs.Tensor:
        positions = self.positions(axis, self.exact)
        return chosen.place(self.rewriter, positions, self.dims[axis], self.values.shape[axis], self.exact)

    def is_normalised(self, axis: int) -> bool:
        sums = self.values.sum(axis, dtype=np.float64)
        are_weights = self.values.dtype.kind == "f" and (self.values >= 0).all() and (self.values % 1).any()
        return bool(are_weights) and np.allclose(sums, 1, rtol=4 * rounding_of(self.values.dtype), atol=0)

    def finished(self, tensor: gs.Tensor, axes: Sequence[int]) -> gs.Tensor:
        if len(axes) == 1 and self.is_normalised(axes[0]):
            candidates = {"they are divided by their sum": True, "they add up to 1 by chance": False}
            if self.resolver.choose(self.rewriter.node, "weights that add up to 1", candidates, Assumed.FORMULA):
                tensor = self.rewriter.op("Div", tensor, self.rewriter.op("ReduceSum", tensor, list(axes)))
        return self.rewriter.convert(tensor, self.exact, self.values.dtype)


def build_ramp(constant: Constant, ramp: Ramp) -> gs.Tensor:
    rewriter, terms = constant.rewriter, []
    for axis, step in ramp.steps.items():
        positions = constant.placed(axis, _resolve_ramp(constant, ramp, axis))
        terms.append(
            positions
            if step.size == 1 and step.item() == 1
            else rewriter.op("Mul", positions, step.astype(constant.exact))
        )
    result, *rest = terms
    for term in rest:
        result = rewriter.op("Add", result, term)
    if len(ramp.steps) == 2 and np.array_equal(
        *(sign * step for sign, step in zip((1, -1), ramp.steps.values(), strict=True))
    ):
        result = _clamp_distances(constant, result, ramp)
    if ramp.start.any():
        result = rewriter.op("Add", result, ramp.start.astype(constant.exact))
    return constant.finished(result, list(ramp.steps))


def _resolve_ramp(constant: Constant, ramp: Ramp, axis: int) -> position_mapping.PositionMapping:
    length, size, step, start = constant.dims[axis], constant.values.shape[axis], ramp.steps[axis], ramp.start
    last, is_integer = start + step * (size - 1), constant.values.dtype.kind == "i"
    rounding = max(4 * rounding_of(constant.values.dtype), 1e-9)
    nearly = np.abs(step) * (1 + size * rounding)
    signs: position_mapping.Candidates = {}
    if start.any() and np.allclose(start, step * size):
        signs |= position_mapping.ahead(length, size)
    elif start.any() and (np.abs(last) <= nearly).all():
        signs |= position_mapping.from_end(length, size)
    is_fractional = not is_integer and not np.allclose(step, np.round(step), rtol=rounding, atol=0)
    if is_fractional:
        spares = [spare for spare in (0, 1) if _spans_a_round_number(step, size - spare, rounding)]
        signs |= position_mapping.stretched(length, spares)
        if start.any() and 0 in spares:
            signs |= position_mapping.stretched_inwards(length)
    if start.any() and (np.abs(start + last) <= nearly).all():
        signs |= position_mapping.centred(length, size, is_integer)
    is_round_number = all(is_plain(float(number), rounding) for number in np.unique([start, step]))
    is_unexplained = not (is_integer or is_round_number) or (size > 3 and (np.abs(step) == size).all())
    if not (signs or is_unexplained) and not start.any() and (np.abs(step) == 1).all():
        return position_mapping.PositionMapping()  # the positions themselves
    candidates = position_mapping.FROM_START | signs
    if constant.resolver.is_searching or (is_unexplained and not signs):
        candidates |= position_mapping.every_mapping(length, size, is_integer)
    frozen = f"a range from {start.flat[0]:g} to {last.flat[0]:g}"
    return constant.resolver.choose(
        constant.rewriter.node, frozen, candidates, None if signs or is_unexplained else Assumed.FORMULA
    )


def _spans_a_round_number(step: np.ndarray, count: int, rounding: float) -> bool:
    if position_mapping.spans_a_unit(step, count, rounding):
        return True
    span = abs(float(step.flat[0])) * count
    return step.size == 1 and (is_round(span, 1, rounding) or math.isclose(span, round(span), rel_tol=rounding))


def _clamp_distances(constant: Constant, distances: gs.Tensor, ramp: Ramp) -> gs.Tensor:
    """Relative positions are often clamped, and a clamp beyond the traced length changed none of them."""
    candidates: dict[str, int | None] = {"they are not clamped at greater lengths": None}
    candidates |= {f"they are clamped at {distance}": distance for distance in constant.resolver.selection.window_sizes}
    if (distance := constant.resolver.choose(constant.rewriter.node, "distances", candidates, Assumed.WINDOW)) is None:
        return distances
    limit = (np.abs(next(iter(ramp.steps.values()))) * distance).astype(constant.exact)
    return constant.rewriter.op("Max", constant.rewriter.op("Min", distances, limit), -limit)


def build_curve(constant: Constant, curve: Curve, axis: int) -> gs.Tensor:
    length, size = constant.dims[axis], constant.values.shape[axis]
    is_usual = is_position_encoding(curve, size)
    candidates = position_mapping.every_mapping(length, size)
    if is_usual and not constant.resolver.is_searching:
        candidates = position_mapping.FROM_START
    frozen = f"{curve.name} over {size} positions"
    chosen = constant.resolver.choose(constant.rewriter.node, frozen, candidates, Assumed.FORMULA if is_usual else None)
    row_shape = constant.values.take([0], axis).shape
    return constant.finished(
        curve.build(constant.rewriter, constant.placed(axis, chosen), row_shape, constant.exact), [axis]
    )


def is_position_encoding(curve: Curve, size: int) -> bool:
    """Whether its angles start at 0 and its frequencies are independent of the length."""
    if curve.coefficients:
        return False
    [wave] = curve.waves
    fastest = wave.frequency.max(keepdims=True)
    if not is_plain(fastest.item(), 1e-5) or any(position_mapping.spans_a_unit(fastest, n) for n in (size, size - 1)):
        return False
    phases = np.arctan2(wave.cosine, wave.sine)
    return any(np.abs(np.sin(2 * (phases - first * wave.frequency))).max() < 1e-4 for first in _USUAL_FIRST_POSITIONS)


def build_runs(constant: Constant, starts: list[int], axis: int) -> gs.Tensor:
    rewriter, length, size = constant.rewriter, constant.dims[axis], constant.values.shape[axis]
    positions, run = rewriter.indices(length), None
    for start in starts:
        frozen = f"values that change at position {start} of {length}"
        boundary = resolve_position(constant.resolver, rewriter.node, frozen, length, size, start)
        passed = rewriter.convert(rewriter.op("GreaterOrEqual", positions, rewriter.dim(boundary)), bool, np.int64)
        run = passed if run is None else rewriter.op("Add", run, passed)
    picked = rewriter.op("Gather", constant.values.take([0, *starts], axis), run, axis=axis)
    return constant.finished(rewriter.convert(picked, constant.values.dtype, constant.exact), [axis])


def build_repeats(constant: Constant, period: int, axis: int) -> gs.Tensor:
    rewriter = constant.rewriter
    frozen = f"values that repeat after {period} positions"
    constant.resolver.choose(
        rewriter.node, frozen, {"they do so at any length": None}, Assumed.FORMULA if period == 2 else None
    )
    phases = rewriter.op("Mod", rewriter.indices(constant.dims[axis]), period)
    picked = rewriter.op("Gather", constant.values.take(range(period), axis), phases, axis=axis)
    return constant.finished(rewriter.convert(picked, constant.values.dtype, constant.exact), [axis])
