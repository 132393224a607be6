"""QLinearConv and its kin have the shape of their float form."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ....ir.operators import OPERATORS, Trait, declare, operator_of
from ..context import NodeContext, UnknownError
from ..info import Info

_FLOAT = np.dtype(np.float32)


def integer_operator(c: NodeContext) -> Info:
    form = operator_of(c.node).float_form
    assert form
    starts = form.quantised_operands(len(c.inputs))
    dtype = c.info(starts[0]).dtype if c.has(form.result_scale) else _FLOAT
    if c.has(form.result_scale + 1):
        dtype = c.info(form.result_scale + 1).dtype
    if c.attr("channels_last"):
        return Info(dtype)
    operands = [*c.inputs[: form.plain], *(Info(_FLOAT, c.info(start).shape) for start in starts)]
    in_floats = NodeContext(gs.Node(form.op, c.node.name, c.node.attrs), operands, c.facts, c.opset)
    try:
        result = c.analyser.apply_rule(in_floats)
    except UnknownError:
        return Info(dtype)
    return Info(dtype, result.shape if isinstance(result, Info) else tuple(result))


for (_domain, _op), _operator in OPERATORS.items():
    if _operator.float_form:
        declare(_op, Trait.LEFT_TO_ONNX2TF, _domain, rule=integer_operator)
