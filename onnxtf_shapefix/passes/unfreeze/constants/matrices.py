"""Constants that are a function of column - row.

a causal or banded mask    becomes   Where(low <= column - row <= high, inside, outside)
ALiBi, with its mask       becomes   Gather(Where(offset <= 0, slope * offset, -inf), column - row + seq - 1)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ....analysis.shapes.expr import Dim
from ..ambiguities import Assumed
from ..counts import is_half, resolve_count
from ..scaling_formulas import is_plain
from . import position_mapping
from .curves import EXPONENTIAL, Curve, fit_curve
from .forms import Band, is_uniform, period_of
from .vectors import Constant

_MASKED = -1e4
_FIT_ROUNDING = 1e-5
# So many masked values at the greatest distances are taken to go on.
_MASKED_TAIL = 4


def build_band(constant: Constant, band: Band, axes: Sequence[int]) -> gs.Tensor:
    rewriter, shape, dims = constant.rewriter, constant.values.shape, constant.dims
    offsets = rewriter.op("Sub", constant.positions(axes[1]), constant.positions(axes[0]))
    # With a cache the mask is wider than it is high, and its diagonal ends in the lower right corner.
    extra_columns = shape[axes[1]] - shape[axes[0]]
    shift = 0 if band.high in (0, -1) and extra_columns else dims[axes[1]] - dims[axes[0]] - extra_columns

    def edge(offset: int, is_upper: bool) -> gs.Tensor:
        return rewriter.dim(
            offset + shift if extra_columns else _resolve_edge(constant, axes[1], offset, is_upper) + shift
        )

    inside = rewriter.op("LessOrEqual", offsets, edge(band.high or 0, is_upper=True))
    if band.low is not None:
        inside = rewriter.op("And", inside, rewriter.op("GreaterOrEqual", offsets, edge(band.low, is_upper=False)))
    if band.inside.dtype == bool:
        return inside if band.inside else rewriter.op("Not", inside)
    return rewriter.op("Where", inside, band.inside, band.outside)


def _resolve_edge(constant: Constant, axis: int, offset: int, is_upper: bool) -> Dim:
    """A window of w positions ends at a distance of w or of w - 1, as its author counts."""
    length, size, distance = constant.dims[axis], constant.values.shape[axis], abs(offset)
    is_inwards = (offset < 0) == is_upper  # the edge of what is masked, so one past the window
    if distance <= 1:
        return offset
    own = 1 if not is_inwards and not is_half(size, distance) else 0
    frozen = f"a window of {distance + own} on an axis of {length}"
    count = resolve_count(constant.resolver, constant.rewriter.node, frozen, length, size, distance + own)
    return (count - own) * (1 if offset > 0 else -1)


@dataclass(frozen=True)
class Side:
    """The values on one side of the diagonal: a curve of the distance, or a list whose last entry repeats."""

    curve: Curve | None
    listed: np.ndarray  # for distances 1, 2, ...
    repeats: bool = False  # the whole list does, as in a dilated mask


def fit_sides(profile: np.ndarray) -> tuple[Side, Side] | None:
    middle = profile.shape[-1] // 2
    if middle < 2:
        return None
    below, above = _fit_side(profile[..., middle - 1 :: -1]), _fit_side(profile[..., middle + 1 :])
    return (below, above) if below and above else None


def _fit_side(values: np.ndarray) -> Side | None:
    if is_uniform(values, values.ndim - 1) or (values <= _MASKED).all():
        return Side(None, values[..., :1])
    if curve := fit_curve(values, values.ndim - 1, first=1):
        return Side(curve, values)
    if period := period_of(values, values.ndim - 1):
        return Side(None, values[..., :period], repeats=True)
    for masked in (values <= _MASKED, values == 0):
        is_masked = np.atleast_1d(masked.reshape(-1, values.shape[-1]).all(axis=0))
        if is_masked[-_MASKED_TAIL:].all():
            return Side(None, values[..., : np.flatnonzero(~is_masked).max(initial=-1) + 2])
    return None


def build_distances(constant: Constant, profile: np.ndarray, sides: tuple[Side, Side]) -> gs.Tensor:
    rewriter, length, size = constant.rewriter, constant.dims[-1], constant.values.shape[-1]
    is_usual = all(_is_length_independent(side, size) for side in sides)
    candidates = {"the same function at any length": position_mapping.PositionMapping()}
    if constant.resolver.is_searching or not is_usual:
        candidates |= position_mapping.stretched(length)
    chosen = constant.resolver.choose(
        rewriter.node, "a function of the distance", candidates, Assumed.FORMULA if is_usual else None
    )
    offsets = rewriter.op("Range", rewriter.dim(1 - length), rewriter.dim(length), 1)
    distances = rewriter.op("Max", rewriter.op("Abs", offsets), 1)

    def build(side: Side) -> gs.Tensor:
        if side.curve is None:
            places, count = rewriter.op("Sub", distances, 1), side.listed.shape[-1]
            places = rewriter.op("Mod", places, count) if side.repeats else rewriter.op("Min", places, count - 1)
            return rewriter.op("Gather", np.array(side.listed), places, axis=-1)
        placed = chosen.place(
            rewriter, rewriter.convert(distances, np.int64, constant.exact), length, size, constant.exact
        )
        values = side.curve.build(rewriter, placed, (*profile.shape[:-1], 1), constant.exact)
        return rewriter.convert(values, constant.exact, profile.dtype)

    below, above = map(build, sides)
    values = rewriter.op("Where", rewriter.op("Greater", offsets, 0), above, np.array(profile[..., size - 1 : size]))
    return _by_offset(constant, rewriter.op("Where", rewriter.op("Less", offsets, 0), below, values), length - 1)


def _is_length_independent(side: Side, size: int) -> bool:
    if side.curve is None:
        count_listed = side.listed.shape[-1]
        if side.repeats:
            return count_listed == 2
        # Masked values between visible ones are a pattern, which may go on past the traced length.
        has_gaps = (side.listed[..., :-1] <= _MASKED).any()
        return not (has_gaps or is_half(size, count_listed) or is_half(size, count_listed - 1))
    if side.curve.waves:
        return False
    for power, coefficients in enumerate(side.curve.coefficients):
        if power and any(position_mapping.spans_a_unit(coefficients, count**power) for count in (size, size - 1)):
            return False
        for number in coefficients[np.abs(coefficients) > _FIT_ROUNDING]:
            # A decay is written as its rate, as its ratio, or as what the ratio lacks to 1.
            forms = [number, np.exp(number), -np.expm1(number)] if side.curve.link is EXPONENTIAL else [number]
            if not any(is_plain(float(form), _FIT_ROUNDING) for form in forms):
                return False
    return True


def build_clamped(constant: Constant, profile: np.ndarray) -> gs.Tensor:
    """The outermost values serve for all greater distances."""
    return _by_offset(constant, constant.rewriter.tensor(profile), profile.shape[-1] // 2, last=profile.shape[-1] - 1)


def _by_offset(constant: Constant, profile: gs.Tensor, middle: Dim, last: int | None = None) -> gs.Tensor:
    rewriter, length = constant.rewriter, constant.dims[-1]
    offsets = rewriter.op("Sub", rewriter.indices(length, 1, 2), rewriter.indices(length, 0, 2))
    places = rewriter.op("Add", offsets, rewriter.dim(middle))
    if last is not None:
        places = rewriter.op("Max", rewriter.op("Min", places, last), 0)
    return rewriter.op("Gather", profile, places, axis=-1)


def under_causal_mask(values: np.ndarray) -> tuple[np.ndarray, int] | None:
    """If what a causal mask leaves depends on the column alone or the row alone: those values, and their axis."""
    visible = np.tri(values.shape[-1]) > 0
    hidden = values[..., ~visible]
    if values.dtype.kind != "f" or not ((hidden <= _MASKED).all() or not hidden.any()):
        return None
    for vector, axis in ((values[..., -1:, :], values.ndim - 1), (values[..., :1], values.ndim - 2)):
        if ((values == vector) | ~visible).all():
            return vector, axis
    return None
