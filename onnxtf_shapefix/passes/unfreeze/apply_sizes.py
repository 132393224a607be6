"""Write the solved sizes back into the graph, then the constants and the numbers that follow them.

Reshape(x, [1, 13, 4, 8])   becomes   Reshape(x, Concat(1, Shape(input)[1], 4, 8))
Pad(x, [0, 3]), up to 16    becomes   Pad(x[:16], [0, 16 - seq]), which raises past 16
"""

from __future__ import annotations

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from ...ir.model import set_operands
from ..shape_operands import SHAPE_OPS
from .ambiguities import Resolver
from .attention import resolve_attention_window
from .constants.rebuild import Constants
from .equations import Equations
from .graph_edits import Editor, NodeRewriter
from .pooling import Pool, pool_adaptively
from .scalars import Scalars
from .scaling_formulas import is_round
from .size_propagation import Operand, SizePropagator


def rebuild(propagator: SizePropagator, resolver: Resolver, editor: Editor) -> None:
    equations, scalars = propagator.equations, Scalars(propagator, resolver)
    Constants(propagator, resolver, editor).rebuild()
    for operand in propagator.operands:
        _write_operand(editor.before(operand.context.node), operand, propagator)
    scalars.rewrite(editor)
    for context in propagator.contexts:
        resolve_attention_window(context, equations, resolver, editor)
        if context.node.op == "Resize":
            _check_resize_scales(context, equations, resolver)
    for pool in propagator.size_uses:
        if isinstance(pool, Pool) and pool.is_adaptive:
            pool_adaptively(editor.before(pool.context.node), pool, equations.resolve(pool.length))


def _write_operand(rewriter: NodeRewriter, operand: Operand, propagator: SizePropagator) -> None:
    node, equations = rewriter.node, propagator.equations
    written, solved = equations.settled(operand.written), equations.settled(operand.symbolic)
    if not all(map(ex.is_known, solved)) or all(old in (new, -1) for old, new in zip(written, solved, strict=True)):
        return
    if node.op == "Pad":
        _forbid_cropping(rewriter, operand.context, equations.settled(operand.context.shape()), solved)
    info = propagator.analysis.info(node.inputs[operand.index])
    shape = [size or 0 for size in info.static_shape or ()]
    set_operands(node, operand.index, [rewriter.editor.arithmetic.tensor(solved, shape, info.dtype)])
    if node.op == "Reshape":
        node.attrs["allowzero"] = 1
    rewriter.record(str(written), str(solved), is_shape_operand=node.op in SHAPE_OPS)


def _forbid_cropping(rewriter: NodeRewriter, context: NodeContext, shape: list[Dim], amounts: list[Dim]) -> None:
    """Padding up to a fixed length turns negative past it, and would cut the input silently."""
    axes = list(context.axes(3, len(shape)) or range(len(shape)))
    for axis, amount in zip(axes * 2, amounts, strict=True):
        if isinstance(amount, ex.Expr) and isinstance(limit := amount + shape[axis], int):
            rewriter.node.inputs[0] = rewriter.capped(rewriter.node.inputs[0], shape, axis, 0, limit)


def _check_resize_scales(context: NodeContext, equations: Equations, resolver: Resolver) -> None:
    """A scale of 16 / 12 was computed to reach a size."""
    scales, shape = context.info(2).constant if context.has(2) else None, context.info().shape or ()
    for axis, scale in zip(context.attr("axes") or range(len(shape)), () if scales is None else scales, strict=False):
        if shape and equations.follows_frozen(shape[axis]) and not is_round(float(scale), 2):
            resolver.choose(context.node, f"a scale of {scale:g}", {f"{scale:g}": None})
