"""Run TensorFlow's converter on a traced graph, and say which node it could not take."""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorflow as tf

from ...errors import ConversionError, InternalError, brief
from ...ir.model import all_nodes, describe
from ...lowering.dispatch import node_number
from ...tflite.empty_inputs import refuse_empty_axes
from ...tflite.flatbuffer import LiteModel
from ...tflite.fully_connected import use_fully_connected
from ...tflite.passes import dynamic_passes, run_passes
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


def convert_with_weights(traced: Trace) -> LiteModel:
    """Convert a graph whose large weights are inputs, and make them constants in the result."""
    lite = convert(traced)
    for values in traced.weights.values():
        lite.make_constant(0, len(traced.inputs), lite.add_buffer(values.nbytes, partial(_same, values)))
    use_fully_connected(lite)
    return lite


def _same(values: Any) -> Any:
    return values


def finish_dynamic(lite: LiteModel, traced: Trace) -> LiteModel:
    """Run the passes for a file with dynamic dims, and name its inputs and outputs."""
    run_passes(lite, dynamic_passes(traced.model.graph.outputs))
    refuse_empty_axes(lite, traced.nonempty_axes)  # after the passes, which would drop its unread result
    lite.set_signature(list(traced.inputs), list(traced.outputs))
    return lite


def _explained(traced: Trace, error: Exception) -> ConversionError:
    """Name the node that the converter failed on. A missing operator is a refusal, and anything else a crash."""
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
