"""QLinearConv and its kin have the shape of their float form."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ....ir.operators import OPERATORS, Trait, declare, operator_of
from ..context import NodeContext, UnknownError
from ..info import Info

_FLOAT = np.dtype(np.float32)


def integer_operator(context: NodeContext) -> Info:
    form = operator_of(context.node).float_form
    assert form
    starts = form.quantised_operands(len(context.inputs))
    dtype = context.info(starts[0]).dtype if context.has(form.result_scale) else _FLOAT
    if context.has(form.result_scale + 1):
        dtype = context.info(form.result_scale + 1).dtype
    if context.attr("channels_last"):
        return Info(dtype)
    operands = [*context.inputs[: form.plain], *(Info(_FLOAT, context.info(start).shape) for start in starts)]
    in_floats = NodeContext(
        gs.Node(form.op, context.node.name, context.node.attrs), operands, context.facts, context.opset
    )
    try:
        result = context.analyser.apply_rule(in_floats)
    except UnknownError:
        return Info(dtype)
    return Info(dtype, result.shape if isinstance(result, Info) else tuple(result))


for (_domain, _op), _operator in OPERATORS.items():
    if _operator.float_form:
        declare(_op, Trait.LEFT_TO_ONNX2TF, _domain, rule=integer_operator)
