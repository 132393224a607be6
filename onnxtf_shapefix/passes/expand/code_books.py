"""A weight whose codes stand for the numbers in a table. Standard ONNX takes six nodes to say so, and a writer one.

standard   DequantizeLinear(codes, 1) -> Cast -> Gather(table, .) -> Reshape to blocks -> Mul(scales) -> Reshape
packed     LookUp(codes, table, scales)
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.context import NodeContext, Result, rule
from ...analysis.shapes.info import Info
from ...ir.model import Model, all_nodes, bit_width, producer
from .expansion import Expansion, Tensor

DOMAIN, LOOK_UP = "onnxtf_shapefix", "LookUp"


def looked_up(e: Expansion, codes: gs.Constant, code_book: np.ndarray, scales: np.ndarray) -> Tensor:
    (rows, columns), blocks = codes.values.shape, scales.shape[1]
    numbers = e.op("Gather", code_book, e.cast(e.op("DequantizeLinear", codes, 1.0), np.int32))
    scaled = e.op("Mul", e.op("Reshape", numbers, [rows, blocks, columns // blocks]), scales[..., None])
    return e.op("Reshape", scaled, [rows, columns])


def pack_code_books(model: Model) -> bool:
    """From the standard form to the packed one, which no file holds. Says whether there was any."""
    found = [(node, parts) for node in all_nodes(model.graph) if node.op == "Reshape" and (parts := _parts(node))]
    for node, parts in found:
        node.op, node.domain, node.attrs, node.inputs = LOOK_UP, DOMAIN, {}, parts
    if found:
        model.graph.cleanup()
    return bool(found)


def _parts(last: gs.Node) -> list[gs.Constant] | None:
    chain = [last]
    for op, index in (("Mul", 0), ("Reshape", 0), ("Gather", 0), ("Cast", 1), ("DequantizeLinear", 0)):
        if (node := producer(chain[-1].inputs[index], op)) is None:
            return None
        chain.append(node)
    _, scaling, blocking, gathering, _, reading = chain
    parts = [reading.inputs[0], gathering.inputs[0], scaling.inputs[1]]
    settings = [*reading.inputs[1:], blocking.inputs[1], last.inputs[1]]
    if len(settings) != 3 or not all(isinstance(tensor, gs.Constant) for tensor in (*parts, *settings)):
        return None
    (codes, code_book, scales), (step, in_blocks, in_rows) = ([t.values for t in group] for group in (parts, settings))
    if codes.ndim != 2 or codes.dtype.name != "uint4" or code_book.shape != (2 ** bit_width(codes.dtype),):
        return None
    rows, columns = codes.shape
    blocks = scales.shape[1] if scales.ndim == 3 and scales.shape[::2] == (rows, 1) else 0
    fits = blocks and in_blocks.tolist() == [rows, blocks, columns // blocks] and in_rows.tolist() == [rows, columns]
    return parts if fits and step.tolist() == 1 else None


@rule(LOOK_UP, domain=DOMAIN)
def _shape(context: NodeContext) -> Result:
    return Info(context.info(1).dtype, context.shape())
