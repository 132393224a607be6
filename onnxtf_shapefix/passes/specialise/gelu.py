"""Put Gelu back together where an exporter spelled it out. LiteRT has a kernel for it, and needs 20 operators for Erf.

before   x * (Erf(x / sqrt(2)) + 1) * 0.5,  in any order of its factors
after    Gelu(x)
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import producer
from ...ir.rewrite import rewrite_nodes


def fuse_gelu(analysis: Analysis) -> None:
    def fuse(builder: Builder, node: gs.Node) -> None:
        if node.op == "Mul" and (x := _argument(node)) is not None and analysis.info(x).dtype == np.float32:
            builder.replace(node, builder.op("Gelu", x))

    rewrite_nodes(analysis.model, fuse, main_graph_only=True)
    analysis.model.graph.cleanup()


def _argument(last: gs.Node) -> gs.Tensor | None:
    """Return x, if this Mul ends the formula."""
    for inner, outer in (last.inputs, reversed(last.inputs)):
        factors = [*first.inputs, outer] if (first := producer(inner, "Mul")) else []
        others = [factor for factor in factors if not _is_number(factor, 0.5)]
        for x, total in (others, others[::-1]) if len(others) == 2 else ():
            erf = producer(_without(producer(total, "Add"), 1), "Erf")
            if erf and _unscaled(erf.inputs[0]) is x:
                return x
    return None


def _unscaled(tensor: gs.Tensor) -> gs.Tensor | None:
    if (quotient := producer(tensor, "Div")) and _is_number(quotient.inputs[1], math.sqrt(2)):
        return quotient.inputs[0]
    return _without(producer(tensor, "Mul"), math.sqrt(0.5))


def _without(node: gs.Node | None, number: float) -> gs.Tensor | None:
    """Return the other operand of a node that has this number as one."""
    others = [tensor for tensor in node.inputs if not _is_number(tensor, number)] if node else []
    return others[0] if len(others) == 1 else None


def _is_number(tensor: gs.Tensor, number: float) -> bool:
    if not isinstance(tensor, gs.Constant) or tensor.values.ndim:
        return False
    return math.isclose(float(tensor.values), number, rel_tol=2e-7)
