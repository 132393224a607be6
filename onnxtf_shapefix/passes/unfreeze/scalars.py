"""Account for the numbers that are used as values: any of them may have been computed from the traced length.

Gather(x[seq], 11)                 becomes   ambiguous: 11 or seq - 1
Div(ReduceSum(x[seq]), 11)         becomes   ambiguous: 11 or seq - 1
Softmax(Mul(scores, 0.8785))       becomes   ambiguous: 0.8785 or 0.353553 * log(seq)
Softmax(Mul(scores, 0.1))          stays, assumed
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from ...ir.model import is_float, set_operands
from ...ir.operators import Trait, has, operator_of
from .ambiguities import Assumed, Resolver, by_text
from .counts import fractions_of, is_half, resolve_position
from .graph_edits import Editor
from .scale_factors import ScaleFactors, uniform_number
from .scaling_formulas import (
    FLOAT32_ROUNDING,
    Formula,
    common_formulas,
    is_plain,
    is_round,
    matching_formulas,
    rare_formulas,
)
from .size_propagation import SizePropagator

# Operands that are numbers, though not data.
VALUE_OPERANDS = {"Clip": (1, 2), "Trilu": (1,), "OneHot": (1,), "Loop": (0,), "Range": (0, 2), "ReverseSequence": (1,)}
# Attributes that scale the first operand.
_FACTOR_ATTRIBUTES = {"Gemm": "alpha", "Attention": "scale"}
# In every formula, GELU's for one. Only a sum over the freed axis makes them suspects.
_UNIVERSAL = (1, 2, 0.5, 2**0.5, 2**-0.5, (2 / math.pi) ** 0.5, 0.044715, 0.044715 * (2 / math.pi) ** 0.5, 1.702)
_USUAL_FACTORS = (2, 0.5, math.pi, 2 * math.pi, 1 / math.log(2), 1 / math.log(10), math.log(2))
_PER_LONGEST_LENGTH = tuple(1 / n for n in (100, 1000, 10000, 64, 128, 256, 512, 1024, 2048, 4096))
_MASKING = 1e9


@dataclass(frozen=True)
class Number:
    context: NodeContext
    index: int  # the operand that holds it, or that it scales
    value: float
    dtype: np.dtype

    @property
    def rounding(self) -> float:
        return max(FLOAT32_ROUNDING, float(np.finfo(self.dtype).eps))


class Scalars:
    """Rewrites the scalars. It is built before the graph is edited, and runs after the constants were rebuilt."""

    def __init__(self, propagator: SizePropagator, resolver: Resolver) -> None:
        self.propagator, self.equations, self.resolver = propagator, propagator.equations, resolver
        self.scale_factors, self.lengths = ScaleFactors(propagator), self.equations.lengths()
        self.numbers = [number for context in propagator.contexts for number in self._numbers_of(context)]
        self._common = [formula for length in self.lengths.items() for formula in common_formulas(*length)]
        self._formulas = self._common + [
            formula for length in self.lengths.items() for formula in rare_formulas(*length)
        ]

    def _numbers_of(self, context: NodeContext) -> Iterator[Number]:
        node, operator = context.node, operator_of(context.node)
        for index, tensor in enumerate(node.inputs):
            is_value = index < operator.data_operands or index in (
                *operator.state_operands,
                *VALUE_OPERANDS.get(node.op, ()),
            )
            values = self.propagator.analysis.info(tensor).constant if is_value else None
            if values is not None and (value := uniform_number(values)) is not None:
                yield Number(context, index, value, values.dtype)
        if node.op == "ConstantOfShape" and (fill := context.attr("value")) is not None:
            if (value := uniform_number(fill.values)) is not None:
                yield Number(context, 0, value, fill.values.dtype)
        if (factor := context.attr(_FACTOR_ATTRIBUTES.get(node.op, ""))) and (dtype := context.info().dtype):
            yield Number(context, 0, factor, dtype)

    def rewrite(self, editor: Editor) -> None:
        for number in self.numbers:
            if not 0 < abs(number.value) < _MASKING:
                continue
            if is_float(number.dtype):
                self._rewrite_float(editor, number)
            else:
                self._rewrite_integer(editor, number)
        for context, dims in self.scale_factors.bare_sums:
            self._rewrite_sum(editor, context, dims)

    def _rewrite_integer(self, editor: Editor, number: Number) -> None:
        node, value = number.context.node, int(number.value)
        if (candidate := self._resolve_integer(number)) != value:
            rewriter = editor.before(node)
            _expose_fill(number, editor)
            moved = rewriter.op("Add", node.inputs[number.index], rewriter.dim(candidate - value, number.dtype))
            set_operands(node, number.index, [moved])
            rewriter.record(str(value), str(candidate))

    def _resolve_integer(self, number: Number) -> Dim:
        context, value, equations = number.context, int(number.value), self.equations
        frozen, count, sign = f"the number {value}", abs(value), 1 if value > 0 else -1
        if context.node.op in ("Gather", "GatherElements") and number.index == 1 and context.info().shape:
            length = equations.resolve(context.shape()[context.axis()])
            if equations.follows_frozen(length):
                return resolve_position(
                    self.resolver, context.node, frozen, length, equations.value(length) or 0, value
                )
            if context.node.inputs[0].name in self.scale_factors.varying:
                return value  # one of several heads or channels
        likely, possible = list[Dim](), list[Dim]()
        for length, size in self.lengths.items() if count > 2 else ():
            if count == size or (size > 3 and abs(count - size) == 1):
                likely.append(length + count - size)
            elif count in (2 * size - 1, 2 * size):
                likely.append(length * 2 + count - 2 * size)
            elif count < size:
                (likely if is_half(size, count) else possible).extend(fractions_of(length, size, count, self.resolver))
                possible.append(length + count - size)
        acts_on_positions = not self._varies(context) and self._has_freed_axis(context)
        if not likely and not (possible and (acts_on_positions or context.node.op in ("Trilu", "ScatterND"))):
            return value
        candidates = by_text([value, *(candidate * sign for candidate in (*likely, *possible))])
        return self.resolver.choose(context.node, frozen, candidates, None if likely else Assumed.NUMBER)

    def _varies(self, context: NodeContext) -> bool:
        return context.node.outputs[0].name in self.scale_factors.varying

    def _has_freed_axis(self, context: NodeContext) -> bool:
        return any(map(self.equations.follows_frozen, self._result_shape(context)))

    def _result_shape(self, context: NodeContext) -> list[Dim]:
        return [
            self.equations.resolve(dim) for dim in self.propagator.analysis.info(context.node.outputs[0]).shape or ()
        ]

    def _rewrite_float(self, editor: Editor, number: Number) -> None:
        node, value = number.context.node, number.value
        if not (suspected := self._suspected_formulas(number)):
            return
        formulas, assumed = suspected
        if self.resolver.is_searching or not (formulas or assumed):
            formulas = [*formulas, *self._common]
        candidates = {f"{value:g}": None} | {formula.times(value / formula.traced): formula for formula in formulas}
        if formula := self.resolver.choose(node, f"the number {value:g}", candidates, assumed):
            rewriter = editor.before(node)
            _expose_fill(number, editor)
            set_operands(node, number.index, [formula.rescale(rewriter, node.inputs[number.index], number.dtype)])
            rewriter.record(f"{value:g}", formula.times(value / formula.traced))

    def _suspected_formulas(self, number: Number) -> tuple[list[Formula], Assumed | None] | None:
        """The formulas that would give the number, and whether it may be assumed constant. None if it is constant."""
        context, value, rounding = number.context, abs(number.value), number.rounding
        place = context.node.name, number.index
        feature_sizes = [dim for dim in self._result_shape(context) if isinstance(dim, int) and dim > 1]
        if summed := self.scale_factors.sum_factors.get(place):
            return self._formulas_for_sum(number, summed, feature_sizes), None
        if _is_among(value, _UNIVERSAL, rounding) or (context.node.op == "Pow" and value == 3):
            return None
        on_scores = place in self.scale_factors.score_factors or has(context.node, Trait.ATTENDS)
        if _is_among(value, self._roots(feature_sizes), rounding):
            coinciding = matching_formulas(value, self._common, [1], rounding)
            return (coinciding, Assumed.NUMBER) if coinciding or (on_scores and self.resolver.is_searching) else None
        on_positions = not self._varies(context) and self._has_freed_axis(context)
        if is_round_number := is_plain(value, rounding) or _is_whole(1 / value, rounding):
            factors = [*(_factors(self.scale_factors.head_sizes) if on_scores else ()), *([2] if on_positions else ())]
            found = self._formulas_for_round_number(number, feature_sizes, factors)
        else:
            found = matching_formulas(
                value, self._formulas, _factors([*feature_sizes, *self.scale_factors.head_sizes]), rounding
            )
            found += [formula for formula in self._common if _has_round_factor(value / formula.traced, rounding)]
        if found:
            return found, None
        if on_scores:
            is_a_root = _is_whole(value**2, 2 * rounding) or _is_whole(value**-2, 2 * rounding)
            return [], Assumed.NUMBER if is_round_number or is_a_root else None
        return ([], Assumed.NUMBER) if on_positions or not is_round_number else None

    def _formulas_for_sum(self, number: Number, summed: list[Dim], feature_sizes: list[int]) -> list[Formula]:
        value, total = abs(number.value), self._total(summed)
        sizes = [*feature_sizes, *(dim for dim in summed if isinstance(dim, int)), *self.scale_factors.head_sizes]
        own = matching_formulas(value, [*common_formulas(*total), *rare_formulas(*total)], [1], number.rounding)
        return own or matching_formulas(value, self._formulas, _factors(sizes), number.rounding)

    def _formulas_for_round_number(
        self, number: Number, feature_sizes: list[int], factors: list[float]
    ) -> list[Formula]:
        """The formulas that give a round number. With any factor some formula would, so only a few factors count."""
        value, rounding = abs(number.value), number.rounding
        found = [
            formula
            for formula in matching_formulas(value, self._formulas, [1], rounding)
            if _is_evidence(formula, value, number.context)
        ]
        if not 1 / 16 < value < 16:  # a count of elements
            factors = [*factors, *feature_sizes, *(1 / size for size in feature_sizes)]
        if not is_round(value, 1, rounding) and not _is_whole(math.log2(value), rounding):  # 0.12 is seq / 100
            factors = [*factors, *_PER_LONGEST_LENGTH]
        return found + matching_formulas(
            value, [formula for formula in self._common if abs(formula.power) == 1], factors, rounding
        )

    def _roots(self, feature_sizes: Sequence[int]) -> list[float]:
        """Attention's scale, whole or split between queries and keys, and the scale of an embedding."""
        roots = [size**power for size in self.scale_factors.head_sizes for power in (0.5, -0.5, 0.25, -0.25)]
        return roots + [size**power for size in feature_sizes[-1:] for power in (0.5, -0.5)]

    def _total(self, dims: Sequence[Dim]) -> tuple[Dim, int]:
        total = ex.product(dims)
        return total, self.equations.value(total) or 0

    def _rewrite_sum(self, editor: Editor, context: NodeContext, dims: list[Dim]) -> None:
        node, (total, size) = context.node, self._total([dim for dim in dims if self.equations.follows_frozen(dim)])
        formulas = [
            formula for formula in common_formulas(total, size) if formula.power < 0 and not formula.is_logarithm
        ]
        if not formulas or (dtype := context.info().dtype) is None:
            return
        candidates = {"a plain sum": None} | {
            f"the weights hold a factor of {formula}": formula for formula in formulas
        }
        if formula := self.resolver.choose(node, f"a sum over {total}, next to weights", candidates):
            rewriter = editor.before(node)
            set_operands(node, 0, [formula.rescale(rewriter, node.inputs[0], dtype)])
            rewriter.record("a plain sum", f"a sum times {formula.times(1 / formula.traced)}")


def _expose_fill(number: Number, editor: Editor) -> None:
    """ConstantOfShape(shape, value) becomes Expand(value, shape), so that the value is an operand."""
    if (node := number.context.node).op == "ConstantOfShape":
        fill = editor.model.constant(number.value, number.dtype, f"{node.name}/value")
        node.op, node.attrs, node.inputs = "Expand", {}, [fill, node.inputs[0]]


def _is_among(value: float, known: Sequence[float], rounding: float) -> bool:
    return any(math.isclose(value, other, rel_tol=rounding) for other in known)


def _is_whole(value: float, rounding: float) -> bool:
    return math.isclose(value, round(value), rel_tol=rounding)


def _is_evidence(formula: Formula, value: float, context: NodeContext) -> bool:
    """Whether the match is no coincidence: the 3 and 6 of ReLU6 and hard swish are halves or roots of some lengths."""
    is_direct = abs(formula.power) == 1 and not any(atom.kind == "div" for atom in ex.atoms(formula.length))
    return is_direct or (context.node.op != "Clip" and (context.node.op, value) != ("Add", 3))


def _has_round_factor(factor: float, rounding: float) -> bool:
    return rounding == FLOAT32_ROUNDING and (is_round(factor, 2) or is_round(factor / math.pi, 1))


def _factors(sizes: Sequence[int] | set[int]) -> list[float]:
    return [1, *(size**power for size in sorted(sizes) for power in (1, -1, 0.5, -0.5, -0.25)), *_USUAL_FACTORS]
