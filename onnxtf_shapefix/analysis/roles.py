"""What each input and each dim is for, found from the graph first and from the name only where that is silent."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.model import is_float
from ..ir.operators import Trait, names_with, operator_of
from .shapes import expr as ex
from .shapes.analysis import Analysis

Kind = Literal["ids", "positions", "mask", "bias", "flag", "count", "cache", "integers", "reals"]
_LAYOUT_OPS = set(names_with(Trait.REARRANGES))
_POINTWISE = set(names_with(Trait.COMBINES_MASKS))
_SEARCH_LIMIT = 400
_HIDING = -1e3


@dataclass(frozen=True)
class Role:
    kind: Kind
    limit: int = 0  # ids and positions: how many values there are
    inverted: bool = False  # a mask that marks the padding


def find_roles(analysis: Analysis) -> dict[str, Role]:
    """The role of each input, by its name."""
    return {tensor.name: _role(analysis, tensor) for tensor in analysis.model.graph.inputs}


def _uses(tensor: gs.Tensor, through: set[str]) -> Iterator[tuple[gs.Node, int]]:
    """The nodes that the tensor's values reach, with the operand that they arrive as."""
    pending, seen = [tensor], {tensor.name}
    while pending and len(seen) < _SEARCH_LIMIT:
        current = pending.pop()
        for node in current.outputs:
            for index in (i for i, operand in enumerate(node.inputs) if operand is current):
                yield node, index
                carries = index == 0 or node.op not in {*_LAYOUT_OPS, "Gather", "GatherND"}
                # A condition chooses among indices, and is none itself. It does become part of a mask.
                carries &= (node.op, index) != ("Where", 0) or through >= _POINTWISE
                if node.op in through and carries and node.outputs and node.outputs[0].name not in seen:
                    seen.add(node.outputs[0].name)
                    pending.append(node.outputs[0])


def _table_sizes(analysis: Analysis, tensor: gs.Tensor) -> list[int]:
    """The length of each table that the tensor's values index."""
    sizes = []
    for node, index in _uses(tensor, {*_LAYOUT_OPS, "Concat", "Gather", "Add", "Where"}):
        shape = analysis.info(node.inputs[0]).shape
        if operator_of(node).roles.get(index) == "indices" and shape:
            sizes.append(shape[node.attrs.get("axis", 0)])
        elif operator_of(node).roles.get(index) == "positions":
            sizes += (analysis.info(node.inputs[1]).shape or ())[:1]
        elif node.op == "OneHot" and index == 0 and (depth := analysis.info(node.inputs[1]).constant) is not None:
            sizes.append(int(depth.item()))
    # An index into something dynamic has no fixed limit; 0 says so.
    return [size if isinstance(size, int) else 0 for size in sizes]


def rows_looked_up(analysis: Analysis, tensor: gs.Tensor) -> int | None:
    """The length of the shortest table in which the tensor's own values are looked up."""
    gathers = [node for node, index in _uses(tensor, _LAYOUT_OPS) if (node.op, index) == ("Gather", 1)]
    shapes = [(analysis.info(node.inputs[0]).shape, node.attrs.get("axis", 0)) for node in gathers]
    return min((rows for shape, axis in shapes if shape and isinstance(rows := shape[axis], int)), default=None)


def _offset(analysis: Analysis, tensor: gs.Tensor) -> int:
    """The largest constant that is added to the tensor before it is used as an index."""
    added = [
        analysis.info(node.inputs[1 - index]).constant for node, index in _uses(tensor, _LAYOUT_OPS) if node.op == "Add"
    ]
    return max([0, *(int(values.max()) for values in added if values is not None and values.size)])


def special_ids(analysis: Analysis, tokens: gs.Tensor) -> list[int]:
    """The ids that the model compares its tokens with, as RoBERTa does with its padding id."""
    compared = [
        analysis.info(node.inputs[1 - i]).constant for node, i in _uses(tokens, _LAYOUT_OPS) if node.op == "Equal"
    ]
    return sorted({int(values.item()) for values in compared if values is not None and values.size == 1} - {0})


def _marks_the_hidden(analysis: Analysis, mask: gs.Tensor) -> bool | None:
    """Whether a true value is what gives a score its very negative part, as in torch. None if the graph is silent."""

    def is_constant(tensor: gs.Tensor, test: Callable[[np.ndarray], np.ndarray]) -> bool:
        values = analysis.info(tensor).constant
        return values is not None and values.size == 1 and values.dtype.kind in "fiub" and bool(test(values).all())

    pending, seen = [(mask, True)], {mask.name}
    while pending and len(seen) < _SEARCH_LIMIT:
        tensor, is_same = pending.pop()
        for node in tensor.outputs:
            first, others = node.inputs[0], [other for other in node.inputs if other is not tensor]
            hiding = [is_constant(other, lambda values: values.astype(np.float64) <= _HIDING) for other in others]
            if (node.op == "Mul" or (node.op == "Where" and first is tensor)) and any(hiding):
                return is_same == hiding[0]
            negates = (
                node.op == "Not"
                or (node.op == "Equal" and any(is_constant(other, np.logical_not) for other in others))
                or (node.op == "Sub" and is_constant(first, lambda values: values == 1))
            )
            if (negates or (node.op in _LAYOUT_OPS and first is tensor)) and node.outputs[0].name not in seen:
                seen.add(node.outputs[0].name)
                pending.append((node.outputs[0], is_same != negates))
    return None


def _role(analysis: Analysis, tensor: gs.Variable) -> Role:
    name, shape = tensor.name.lower(), analysis.dims.shapes[tensor.name]
    direct = {operator_of(node).roles.get(index, node.op) for node, index in _uses(tensor, _LAYOUT_OPS)}
    reached = {
        node.op for node, _ in _uses(tensor, {*_LAYOUT_OPS, *_POINTWISE, "Gather", "GatherND", "Concat", "ScatterND"})
    }
    inverted = _marks_the_hidden(analysis, tensor)
    inverted = bool(re.search("padding_mask|pad_mask", name)) if inverted is None else inverted
    if tensor.dtype == np.bool_:
        return Role("flag") if ex.product(shape) == 1 else Role("mask", inverted=inverted)
    if is_float(tensor.dtype):
        if empty_dims(analysis, tensor):
            return Role("cache")
        if "mask" in name and len(shape) > 1:
            return Role("bias" if direct & {"Add", "mask"} else "mask", inverted=inverted)
        return Role("reals")
    if sizes := _table_sizes(analysis, tensor):
        if not min(sizes):
            return Role("integers", 1)
        # A position table is as long as the bound on the length, and so is named by the analysis.
        bounds = {ex.sides(c.excess)[0] for c in analysis.requirements if c.is_upper_bound}
        several = any(
            t is not tensor and max(_table_sizes(analysis, t), default=0) > min(sizes)
            for t in analysis.model.graph.inputs
        )
        positional = "positions" in direct or (several and min(sizes) in bounds) or "position" in name
        return Role("positions" if positional else "ids", max(min(sizes) - _offset(analysis, tensor), 1))
    if (
        any(node.op in ("Cos", "Sin") for node, _ in _uses(tensor, {*_LAYOUT_OPS, "MatMul", "Mul", "Concat", "Einsum"}))
        and shape
    ):
        return Role("positions", 2**31 - 1)
    if len(shape) > 1 and (reached.intersection(names_with(Trait.ATTENDS)) or "mask" in name):
        return Role("mask", inverted=inverted)
    if "position" in name and shape:
        return Role("positions", 2**31 - 1)
    return (
        Role("count")
        if len(shape) <= 1 and tensor.dtype.itemsize > 2
        else Role("integers", 256 if tensor.dtype == np.uint8 else 8)
    )


def empty_dims(analysis: Analysis, tensor: gs.Variable) -> set[str]:
    """The dims of a cache: the model appends to the input along them, so they start at 0."""
    shape, found = analysis.dims.shapes[tensor.name], set()
    for node, index in _uses(tensor, {"Identity", "Cast"}):
        axis = 2 if operator_of(node).roles.get(index) == "cache" else None
        if (node.op, index) == ("Concat", 0):
            axis = node.attrs["axis"]
        if axis is not None and len(shape) > 2 and -len(shape) <= axis < len(shape):
            found |= ex.symbols(shape[axis])
    return found


def batch_dims(analysis: Analysis) -> set[str]:
    """Dims on the first axis of every input that has them, unless a name says that the batch is elsewhere."""
    places = analysis.dims.places
    named = {name for name in places if "batch" in name.lower()}
    ranks = {name: len(shape) for name, shape in analysis.dims.shapes.items()}
    leading = {name for name in places if all(axis == 0 and ranks[tensor] > 1 for tensor, axis in places[name])}
    return named or {name for name in leading if not re.search("seq|len|time|frame|token", name.lower())}
