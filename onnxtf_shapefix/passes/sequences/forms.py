"""The three forms in which plain tensors stand for a sequence. Each method builds the nodes of one operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.info import Info
from ...analysis.shapes.rules.sequences import SequenceInfo
from ...ir.builder import INT64, TO_THE_END, Builder, Size, Value, product


class UnknownRankError(Exception):
    """The operation needs the one rank and type of all items, and the analysis found none."""


def _rank(item: Info) -> int:
    if item.shape is None or item.dtype is None:
        raise UnknownRankError
    return len(item.shape)


@dataclass(frozen=True, eq=False)
class Form(ABC):
    item: Info  # what is true of every item

    @abstractmethod
    def length(self, builder: Builder) -> Size: ...

    @abstractmethod
    def at(self, builder: Builder, position: Size) -> Value: ...

    def insert(self, builder: Builder, item: Info, new: gs.Tensor, position: Size | None) -> Form:
        """Insert before a position, or else at the end. `item` is true of the old items and the new one."""
        longer = self.packed(builder, item).append(builder, new)
        return longer if position is None else longer.move_last(builder, position)

    def erase(self, builder: Builder, position: Size) -> Form:
        return self.packed(builder, self.item).without(builder, position)

    def packed(self, builder: Builder, item: Info) -> Packed:
        def step(counter: Value, elements: Value, table: Value) -> list[gs.Tensor]:
            so_far = Packed(item, elements.tensor, table.tensor)
            return so_far.append(builder, self.at(builder, counter).tensor).tensors

        elements, table = builder.loop(self.length(builder), Packed.empty(builder, item).tensors, step)
        return Packed(item, elements.tensor, table.tensor)

    def join(self, builder: Builder, axis: int, new_axis: bool) -> Value:
        """Concatenate the items, or stack them. With that axis in front, this joins their flat elements."""
        rank = _rank(self.item) + new_axis
        axis %= rank
        order = [axis, *(other for other in range(rank) if other != axis)]

        def piece(position: Size) -> Value:
            item = self.at(builder, position)
            return builder.transpose(builder.unsqueeze(item, axis) if new_axis else item, order)

        def step(counter: Value, elements: Value, rows: Value) -> list[Value]:
            new = piece(counter)
            return [builder.call("Concat", elements, builder.reshape(new, [-1]), axis=0), rows + builder.size(new, 0)]

        elements, rows = builder.loop(self.length(builder), [np.zeros(1, self.item.dtype), 0], step)
        first = piece(0)
        shape = [rows, *(builder.size(first, other) for other in range(1, rank))]
        joined = builder.reshape(builder.slice(elements, 0, 1, TO_THE_END), shape)
        return builder.transpose(joined, np.argsort(order).tolist())


@dataclass(frozen=True, eq=False)
class Items(Form):
    """A sequence of static length: one tensor for each item."""

    tensors: tuple[gs.Tensor, ...]

    def length(self, builder: Builder) -> Size:
        return len(self.tensors)

    def at(self, builder: Builder, position: Size) -> Value:
        if self._holds(position):
            return builder.value(self.tensors[position])  # type: ignore[index]
        if self.tensors and SequenceInfo(item=self.item).is_uniform:
            return builder.call("Gather", self.join(builder, 0, new_axis=True), position)
        return self.packed(builder, self.item).at(builder, position)

    def insert(self, builder: Builder, item: Info, new: gs.Tensor, position: Size | None) -> Form:
        place = len(self.tensors) if position is None else position
        if isinstance(place, int) and abs(place) <= len(self.tensors):
            return Items(item, (*self.tensors[:place], new, *self.tensors[place:]))
        return super().insert(builder, item, new, position)

    def erase(self, builder: Builder, position: Size) -> Form:
        if not self._holds(position):
            return super().erase(builder, position)
        gone = position % len(self.tensors)
        return replace(self, tensors=tuple(tensor for index, tensor in enumerate(self.tensors) if index != gone))

    def packed(self, builder: Builder, item: Info) -> Packed:
        result = Packed.empty(builder, item)
        for tensor in self.tensors:
            result = result.append(builder, tensor)
        return result

    def join(self, builder: Builder, axis: int, new_axis: bool) -> Value:
        if not self.tensors:
            return super().join(builder, axis, new_axis)
        parts = [builder.unsqueeze(tensor, axis) if new_axis else tensor for tensor in self.tensors]
        return builder.call("Concat", *parts, axis=axis)

    def _holds(self, position: Size) -> bool:
        return isinstance(position, int) and -len(self.tensors) <= position < len(self.tensors)


@dataclass(frozen=True, eq=False)
class Pieces(Form):
    """The pieces of one tensor along an axis: of one `size` but for the last, of these `sizes`, or single slices."""

    source: gs.Tensor
    axis: int
    size: gs.Tensor | None = None
    sizes: gs.Tensor | None = None
    drops_axis: bool = False

    def length(self, builder: Builder) -> Size:
        if self.sizes is not None:
            return builder.size(self.sizes, 0)
        total = builder.size(self.source, self.axis)
        return total if self.size is None else (total + self.size - 1) // self.size

    def at(self, builder: Builder, position: Size) -> Value:
        if self.sizes is not None:
            sizes = builder.value(self.sizes, INT64)
            size = builder.call("Gather", sizes, position)
            start = builder.call("Gather", builder.op("CumSum", sizes, 0), position) - size
            if isinstance(position, int):  # in a form that the analysis follows
                before = builder.slice(sizes, 0, 0, position)
                start = builder.reduce("ReduceSum", before, [0], keep=False) if position else builder.value(0)
        elif self.size is not None:
            size = builder.value(self.size, INT64)
            starts = builder.op("Range", 0, builder.size(self.source, self.axis), size)
            from_start = isinstance(position, int) and position >= 0
            start = size * position if from_start else builder.call("Gather", starts, position)
        else:
            index = position if self.drops_axis else builder.vector([position])
            return builder.call("Gather", self.source, index, axis=self.axis)
        static = self.item.shape[self.axis] if self.item.shape else None
        if isinstance(position, Value) and isinstance(static, int):  # a Slice would lose that size
            return builder.call("Gather", self.source, start + np.arange(static), axis=self.axis)
        return builder.slice(self.source, self.axis, start, start + size)

    def join(self, builder: Builder, axis: int, new_axis: bool) -> Value:
        rank = _rank(self.item)
        axis %= rank + new_axis
        own = self.axis % (rank + self.drops_axis)
        if axis == own and new_axis == self.drops_axis:
            return builder.value(self.source)
        if self.size is not None or self.sizes is not None:
            return super().join(builder, axis, new_axis)
        # Move the axis that counts the items in front of `axis`, and merge the two unless they are to be stacked.
        order = [other for other in range(rank + 1) if other != own]
        order.insert(axis, own)
        moved = builder.transpose(self.source if self.drops_axis else builder.unsqueeze(self.source, own + 1), order)
        if new_axis:
            return moved
        dims = [builder.size(moved, index) for index in range(rank + 1)]
        return builder.reshape(moved, [*dims[:axis], dims[axis] * dims[axis + 1], *dims[axis + 2 :]])


@dataclass(frozen=True, eq=False)
class Packed(Form):
    """Any sequence: its items' flat elements, and a table with a row (offset, *shape) for each item.

    Both start with a spare entry, as LiteRT loses an empty tensor that a loop carries.
    Elements are only ever appended: the table alone says which items there are, and in what order.
    """

    elements: gs.Tensor
    table: gs.Tensor

    @staticmethod
    def empty(builder: Builder, item: Info) -> Packed:
        table = builder.tensor(np.zeros([1, 1 + _rank(item)], INT64))
        return Packed(item, builder.tensor(np.zeros(1, item.dtype)), table)

    @property
    def tensors(self) -> list[gs.Tensor]:
        return [self.elements, self.table]

    def length(self, builder: Builder) -> Size:
        return builder.size(self.table, 0) - 1

    def at(self, builder: Builder, position: Size) -> Value:
        _rank(self.item)
        row = builder.call("Gather", builder.value(self.table, INT64), self._row(builder, position))
        start = builder.call("Gather", row, 0)
        static = self.item.static_shape or []
        dims = [builder.call("Gather", row, axis) if dim is None else dim for axis, dim in enumerate(static, 1)]
        elements = builder.value(self.elements, self.item.dtype)
        if None not in static:  # a Slice would lose that size
            return builder.reshape(builder.call("Gather", elements, start + builder.positions(product(dims))), dims)
        return builder.reshape(builder.slice(elements, 0, start, start + product(dims)), dims)

    def packed(self, builder: Builder, item: Info) -> Packed:
        _rank(item)
        return replace(self, item=item)

    def append(self, builder: Builder, new: gs.Tensor) -> Packed:
        elements, table = builder.value(self.elements, self.item.dtype), builder.value(self.table, INT64)
        row = builder.vector([builder.size(elements, 0), *(builder.size(new, a) for a in range(_rank(self.item)))])
        return Packed(
            self.item,
            builder.op("Concat", elements, builder.reshape(new, [-1]), axis=0),
            builder.op("Concat", table, builder.unsqueeze(row, 0), axis=0),
        )

    def move_last(self, builder: Builder, position: Size) -> Packed:
        """Move the last item before the one at a position among the others."""
        given = builder.value(position, INT64)
        target = self._row(builder, given + builder.maximum(builder.minimum(given, 0), -1))  # one more row from the end
        last, rows = self.length(builder), builder.positions(builder.size(self.table, 0))
        others = builder.where(rows < target, rows, rows - 1)
        return self._with_rows(builder, builder.where(builder.call("Equal", rows, target), last, others))

    def without(self, builder: Builder, position: Size) -> Packed:
        rows = builder.positions(self.length(builder))
        return self._with_rows(builder, builder.where(rows < self._row(builder, position), rows, rows + 1))

    def _row(self, builder: Builder, position: Size) -> Value:
        """Find an item's row in the table, by a Gather, which raises for a position out of range."""
        return builder.call("Gather", builder.op("Range", 1, builder.size(self.table, 0), 1), position)

    def _with_rows(self, builder: Builder, rows: Value) -> Packed:
        return replace(self, table=builder.op("Gather", self.table, rows))
