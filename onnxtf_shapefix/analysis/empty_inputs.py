"""Find the input dims that must not reach a convolution or a pooling at 0.

Those kernels give an empty batch a wrong shape in every runtime, and in LiteRT they can crash the process. Padding
each one's operand would slow every call, so the inputs are dealt with once, at the start of the graph.
"""

from __future__ import annotations

import contextlib

import onnx_graphsurgeon as gs

from ..ir.capabilities import Can
from ..ir.operators import Trait, has
from .shapes import expr as ex
from .shapes.analysis import Analysis

_POOLS = ("AveragePool", "LpPool", "MaxPool", "QLinearAveragePool")


def slides_a_window(node: gs.Node) -> bool:
    return has(node, Trait.CONVOLVES) or node.op in (*_POOLS, "FusedConv")


def nonempty_dims(analysis: Analysis, can: Can) -> list[str]:
    """Name the dims that the main graph's windows never see at 0.

    Where sizes may be computed late, such a dim is padded to 1, which needs every output to be empty with it.
    Elsewhere the graph raises.
    """
    graph = analysis.model.graph
    operands = [node.inputs[0] for node in graph.nodes if slides_a_window(node)]
    found = [dim for dim in analysis.dims.places if any(_is_empty_with(analysis, tensor, dim) for tensor in operands)]
    if Can.LATE_SIZES not in can:
        return found
    allowed = [dim for dim in found if not analysis.facts.at_least(ex.symbol(dim), 1)]
    return [dim for dim in allowed if all(_is_empty_with(analysis, tensor, dim) for tensor in graph.outputs)]


def _is_empty_with(analysis: Analysis, tensor: gs.Tensor, dim: str) -> bool:
    """Whether the tensor has no elements when this input dim is 0, whatever the others are."""
    with contextlib.suppress(ZeroDivisionError):
        sizes = filter(ex.is_known, analysis.info(tensor).shape or ())
        return any(dim in ex.symbols(size) and ex.substitute(size, {dim: 0}) == 0 for size in sizes)
    return False
