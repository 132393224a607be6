"""Forms of standard operators that a runtime cannot take. They are known before TensorFlow is loaded."""

from __future__ import annotations

from collections.abc import Callable

from ..analysis.shapes.context import NodeContext
from ..ir.capabilities import Can
from ..ir.model import numpy_type
from ..ir.operators import key_of
from .support import is_plain_type

# From a node and what the runtime can do to the words that name the form, or to nothing if it is taken.
Check = Callable[[NodeContext, Can], str | None]
_CHECKS: dict[tuple[str, str], Check] = {}


def refused_form(context: NodeContext, can: Can) -> str | None:
    """As in "Einsum that takes a diagonal"."""
    check = _CHECKS.get(key_of(context.node))
    return None if check is None or (form := check(context, can)) is None else f"{context.node.op} {form}".strip()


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
    is_taken = all(dtype is None or is_plain_type(dtype) or dtype.name == "bfloat16" for dtype in types)
    return None if is_taken else f"from {types[0]} to {types[1]}"


@_limits("BatchNormalization")
def _batch_norm(context: NodeContext, can: Can) -> str | None:
    has_statistics = any(tensor.name for tensor in context.node.outputs[1:])
    return "in training mode" if context.attr("training_mode") or has_statistics else None
