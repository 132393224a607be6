"""Restore an attention window or block. One that is wider than the traced length masks nothing, so the file lacks it.

Softmax(scores[seq, seq])   stays, assumed; or, if expected outputs say so,
                            becomes   Softmax(Where(|row - column| < 16, scores, -inf))
"""

from __future__ import annotations

import numpy as np

from ...analysis.shapes.context import NodeContext
from ...ir.operators import Trait, has
from .ambiguities import Assumed, Resolver
from .equations import Equations
from .graph_edits import Editor


def resolve_attention_window(context: NodeContext, equations: Equations, resolver: Resolver, editor: Editor) -> None:
    node, shape = context.node, context.info().shape or ()
    if not has(node, Trait.ATTENDS) or len(shape) < 2:
        return
    rows, columns = (equations.resolve(dim) for dim in shape[-2:])
    is_softmax = node.op == "Softmax"
    if is_softmax and not (context.axis(-1) == len(shape) - 1 and equations.follows_frozen(columns)):
        return
    if not equations.follows_frozen(rows if is_softmax else shape[1] * rows):
        return
    size = equations.value(columns if is_softmax else rows) or 0
    candidates: dict[str, tuple[str, int] | None] = {"no window or block limits them at greater lengths": None}
    for window_size in resolver.selection.window_sizes:
        if is_softmax and window_size >= size:
            candidates |= {f"a {form} of {window_size}": (form, window_size) for form in ("window", "block")}
    if not (limit := resolver.choose(node, "attention scores", candidates, Assumed.WINDOW)):
        return
    form, window_size = limit
    rewriter = editor.before(node)
    # With a cache, the queries are the last of the keys.
    queries, keys = (
        rewriter.op("Add", rewriter.indices(rows, 0, 2), rewriter.dim(columns - rows)),
        rewriter.indices(columns, 1, 2),
    )
    if form == "window":
        inside = rewriter.op("Less", rewriter.op("Abs", rewriter.op("Sub", queries, keys)), window_size)
    else:
        inside = rewriter.op("Equal", rewriter.op("Div", queries, window_size), rewriter.op("Div", keys, window_size))
    node.inputs[0] = rewriter.op("Where", inside, node.inputs[0], np.asarray(-np.inf, context.info().dtype))
    rewriter.record("no mask", f"a {form} of {window_size}")
