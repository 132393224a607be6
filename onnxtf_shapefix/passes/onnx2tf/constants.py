"""Keep onnx2tf from rearranging constants.

    before   Expand(constant, shape)                              x * 2 -> * 3
    after    Expand(Reshape(Identity(constant as a matrix)), .)   x * 2 -> Identity -> * 3

It takes a constant for channels-first data unless another operand says otherwise, and permutes any but a matrix.
It takes the results of some operators for transposed. And it merges neighbouring arithmetic, not always rightly.
"""

from __future__ import annotations

from functools import partial

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.operators import Trait, has
from ...ir.rewrite import rewrite_nodes
from ...results import Change

_TAKEN_FOR_TRANSPOSED = ("ConstantOfShape", "RandomNormal", "RandomUniform")
_MERGED = ({"Add", "Sub"}, {"Mul", "Div"})


def fence_constants(analysis: Analysis) -> list[Change]:
    return rewrite_nodes(analysis.model, _fence, "fence")


def _fence(builder: Builder, node: gs.Node) -> Change | None:
    at_risk = _at_risk(node)
    for index in at_risk:
        constant = node.inputs[index]
        node.inputs[index] = builder.once(constant.name, partial(_computed, builder, constant))
    if node.op in _TAKEN_FOR_TRANSPOSED or _would_merge(node):
        result = node.outputs[0]
        node.outputs[0] = builder.model.variable(node.name)
        builder.keep(node)
        builder.op("Identity", node.outputs[0], out=result)
    elif not at_risk:
        return None
    return Change("constants", node.name, "is set apart from its constants or its neighbour")


def _at_risk(node: gs.Node) -> list[int]:
    constants = [index for index, tensor in enumerate(node.inputs) if isinstance(tensor, gs.Constant)]
    if node.op == "Loop":
        return [index for index in constants if index >= 2]
    if node.op == "Concat":
        return constants if len(constants) == len(node.inputs) or len(node.inputs) == 2 else []
    if 0 not in constants or node.op in ("ConstantOfShape", "Range"):
        return []
    if has(node, Trait.BROADCASTS) or node.op in ("Gather", "MatMul"):  # any computed operand settles the layout
        return [0] if len(constants) == len(node.inputs) else []
    return [] if node.op == "Identity" and len(node.inputs[0].shape) in (0, 2) else [0]


def _computed(builder: Builder, constant: gs.Tensor) -> gs.Variable:
    """Return the constant as the result of a node, which onnx2tf does not rearrange."""
    assert isinstance(constant, gs.Constant)
    values = constant.values
    if values.ndim in (0, 2):
        return builder.op("Identity", constant)
    # The handler reads a constant 0 in the target as "copy this dim".
    target = values.shape if values.size else _computed(builder, builder.tensor(values.shape))
    return builder.op("Reshape", builder.op("Identity", values.reshape(1, -1)), target, allowzero=1)


def _would_merge(node: gs.Node) -> bool:
    family = next((ops for ops in _MERGED if node.op in ops), set())
    return any(consumer.op in family for consumer in node.outputs[0].outputs)
