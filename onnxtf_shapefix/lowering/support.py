"""Which operators can be converted. Answered without importing TensorFlow, so a refusal comes at once."""

from __future__ import annotations

import importlib.util
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..analysis.shapes import rules  # noqa: F401  (importing the rules registers them)
from ..errors import ConversionError
from ..ir.model import Model, all_nodes
from ..ir.operators import MICROSOFT, operator_of
from ..ir.schemas import schema_of
from ..onnx_io.reading import CLASSICAL, CLASSICAL_ADVICE
from ..passes.integer_operators import is_integer_operator

_CALLS_PYTHON = {"ImageDecoder", "TfIdfVectorizer"}  # which no saved file can
_BETTER_AS_FUNCTIONS = {"CenterCropPad", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_UNUSABLE_HANDLERS = _CALLS_PYTHON | _BETTER_AS_FUNCTIONS
_PLAIN_TYPES = {
    "bool",
    "float16",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@cache
def handled_ops() -> frozenset[str]:
    spec = importlib.util.find_spec("onnx2tf")
    if spec is None or spec.origin is None:
        raise ConversionError("onnx2tf is not installed. Install this package again, with its dependencies.")
    return frozenset(path.stem for path in Path(spec.origin).with_name("ops").glob("[A-Z]*.py")) - _UNUSABLE_HANDLERS


def has_handler(node: gs.Node) -> bool:
    if operator_of(node).is_lowered or is_integer_operator(node):
        return True
    if node.domain:  # onnx2tf has a few of onnxruntime's own operators
        return node.domain == MICROSOFT and node.op in handled_ops() and not onnx.defs.has(node.op)
    return node.op in handled_ops()


def is_function(node: gs.Node, opset: int) -> bool:
    schema = schema_of(node.op, node.domain, opset)
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def is_supported(node: gs.Node, opset: int) -> bool:
    return has_handler(node) or is_function(node, opset)


def full_name(node: gs.Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else str(node.op)


def advice_for(node: gs.Node) -> str:
    """What to do about an operator that cannot be converted."""
    if node.domain == CLASSICAL:
        return CLASSICAL_ADVICE
    if node.domain:
        return "Export the model with standard ONNX operators, before any runtime-specific optimisation."
    return "Export the model without them, or cut them off with -inimc and -onimc."


def is_plain_type(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.name in _PLAIN_TYPES


def require_support(model: Model) -> None:
    for tensor in (*model.graph.inputs, *model.graph.outputs):
        if tensor.dtype is not None and not is_plain_type(tensor.dtype):
            raise ConversionError(
                "only boolean, 8- to 64-bit integer and 16- to 64-bit IEEE float inputs and outputs can be checked: "
                f"{tensor.name!r} is not one. Cast it inside the model."
            )
    missing = [node for node in all_nodes(model.graph) if not is_supported(node, model.opset)]
    if missing:
        counts = Counter(map(full_name, missing))
        listing = ", ".join(f"{op} ({count} node{'s' * (count > 1)})" for op, count in sorted(counts.items()))
        raise ConversionError(
            f"these operators cannot be converted: {listing}. The first is node {missing[0].name!r}. "
            + advice_for(missing[0])
        )
