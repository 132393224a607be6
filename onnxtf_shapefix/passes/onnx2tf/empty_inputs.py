"""Raise on an empty input that would reach a convolution, whose kernels give it a wrong shape or crash.

    before   x[n, 4, w] -> Conv
    after    x -> Reshape(Max(Shape(x), [1, 0, 0])) -> Conv

The Reshape changes nothing, unless `n` is 0. Then it has too few elements.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_graphsurgeon as gs

from ...analysis.empty_inputs import nonempty_dims
from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.capabilities import Can
from ...ir.rewrite import redirect
from ...results import Change


def refuse_empty_inputs(analysis: Analysis) -> list[Change]:
    model, axes = analysis.model, defaultdict[str, set[int]](set)
    for dim in nonempty_dims(analysis, Can(0)):
        for name, axis in analysis.dims.places[dim]:
            axes[name].add(axis)
    builder, checked = Builder(model, "must_not_be_empty"), dict[str, gs.Tensor]()
    for tensor in (tensor for tensor in model.graph.inputs if tensor.name in axes):
        least = [int(axis in axes[tensor.name]) for axis in range(len(tensor.shape))]
        shape = builder.op("Max", builder.op("Shape", tensor), least)
        checked[tensor.name] = builder.op("Reshape", tensor, shape)
    redirect(model, checked)
    model.graph.nodes = [*builder.nodes, *model.graph.nodes]
    return [Change("empty inputs", name, "raises when it is empty") for name in checked]
