"""A window or a block that is wider than the traced length masks nothing, so the file does not show it.

Softmax(scores[seq, seq])   stays, assumed; or, if true answers say so,
                            becomes   Softmax(Where(|row - column| < 16, scores, -inf))
"""

from __future__ import annotations

import numpy as np

from ...analysis.shapes.context import NodeContext
from ...ir.operators import Trait, has
from .choices import Choices
from .equations import Equations
from .graph_edits import Editor


def read_reach(context: NodeContext, equations: Equations, choices: Choices, editor: Editor) -> None:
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
    readings: dict[str, tuple[str, int] | None] = {"no window or block limits them at greater lengths": None}
    for reach in (reach for reach in choices.guess.reaches if is_softmax and reach >= size):
        readings |= {f"a {form} of {reach}": (form, reach) for form in ("window", "block")}
    if not (limit := choices.ask(node, "attention scores", readings, "window")):
        return
    (form, reach), site = limit, editor.before(node)
    # With a cache, the queries are the last of the keys.
    queries, keys = site.op("Add", site.positions(rows, 0, 2), site.size(columns - rows)), site.positions(columns, 1, 2)
    if form == "window":
        inside = site.op("Less", site.op("Abs", site.op("Sub", queries, keys)), reach)
    else:
        inside = site.op("Equal", site.op("Div", queries, reach), site.op("Div", keys, reach))
    node.inputs[0] = site.op("Where", inside, node.inputs[0], np.asarray(-np.inf, context.info().dtype))
    site.record("no mask", f"a {form} of {reach}")
