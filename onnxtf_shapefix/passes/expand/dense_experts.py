"""Compute every expert, for a runtime that has no If, as LiteRT's GPU accelerator has none.

    before   total = If(any(mixing[:, i])) { total + mixing[:, i] * expert(x) } else { total }
    after    total = total + mixing[:, i] * expert(x)

The result is the same, since an expert that no token chose has a weight of 0.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, all_constants, all_nodes, producer
from ...ir.rewrite import rewrite_nodes


def count_expert_weights(model: Model) -> int:
    """Count the numbers in all the experts that an If can skip."""
    branches = [node.attrs["then_branch"] for node in all_nodes(model.graph) if _skips_an_expert(node)]
    return sum(constant.values.size for branch in branches for constant in all_constants(branch))


def compute_every_expert(model: Model) -> None:
    def inline(builder: Builder, node: gs.Node) -> None:
        if _skips_an_expert(node):
            branch = node.attrs["then_branch"]
            builder.keep(*branch.nodes)
            builder.op("Identity", branch.outputs[0], out=node.outputs[0])

    rewrite_nodes(model, inline)
    model.graph.cleanup()


def _skips_an_expert(node: gs.Node) -> bool:
    """Whether this is such an If: both its condition and the weight of what it adds come from one `mixing`."""
    if node.op != "If" or len(node.outputs) != 1:
        return False
    added, kept = (node.attrs[name].outputs[0] for name in ("then_branch", "else_branch"))
    total = _follow(kept, ("Identity", 0))
    mixing = _follow(added, ("Identity", 0), ("Add", 1), ("Mul", 1), ("Slice", 0))
    counted = _follow(node.inputs[0], ("Gather", 0), ("Greater", 0), ("ReduceSum", 0))
    return mixing is not None and mixing is counted and total is _follow(added, ("Identity", 0), ("Add", 0))


def _follow(tensor: gs.Tensor | None, *steps: tuple[str, int]) -> gs.Tensor | None:
    """Go back through these operators, each by the given operand. Return None where the graph has another."""
    for op, index in steps:
        tensor = node.inputs[index] if (node := producer(tensor, op)) else None
    return tensor
