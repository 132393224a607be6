"""Project only the last position onto the vocabulary.

before   hidden [batch, seq, width] -> MatMul -> logits [batch, seq, vocabulary]
after    hidden -> Slice [:, -1:] -> MatMul -> logits [batch, 1, vocabulary]
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..errors import ConversionError
from ..ir.builder import Builder
from ..ir.model import producer
from ..ir.operators import Trait, has
from ..results import Change


def find_logits(analysis: Analysis) -> list[tuple[gs.Graph, gs.Node]]:
    """The vocabulary projections behind the first output: one, or one in each branch of a merged decoder."""
    found = []
    pending: list[tuple[gs.Graph, gs.Tensor]] = [(analysis.model.graph, analysis.model.graph.outputs[0])]
    while pending:
        graph, tensor = pending.pop()
        node = producer(tensor)
        varying = [] if node is None else _per_position_operands(analysis, node)
        if node is not None and node.op == "If":
            index = [output.name for output in node.outputs].index(tensor.name)
            pending += [(node.attrs[key], node.attrs[key].outputs[index]) for key in ("then_branch", "else_branch")]
        elif node is None or len(varying) != 1 or not (node.op == "MatMul" or has(node, Trait.ELEMENTWISE)):
            raise ConversionError(
                f"--last-token-logits needs a first output of shape [batch, length, vocabulary] that a MatMul makes; "
                f"{analysis.model.graph.outputs[0].name!r} is not one. Leave the flag out."
            )
        elif any(_use_count(graph, output) > 1 for output in node.outputs):
            raise ConversionError(
                "--last-token-logits cannot be used: other nodes read all of the logits. Leave it out."
            )
        elif node.op == "MatMul" and varying[0] is node.inputs[0] and len(analysis.info(varying[0]).shape or ()) == 3:
            found.append((graph, node))
        else:
            pending.append((graph, varying[0]))
    return found


def _per_position_operands(analysis: Analysis, node: gs.Node) -> list[gs.Tensor]:
    """Those that are not a weight or a bias: of rank 3 or more, or unknown."""
    shapes = [(tensor, analysis.info(tensor).shape) for tensor in node.inputs if tensor.name]
    return [tensor for tensor, shape in shapes if shape is None or len(shape) > 2]


def _use_count(graph: gs.Graph, tensor: gs.Tensor) -> int:
    return len(tensor.outputs) + int(tensor in graph.outputs)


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
