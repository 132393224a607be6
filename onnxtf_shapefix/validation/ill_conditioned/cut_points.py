"""Find the tensors at which rounding errors explode: before angles, exponentials, roundings and comparisons."""

from __future__ import annotations

from collections.abc import Collection

import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...ir.model import Model, producer
from ..quantisers import quantised_activations
from ..reference.ties import tie_operands
from ..substitution import results_of

_ANGLES = {"Sin", "Cos", "Tan", "Atan"}
# These divide by a spread that may be tiny. Cuts there also keep errors from adding up over a deep model.
_NORMALISES = {"InstanceNormalization", "LayerNormalization", "GroupNormalization", "ReduceMean"}


def _varies(flow: Flow, tensor: gs.Tensor) -> bool:
    return tensor.name in flow.inexact and tensor.name in flow.measured


def _is_square(tensor: gs.Tensor) -> bool:
    node = producer(tensor)
    return node is not None and (node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1]))


def computes_angles(flow: Flow) -> bool:
    """True if it takes angles of its data, not of positions. A phase grows without limit, or jumps by a turn."""
    return any(node.op in _ANGLES and _varies(flow, node.inputs[0]) for node in flow.graph.nodes)


def find_cuts(flow: Flow, models: Collection[Model]) -> list[str]:
    """The tensors whose last bits matter, and that all of `models` compute. They are in the graph's order."""
    jumps, wanted = tie_operands(flow), set(quantised_activations(flow.analysis))
    for node in flow.graph.nodes:
        operands = [node.inputs[index] for index in jumps.get(node.outputs[0].name, ())]
        if node.op in {*_ANGLES, "Exp"}:
            ratio = producer(node.inputs[0]) if node.op == "Atan" else None
            operands = list(ratio.inputs) if ratio is not None and ratio.op == "Div" else node.inputs[:1]
        elif node.op in _NORMALISES:
            operands = [] if _is_square(node.inputs[0]) else [node.inputs[0]]
            operands += node.outputs if node.op == "ReduceMean" else []
        wanted |= {tensor.name for tensor in operands if _varies(flow, tensor)}
    for model in models:
        wanted &= set(results_of(model))
    made = (tensor for node in flow.graph.nodes for tensor in node.outputs if tensor.name in wanted)
    return [tensor.name for tensor in made if flow.analysis.info(tensor).shape is not None]
