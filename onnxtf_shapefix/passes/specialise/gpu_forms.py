"""Equivalent forms that LiteRT's GPU delegate takes. -ofgd asks for them, and LiteRT.js always gets them.

Gather(table, ids [1, 32])      becomes   Reshape(Gather(table, ids [32]))
Where(c, x [1, 1, 8], y [4, 8]) becomes   Where(c, Expand(x), Expand(y)); a single number stays one, without axes
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis, analyse
from ...ir.model import Builder, Model, detach


def use_gpu_forms(model: Model) -> None:
    analysis, builder = analyse(model), Builder(model, "gpu")
    for node in model.graph.nodes:
        result = node.outputs[0]
        shape = analysis.info(result).static_shape
        if shape is None or None in shape or node.domain:
            builder.nodes.append(node)
        elif node.op == "Gather" and len(analysis.info(node.inputs[1]).shape or ()) != 1:
            table, indices = node.inputs
            detach(node)
            rows = builder.op("Gather", table, builder.op("Reshape", indices, [-1]), **node.attrs)
            builder.op("Reshape", rows, shape, out=result)
        else:
            for index in (1, 2) if node.op == "Where" else ():
                node.inputs[index] = _choice(analysis, builder, node.inputs[index], shape)
            builder.nodes.append(node)
    model.graph.nodes = builder.nodes


def _choice(analysis: Analysis, builder: Builder, tensor: gs.Tensor, shape: list[int | None]) -> gs.Tensor:
    info = analysis.info(tensor)
    if info.constant is not None and info.constant.size == 1 and info.constant.ndim <= 1:
        return builder.tensor(info.constant.reshape(()))
    return tensor if info.static_shape == shape else builder.op("Expand", tensor, shape)
