"""Expand operators that have no handler into the function that ONNX defines them by."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.builder import Builder
from ..ir.model import detach
from ..ir.rewrite import rewrite_nodes
from ..passes.expand.code_books import pack_code_books
from ..passes.function_bodies import function_nodes
from ..passes.integer_operators import in_floats, is_integer_operator
from .support import has_handler, is_function


def expand_functions(analysis: Analysis) -> bool:
    """Expand each such operator once, and say whether there was one. A function's body may hold more functions."""

    def expand(builder: Builder, node: gs.Node) -> bool | None:
        if is_integer_operator(node):
            builder.keep(*in_floats(analysis, node))
            return True
        if has_handler(node) or not is_function(node, analysis.model.opset):
            return None
        nodes, results = function_nodes(analysis, node)
        outputs = [tensor for tensor in node.outputs if tensor.name]
        detach(node)
        builder.keep(*nodes)
        for tensor in outputs:
            builder.op("Identity", results[tensor.name], out=tensor)
        return True

    packed = pack_code_books(analysis.model)
    return bool(rewrite_nodes(analysis.model, expand)) or packed
