"""Rebuild a constant that has a freed axis: from its formula if it has one, else as a slice with a bound.

Add(x, [0, 1, ..., 12])     becomes   Add(x, Range(0, seq))
Add(x, table[13, 32])       becomes   Add(x, table[:seq]), which raises past 13
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np
import onnx_graphsurgeon as gs

from ....analysis.shapes import expr as ex
from ....ir.model import describe, set_operands
from ....ir.operators import Trait, has, operator_of
from ..ambiguities import Assumed, Resolver, UnrepairableError
from ..graph_edits import Editor
from ..size_propagation import SizedConstant, SizePropagator
from . import forms, matrices, vectors
from .curves import Curve, fit_curve, fit_sinusoids
from .vectors import Constant

# A shorter slice of these operands would not be the same function of a shorter input. Nor of those that contract.
_NOT_SLICEABLE = {"Reshape", "Flatten", "GatherND", "GatherElements", "ScatterND", "ScatterElements"}
_BY_TUPLES = ("GatherND", "ScatterND")
# A rotary table's sines are used within this many constants of its cosines.
_NEARBY = 4


class _Rows(Enum):
    """Which rows of a table another length uses."""

    FIRST = auto()
    LAST = auto()
    CLAMPED = auto()


class Constants:
    def __init__(self, propagator: SizePropagator, resolver: Resolver, editor: Editor) -> None:
        self.constants, self.equations, self.resolver, self.editor = (
            propagator.constants,
            propagator.equations,
            resolver,
            editor,
        )
        self._has_folded_causal_mask = False

    def rebuild(self) -> None:
        moving = []
        for sized in self.constants:
            dims = self.equations.settled(sized.dims)
            if any(isinstance(dim, ex.Expr) for dim in dims) and all(map(ex.is_known, dims)):
                moving.append(replace(sized, dims=tuple(dims)))
            elif self._indexes_freed_axis(sized):
                self._resolve_indices(sized)
        self._has_folded_causal_mask = any(map(_is_causal_mask, moving))
        for place, sized in enumerate(moving):
            nearby = moving[max(place - _NEARBY, 0) : place + _NEARBY + 1]
            self._rebuild(sized, [other.values for other in nearby if other.dims == sized.dims])

    def _indexes_freed_axis(self, sized: SizedConstant) -> bool:
        context, shape = sized.context, sized.context.info().shape or ()
        if sized.index != 1 or not shape:
            return False
        if context.node.op in _BY_TUPLES:
            return any(map(self.equations.follows_frozen, shape[: sized.values.shape[-1]]))
        takes_indices = operator_of(context.node).roles.get(1) == "indices" or context.node.op == "ScatterElements"
        return takes_indices and self.equations.follows_frozen(shape[context.axis()])

    def _resolve_indices(self, sized: SizedConstant) -> None:
        """Resolve a constant list of positions. If they are all the same one, it counts as a scalar instead."""
        indices, context = sized.values, sized.context
        if indices.min() == indices.max() or np.abs(indices).max() <= 1:
            return
        shape, frozen = context.shape(), f"indices from {indices.min()} to {indices.max()}"
        lengths = shape[: indices.shape[-1]] if context.node.op in _BY_TUPLES else [shape[context.axis()]]
        shifts = [self.equations.resolve(length) - (self.equations.value(length) or 0) for length in lengths]
        candidates = {"they are fixed": False}
        if indices.min() >= 0 and all(ex.symbols(shift) <= self.equations.frozen.keys() for shift in shifts):
            candidates["they count from the end"] = True
        if self.resolver.choose(context.node, frozen, candidates):
            rewriter = self.editor.before(context.node)
            shift = rewriter.convert(rewriter.dims(shifts), np.int64, indices.dtype)
            set_operands(context.node, 1, [rewriter.op("Add", context.node.inputs[1], shift)])
            rewriter.record(frozen, f"those plus {shifts}")

    def _rebuild(self, sized: SizedConstant, nearby: list[np.ndarray]) -> None:
        node, values, dims = sized.context.node, sized.values, list(sized.dims)
        moving = [axis for axis, dim in enumerate(dims) if isinstance(dim, ex.Expr)]
        varying = [axis for axis in moving if not forms.is_uniform(values, axis)]
        one_of_each = tuple(
            slice(1) if axis in moving and axis not in varying else slice(None) for axis in range(len(dims))
        )
        core = values[one_of_each]
        core_dims = [dim if axis in varying else core.shape[axis] for axis, dim in enumerate(dims)]
        constant = Constant(rewriter := self.editor.before(node), self.resolver, core, core_dims)
        tensor, form = self._formula(constant, varying, [other[one_of_each] for other in nearby]) or self._table(
            constant, sized, varying
        )
        if varying != moving or form == "a mask":
            tensor = rewriter.op("Expand", tensor, rewriter.dims(dims))
        set_operands(node, sized.index, [tensor])
        rewriter.record(f"a constant {list(values.shape)}", f"{dims}: {form}")

    def _formula(
        self, constant: Constant, axes: list[int], nearby: Sequence[np.ndarray]
    ) -> tuple[gs.Tensor, str] | None:
        values = constant.values
        if not axes:
            return constant.rewriter.tensor(np.array(values)), "a fill"
        if ramp := forms.as_ramp(values, axes):
            return vectors.build_ramp(constant, ramp), "a range"
        if band := forms.as_band(values, axes):
            return matrices.build_band(constant, band, axes), "a mask"
        if len(axes) > 1:
            return self._matrix(constant) if _is_square(constant, axes) else None
        [axis] = axes
        if starts := forms.run_starts(values, axis):
            return vectors.build_runs(constant, starts, axis), "runs of equal values"
        if curve := fit_sinusoids(values, axis, nearby):
            return self._sinusoids(constant, curve, axis)
        if period := forms.period_of(values, axis):
            return vectors.build_repeats(constant, period, axis), "a repeating pattern"
        if curve := fit_curve(values, axis):
            return vectors.build_curve(constant, curve, axis), curve.name
        return None

    def _sinusoids(self, constant: Constant, curve: Curve, axis: int) -> tuple[gs.Tensor, str]:
        """Decoders with rotary positions often have a sliding window, which a folded causal mask has lost.

        Up to the traced length that cannot matter, so the bound stays until the user or expected outputs lift it.
        """
        rewriter, length, size = constant.rewriter, constant.dims[axis], constant.values.shape[axis]
        if rewriter.node.op == "Mul" and self._has_folded_causal_mask and vectors.is_position_encoding(curve, size):
            candidates = {f"{length} <= {size}, as the mask may have lost a window": False, "any length": True}
            if not self.resolver.choose(
                rewriter.node, "rotary positions beside a folded causal mask", candidates, Assumed.ROTARY
            ):
                return _sliced(constant, rewriter.tensor(np.array(constant.values)), [axis], from_end=False)
        return vectors.build_curve(constant, curve, axis), curve.name

    def _matrix(self, constant: Constant) -> tuple[gs.Tensor, str] | None:
        values, rewriter = constant.values, constant.rewriter
        if (profile := forms.as_profile(values)) is not None and (sides := matrices.fit_sides(profile)):
            return matrices.build_distances(constant, profile, sides), "a function of the distance"
        if masked := matrices.under_causal_mask(values):
            vector, axis = masked
            if inner := self._formula(replace(constant, values=vector), [axis], ()):
                visible = rewriter.op(
                    "LessOrEqual", constant.positions(values.ndim - 1), constant.positions(values.ndim - 2)
                )
                outside = np.array(values[..., :1, 1:2])
                return rewriter.op("Where", visible, inner[0], outside), f"{inner[1]} under a causal mask"
        return None

    def _table(self, constant: Constant, sized: SizedConstant, axes: list[int]) -> tuple[gs.Tensor, str]:
        rewriter, values, node = constant.rewriter, constant.values, constant.rewriter.node
        self._require_sliceable(constant, sized, axes)
        profile = forms.as_profile(values) if _is_square(constant, axes) else None
        candidates = {"its first rows serve a shorter input": _Rows.FIRST}
        if profile is None:
            candidates["its last rows do"] = _Rows.LAST
            is_learnt = all(forms.looks_learnt(values, axis) for axis in axes)
        else:
            candidates["its outermost values serve all greater distances"] = _Rows.CLAMPED
            is_circular = np.array_equal(profile[..., : values.shape[-1] - 1], profile[..., values.shape[-1] :])
            is_learnt = not is_circular and _is_noisy(profile)
        frozen = f"{'a table' if is_learnt else 'values of an unknown formula'} {list(sized.values.shape)}"
        chosen = self.resolver.choose(node, frozen, candidates, Assumed.TABLE if is_learnt else None)
        if profile is not None and chosen is _Rows.CLAMPED:
            return matrices.build_clamped(constant, profile), "a table of distances, clamped"
        tensor = node.inputs[sized.index] if values.shape == sized.values.shape else rewriter.tensor(np.array(values))
        return _sliced(constant, tensor, axes, from_end=chosen is _Rows.LAST)

    def _require_sliceable(self, constant: Constant, sized: SizedConstant, axes: list[int]) -> None:
        node, dims = constant.rewriter.node, [constant.dims[axis] for axis in axes]
        consumers = node.outputs[0].outputs if node.op == "Transpose" else [node]
        is_whole = any(has(consumer, Trait.CONTRACTS) or consumer.op in _NOT_SLICEABLE for consumer in consumers)
        if is_whole or self._indexes_freed_axis(sized) or not all(map(_counts_positions, dims)):
            raise UnrepairableError(
                f"{describe(node)} has learnt values for exactly {[constant.values.shape[axis] for axis in axes]} "
                f"positions along {dims}"
            )


def _sliced(constant: Constant, table: gs.Tensor, axes: list[int], from_end: bool) -> tuple[gs.Tensor, str]:
    sizes, dims, shape = constant.values.shape, constant.dims, list[ex.Dim](constant.values.shape)
    for axis in axes:  # one at a time, so that each gives a plain bound
        shape[axis] = dims[axis]
        start, end = (-dims[axis], sizes[axis]) if from_end else (0, dims[axis])
        table = constant.rewriter.capped(table, shape, axis, start, end)
    bounds = dict.fromkeys(f"{dims[axis]} <= {sizes[axis]}" for axis in axes)
    return table, f"a table, sliced, so {' and '.join(bounds)}"


def _is_causal_mask(sized: SizedConstant) -> bool:
    axes = [axis for axis, dim in enumerate(sized.dims) if isinstance(dim, ex.Expr)][-2:]
    band = forms.as_band(sized.values, axes)
    return band is not None and band.low is None


def _is_noisy(profile: np.ndarray) -> bool:
    """Learnt biases of distances are often symmetric, and share a value between distant buckets: look at each side."""
    middle = profile.shape[-1] // 2
    return profile.dtype.kind == "f" and any(
        forms.is_jagged(side, profile.ndim - 1) for side in (profile[..., : middle + 1], profile[..., middle:])
    )


def _counts_positions(dim: ex.Dim) -> bool:
    """seq or seq + 1, but not 8 * seq, whose rows are not positions."""
    return all(len(monomial) <= 1 and (factor == 1 or not monomial) for monomial, factor in ex.terms_of(dim).items())


def _is_square(constant: Constant, axes: list[int]) -> bool:
    rank = constant.values.ndim
    return axes == [rank - 2, rank - 1] and constant.dims[-2] == constant.dims[-1]
