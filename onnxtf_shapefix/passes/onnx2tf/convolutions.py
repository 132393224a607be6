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
from ...errors import ConversionError
from ...ir.model import Builder, Model, all_graphs, describe
from ...ir.operators import Trait, has
from ...results import Change


class ChannelsLast(NamedTuple):
    """A tensor that in ONNX equals another, and that onnx2tf holds with the channels last."""

    tensor: gs.Variable
    channels: int
    rank: int


def mark_convolutions(analysis: Analysis) -> list[Change]:
    changes = []
    for graph in all_graphs(analysis.model.graph):
        builder, moved = Builder(analysis.model, "channels"), dict[str, ChannelsLast]()
        for node in graph.nodes:
            if node.op == "Conv":
                channels, rank = _enter(builder, node, moved)
                changes.append(Change("convolutions", node.name, "is marked as channels-last"))
            elif _can_stay(analysis, node, moved):
                _, channels, rank = next(moved[tensor.name] for tensor in node.inputs if tensor.name in moved)
            else:
                builder.nodes.append(node)
                continue
            result = node.outputs[0]
            node.inputs = [moved[tensor.name].tensor if tensor.name in moved else tensor for tensor in node.inputs]
            node.outputs[0] = inner = analysis.model.variable(result.name)
            builder.nodes.append(node)
            moved[result.name] = ChannelsLast(inner, channels, rank)
            # The way back is dropped later if nothing takes it.
            marked = _declared(analysis.model, builder.op("Identity", inner), channels, rank)
            builder.op("Transpose", marked, perm=list(range(rank)), out=result)
        graph.nodes = builder.nodes
    return changes


def _declared(model: Model, tensor: gs.Variable, channels: int, rank: int) -> gs.Variable:
    """No two dims share a name, which would tell onnxruntime that they are equal."""
    tensor.shape = [channels if axis == 1 else model.tensor_names.claim("size") for axis in range(rank)]
    return tensor


def _enter(builder: Builder, node: gs.Node, moved: dict[str, ChannelsLast]) -> tuple[int, int]:
    """Gives the channels and the rank of the result."""
    x, weights = node.inputs[:2]
    if not isinstance(weights, gs.Constant):
        raise ConversionError(f"onnx2tf cannot convert {describe(node)}: its weights are computed.")
    outputs, per_group, *kernel = weights.shape
    channels, rank = per_group * node.attrs.get("group", 1), len(kernel) + 2
    if x.name not in moved:
        pinned = builder.op("Reshape", x, [0, channels, *[0] * len(kernel)])
        node.inputs[0] = _declared(builder.model, pinned, channels, rank)
    return outputs, rank


def _can_stay(analysis: Analysis, node: gs.Node, moved: dict[str, ChannelsLast]) -> bool:
    """Activations and residual sums are the same in any layout."""
    tensors = [tensor for tensor in node.inputs if not (isinstance(tensor, gs.Constant) and not tensor.shape)]
    if not has(node, Trait.ELEMENTWISE) or any(tensor.name not in moved for tensor in tensors):
        return False
    return len({analysis.info(tensor).shape for tensor in tensors}) == 1
