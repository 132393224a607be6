"""Compute in advance what does not depend on the inputs' values.

If(true) { a } else { b }   becomes   a
Add(constant, constant)     becomes   a constant
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import all_nodes, graph_output_names
from ...ir.rewrite import redirect, rewrite_nodes
from ...results import Change


def inline_decided_branches(analysis: Analysis) -> list[Change]:
    """Replace each If whose condition is proved by the branch that it takes."""

    def inline(builder: Builder, node: gs.Node) -> Change | None:
        condition = analysis.info(node.inputs[0]).constant if node.op == "If" else None
        if condition is None:
            return None
        taken = "then_branch" if condition.item() else "else_branch"
        builder.keep(*node.attrs[taken].nodes)
        for inner, outer in zip(node.attrs[taken].outputs, list(node.outputs), strict=True):
            builder.op("Identity", inner, out=outer)
        return Change("decided branches", node.name, f"always takes its {taken}")

    return rewrite_nodes(analysis.model, inline, "branch")


def fold_constants(analysis: Analysis) -> list[Change]:
    """Replace each tensor whose value the analysis knows by a constant."""
    model = analysis.model
    outputs = graph_output_names(model.graph)
    replacements: dict[str, gs.Tensor] = {}
    for node in all_nodes(model.graph):
        for tensor in node.outputs:
            if tensor.name in outputs or (values := analysis.info(tensor).constant) is None:
                continue
            source = next((t for t in node.inputs if analysis.info(t).constant is values), None)
            if source is not None:  # the same array: keep it mapped to its file
                replacements[tensor.name] = replacements.get(source.name, source)
            else:
                replacements[tensor.name] = model.constant(values, name=f"{tensor.name}/folded")
                analysis.infos[replacements[tensor.name].name] = analysis.info(tensor)
    redirect(model, replacements)
    return []
