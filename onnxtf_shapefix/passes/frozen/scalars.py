"""Numbers that may be a traced size used as a value: the index of the last position, a mean's divisor.

Gather(x[seq], 12)          becomes   a question: 12 or seq - 1
Div(ReduceSum(x[seq]), 13)  becomes   a question: 13 or seq
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.model import producer
from ...ir.operators import Trait, names_with
from ...shapes import expr as ex
from ...shapes.context import NodeContext, UnknownError
from ...shapes.expr import Dim
from ...shapes.rules.reductions import reduced_axes
from .lifting import Tracer

_ARITHMETIC = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Min",
    "Max",
    "Clip",
    "Where",
    "TopK",
    "Trilu",
    "OneHot",
    "Loop",
    "Range",
    *names_with(Trait.COMPARES),
}
_POWERS = {1.0: "{}", -1.0: "1 / ({})", 0.5: "sqrt({})", -0.5: "1 / sqrt({})"}


@dataclass(frozen=True)
class Suspect:
    context: NodeContext
    index: int
    number: float
    meanings: list[tuple[Dim, float]]  # an expression, and the power that it is raised to

    def readings(self) -> list[str]:
        return [f"{self.number:g}", *(_POWERS[power].format(dim) for dim, power in self.meanings)]


def find_suspects(tracer: Tracer) -> Iterator[Suspect]:
    lengths = tracer.lengths()
    for context in tracer.contexts:
        for index, tensor in enumerate(context.node.inputs):
            values = tracer.analysis.info(tensor).constant
            if (
                values is None
                or values.size != 1
                or values.dtype.kind not in "if"
                or (context.node.op, index) == ("Range", 1)
            ):
                continue
            number = float(values.item())
            if (context.node.op, index) == ("Gather", 1):
                meanings = _index_meanings(tracer, context, int(number))
            else:
                meanings = (
                    _value_meanings(tracer, lengths, context, number, values.dtype.kind == "i")
                    if context.node.op in _ARITHMETIC
                    else []
                )
            if meanings:
                yield Suspect(context, index, number, meanings)


def _index_meanings(tracer: Tracer, context: NodeContext, index: int) -> list[tuple[Dim, float]]:
    equations = tracer.equations
    if context.info().shape is None or not equations.follows_frozen(
        length := equations.resolve(context.shape()[context.axis()])
    ):
        return []
    size = equations.value(length) or 0
    # The first two positions are class and distillation tokens far more often than "length - 12".
    if index < 0 or (index <= 1 and index != size - 1):
        return []
    return [(length - (size - index), 1.0), *[(length // 2, 1.0)] * (index == size // 2)]


def _value_meanings(
    tracer: Tracer, lengths: dict[Dim, int], context: NodeContext, number: float, integer: bool
) -> list[tuple[Dim, float]]:
    equations, meanings = tracer.equations, list[tuple[Dim, float]]()
    summed, contracted = _summed_over(tracer, context)
    if contracted and math.isclose(number**2, contracted):
        return []  # attention's scale
    for length in summed if context.node.op in ("Mul", "Div") else ():
        for dim in (length, length - 1):
            size = equations.value(dim) or 0
            meanings += [
                (dim, power) for power in _POWERS if size > 1 and math.isclose(number, size**power, rel_tol=1e-6)
            ]
    for length, size in lengths.items():
        # 1 and 2 are in every formula, GELU's for one; only a sum over the axis makes them suspects.
        offsets = (0, -1) if integer and size > 3 else (0,) if size > 2 else ()
        meanings += [
            ((length + offset) * int(math.copysign(1, number)), 1.0)
            for offset in offsets
            if abs(number) == size + offset
        ]
    return list(dict.fromkeys(meanings))


def _summed_over(tracer: Tracer, context: NodeContext) -> tuple[list[Dim], int | None]:
    """The frozen lengths that an operand was just summed over, and the static width if it was summed over that."""
    equations, lengths, width = tracer.equations, list[Dim](), None
    for tensor in context.node.inputs:
        while node := producer(tensor, "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose"):
            tensor = node.inputs[0]
        if not (node := producer(tensor, "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "MatMul", "Gemm")):
            continue
        source = tracer.analysis.context(node)
        try:
            dims = [source.shape()[axis] for axis in ([-1] if node.op in ("MatMul", "Gemm") else reduced_axes(source))]
        except UnknownError:
            continue
        dims = [equations.resolve(dim) for dim in dims]
        lengths += [dim for dim in (*dims, ex.product(dims)) if equations.follows_frozen(dim)]
        width = dims[0] if node.op == "MatMul" and isinstance(dims[0], int) else width
    return list(dict.fromkeys(lengths)), width
