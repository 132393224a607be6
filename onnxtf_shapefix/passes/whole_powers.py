"""-rtpo pow: for a delegate that has no power.

before   Pow(x, 5)                       Pow(x, -2)
after    s = x * x;  x * (s * s)         1 / (x * x)
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import analyse
from ..ir.model import Builder, Model, all_graphs, detach
from ..results import Change

STEP = "whole powers"


def multiply_out_powers(model: Model) -> list[Change]:
    analysis, changes = analyse(model), []
    for graph in all_graphs(model.graph):
        builder = Builder(model, "power")
        for node in graph.nodes:
            if node.op != "Pow":
                builder.nodes.append(node)
                continue
            base, exponent = analysis.info(node.inputs[0]), analysis.info(node.inputs[1]).constant
            is_number = exponent is not None and exponent.size == 1 and exponent.ndim <= len(base.shape or ())
            count = float(exponent.item()) if exponent is not None and is_number else 0.0
            if not count or not count.is_integer() or base.dtype is None:
                builder.nodes.append(node)
                changes.append(Change(STEP, node.name, "its exponent is no whole constant", declined=True))
                continue
            product, result = _power(builder, node.inputs[0], int(abs(count))), node.outputs[0]
            detach(node)
            builder.op(*(("Identity",) if count > 0 else ("Div", np.ones([], base.dtype))), product, out=result)
            changes.append(Change(STEP, node.name, f"the power of {count:g} is multiplied out"))
        graph.nodes = builder.nodes
    return changes


def _power(builder: Builder, x: gs.Tensor, count: int) -> gs.Tensor:
    squares = [x]
    while len(squares) < count.bit_length():
        squares.append(builder.op("Mul", squares[-1], squares[-1]))
    factors = [square for bit, square in enumerate(squares) if count >> bit & 1]
    return reduce(lambda a, b: builder.op("Mul", a, b), factors)
