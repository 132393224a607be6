"""The central rewrite: shape operands are computed from the input dims.

    before   x -> Shape -> Gather -> Unsqueeze -> Concat([., -1, 12, 64]) -> Reshape(x, .)
    after    Reshape(x, [batch, seq, 12, 64], allowzero=1)

Each distinct expression is computed once, static dims are constants, and no target holds a -1
or a copying 0. An operand that depends on data is left as it is.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..ir.model import all_nodes, graph_output_names, set_operands
from ..results import Change
from .arithmetic import DimArithmetic, settle_names

STEP = "shape operands"
SHAPE_OPS = ("Reshape", "Slice", "Split")


def compute_shape_operands(analysis: Analysis) -> list[Change]:
    model, changes = analysis.model, []
    # Read first: new tensors reuse the names under which the analysis knows an earlier run's.
    pending = []
    outputs = graph_output_names(model.graph)
    for node in all_nodes(model.graph):
        if not all(analysis.info(t).is_computable and t.name not in outputs for t in node.outputs):
            pending.append((node, [analysis.info(t) for t in node.inputs], _target(analysis, node)))
    arithmetic = DimArithmetic(model, analysis.dims, analysis.facts)
    for node, infos, target in pending:
        written = []
        for index, info in enumerate(infos):
            if index == 1 and target is not None:
                continue
            if info.is_computable and info.value is not None:
                elements = info.elements() or []
                set_operands(node, index, [arithmetic.tensor(elements, info.value.shape, info.dtype)])
                written.append(f"operand {index} = {elements}")
        if target is not None:
            set_operands(node, 1, [arithmetic.vector(target)])
            node.attrs.pop("num_outputs", None)
            node.attrs |= {"allowzero": 1} if node.op == "Reshape" else {}
            written.append(f"{'target' if node.op == 'Reshape' else 'sizes'} = {target}")
        if node.op in SHAPE_OPS and written:
            changes.append(Change(STEP, node.name, "; ".join(written)))
        elif node.op == "Reshape" or (node.op in SHAPE_OPS and any(i.value is None and i.dtype for i in infos[1:])):
            changes.append(Change(STEP, node.name, "its sizes are known only at run time", declined=True))
    arithmetic.insert()
    settle_names(model)
    return changes


def _target(analysis: Analysis, node: gs.Node) -> list[ex.Dim] | None:
    """Return a Reshape's whole target, or a Split's sizes, where the input dims determine them."""
    shapes = [analysis.info(tensor).shape for tensor in node.outputs]
    if node.op not in ("Reshape", "Split") or node.domain or any(shape is None for shape in shapes):
        return None
    axis = node.attrs.get("axis", 0)
    target = list(shapes[0] or ()) if node.op == "Reshape" else [shape[axis] for shape in shapes if shape]
    return target if all(map(ex.is_known, target)) else None
