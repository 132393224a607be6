"""Remove the nodes that fixed sizes have turned into identities.

Add(x, zeros), Where(all true, x, y)            become   x
ScatterND(mask, every index in order, values)   becomes  values, without its indices of five axes
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.model import detach


def eliminate_identities(analysis: Analysis) -> None:
    model = analysis.model
    builder = Builder(model, "identity")
    for node in model.graph.nodes:
        result = node.outputs[0]
        shape = analysis.info(result).shape
        if shape is None or (kept := _the_only_operand_that_counts(analysis, node)) is None:
            builder.nodes.append(node)
            continue
        detach(node)
        if analysis.info(kept).shape == shape:
            builder.op("Identity", kept, out=result)
        else:
            builder.op("Expand", kept, list(shape), out=result)
    model.graph.nodes = builder.nodes
    model.graph.cleanup()


def _the_only_operand_that_counts(analysis: Analysis, node: gs.Node) -> gs.Tensor | None:
    if node.op not in ("Add", "Where", "ScatterND") or node.domain:
        return None
    first, second = (analysis.info(tensor).constant for tensor in node.inputs[:2])
    if node.op == "Add":
        sides = ((first, node.inputs[1]), (second, node.inputs[0]))
        return next((other for values, other in sides if values is not None and not np.any(values)), None)
    if node.op == "Where":
        return None if first is None else node.inputs[1] if first.all() else None if first.any() else node.inputs[2]
    shape = analysis.info(node.inputs[0]).static_shape
    if second is None or shape is None or node.attrs.get("reduction", "none") != "none":
        return None
    is_whole = list(second.shape) == [*shape, len(shape)]
    return (
        node.inputs[2]
        if is_whole and np.array_equal(np.moveaxis(second, -1, 0), np.indices(second.shape[:-1]))
        else None
    )
