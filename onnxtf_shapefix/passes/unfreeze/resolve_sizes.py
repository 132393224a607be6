"""Resolve the sizes that the equations leave open, or list their candidates. Nothing is guessed silently.

x[seq] -> Slice(0, a), a = 13 of 13   becomes   a = seq, assumed
x[seq] -> Slice(0, a), a = 6 of 13    becomes   ambiguous: 6, seq - 7 or seq // 2
x[seq] -> Pad(0, a), a = 3            becomes   a = 3, assumed; expected outputs may say "up to a multiple of 8"
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from .ambiguities import Assumed, Resolver, by_text
from .counts import fractions_of, is_half, resolve_count, resolve_position
from .equations import FIXED_ORIGINS, Origin
from .pooling import Pool, resolve_pool
from .size_propagation import Operand, SizePropagator

# These choose the size of their result freely, so any fraction or multiple of the length is a likely source.
_RESAMPLING = {"Gather", "GatherElements"}


class SizeResolver:
    def __init__(self, propagator: SizePropagator, resolver: Resolver) -> None:
        self.propagator, self.equations, self.resolver = propagator, propagator.equations, resolver
        self._tables = {sized.context.node.name for sized in propagator.constants}

    def decide(self) -> None:
        equations = self.equations
        steps: dict[str, Callable[[Operand], None]] = {
            "Slice": self._slice_bounds, "Split": self._split_sizes, "Reshape": self._cuts, "Pad": self._pad_amounts,
            "TopK": self._top_count, "Resize": self._resized,
        }  # fmt: skip
        for operand in self.propagator.operands:
            if (operand.context.node.op, operand.index) == ("Slice", 2):
                self._follow_whole_slices(operand.context)
        for use in self.propagator.size_uses:
            if isinstance(use, Pool):
                self._resolve_axis(use.length)
                resolve_pool(use, equations, self.resolver)
            elif step := steps.get(use.context.node.op):
                step(use)
        for name, origin in equations.origins.items():
            if origin in FIXED_ORIGINS and name not in equations.solution:
                equations.keep(ex.symbol(name))
        for name, node in self.propagator.producers.items():
            if equations.open_names(made := ex.symbol(name)) and not equations.anchors(made):
                self._resolve_unconstrained(node, made)
            equations.keep(made)
        for name in equations.origins:  # what is left cuts a static axis, into heads for one
            if name not in equations.solution:
                equations.keep(ex.symbol(name))

    def _resolve_unconstrained(self, node: gs.Node, dim: Dim) -> None:
        """Resolve a size that no input or weight constrains. It is ambiguous if it looks like a traced size."""
        value = self.equations.value(dim) or 0
        if lengths := list(self._lengths_equal_to(node, value)):
            self.equations.equate(dim, self.resolver.choose(node, f"a size of {value}", by_text([value, *lengths])))
        self.equations.keep(dim)

    def _lengths_equal_to(self, node: gs.Node, value: int) -> Iterator[Dim]:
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
                yield from fractions_of(length, size, value, self.resolver)

    def _follow_whole_slices(self, context: NodeContext) -> None:
        """If mask[:, :seq] took the whole axis when traced, then the mask was made that long, and grows with seq."""
        equations, result = self.equations, self.propagator.analysis.info(context.node.outputs[0]).shape or ()
        for whole, part in zip(context.shape(), result, strict=False):
            if equations.open_names(whole) and equations.follows_frozen(part) and not equations.open_names(part):
                equations.equate(whole, part)  # ignored unless the two were equal when traced

    def _resolve_axis(self, dim: Dim) -> Dim:
        """Resolve an axis that is about to be cut, since the cut's meaning depends on it."""
        equations = self.equations
        for name in equations.generated_from(dim):
            made = ex.symbol(name)
            if equations.open_names(made) and not equations.follows_frozen(made) and not equations.anchors(made):
                self._resolve_unconstrained(self.propagator.producers[name], made)
        equations.keep(dim)
        return equations.resolve(dim)

    def _slice_bounds(self, operand: Operand) -> None:
        if operand.index == 1:
            return  # both bounds are settled when the ends come up
        context, equations, node = operand.context, self.equations, operand.context.node
        axes = context.axes(3, len(context.shape())) or range(len(operand.symbolic))
        steps = (context.info(4).elements() if context.has(4) else None) or [1] * len(axes)
        for axis, start, end, step in zip(axes, context.ints(1), operand.symbolic, steps, strict=True):
            length = self._resolve_axis(context.shape()[axis])
            if not equations.follows_frozen(length):
                equations.keep(start)
                if node.name in self._tables and equations.open_names(end) and not equations.anchors(end):
                    self._resolve_unconstrained(node, end)
                equations.keep(end)
                continue
            size = equations.value(length) or 0
            if equations.value(end) == size and equations.open_names(end):
                frozen = f"an end of {size} on an axis of {length}"
                equations.equate(end, self.resolver.choose(node, frozen, by_text([length, size]), Assumed.SIZE))
            for bound in (start, end):
                if equations.open_names(bound):
                    value = equations.value(bound) or 0
                    frozen = f"a bound of {value} on an axis of {length}"
                    equations.equate(bound, resolve_position(self.resolver, node, frozen, length, size, value))
                equations.keep(bound)
            if isinstance(step, int) and abs(step) > 2:
                assumed = None if is_half(size, abs(step)) or abs(step) >= size - 1 else Assumed.SIZE
                self.resolver.choose(node, f"a step of {step} on an axis of {length}", by_text([step]), assumed)

    def _split_sizes(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        length = self._resolve_axis(context.shape()[context.axis()])
        values = [equations.value(dim) or 0 for dim in operand.symbolic]
        unsettled = [index for index, dim in enumerate(operand.symbolic) if equations.open_names(dim)]
        if equations.follows_frozen(length) and unsettled:
            current = [
                values[i] if i in unsettled else equations.resolve(dim) for i, dim in enumerate(operand.symbolic)
            ]
            candidates = [[*current[:i], length - sum(current) + current[i], *current[i + 1 :]] for i in unsettled]
            count = len(values)
            for chunk in (length // count, ex.ceil_div(length, count)):  # equal parts, the last taking the rest
                if len(unsettled) == count and set(values[:-1]) == {equations.value(chunk)}:
                    candidates.append([*[chunk] * (count - 1), length - chunk * (count - 1)])
            if len(unsettled) == count == 2:
                candidates += [
                    [part, length - part] for part in fractions_of(length, sum(values), values[0], self.resolver)
                ]
            chosen = self.resolver.choose(context.node, f"sizes {values}", by_text(candidates))
            for dim, size in zip(operand.symbolic, chosen, strict=True):
                equations.equate(dim, size)
        for dim in operand.symbolic:
            equations.keep(dim)

    def _top_count(self, operand: Operand) -> None:
        context, equations, [count] = operand.context, self.equations, operand.symbolic
        length = self._resolve_axis(context.shape()[context.axis(-1)])
        value, size = equations.value(count) or 0, equations.value(length) or 0
        if equations.open_names(count):
            frozen = f"k = {value} on an axis of {length}"
            if value == size and equations.follows_frozen(length):  # a full sort
                equations.equate(
                    count, self.resolver.choose(context.node, frozen, by_text([length, size]), Assumed.SIZE)
                )
            elif equations.follows_frozen(length):
                equations.equate(count, resolve_count(self.resolver, context.node, frozen, length, size, value))
            elif not equations.anchors(count):
                self._resolve_unconstrained(context.node, count)
        equations.keep(count)

    def _resized(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        axes = context.attr("axes") or range(len(operand.symbolic))
        for axis, target in zip(axes, operand.symbolic, strict=False):
            source = context.shape()[axis]
            value, size = equations.value(target) or 0, equations.value(source) or 0
            if not equations.open_names(target) or not size:
                continue
            if equations.follows_frozen(length := self._resolve_axis(source)) and equations.open_names(target):
                candidates = [value, length * value // size, *fractions_of(length, size, value, self.resolver)]
                frozen, assumed = (
                    f"a size of {value} for an axis of {length}",
                    Assumed.SIZE if equations.anchors(target) else None,
                )
                if value == size and not assumed:  # an axis that is not resized, such as the batch
                    equations.equate(
                        target, self.resolver.choose(context.node, frozen, by_text([length, value]), Assumed.SIZE)
                    )
                else:
                    equations.equate(target, self.resolver.choose(context.node, frozen, by_text(candidates), assumed))
            elif value == size and axis % len(context.shape()) < 2:
                equations.equate(target, length)

    def _pad_amounts(self, operand: Operand) -> None:
        context, equations = operand.context, self.equations
        axes = list(context.axes(3, len(context.shape())) or range(len(context.shape())))
        for place, (axis, amount) in enumerate(zip(axes * 2, operand.symbolic, strict=True)):
            if not equations.open_names(amount):
                continue
            length = self._resolve_axis(context.shape()[axis])
            if equations.follows_frozen(length) and equations.open_names(amount):
                opposite = operand.symbolic[(place + len(axes)) % len(operand.symbolic)]
                equations.equate(amount, self._resolve_padding(context.node, length, amount, is_alone=opposite == 0))
            elif equations.open_names(amount) and not equations.anchors(amount):
                self._resolve_unconstrained(context.node, amount)
            equations.keep(amount)

    def _resolve_padding(self, node: gs.Node, length: Dim, amount: Dim, is_alone: bool) -> Dim:
        size, value = self.equations.value(length) or 0, self.equations.value(amount) or 0
        frozen, total = f"a padding of {value} on an axis of {length}", size + value
        if value < 0:
            return resolve_position(self.resolver, node, frozen, length, size, value)
        to_fixed = {f"up to {total}": total - length}
        anchors = self.equations.anchors(amount) if is_alone else set()
        if Origin.MATRIX in anchors:  # no other length would fit the weights
            return self.resolver.choose(node, frozen, to_fixed, Assumed.SIZE)
        is_nearly_all = size > 3 and abs(value - size) <= 1
        candidates = by_text([value, length + value - size] if is_nearly_all else [value])
        multiples = [m for m in range(value + 1, total) if total % m == 0] if is_alone else []
        for multiple in [*multiples, total] if is_alone else ():
            if multiple % 4 and multiple % 5 and not self.resolver.is_searching:
                continue
            candidates[f"up to a multiple of {multiple}"] = ex.ceil_div(length, multiple) * multiple - length
        if is_alone:
            candidates |= to_fixed
        candidates |= by_text(fractions_of(length, size, value, self.resolver))
        for multiple in multiples if self.resolver.is_searching else ():
            candidates[f"up to the next multiple of {multiple}"] = (length // multiple + 1) * multiple - length
        fills_up = is_alone and value > 2 and (total % 8 == 0 or total % 10 == 0)
        is_ambiguous = anchors or fills_up or is_nearly_all or is_half(size, value)
        return self.resolver.choose(node, frozen, candidates, None if is_ambiguous else Assumed.SIZE)

    def _cuts(self, operand: Operand) -> None:
        equations = self.equations
        for pieces, whole in operand.cuts:
            awaits_a_bound = any(equations.origins[name] == Origin.BOUND for name in equations.open_names(whole))
            if not equations.follows_frozen(whole) and not awaits_a_bound:
                continue
            whole = self._resolve_axis(whole)
            for place, piece in pieces:
                if isinstance(written := operand.written[place], ex.Expr) and operand.symbolic[place] == piece:
                    equations.equate(piece, written)  # the exporter kept this one dynamic
            unsettled = [(place, piece) for place, piece in pieces if equations.open_names(piece)]
            moving = [piece for place, piece in unsettled if operand.written[place] == -1]
            if len(unsettled) > 1 and not moving and equations.follows_frozen(whole):
                sizes = [equations.value(piece) for _, piece in unsettled]
                candidates = {f"axis {place} grows with {whole}": piece for place, piece in unsettled}
                moving = [self.resolver.choose(operand.context.node, f"{whole} cut into {sizes}", candidates)]
            for _, piece in unsettled:
                if piece not in moving and equations.open_names(piece):
                    equations.equate(piece, equations.value(piece) or 0)
