"""Keep convolutions as convolutions, and tell onnx2tf exactly where the channels are last.

    before   x -> Conv -> Relu -> Conv -> y
    after    x -> Reshape([0, C, 0, 0]) -> Conv -> Relu -> Conv -> Transpose([0, 1, 2, 3]) -> y

In ONNX the new nodes do nothing. onnx2tf moves the channels last where a Conv's input has just the shape
that the file declares, which the Reshape sees to. It moves them back at a Transpose whose input has not.
These are the only tensors inside the model whose shapes are declared.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...errors import ConversionError
from ...ir.model import Builder, Model, all_graphs, describe
from ...ir.operators import Trait, has
from ...results import Change
from ...shapes.analysis import Analysis


def mark_convolutions(analysis: Analysis) -> list[Change]:
    changes = []
    for graph in all_graphs(analysis.model.graph):
        builder = Builder(analysis.model, "channels")
        # For a tensor, the equal one that onnx2tf holds with the channels last.
        channels_last: dict[str, gs.Variable] = {}
        for node in graph.nodes:
            if node.op == "Conv":
                _enter(builder, node, channels_last)
                changes.append(Change("convolutions", node.name, "is marked as channels-last"))
            elif not _can_stay(analysis, node, channels_last):
                builder.nodes.append(node)
                continue
            for index, tensor in enumerate(node.inputs):
                node.inputs[index] = channels_last.get(tensor.name, tensor)
            _leave(analysis, builder, node, channels_last)
        graph.nodes = builder.nodes
    return changes


def _declared(model: Model, tensor: gs.Variable, channels: int, rank: int) -> gs.Variable:
    """No two dims share a name, or onnx2tf would take the padding for "SAME"."""
    tensor.shape = [channels if axis == 1 else model.tensor_names.claim("size") for axis in range(rank)]
    return tensor


def _enter(builder: Builder, node: gs.Node, channels_last: dict[str, gs.Variable]) -> None:
    x, weights = node.inputs[:2]
    if not isinstance(weights, gs.Constant):
        raise ConversionError(f"onnx2tf cannot convert {describe(node)}: its weights are computed.")
    if x.name not in channels_last:
        channels, rank = weights.shape[1] * node.attrs.get("group", 1), len(weights.shape)
        pinned = builder.op("Reshape", x, [0, channels, *[0] * (rank - 2)])
        node.inputs[0] = _declared(builder.model, pinned, channels, rank)


def _can_stay(analysis: Analysis, node: gs.Node, channels_last: dict[str, gs.Variable]) -> bool:
    """Activations and residual sums are the same in any layout."""
    moved = [tensor for tensor in node.inputs if tensor.name in channels_last]
    if not moved or not has(node, Trait.ELEMENTWISE) or len({analysis.info(t).shape for t in moved}) > 1:
        return False
    others = [tensor for tensor in node.inputs if tensor.name not in channels_last]
    return all(isinstance(tensor, gs.Constant) and not tensor.shape for tensor in others)


def _leave(analysis: Analysis, builder: Builder, node: gs.Node, channels_last: dict[str, gs.Variable]) -> None:
    """The way back is dropped later if nothing takes it."""
    result, model = node.outputs[0], builder.model
    if node.op == "Conv":
        channels, rank = node.inputs[1].shape[0], len(node.inputs[1].shape)
    else:
        channels, rank = next(t.layout for t in node.inputs if hasattr(t, "layout"))
    node.outputs[0] = channels_last[result.name] = inner = model.variable(result.name)
    inner.layout = channels, rank
    builder.nodes.append(node)
    builder.op(
        "Transpose", _declared(model, builder.op("Identity", inner), channels, rank), perm=list(range(rank)), out=result
    )
