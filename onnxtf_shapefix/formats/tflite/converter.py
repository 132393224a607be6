"""Run TensorFlow's converter on a traced graph, and say which node it could not take."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...errors import ConversionError, InternalError, brief
from ...ir.model import all_nodes, describe
from ...lowering.dispatch import node_number
from ...tflite.flatbuffer import LiteModel
from ..tracing import Trace
from .traced_converter import TracedConverter

_LACKS_OPERATOR = ("ERROR_NEEDS_FLEX_OPS", "ERROR_NEEDS_CUSTOM_OPS")


def convert(traced: Trace, **settings: Any) -> LiteModel:
    converter = TracedConverter(traced)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.canonicalizing_inf_as_min_max_float = False  # an -inf mask must stay -inf
    for name, value in settings.items():
        setattr(converter, name, value)
    try:
        content = converter.convert()
    except MemoryError:
        raise
    except Exception as error:
        raise _explained(traced, error) from error
    return LiteModel(content)


def _explained(traced: Trace, error: Exception) -> ConversionError:
    """A missing operator is a refusal, and anything else a crash. Each diagnostic has the place that it is about."""
    diagnostics, nodes = getattr(error, "errors", []), list(all_nodes(traced.model.graph))

    def source(diagnostic: Any) -> str | None:
        number = node_number(" ".join(call.name for call in diagnostic.location.call))
        return None if number is None else describe(nodes[number])

    lacking = {
        f"{source(found) or 'the type of an input or output'} needs {found.operator.name.removeprefix('tf.')}"
        for found in diagnostics
        if found.ErrorCode.Name(found.error_code) in _LACKS_OPERATOR
    }
    if lacking:
        return ConversionError(
            f"LiteRT cannot take this model: it has no built-in operator for this: {'; '.join(sorted(lacking)[:8])}. "
            "Use --to saved_model, or export the model without those nodes."
        )
    if placed := next(filter(source, diagnostics), None):
        return InternalError(f"LiteRT's converter crashed on {source(placed)} ({brief(placed.error_message)})")
    return InternalError(f"LiteRT's converter crashed ({brief(error, 500)})")
