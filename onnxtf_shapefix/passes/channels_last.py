"""Which inputs and outputs --channels-last turns round."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.interface_edits import find_input
from ..ir.model import is_float
from ..ir.operators import Trait, has


def _downstream(analysis: Analysis, starts: Sequence[gs.Tensor]) -> dict[str, gs.Tensor]:
    """These tensors, and those made from them with every axis still in its place."""
    found = {tensor.name: tensor for tensor in starts}
    for node in analysis.model.graph.nodes:
        ranks = {len(analysis.info(tensor).shape or ()) for tensor in node.inputs if tensor.name in found}
        if has(node, Trait.KEEPS_AXES):
            found |= {tensor.name: tensor for tensor in node.outputs if len(analysis.info(tensor).shape or ()) in ranks}
    return found


def convolved_inputs(analysis: Analysis) -> list[str]:
    convolved = {node.inputs[0].name for node in analysis.model.graph.nodes if has(node, Trait.CONVOLVES)}
    inputs = analysis.model.graph.inputs if convolved else []
    return [t.name for t in inputs if 3 <= len(t.shape) <= 5 and not convolved.isdisjoint(_downstream(analysis, [t]))]


def channels_last_names(analysis: Analysis, keep: Sequence[str]) -> frozenset[str]:
    """Images and what is convolved; never a KV cache or a sequence of embeddings, as onnx2tf would."""
    graph = analysis.model.graph
    for name in keep:
        find_input(analysis.model, name)
    convolved = convolved_inputs(analysis)
    images = [
        t
        for t in graph.inputs
        if t.name in convolved
        or (
            not convolved
            and len(t.shape) in (4, 5)
            and is_float(t.dtype)
            and not any(n.op == "Concat" for n in t.outputs)
        )
    ]
    made = [node.outputs[0] for node in graph.nodes if has(node, Trait.CONVOLVES)]
    feature_maps = _downstream(analysis, [*images, *made])
    return frozenset(t.name for t in (*images, *graph.outputs) if t.name in feature_maps and t.name not in keep)
