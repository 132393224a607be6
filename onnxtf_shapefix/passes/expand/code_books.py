"""Weights that are indices into a code book, as NF4 and FP4 are. Standard ONNX needs six nodes, and a writer one.

standard   DequantizeLinear(indices, 1) -> Cast -> Gather(table, .) -> Reshape to blocks -> Mul(scales) -> Reshape
packed     LookUp(indices, table, scales)
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.context import NodeContext, Result, rule
from ...analysis.shapes.info import Info
from ...ir.builder import Value
from ...ir.model import Model, all_nodes, bit_width, producer
from .expansion import Expansion

DOMAIN, LOOK_UP = "onnxtf_shapefix", "LookUp"


def look_up(e: Expansion, indices: gs.Constant, code_book: np.ndarray, scales: np.ndarray) -> Value:
    """Build the standard form, for 4-bit indices of [rows, columns] and scales of [rows, blocks]."""
    rows, columns = indices.values.shape
    blocks = scales.shape[1]
    numbers = e.call("Gather", code_book, e.cast(e.call("DequantizeLinear", indices, 1.0), np.int32))
    scaled = e.call("Reshape", numbers, [rows, blocks, columns // blocks]) * scales[..., None]
    return e.call("Reshape", scaled, [rows, columns])


def pack_code_books(model: Model) -> bool:
    """Turn each standard form into the packed one, which no file holds. Return whether there was any."""
    found = [(node, parts) for node in all_nodes(model.graph) if node.op == "Reshape" and (parts := _parts(node))]
    for node, parts in found:
        node.op, node.domain, node.attrs, node.inputs = LOOK_UP, DOMAIN, {}, parts
    if found:
        model.graph.cleanup()
    return bool(found)


def _parts(last: gs.Node) -> list[gs.Tensor] | None:
    """Return the indices, the code book and the scales, if this node ends the standard form."""
    chain = [last]
    for op, index in (("Mul", 0), ("Reshape", 0), ("Gather", 0), ("Cast", 1), ("DequantizeLinear", 0)):
        if (node := producer(chain[-1].inputs[index], op)) is None:
            return None
        chain.append(node)
    _, scaling, blocking, gathering, _, reading = chain
    parts = [reading.inputs[0], gathering.inputs[0], scaling.inputs[1]]
    settings = [*reading.inputs[1:], blocking.inputs[1], last.inputs[1]]
    constants = [tensor.values for tensor in (*parts, *settings) if isinstance(tensor, gs.Constant)]
    if len(settings) != 3 or len(constants) != 6:
        return None
    indices, code_book, scales, scale, in_blocks, in_rows = constants
    if indices.ndim != 2 or indices.dtype.name != "uint4" or code_book.shape != (2 ** bit_width(indices.dtype),):
        return None
    rows, columns = indices.shape
    blocks = scales.shape[1] if scales.ndim == 3 and scales.shape[::2] == (rows, 1) else 0
    fits = blocks and in_blocks.tolist() == [rows, blocks, columns // blocks] and in_rows.tolist() == [rows, columns]
    return parts if fits and scale.tolist() == 1 else None


@rule(LOOK_UP, domain=DOMAIN)
def _shape(context: NodeContext) -> Result:
    return Info(context.info(1).dtype, context.shape())
