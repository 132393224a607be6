"""Replace Pow with an integer exponent by products, for a delegate that lacks it (-rtpo pow).

before   Pow(x, 5)                       Pow(x, -2)
after    s = x * x;  x * (s * s)         1 / (x * x)
"""

from __future__ import annotations

from functools import partial, reduce

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.builder import Builder
from ..ir.model import Model
from ..ir.rewrite import rewrite_nodes
from ..results import Change
from .manager import Pass, PassManager

STEP = "whole powers"


def multiply_out_powers(model: Model) -> list[Change]:
    manager = PassManager(model)
    manager.run(Pass(STEP, lambda analysis: rewrite_nodes(model, partial(_multiply_out, analysis), "power")))
    return manager.changes


def _multiply_out(analysis: Analysis, builder: Builder, node: gs.Node) -> Change | None:
    if node.op != "Pow":
        return None
    base, exponent = analysis.info(node.inputs[0]), analysis.info(node.inputs[1]).constant
    is_number = exponent is not None and exponent.size == 1 and exponent.ndim <= len(base.shape or ())
    count = float(exponent.item()) if exponent is not None and is_number else 0.0
    if not count or not count.is_integer() or base.dtype is None:
        return Change(STEP, node.name, "its exponent is not a constant integer", declined=True)
    product = _power(builder, node.inputs[0], int(abs(count)))
    builder.replace(node, product if count > 0 else 1 / builder.value(product, base.dtype))
    return Change(STEP, node.name, f"the power of {count:g} is multiplied out")


def _power(builder: Builder, x: gs.Tensor, count: int) -> gs.Tensor:
    squares = [x]
    while len(squares) < count.bit_length():
        squares.append(builder.op("Mul", squares[-1], squares[-1]))
    factors = [square for bit, square in enumerate(squares) if count >> bit & 1]
    return reduce(lambda a, b: builder.op("Mul", a, b), factors)
