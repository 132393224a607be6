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
from ..counts import is_half, read_count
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
    site, shape, dims = constant.site, constant.values.shape, constant.dims
    offsets = site.op("Sub", constant.positions(axes[1]), constant.positions(axes[0]))
    # With a cache the mask is wider than it is high, and its diagonal ends in the lower right corner.
    excess = shape[axes[1]] - shape[axes[0]]
    shift = 0 if band.high in (0, -1) and excess else dims[axes[1]] - dims[axes[0]] - excess

    def edge(offset: int, is_upper: bool) -> gs.Tensor:
        return site.size(offset + shift if excess else _read_edge(constant, axes[1], offset, is_upper) + shift)

    inside = site.op("LessOrEqual", offsets, edge(band.high or 0, is_upper=True))
    if band.low is not None:
        inside = site.op("And", inside, site.op("GreaterOrEqual", offsets, edge(band.low, is_upper=False)))
    if band.inside.dtype == bool:
        return inside if band.inside else site.op("Not", inside)
    return site.op("Where", inside, band.inside, band.outside)


def _read_edge(constant: Constant, axis: int, offset: int, is_upper: bool) -> Dim:
    """A window of w positions ends at a distance of w or of w - 1, as its author counts."""
    length, size, distance = constant.dims[axis], constant.values.shape[axis], abs(offset)
    is_inwards = (offset < 0) == is_upper  # the edge of what is masked, so one past the window
    if distance <= 1:
        return offset
    own = 1 if not is_inwards and not is_half(size, distance) else 0
    frozen = f"a window of {distance + own} on an axis of {length}"
    count = read_count(constant.choices, constant.site.node, frozen, length, size, distance + own)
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
    site, length, size = constant.site, constant.dims[-1], constant.values.shape[-1]
    is_usual = all(_owes_nothing_to_length(side, size) for side in sides)
    readings = {"the same function at any length": position_mapping.Anchoring()}
    if constant.choices.is_searching or not is_usual:
        readings |= position_mapping.stretched(length)
    chosen = constant.choices.ask(site.node, "a function of the distance", readings, "formula" if is_usual else "")
    offsets = site.op("Range", site.size(1 - length), site.size(length), 1)
    distances = site.op("Max", site.op("Abs", offsets), 1)

    def build(side: Side) -> gs.Tensor:
        if side.curve is None:
            places, count = site.op("Sub", distances, 1), side.listed.shape[-1]
            places = site.op("Mod", places, count) if side.repeats else site.op("Min", places, count - 1)
            return site.op("Gather", np.array(side.listed), places, axis=-1)
        placed = chosen.place(site, site.cast(distances, np.int64, constant.exact), length, size, constant.exact)
        values = side.curve.build(site, placed, (*profile.shape[:-1], 1), constant.exact)
        return site.cast(values, constant.exact, profile.dtype)

    below, above = map(build, sides)
    values = site.op("Where", site.op("Greater", offsets, 0), above, np.array(profile[..., size - 1 : size]))
    return _by_offset(constant, site.op("Where", site.op("Less", offsets, 0), below, values), length - 1)


def _owes_nothing_to_length(side: Side, size: int) -> bool:
    if side.curve is None:
        reach = side.listed.shape[-1]
        if side.repeats:
            return reach == 2
        # Masked values between visible ones are a pattern, which may go on past the traced length.
        has_gaps = (side.listed[..., :-1] <= _MASKED).any()
        return not (has_gaps or is_half(size, reach) or is_half(size, reach - 1))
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
    return _by_offset(constant, constant.site.tensor(profile), profile.shape[-1] // 2, last=profile.shape[-1] - 1)


def _by_offset(constant: Constant, profile: gs.Tensor, middle: Dim, last: int | None = None) -> gs.Tensor:
    site, length = constant.site, constant.dims[-1]
    offsets = site.op("Sub", site.positions(length, 1, 2), site.positions(length, 0, 2))
    places = site.op("Add", offsets, site.size(middle))
    if last is not None:
        places = site.op("Max", site.op("Min", places, last), 0)
    return site.op("Gather", profile, places, axis=-1)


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
