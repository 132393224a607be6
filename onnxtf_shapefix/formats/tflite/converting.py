"""Run TensorFlow's converter on a traced graph, and say which node it could not take."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from ...errors import ConversionError, brief
from ...ir.model import all_nodes, describe
from ...lowering.dispatch import node_number
from ..tracing import Trace
from .flatbuffer import LiteModel


def convert(traced: Trace, **settings: Any) -> LiteModel:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced.function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.canonicalizing_inf_as_min_max_float = False  # an -inf mask must stay -inf
    for name, value in settings.items():
        setattr(converter, name, value)
    try:
        return LiteModel(converter.convert())
    except Exception as error:
        raise ConversionError(_explain(traced, str(error))) from error


def _explain(traced: Trace, message: str) -> str:
    nodes = list(all_nodes(traced.model.graph))
    lacking, graph = set(re.findall(r"'tf\.(\w+)' op is neither", message)), traced.function.graph.as_graph_def()
    found = {
        f"{describe(nodes[number])} needs {node.op}"
        for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def))
        if node.op in lacking and (number := node_number(node.name)) is not None
    }
    found = found or {f"an input's or output's type needs {op}" for op in lacking}
    cause = f"it has no built-in operator for this: {'; '.join(sorted(found)[:8])}" if found else brief(message, 500)
    return f"LiteRT cannot take this model: {cause}. Use --to saved_model, or export the model without those nodes."
