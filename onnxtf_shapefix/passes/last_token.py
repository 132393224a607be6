"""Project only the last position onto the vocabulary.

before   hidden [batch, seq, width] -> MatMul -> logits [batch, seq, vocabulary]
after    hidden -> Slice [:, -1:] -> MatMul -> logits [batch, 1, vocabulary]
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..errors import ConversionError
from ..ir.model import Builder, producer
from ..results import Change
from ..shapes.analysis import Analysis
from ..shapes.rules.elementwise import BROADCASTING, UNARY

_PER_POSITION = {*UNARY, *BROADCASTING, "Cast", "Identity", "Clip", "Neg"}


def find_logits(analysis: Analysis) -> list[tuple[gs.Graph, gs.Node]]:
    """The vocabulary projections behind the first output: one, or one in each branch of a merged decoder."""
    found, pending = [], [(analysis.model.graph, analysis.model.graph.outputs[0])]
    while pending:
        graph, tensor = pending.pop()
        node = producer(tensor)
        varying = (
            [] if node is None else [t for t in node.inputs if t.name and len(analysis.info(t).shape or "...") > 2]
        )
        if node is not None and node.op == "If":
            index = [output.name for output in node.outputs].index(tensor.name)
            pending += [(node.attrs[key], node.attrs[key].outputs[index]) for key in ("then_branch", "else_branch")]
        elif node is None or len(varying) != 1 or node.op not in (*_PER_POSITION, "MatMul"):
            raise ConversionError(
                f"--last-token-logits needs a first output of shape [batch, length, vocabulary] that a MatMul makes; "
                f"{analysis.model.graph.outputs[0].name!r} is not one. Leave the flag out."
            )
        elif any(len(output.outputs) > (output not in graph.outputs) for output in node.outputs):
            raise ConversionError(
                "--last-token-logits cannot be used: other nodes read all of the logits. Leave it out."
            )
        elif node.op == "MatMul" and varying[0] is node.inputs[0] and len(analysis.info(varying[0]).shape or ()) == 3:
            found.append((graph, node))
        else:
            pending.append((graph, varying[0]))
    return found


def keep_last_token(analysis: Analysis) -> list[Change]:
    changes = []
    for graph, node in find_logits(analysis):
        builder = Builder(analysis.model, f"{node.name}/last_token")
        node.inputs[0] = builder.op("Slice", node.inputs[0], [-1], [2**63 - 1], [1])
        position = next(index for index, other in enumerate(graph.nodes) if other is node)
        graph.nodes = [*graph.nodes[:position], *builder.nodes, *graph.nodes[position:]]
        for output in graph.outputs if graph is not analysis.model.graph else ():
            output.shape = output.shape and [None] * len(output.shape)
        changes.append(Change("last token", node.name, "projects only the last position"))
    return changes
