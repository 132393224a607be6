"""Elementwise operators: broadcasting, and arithmetic on the values of shape tensors."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from ....ir.model import is_float, numpy_type, producer
from ....ir.operators import Trait, has, names_with
from .. import expr as ex
from ..context import NodeContext, Result, rule, with_length
from ..expr import Dim
from ..info import MAX_SYMBOLIC_ELEMENTS, Info, Shape, of_constant, of_elements

_EXACT_DENOMINATOR = 1 << 10


@rule(*names_with(Trait.UNARY))
def unary(context: NodeContext) -> Result:
    return context.shape()


@rule("Identity")
def identity(context: NodeContext) -> Result:
    return context.info()


@rule("Cast", "CastLike")
def cast(context: NodeContext) -> Result:
    source = context.info()
    dtype = context.info(1).dtype if context.has(1) else numpy_type(context.attr("to"))
    if dtype is None or source.shape is None or dtype.kind not in "fiub":
        return Info(dtype, source.shape)
    if source.constant is not None and context.may_fold(source.shape, dtype):
        with np.errstate(all="ignore"):  # T5 casts log(0), in a branch of a Where that is not taken
            return of_constant(source.constant.astype(dtype))
    if not _holds_any_size(dtype):
        return Info(dtype, source.shape)
    elements = source.elements()
    if elements is None or source.value is None:
        return Info(dtype, source.shape, span=source.span if dtype.kind == "i" else None)
    if dtype.kind == "f":
        return of_elements(elements, source.value.shape, dtype, source.denominator)
    if dtype.kind == "b":
        return _known_only(context, [_differs(context, e, 0) for e in elements], source.value.shape, dtype)
    return _known_only(
        context, [_truncate(context, e, source.denominator) for e in elements], source.value.shape, dtype
    )


def _holds_any_size(dtype: np.dtype) -> bool:
    """Narrow and unsigned types wrap around, which an expression cannot follow."""
    return dtype.kind == "b" or (dtype.itemsize >= 4 and dtype.kind != "u")


@rule("Neg", "Abs", "Floor", "Ceil", "Not")
def exact_unary(context: NodeContext) -> Result:
    source, op = context.info(), context.node.op
    if not source.is_symbolic or source.value is None:
        return context.shape()
    function: Callable[[Dim], Dim] = {
        "Neg": lambda e: -e,
        "Abs": lambda e: context.facts.maximum(e, -e),
        "Floor": lambda e: e // source.denominator,
        "Ceil": lambda e: ex.ceil_div(e, source.denominator),
        "Not": lambda e: 1 - e,
    }[op]
    denominator = source.denominator if op in ("Neg", "Abs") else 1
    return of_elements([function(e) for e in source.elements() or []], source.value.shape, source.dtype, denominator)


@rule("Clip")
def clip(context: NodeContext) -> Result:
    source = context.info()
    if not source.is_symbolic or source.value is None or is_float(source.dtype):
        return context.shape()
    elements = source.elements() or []
    for index, limit in ((1, context.facts.maximum), (2, context.facts.minimum)):
        if context.has(index):
            [bound] = with_length(context.ints(index), 1, "a bound")
            elements = [limit(element, bound) for element in elements]
    return of_elements(elements, source.value.shape, source.dtype)


@rule(*names_with(Trait.BROADCASTS))
def broadcasting(context: NodeContext) -> Result:
    shape, op = context.broadcast(*context.shapes()), context.node.op
    infos = [context.info(index) for index in range(len(context.inputs))]
    dtype = np.dtype(bool) if has(context.node, Trait.COMPARES) else infos[-1 if op == "Where" else 0].dtype
    if has(context.node, Trait.COMPARES):
        _note_comparison(context, *infos)
    if is_float(dtype):
        return _rational(context, infos, shape) or shape
    columns = [_spread(info, shape) for info in infos]
    if any(column is None for column in columns) or op not in (*_INTEGER, "Where"):
        return Info(dtype, shape, span=_shifted_span(context, *infos) if op in ("Add", "Sub") else None)
    rows = list(zip(*(column for column in columns if column is not None), strict=True))
    if op == "Where":
        results = [_select(context, *row) for row in rows]
    else:
        results = [reduce(lambda a, b: None if a is None else _INTEGER[op](context, a, b), row) for row in rows]
    return _known_only(context, results, [dim for dim in shape if isinstance(dim, int)], dtype)


def _spread(info: Info, shape: Shape) -> list[Dim] | None:
    """The operand's elements, broadcast to a small static shape."""
    elements, count = info.elements(), ex.product(shape)
    if elements is None or info.value is None or info.denominator != 1:
        return None
    if not isinstance(count, int) or count > MAX_SYMBOLIC_ELEMENTS or not all(isinstance(d, int) for d in shape):
        return None
    positions = np.broadcast_to(np.arange(len(elements)).reshape(info.value.shape), shape)  # type: ignore[arg-type]
    return [elements[position] for position in positions.reshape(-1)]


def _known_only(
    context: NodeContext, results: list, shape: list[int] | tuple[int, ...], dtype: np.dtype | None
) -> Info:
    elements = [context.unknown(signed=dtype != np.bool_) if result is None else result for result in results]
    return of_elements(elements, shape, dtype)


def _truncate(context: NodeContext, a: Dim, b: Dim) -> Dim | None:
    """Division as ONNX does it for integers: towards zero."""
    if (quotient := ex.exact_quotient(a, b)) is not None or b == 0:
        return quotient
    signs = [1 if context.facts.at_least(side) else -1 if context.facts.at_least(-side) else 0 for side in (a, b)]
    if not signs[1]:
        return None
    if not signs[0]:
        above, size = context.facts.maximum(a, 0), b * signs[1]
        return (above // size - (above - a) // size) * signs[1]
    return (a * signs[0]) // (b * signs[1]) * signs[0] * signs[1]


def _modulo(context: NodeContext, a: Dim, b: Dim) -> Dim | None:
    quotient = None if b == 0 else _truncate(context, a, b) if context.attr("fmod") else a // b
    return None if quotient is None else a - quotient * b


def _exceeds(context: NodeContext, a: Dim, b: Dim) -> int | None:
    return 1 if context.facts.at_least(a, b + 1) else 0 if context.facts.at_least(b, a) else None


def _differs(context: NodeContext, a: Dim, b: Dim) -> int | None:
    return 0 if context.facts.same(a, b) else _exceeds(context, a, b) or _exceeds(context, b, a) or None


def _negate(truth: int | None) -> int | None:
    return None if truth is None else 1 - truth


def _select(context: NodeContext, condition: Dim, chosen: Dim, otherwise: Dim) -> Dim | None:
    if isinstance(condition, int) or chosen == otherwise:
        return chosen if condition else otherwise
    # Where(a == 1, b, a) is how a broadcast dim is spelled.
    test = producer(context.node.inputs[0], "Equal")
    if test and test.inputs[0] is context.node.inputs[2] and np.array_equal(getattr(test.inputs[1], "values", 0), [1]):
        return ex.broadcast(chosen, otherwise) if context.facts.broadcast_together(chosen, otherwise) else None
    return None


_INTEGER: dict[str, Callable[[NodeContext, Dim, Dim], Dim | None]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _truncate,
    "Mod": _modulo,
    "Pow": lambda _, a, b: ex.product([a] * b) if isinstance(b, int) and 0 <= b <= 4 else None,
    "Min": lambda context, a, b: context.facts.minimum(a, b),
    "Max": lambda context, a, b: context.facts.maximum(a, b),
    "Equal": lambda context, a, b: _negate(_differs(context, a, b)),
    "Greater": _exceeds,
    "Less": lambda context, a, b: _exceeds(context, b, a),
    "GreaterOrEqual": lambda context, a, b: _negate(_exceeds(context, b, a)),
    "LessOrEqual": lambda context, a, b: _negate(_exceeds(context, a, b)),
    "And": lambda _, a, b: a * b,
    "Or": lambda _, a, b: a + b - a * b,
}


def _note_comparison(context: NodeContext, left: Info, right: Info) -> None:
    """Sliding windows and position buckets compare a range with a constant: probe both sides of it."""
    for varying, fixed in ((left, right), (right, left)):
        extremes, limit = varying.extremes(), fixed.extremes()
        if extremes and limit and limit[0] == limit[1] and varying.denominator == fixed.denominator == 1:
            for end in extremes:
                context.facts.note_threshold(end - limit[0])


def _shifted_span(context: NodeContext, left: Info, right: Info) -> tuple[Dim, Dim] | None:
    a, b = left.extremes(), right.extremes()
    if a is None or b is None or left.shape is None or right.shape is None:
        return None
    # The extremes meet only if the operands vary along different axes.
    if not all(1 in dims for dims in zip(left.shape[::-1], right.shape[::-1], strict=False)):
        if a[0] != a[1] and b[0] != b[1]:
            return None
    return (a[0] + b[0], a[1] + b[1]) if context.node.op == "Add" else (a[0] - b[1], a[1] - b[0])


def _rational(context: NodeContext, infos: list[Info], shape: Shape) -> Info | None:
    """Float arithmetic on dims, as in `int(length / 2)`, followed only while float32 does it exactly."""
    op = context.node.op
    if op not in ("Add", "Sub", "Mul", "Div") or not any(info.is_symbolic for info in infos):
        return None
    operands = []
    for info in infos:
        if info.constant is not None and info.constant.size == 1 and np.isfinite(info.constant).all():
            number = Fraction(float(info.constant.reshape(())))
            info = Info(value=np.array(number.numerator, object), denominator=number.denominator)
        column = _spread(Info(value=info.value), shape)
        inexact = info.denominator & (info.denominator - 1) or info.denominator > _EXACT_DENOMINATOR
        if column is None or inexact:
            return None
        operands.append((column, info.denominator))
    (left, below_left), (right, below_right) = operands
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if op == "Div":
        if not isinstance(divisor := right[0], int) or divisor <= 0 or any(item != divisor for item in right):
            return None
        return of_elements([a * below_right for a in left], sizes, infos[0].dtype, below_left * divisor)
    sign = -1 if op == "Sub" else 1
    results = [
        a * b if op == "Mul" else a * below_right + b * below_left * sign for a, b in zip(left, right, strict=True)
    ]
    return of_elements(results, sizes, infos[0].dtype, below_left * below_right)
