"""Write the solved sizes back into the graph, then the constants and the numbers that follow them.

Reshape(x, [1, 13, 4, 8])   becomes   Reshape(x, Concat(1, Shape(input)[1], 4, 8))
Pad(x, [0, 3]), up to 16    becomes   Pad(x[:16], [0, 16 - seq]), which raises past 16
"""

from __future__ import annotations

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from ...ir.model import set_operands
from .attention import read_reach
from .choices import Choices
from .constants.rebuild import Constants
from .equations import Equations
from .graph_edits import Editor, Site
from .pooling import Pool, pool_adaptively
from .scalars import Scalars
from .scaling_formulas import is_round
from .size_propagation import Operand, Tracer


def rebuild(tracer: Tracer, choices: Choices, editor: Editor) -> None:
    equations, scalars = tracer.equations, Scalars(tracer, choices)
    Constants(tracer, choices, editor).rebuild()
    for operand in tracer.operands:
        _write_operand(editor.before(operand.context.node), operand, tracer)
    scalars.rewrite(editor)
    for context in tracer.contexts:
        read_reach(context, equations, choices, editor)
        if context.node.op == "Resize":
            _read_scales(context, equations, choices)
    for pool in tracer.sites:
        if isinstance(pool, Pool) and pool.is_adaptive:
            pool_adaptively(editor.before(pool.context.node), pool, equations.resolve(pool.length))


def _write_operand(site: Site, operand: Operand, tracer: Tracer) -> None:
    node, equations = site.node, tracer.equations
    written, solved = equations.settled(operand.written), equations.settled(operand.lifted)
    if not all(map(ex.is_known, solved)) or all(old in (new, -1) for old, new in zip(written, solved, strict=True)):
        return
    if node.op == "Pad":
        _forbid_cropping(site, operand.context, equations.settled(operand.context.shape()), solved)
    info = tracer.analysis.info(node.inputs[operand.index])
    shape = [size or 0 for size in info.static_shape or ()]
    set_operands(node, operand.index, [site.editor.arithmetic.tensor(solved, shape, info.dtype)])
    if node.op == "Reshape":
        node.attrs["allowzero"] = 1
    site.record(str(written), str(solved))


def _forbid_cropping(site: Site, context: NodeContext, shape: list[Dim], amounts: list[Dim]) -> None:
    """Padding up to a fixed length turns negative past it, and would cut the input silently."""
    axes = list(context.axes(3, len(shape)) or range(len(shape)))
    for axis, amount in zip(axes * 2, amounts, strict=True):
        if isinstance(amount, ex.Expr) and isinstance(limit := amount + shape[axis], int):
            site.node.inputs[0] = site.capped(site.node.inputs[0], shape, axis, 0, limit)


def _read_scales(context: NodeContext, equations: Equations, choices: Choices) -> None:
    """A scale of 16 / 12 was computed to reach a size."""
    scales, shape = context.info(2).constant if context.has(2) else None, context.info().shape or ()
    for axis, scale in zip(context.attr("axes") or range(len(shape)), () if scales is None else scales, strict=False):
        if shape and equations.follows_frozen(shape[axis]) and not is_round(float(scale), 2):
            choices.ask(context.node, f"a scale of {scale:g}", {f"{scale:g}": None})
