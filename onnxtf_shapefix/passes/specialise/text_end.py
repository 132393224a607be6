"""Let a padded text end where its tokens do, for operators that read past the last one.

before   ids -> Gather -> Conv(pads=[1, 1])          the last token's neighbour is the first of the padding
after    ids -> Gather -> Mul(ids != mark) -> Conv   it is 0, as it is without padding

The mark is an id that the original refuses, so no valid input changes its result. The mask will not do: the original
does read a token that its user masked.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.roles import find_roles
from ...analysis.shapes.analysis import Analysis, analyse
from ...analysis.shapes.context import UnknownError
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.rules.layout import pad_amounts
from ...ir.builder import Builder
from ...ir.model import Model, is_float, onnx_type, operand
from ...ir.rewrite import redirect


def mark_the_end(model: Model, analysis: Analysis | None = None) -> dict[str, int]:
    """Edit the model in place. Return the id to pad the tokens with, or nothing if no node reads past their end."""
    analysis = analysis or analyse(model)
    tables = {name: role.limit for name, role in find_roles(analysis).items() if role.kind == "ids"}
    if not tables:
        return {}
    tokens = max((tensor for tensor in model.graph.inputs if tensor.name in tables), key=lambda t: tables[t.name])
    shape = analysis.dims.shapes[tokens.name]
    if not shape or isinstance(shape[-1], int) or not (readers := dict(_readers(analysis, shape[-1]))):
        return {}
    mark, builder = -2 * tables[tokens.name] - 1, Builder(model, "text_end")
    is_padding = builder.op("Equal", tokens, np.array(mark, tokens.dtype))
    redirect(model, {tokens.name: builder.op("Where", is_padding, np.array(0, tokens.dtype), tokens)})
    first_row = builder.op("Cast", builder.op("Not", is_padding), to=onnx_type(np.float32))
    for _ in shape[:-1]:
        first_row = builder.op("Gather", first_row, 0)
    for node in model.graph.nodes:
        if node.name in readers:
            node.inputs[0] = _blanked(builder, analysis, node.inputs[0], first_row, *readers[node.name])
        builder.nodes.append(node)
    model.graph.nodes = builder.nodes
    return {tokens.name: mark}


def _readers(analysis: Analysis, length: Dim) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each node's name, with the axis that it reads past, and how much longer than the text that is."""
    for node in analysis.model.graph.nodes:
        for axis in _axes_followed_by_zeros(analysis, node):
            if isinstance(excess := (analysis.info(node.inputs[0]).shape or ())[axis] - length, int):
                yield node.name, (axis, excess)


def _axes_followed_by_zeros(analysis: Analysis, node: gs.Node) -> list[int]:
    if node.op not in ("Conv", "Pad") or not (info := analysis.info(node.inputs[0])).shape or not is_float(info.dtype):
        return []
    spatial = range(2, len(info.shape))
    if node.op == "Conv":
        if node.attrs.get("auto_pad", "").startswith("SAME"):
            return list(spatial)
        return [axis for axis, end in zip(spatial, node.attrs.get("pads", [])[len(spatial) :], strict=False) if end]
    filling = np.zeros(1) if (given := operand(node, 2)) is None else analysis.info(given).constant
    if node.attrs.get("mode", "constant") != "constant" or filling is None or filling.any():
        return []
    try:
        return [axis for axis, (_, end) in enumerate(pad_amounts(analysis.context(node))) if end != 0]
    except UnknownError:
        return []


def _blanked(
    builder: Builder, analysis: Analysis, values: gs.Tensor, is_text: gs.Tensor, axis: int, excess: int
) -> gs.Variable:
    info = analysis.info(values)
    if excess > 0:
        is_text = builder.op("Concat", np.ones(excess, np.float32), is_text, axis=0)
    elif excess < 0:
        is_text = builder.op("Slice", is_text, [-excess], [np.iinfo(np.int32).max])
    along_axis = builder.op("Reshape", is_text, [-1 if own == axis else 1 for own in range(len(info.shape or ()))])
    return builder.op("Mul", values, builder.op("Cast", along_axis, to=onnx_type(info.dtype)))
