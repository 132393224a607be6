"""Sequences of tensors: what all their items have in common, and each item where their number is static."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ....ir.operators import Trait, declare
from .. import expr as ex
from ..context import NodeContext, Result, UnknownError, positive_axis, rule, with_dim
from ..expr import Dim
from ..facts import ContradictionError
from ..info import MAX_SYMBOLIC_ELEMENTS, Info, of_elements

# Stands for a dim that may differ from one item to the next. No tensor's shape holds it.
RAGGED = ex.symbol(f"{ex.UNKNOWN}:ragged")
# These have no lowering, as `passes.sequences` removes them all.
declare([f"Sequence{op}" for op in "At Construct Empty Erase Insert Length Map".split()], Trait.LEFT_TO_ONNX2TF)
declare("ConcatFromSequence SplitToSequence", Trait.LEFT_TO_ONNX2TF)


@dataclass(frozen=True, eq=False)
class SequenceInfo(Info):
    """What is known about a sequence. Its own dtype and shape are None, so that nothing takes it for a tensor."""

    item: Info | None = None  # true of every item; None if there can be none
    length: Dim | None = None
    items: tuple[Info, ...] | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether all items are known to have one shape."""
        return self.item is not None and self.item.shape is not None and RAGGED not in self.item.shape


def common(first: Info | None, second: Info | None) -> Info | None:
    """Return what is true of both items. A dim that depends on the data counts as ragged."""
    first, second = first or second, second or first
    if first is None or second is None:
        return None
    dtype = first.dtype or second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Info(dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return Info(dtype, tuple(a if a == b and ex.is_known(a) else RAGGED for a, b in pairs))


def drops_axis(context: NodeContext) -> bool:
    """Whether a SplitToSequence unbinds. The spec ignores keepdims beside a size; onnxruntime heeds it for a scalar."""
    return not context.attr("keepdims", 1) and (not context.has(1) or context.info(1).shape == ())


def _of_items(items: Sequence[Info]) -> SequenceInfo:
    return SequenceInfo(item=reduce(common, items, None), length=len(items), items=tuple(items))


def _operand(context: NodeContext, index: int = 0) -> SequenceInfo:
    info = context.info(index)
    return info if isinstance(info, SequenceInfo) else SequenceInfo(item=Info())


def _any_item(context: NodeContext, sequence: SequenceInfo) -> Info:
    item = sequence.item or Info()
    if item.shape is None:
        return item
    return Info(item.dtype, tuple(context.unknown() if dim == RAGGED else dim for dim in item.shape))


def _static_position(context: NodeContext, index: int, default: int, count: int, extra: int = 0) -> int | None:
    """Return a position among `count` items if it is a constant. `extra` is 1 where it may lie past the last."""
    position = context.info(index).constant if context.has(index) else np.array(default)
    if position is not None and not -count <= position.item() < count + extra:
        raise ContradictionError(f"position {position.item()} is out of range for a sequence of {count}")
    return None if position is None else int(position.item())


@rule("SequenceEmpty", "SequenceConstruct")
def construct(context: NodeContext) -> Result:
    return _of_items([context.info(index) for index in range(len(context.inputs))])


@rule("SequenceInsert")
def insert(context: NodeContext) -> Result:
    sequence, new = _operand(context), context.info(1)
    if (items := sequence.items) is not None:
        if (position := _static_position(context, 2, len(items), len(items), extra=1)) is not None:
            return _of_items([*items[:position], new, *items[position:]])
    return SequenceInfo(
        item=common(sequence.item, new), length=None if sequence.length is None else sequence.length + 1
    )


@rule("SequenceErase")
def erase(context: NodeContext) -> Result:
    sequence = _operand(context)
    if (items := sequence.items) is not None and (position := _static_position(context, 1, -1, len(items))) is not None:
        return _of_items([item for index, item in enumerate(items) if index != position % len(items)])
    return SequenceInfo(item=sequence.item, length=None if sequence.length is None else sequence.length - 1)


@rule("SequenceAt")
def item_at(context: NodeContext) -> Result:
    sequence = _operand(context)
    if (items := sequence.items) is not None and (position := _static_position(context, 1, 0, len(items))) is not None:
        return items[position]
    return _any_item(context, sequence)


@rule("SequenceLength")
def length(context: NodeContext) -> Result:
    known = _operand(context).length
    return of_elements([context.unknown() if known is None else known], [], np.int64)


@rule("SplitToSequence")
def split(context: NodeContext) -> Result:
    source = context.info()
    if source.shape is None or (context.has(1) and context.info(1).shape is None):
        return SequenceInfo(item=Info(source.dtype))
    shape, axis = source.shape, context.axis()

    def piece(size: Dim) -> Info:
        return Info(source.dtype, with_dim(shape, axis, *([] if drops_axis(context) else [size])))

    if context.has(1) and context.info(1).shape:
        count, sizes = context.shape(1)[0], context.info(1).elements()
        least, most = context.info(1).extremes() or (RAGGED, RAGGED)
        size = least if least == most else RAGGED
    else:
        size = context.size(1) if context.has(1) else 1
        if not context.facts.at_least(size, 1):
            return SequenceInfo(item=common(piece(RAGGED), None))
        count, sizes = ex.ceil_div(shape[axis], size), None
        if isinstance(count, int) and count <= MAX_SYMBOLIC_ELEMENTS:
            sizes = [context.facts.minimum(size, shape[axis] - size * index) for index in range(count)]
        size = size if count * size == shape[axis] else RAGGED
    if sizes:
        return _of_items([piece(each) for each in sizes])
    return SequenceInfo(item=common(piece(size), None), length=count)


@rule("ConcatFromSequence")
def join(context: NodeContext) -> Result:
    sequence = _operand(context)
    item = _any_item(context, sequence)
    if item.shape is None:
        return item
    count = context.unknown() if sequence.length is None else sequence.length
    if context.attr("new_axis"):
        axis = positive_axis(context.attr("axis"), len(item.shape) + 1)
        return Info(item.dtype, (*item.shape[:axis], count, *item.shape[axis:]))
    axis = context.axis(rank=len(item.shape))
    if sequence.items:
        total = sum((each.shape or ())[axis] for each in sequence.items)
    else:
        total = item.shape[axis] * count if ex.is_known(item.shape[axis]) else item.shape[axis]
    return Info(item.dtype, with_dim(item.shape, axis, total))


@rule("SequenceMap")
def map_items(context: NodeContext) -> Result:
    walk, body = context.analyser, context.attr("body")
    if len(body.inputs) != len(context.inputs):
        raise UnknownError
    operands = [context.info(index) for index in range(len(context.inputs))]
    given = [_any_item(context, info) if isinstance(info, SequenceInfo) else info for info in operands]
    results = walk.visit(body, given, walk.inner_facts(body, context.facts))
    return [SequenceInfo(item=common(result, None), length=_operand(context).length) for result in results]
