"""Keep convolutions as convolutions, and tell onnx2tf exactly where the channels are last.

    before   x -> Conv -> Relu -> Conv -> y
    after    x -> Reshape([0, C, 0, 0]) -> Conv -> Relu -> Conv -> Transpose([0, 1, 2, 3]) -> y

In ONNX the new nodes do nothing. onnx2tf moves the channels last where a Conv's input has just the shape
that the file declares, which the Reshape sees to. It moves them back at a Transpose whose input has not.
These are the only tensors inside the model whose shapes are declared.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import Model
from ...ir.operators import Trait, has
from ...ir.rewrite import rewrite_nodes
from ...results import Change
from .refusal import refusal


class ChannelsLast(NamedTuple):
    """A tensor that in ONNX equals another, and that onnx2tf holds with the channels last."""

    tensor: gs.Variable
    channels: int
    rank: int


def mark_convolutions(analysis: Analysis) -> list[Change]:
    def mark(builder: Builder, node: gs.Node) -> Change | None:
        moved = builder.once("channels last", dict[str, ChannelsLast])
        if node.op == "Conv":
            channels, rank = _enter(builder, node, moved)
        elif _can_stay(analysis, node, moved):
            _, channels, rank = next(moved[tensor.name] for tensor in node.inputs if tensor.name in moved)
        else:
            return None
        result = node.outputs[0]
        node.inputs = [moved[tensor.name].tensor if tensor.name in moved else tensor for tensor in node.inputs]
        node.outputs[0] = inner = analysis.model.variable(result.name)
        builder.keep(node)
        moved[result.name] = ChannelsLast(inner, channels, rank)
        # The way back is dropped later if nothing takes it.
        marked = _declared(analysis.model, builder.op("Identity", inner), channels, rank)
        builder.op("Transpose", marked, perm=list(range(rank)), out=result)
        return Change("convolutions", node.name, "is marked as channels-last") if node.op == "Conv" else None

    return rewrite_nodes(analysis.model, mark, "channels")


def _declared(model: Model, tensor: gs.Variable, channels: int, rank: int) -> gs.Variable:
    """Declare a tensor's channels. No two dims share a name, which would tell onnxruntime that they are equal."""
    tensor.shape = [channels if axis == 1 else model.tensor_names.claim("size") for axis in range(rank)]
    return tensor


def _enter(builder: Builder, node: gs.Node, moved: dict[str, ChannelsLast]) -> tuple[int, int]:
    """Mark a Conv's input, and return the channels and the rank of its result."""
    x, weights = node.inputs[:2]
    if not isinstance(weights, gs.Constant):
        raise refusal(node, "its weights are computed")
    outputs, per_group, *kernel = weights.shape
    channels, rank = per_group * node.attrs.get("group", 1), len(kernel) + 2
    if x.name not in moved:
        pinned = builder.op("Reshape", x, [0, channels, *[0] * len(kernel)])
        node.inputs[0] = _declared(builder.model, pinned, channels, rank)
    return outputs, rank


def _can_stay(analysis: Analysis, node: gs.Node, moved: dict[str, ChannelsLast]) -> bool:
    """Whether the node works in any layout, as activations and residual sums do."""
    tensors = [tensor for tensor in node.inputs if not (isinstance(tensor, gs.Constant) and not tensor.shape)]
    if not has(node, Trait.ELEMENTWISE) or any(tensor.name not in moved for tensor in tensors):
        return False
    return len({analysis.info(tensor).shape for tensor in tensors}) == 1
