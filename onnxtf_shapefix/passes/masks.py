"""GPU backends of TF.js overflow on masks made of the lowest float32; -1e9 masks just as well.

before   Where(mask, scores, -3.4e38) -> Softmax
after    Where(mask, scores, -1e9)    -> Softmax
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.model import Model, all_graphs, all_nodes
from ..ir.operators import Trait, has

_HUGE, _MASK = -1e30, -1e9


def soften_masks(model: Model) -> None:
    """Only where every path from the constant ends in a softmax, so that the change cannot be seen."""
    results = {tensor.name for graph in all_graphs(model.graph) for tensor in graph.outputs}
    only_masks: dict[str, bool] = {}
    tensor: gs.Tensor

    def masks(node: gs.Node) -> bool:
        if has(node, Trait.ATTENDS) or node.op in ("Shape", "IsInf"):
            return True
        shows_value = has(node, Trait.CONTRACTS) or node.op == "LogSoftmax"
        return not shows_value and all(only_masks.get(tensor.name, True) for tensor in node.outputs)

    for graph in reversed(list(all_graphs(model.graph))):
        for node in reversed(graph.nodes):
            for tensor in node.outputs:
                only_masks[tensor.name] = tensor.name not in results and all(map(masks, tensor.outputs))
    for node in all_nodes(model.graph):
        if not masks(node):
            continue
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant) and (softened := _softened(tensor.values)) is not None:
                node.inputs[index] = model.constant(softened, name=f"{tensor.name}/softened")
        if node.op == "ConstantOfShape" and "value" in node.attrs:
            if (softened := _softened(node.attrs["value"].values)) is not None:
                node.attrs["value"] = gs.Constant("value", softened)


def _softened(values: np.ndarray) -> np.ndarray | None:
    if values.dtype not in (np.float32, np.float64):
        return None
    huge = (values < _HUGE) & np.isfinite(values)
    return np.where(huge, values.dtype.type(_MASK), values) if huge.any() else None
