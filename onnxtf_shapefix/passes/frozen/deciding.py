"""Settle the literals that the equations leave open, or list their readings. Nothing is guessed silently.

x[seq] -> Slice(0, a), a = 13 of 13   becomes   a = seq
x[seq] -> Slice(0, a), a = 6 of 13    becomes   a question: 6, seq - 7 or seq // 2
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_graphsurgeon as gs

from ...errors import BadInputError
from ...results import FrozenNode
from ...shapes import expr as ex
from ...shapes.context import NodeContext
from ...shapes.expr import Dim
from .equations import Equations, Origin
from .lifting import Operand, Tracer


class Choices:
    """The user's --reading flags, and the questions that they leave unanswered."""

    def __init__(self, readings: Mapping[str, int]) -> None:
        self.readings = readings
        self.asked: list[str] = []
        self.undecided: list[FrozenNode] = []

    def pick(self, node: gs.Node, frozen: str, readings: Sequence[str]) -> int:
        """Without an answer the first reading is taken, only so that the other questions can be found too."""
        key, repeat = node.name, 1
        while key in self.asked:
            key = f"{node.name}#{(repeat := repeat + 1)}"
        self.asked.append(key)
        if key not in self.readings:
            self.undecided.append(FrozenNode(key, node.op, frozen, list(readings)))
            return 0
        if not 1 <= self.readings[key] <= len(readings):
            raise BadInputError(
                f"--reading {key}={self.readings[key]}: choose from 1 to {len(readings)} ({'; '.join(readings)})."
            )
        return self.readings[key] - 1


def decide(tracer: Tracer, choices: Choices) -> None:
    equations = tracer.equations
    for operand in tracer.operands:
        if (operand.context.node.op, operand.index) == ("Slice", 2):
            _follow_whole_slices(tracer, operand.context)
    for operand in tracer.operands:
        step = {"Slice": _slice_bounds, "Split": _split_sizes, "Reshape": _cuts}.get(operand.context.node.op)
        if step:
            step(tracer, operand, choices)
    for name, origin in equations.origins.items():
        if origin in (Origin.WEIGHT, Origin.INPUT) and name not in equations.solution:
            equations.keep(ex.symbol(name))
    for node, dim in tracer.generated:
        if equations.open_names(dim):
            _untied(tracer, node, dim, choices)


def _settle(equations: Equations, dim: Dim, value: Dim) -> None:
    equations.equate(dim, value)
    equations.propagate()


def _untied(tracer: Tracer, node: gs.Node, dim: Dim, choices: Choices) -> None:
    """A size that is tied to no input and no weight. If it equals a traced size, the graph cannot say why."""
    equations = tracer.equations
    value = equations.value(dim) or 0
    meanings = [length for length, size in tracer.lengths().items() if size == value] if value > 1 else []
    meanings += [
        ex.symbol(name) + value - size for name, size in equations.frozen.items() if size > 3 and abs(value - size) == 1
    ]
    readings = list(dict.fromkeys([value, *meanings]))
    if len(readings) > 1:
        _settle(equations, dim, readings[choices.pick(node, f"a size of {value}", list(map(str, readings)))])
    equations.keep(dim)


def _is_anchored(tracer: Tracer, dim: Dim) -> bool:
    """Whether an axis of a weight or a static one of an input depends on it, so that it cannot vary."""
    equations = tracer.equations
    names = set(equations.open_names(dim))
    fixed = (name for name, origin in equations.origins.items() if origin in (Origin.WEIGHT, Origin.INPUT))
    return any(names.intersection(equations.open_names(ex.symbol(name))) for name in fixed)


def _sliced_axes(operand: Operand) -> list[Dim]:
    shape = operand.context.shape()
    return [shape[axis] for axis in operand.context.axes(3, len(shape)) or range(len(operand.lifted))]


def _follow_whole_slices(tracer: Tracer, context: NodeContext) -> None:
    """If mask[:, :seq] took the whole axis when traced, then the mask was made that long, and grows with seq."""
    equations, result = tracer.equations, tracer.analysis.info(context.node.outputs[0]).shape or ()
    for whole, part in zip(context.shape(), result, strict=False):
        if equations.open_names(whole) and equations.follows_frozen(part) and not equations.open_names(part):
            _settle(equations, whole, part)  # ignored unless the two were equal when traced


def _close(tracer: Tracer, dim: Dim, choices: Choices) -> None:
    """Settle an axis that is about to be cut, since the cut's meaning depends on it."""
    equations = tracer.equations
    traced = (
        {size + offset for size in tracer.lengths().values() for offset in (-1, 0, 1)}
        if equations.open_names(dim)
        else ()
    )
    for maker, made in tracer.generated if traced else ():
        related = equations.value(made) in traced and set(equations.open_names(made)) & set(equations.open_names(dim))
        if related and not equations.follows_frozen(made) and not _is_anchored(tracer, made):
            _untied(tracer, maker, made, choices)
    equations.keep(dim)


def _slice_bounds(tracer: Tracer, operand: Operand, choices: Choices) -> None:
    if operand.index == 1:
        return  # both bounds are settled when the ends come up
    context, equations = operand.context, tracer.equations
    for length, start, end in zip(_sliced_axes(operand), context.ints(1), operand.lifted, strict=True):
        _close(tracer, length, choices)
        length, size = equations.resolve(length), equations.value(length) or 0
        if not equations.follows_frozen(length):
            equations.keep(start)
            is_table = any(carrier.context is context for carrier in tracer.carriers)
            if is_table and equations.open_names(end) and not _is_anchored(tracer, end):
                _untied(tracer, context.node, end, choices)
            equations.keep(end)
            continue
        if equations.value(end) == size and equations.open_names(end):
            _settle(equations, end, length)
        for bound in (start, end):
            value = equations.value(bound) or 0
            # 0 and 1 are "the first", and a negative bound counts from the end already.
            if equations.open_names(bound) and (value > 1 or 0 < value == size - 1 or value == -size):
                moving = -length if value < 0 else length - (size - value)
                readings = [value, moving, *[length // 2] * (value == size // 2)]
                _settle(
                    equations,
                    bound,
                    readings[
                        choices.pick(
                            context.node, f"a bound of {value} on an axis of {length}", list(map(str, readings))
                        )
                    ],
                )
            equations.keep(bound)


def _split_sizes(tracer: Tracer, operand: Operand, choices: Choices) -> None:
    context, equations = operand.context, tracer.equations
    _close(tracer, length := context.shape()[context.axis()], choices)
    length, values = equations.resolve(length), [equations.value(dim) or 0 for dim in operand.lifted]
    unsettled = [index for index, dim in enumerate(operand.lifted) if equations.open_names(dim)]
    if equations.follows_frozen(length) and unsettled:
        current = [values[i] if i in unsettled else equations.resolve(dim) for i, dim in enumerate(operand.lifted)]
        readings = [[*current[:i], length - sum(current) + current[i], *current[i + 1 :]] for i in unsettled]
        count = len(values)
        for chunk in (length // count, ex.ceil_div(length, count)):  # equal parts, the last taking the rest
            if len(unsettled) == count and set(values[:-1]) == {equations.value(chunk)}:
                readings.append([*[chunk] * (count - 1), length - chunk * (count - 1)])
        for dim, size in zip(
            operand.lifted,
            readings[choices.pick(context.node, f"sizes {values}", list(map(str, readings)))],
            strict=True,
        ):
            _settle(equations, dim, size)
    for dim in operand.lifted:
        equations.keep(dim)


def _cuts(tracer: Tracer, operand: Operand, choices: Choices) -> None:
    equations = tracer.equations
    for pieces, whole in operand.cuts:
        if not equations.follows_frozen(whole) and not (equations.open_names(whole) and _may_follow(equations, whole)):
            continue
        _close(tracer, whole, choices)
        for place, piece in pieces:
            if isinstance(written := operand.written[place], ex.Expr) and operand.lifted[place] == piece:
                _settle(equations, piece, written)  # the exporter kept this one dynamic
        unsettled = [(place, piece) for place, piece in pieces if equations.open_names(piece)]
        moving = [piece for place, piece in unsettled if operand.written[place] == -1]
        if len(unsettled) > 1 and not moving and equations.follows_frozen(whole):
            sizes = [equations.value(piece) for _, piece in unsettled]
            readings = [f"axis {place} grows with {equations.resolve(whole)}" for place, _ in unsettled]
            moving = [
                unsettled[choices.pick(operand.context.node, f"{equations.resolve(whole)} cut into {sizes}", readings)][
                    1
                ]
            ]
        for _, piece in unsettled:
            if piece not in moving and equations.open_names(piece):
                _settle(equations, piece, equations.value(piece) or 0)


def _may_follow(equations: Equations, dim: Dim) -> bool:
    return any(equations.origins[name] == Origin.BOUND for name in equations.open_names(dim))
