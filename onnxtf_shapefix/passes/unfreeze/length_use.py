"""Whether a model's values depend on how long its input is, and not only on each one's own position.

Interpolated positions do, and so do a scale of log(length) and a mean over the axis. Padding the input then
changes the right answer, whatever the padding holds.
"""

from __future__ import annotations

from collections.abc import Iterable, Set

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.context import NodeContext, UnknownError
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.rules.indexing import slice_cuts
from ...analysis.shapes.rules.reductions import reduced_axes
from ...ir.model import all_nodes
from ...ir.operators import Trait, has, operator_of
from .scalars import VALUE_OPERANDS
from .scale_factors import varying_tensors

_SUMS_OF_AN_IMAGE = ("GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization")


def computes_with_length(analysis: Analysis, lengths: Set[str]) -> bool:
    nodes = list(all_nodes(analysis.model.graph))
    varying = varying_tensors(analysis.model.graph.inputs, nodes)
    for node in nodes:
        if analysis.info(node.outputs[0]).value is not None:
            continue  # arithmetic on sizes
        try:
            dims = list(_dims_used(analysis.context(node), on_data=node.outputs[0].name in varying))
        except UnknownError:
            continue
        if any(ex.symbols(dim) & lengths for dim in dims):
            return True
    return False


def _dims_used(context: NodeContext, on_data: bool) -> Iterable[Dim]:
    """The sizes that the values of a node's result depend on."""
    node = context.node
    data_operands = range(min(operator_of(node).data_operands, len(context.inputs)))
    for index in filter(context.has, (*data_operands, *VALUE_OPERANDS.get(node.op, ()))):
        yield from context.info(index).elements() or ()
    if node.op == "Resize" and context.has(3):
        for source, target in zip(context.shape()[::-1], context.ints(3)[::-1], strict=False):
            yield from () if source == target else (source, target)
    elif node.op == "Slice":
        yield from (cut.start for cut in slice_cuts(context))
    elif node.op == "Gather" and (extremes := context.info(1).extremes()) and not context.facts.at_least(extremes[0]):
        yield context.shape()[context.axis()]
    elif node.op in _SUMS_OF_AN_IMAGE:
        yield from context.shape()[2:]
    elif on_data and node.op in ("ReduceSum", "Softmax"):
        return  # a mask can keep the padding out of these
    elif has(node, Trait.REDUCES):
        yield from (context.shape()[axis] for axis in reduced_axes(context))
    elif node.op == "Softmax":
        yield context.shape()[context.axis(-1)]
