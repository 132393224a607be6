"""Settle the sizes that the equations leave open, or list their readings. Nothing is guessed silently.

x[seq] -> Slice(0, a), a = 13 of 13   becomes   a = seq, assumed
x[seq] -> Slice(0, a), a = 6 of 13    becomes   a question: 6, seq - 7 or seq // 2
x[seq] -> Pad(0, a), a = 3            becomes   a = 3, assumed; true answers may say "up to a multiple of 8"
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from .choices import Choices, by_text
from .counts import is_half, read_count, read_position, shares
from .equations import FIXED_ORIGINS, Origin
from .pooling import Pool, read_pool
from .size_propagation import Operand, Tracer

# These choose the size of their result freely, so any share or multiple of the length is a likely source.
_RESAMPLING = {"Gather", "GatherElements"}


class Decider:
    def __init__(self, tracer: Tracer, choices: Choices) -> None:
        self.tracer, self.equations, self.choices = tracer, tracer.equations, choices
        self._tables = {carrier.context.node.name for carrier in tracer.carriers}

    def decide(self) -> None:
        equations = self.equations
        steps: dict[str, Callable[[Operand], None]] = {
            "Slice": self._slice_bounds, "Split": self._split_sizes, "Reshape": self._cuts, "Pad": self._pad_amounts,
            "TopK": self._top_count, "Resize": self._resized,
        }  # fmt: skip
        for operand in self.tracer.operands:
            if (operand.context.node.op, operand.index) == ("Slice", 2):
                self._follow_whole_slices(operand.context)
        for site in self.tracer.sites:
            if isinstance(site, Pool):
                self._close(site.length)
                read_pool(site, equations, self.choices)
            elif step := steps.get(site.context.node.op):
                step(site)
        for name, origin in equations.origins.items():
            if origin in FIXED_ORIGINS and name not in equations.solution:
                equations.keep(ex.symbol(name))
        for name, node in self.tracer.makers.items():
            if equations.open_names(made := ex.symbol(name)) and not equations.anchors(made):
                self._untied(node, made)
            equations.keep(made)
        for name in equations.origins:  # what is left cuts a static axis, into heads for one
            if name not in equations.solution:
                equations.keep(ex.symbol(name))

    def _untied(self, node: gs.Node, dim: Dim) -> None:
        """A size that is tied to no input and no weight. If it looks like a traced size, the graph cannot say why."""
        value = self.equations.value(dim) or 0
        if meanings := list(self._lookalikes(node, value)):
            self.equations.equate(dim, self.choices.ask(node, f"a size of {value}", by_text([value, *meanings])))
        self.equations.keep(dim)

    def _lookalikes(self, node: gs.Node, value: int) -> Iterator[Dim]:
        if value <= 1:
            return
        yield from (length for length, size in self.equations.lengths().items() if size == value)
        for name, size in self.equations.frozen.items():
            length = ex.symbol(name)
            if size <= 3:
                continue
            if abs(value - size) == 1:
                yield length + value - size
            if value in (2 * size, 2 * size - 1) or (node.op in _RESAMPLING and value % size == 0):
                multiple = ex.ceil_div(value, size)
                yield length * multiple + value - size * multiple
            if node.op in _RESAMPLING or (value > 3 and is_half(size, value)):
                yield from shares(length, size, value, self.choices)

    def _follow_whole_slices(self, context: NodeContext) -> None:
        """If mask[:, :seq] took the whole axis when traced, then the mask was made that long, and grows with seq."""
        equations, result = self.equations, self.tracer.analysis.info(context.node.outputs[0]).shape or ()
        for whole, part in zip(context.shape(), result, strict=False):
            if equations.open_names(whole) and equations.follows_frozen(part) and not equations.open_names(part):
                equations.equate(whole, part)  # ignored unless the two were equal when traced

    def _close(self, dim: Dim) -> Dim:
        """Settle an axis that is about to be cut, since the cut's meaning depends on it."""
        equations = self.equations
        for name in equations.generated_from(dim):
            made = ex.symbol(name)
            if equations.open_names(made) and not equations.follows_frozen(made) and not equations.anchors(made):
                self._untied(self.tracer.makers[name], made)
        equations.keep(dim)
        return equations.resolve(dim)

    def _slice_bounds(self, operand: Operand) -> None:
        if operand.index == 1:
            return  # both bounds are settled when the ends come up
        context, equations, node = operand.context, self.equations, operand.context.node
        axes = context.axes(3, len(context.shape())) or range(len(operand.lifted))
        steps = (context.info(4).elements() if context.has(4) else None) or [1] * len(axes)
        for axis, start, end, step in zip(axes, context.ints(1), operand.lifted, steps, strict=True):
            length = self._close(context.shape()[axis])
            if not equations.follows_frozen(length):
                equations.keep(start)
                if node.name in self._tables and equations.open_names(end) and not equations.anchors(end):
                    self._untied(node, end)
                equations.keep(end)
                continue
            size = equations.value(length) or 0
            if equations.value(end) == size and equations.open_names(end):
                frozen = f"an end of {size} on an axis of {length}"
                equations.equate(end, self.choices.ask(node, frozen, by_text([length, size]), "size"))
            for bound in (start, end):
                if equations.open_names(bound):
                    value = equations.value(bound) or 0
                    frozen = f"a bound of {value} on an axis of {length}"
                    equations.equate(bound, read_position(self.choices, node, frozen, length, size, value))
                equations.keep(bound)
            if isinstance(step, int) and abs(step) > 2:
                kind = "" if is_half(size, abs(step)) or abs(step) >= size - 1 else "size"
                self.choices.ask(node, f"a step of {step} on an axis of {length}", by_text([step]), kind)

    def _split_sizes(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        length = self._close(context.shape()[context.axis()])
        values = [equations.value(dim) or 0 for dim in operand.lifted]
        unsettled = [index for index, dim in enumerate(operand.lifted) if equations.open_names(dim)]
        if equations.follows_frozen(length) and unsettled:
            current = [values[i] if i in unsettled else equations.resolve(dim) for i, dim in enumerate(operand.lifted)]
            readings = [[*current[:i], length - sum(current) + current[i], *current[i + 1 :]] for i in unsettled]
            count = len(values)
            for chunk in (length // count, ex.ceil_div(length, count)):  # equal parts, the last taking the rest
                if len(unsettled) == count and set(values[:-1]) == {equations.value(chunk)}:
                    readings.append([*[chunk] * (count - 1), length - chunk * (count - 1)])
            if len(unsettled) == count == 2:
                readings += [[share, length - share] for share in shares(length, sum(values), values[0], self.choices)]
            chosen = self.choices.ask(context.node, f"sizes {values}", by_text(readings))
            for dim, size in zip(operand.lifted, chosen, strict=True):
                equations.equate(dim, size)
        for dim in operand.lifted:
            equations.keep(dim)

    def _top_count(self, operand: Operand) -> None:
        context, equations, [count] = operand.context, self.equations, operand.lifted
        length = self._close(context.shape()[context.axis(-1)])
        value, size = equations.value(count) or 0, equations.value(length) or 0
        if equations.open_names(count):
            frozen = f"k = {value} on an axis of {length}"
            if value == size and equations.follows_frozen(length):  # a full sort
                equations.equate(count, self.choices.ask(context.node, frozen, by_text([length, size]), "size"))
            elif equations.follows_frozen(length):
                equations.equate(count, read_count(self.choices, context.node, frozen, length, size, value))
            elif not equations.anchors(count):
                self._untied(context.node, count)
        equations.keep(count)

    def _resized(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        axes = context.attr("axes") or range(len(operand.lifted))
        for axis, target in zip(axes, operand.lifted, strict=False):
            source = context.shape()[axis]
            value, size = equations.value(target) or 0, equations.value(source) or 0
            if not equations.open_names(target) or not size:
                continue
            if equations.follows_frozen(length := self._close(source)) and equations.open_names(target):
                readings = [value, length * value // size, *shares(length, size, value, self.choices)]
                frozen, kind = f"a size of {value} for an axis of {length}", "size" if equations.anchors(target) else ""
                if value == size and not kind:  # an axis that is not resized, such as the batch
                    equations.equate(target, self.choices.ask(context.node, frozen, by_text([length, value]), "size"))
                else:
                    equations.equate(target, self.choices.ask(context.node, frozen, by_text(readings), kind))
            elif value == size and axis % len(context.shape()) < 2:
                equations.equate(target, length)

    def _pad_amounts(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        axes = list(context.axes(3, len(context.shape())) or range(len(context.shape())))
        for place, (axis, amount) in enumerate(zip(axes * 2, operand.lifted, strict=True)):
            if not equations.open_names(amount):
                continue
            length = self._close(context.shape()[axis])
            if equations.follows_frozen(length) and equations.open_names(amount):
                opposite = operand.lifted[(place + len(axes)) % len(operand.lifted)]
                equations.equate(amount, self._read_padding(context.node, length, amount, is_alone=opposite == 0))
            elif equations.open_names(amount) and not equations.anchors(amount):
                self._untied(context.node, amount)
            equations.keep(amount)

    def _read_padding(self, node: gs.Node, length: Dim, amount: Dim, is_alone: bool) -> Dim:
        size, value = self.equations.value(length) or 0, self.equations.value(amount) or 0
        frozen, total = f"a padding of {value} on an axis of {length}", size + value
        if value < 0:
            return read_position(self.choices, node, frozen, length, size, value)
        to_fixed = {f"up to {total}": total - length}
        anchors = self.equations.anchors(amount) if is_alone else set()
        if Origin.MATRIX in anchors:  # no other length would fit the weights
            return self.choices.ask(node, frozen, to_fixed, "size")
        is_nearly_all = size > 3 and abs(value - size) <= 1
        readings = by_text([value, length + value - size] if is_nearly_all else [value])
        multiples = [m for m in range(value + 1, total) if total % m == 0] if is_alone else []
        for multiple in [*multiples, total] if is_alone else ():
            if multiple % 4 and multiple % 5 and not self.choices.is_searching:
                continue
            readings[f"up to a multiple of {multiple}"] = ex.ceil_div(length, multiple) * multiple - length
        if is_alone:
            readings |= to_fixed
        readings |= by_text(shares(length, size, value, self.choices))
        for multiple in multiples if self.choices.is_searching else ():
            readings[f"up to the next multiple of {multiple}"] = (length // multiple + 1) * multiple - length
        fills_up = is_alone and value > 2 and (total % 8 == 0 or total % 10 == 0)
        must_ask = anchors or fills_up or is_nearly_all or is_half(size, value)
        return self.choices.ask(node, frozen, readings, "" if must_ask else "size")

    def _cuts(self, operand: Operand) -> None:
        equations = self.equations
        for pieces, whole in operand.cuts:
            awaits_a_bound = any(equations.origins[name] == Origin.BOUND for name in equations.open_names(whole))
            if not equations.follows_frozen(whole) and not awaits_a_bound:
                continue
            whole = self._close(whole)
            for place, piece in pieces:
                if isinstance(written := operand.written[place], ex.Expr) and operand.lifted[place] == piece:
                    equations.equate(piece, written)  # the exporter kept this one dynamic
            unsettled = [(place, piece) for place, piece in pieces if equations.open_names(piece)]
            moving = [piece for place, piece in unsettled if operand.written[place] == -1]
            if len(unsettled) > 1 and not moving and equations.follows_frozen(whole):
                sizes = [equations.value(piece) for _, piece in unsettled]
                readings = {f"axis {place} grows with {whole}": piece for place, piece in unsettled}
                moving = [self.choices.ask(operand.context.node, f"{whole} cut into {sizes}", readings)]
            for _, piece in unsettled:
                if piece not in moving and equations.open_names(piece):
                    equations.equate(piece, equations.value(piece) or 0)
