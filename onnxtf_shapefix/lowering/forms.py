"""Forms of standard operators that a runtime cannot take. They are known before TensorFlow is loaded."""

from __future__ import annotations

from collections.abc import Callable

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..analysis.shapes.context import NodeContext
from ..ir.capabilities import Can
from ..ir.model import is_float, numpy_type
from ..ir.operators import key_of
from .narrowing import needs_float64
from .support import is_plain_type

# From a node and what the runtime can do to the words that name the form, or to nothing if it is taken.
Check = Callable[[NodeContext, Can], str | None]
_CHECKS: dict[tuple[str, str], Check] = {}


def refused_form(analysis: Analysis, node: gs.Node, can: Can) -> str | None:
    """Name the node's form if the runtime cannot take it, as in "Einsum that takes a diagonal"."""
    if Can.FLOAT64 not in can and needs_float64(analysis, node):
        return f"{node.op} at float64 precision"
    check = _CHECKS.get(key_of(node))
    form = check(analysis.context(node), can) if check else None
    return form and f"{node.op} {form}"


def _limits(*ops: str) -> Callable[[Check], Check]:
    def decorate(check: Check) -> Check:
        _CHECKS.update({("", op): check for op in ops})
        return check

    return decorate


@_limits("Einsum")
def _einsum(context: NodeContext, can: Can) -> str | None:
    terms = context.attr("equation").replace(" ", "").replace("...", "").partition("->")[0].split(",")
    has_diagonal = any(len(set(term)) < len(term) for term in terms)
    return "that takes a diagonal" if has_diagonal and Can.EINSUM not in can else None


@_limits("ScatterElements", "ScatterND")
def _scatter(context: NodeContext, can: Can) -> str | None:
    multiplies = context.attr("reduction") == "mul"
    return "that multiplies" if multiplies and Can.SEGMENT_REDUCTIONS not in can else None


@_limits("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
def _windows(context: NodeContext, can: Can) -> str | None:
    return "over more than three spatial axes" if len(context.info().shape or ()) > 5 else None


@_limits("Cast", "CastLike")
def _cast(context: NodeContext, can: Can) -> str | None:
    types = context.info().dtype, context.info(1).dtype if context.has(1) else numpy_type(context.attr("to"))
    # float8_e8m0 holds bare exponents, and has rounding modes of its own.
    is_taken = all(t is None or is_plain_type(t) or (is_float(t) and "e8m0" not in t.name) for t in types)
    return None if is_taken else f"from {types[0]} to {types[1]}"


@_limits("BatchNormalization")
def _batch_norm(context: NodeContext, can: Can) -> str | None:
    has_statistics = any(tensor.name for tensor in context.node.outputs[1:])
    return "in training mode" if context.attr("training_mode") or has_statistics else None
