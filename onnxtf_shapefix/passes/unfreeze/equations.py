"""Every literal size becomes an unknown, and the graph's own shape rules give the equations between them.

Each unknown keeps the value that it had when the model was traced. Those values decide comparisons
and which axes broadcast; they never decide which dim a literal stands for.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from ...analysis.shapes import expr as ex
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.facts import Facts

_PREFIX = ex.UNKNOWN + "literal"


class Origin(IntEnum):
    """Where an unknown comes from. An equation is solved for the lowest, so the highest remain to be decided."""

    RESHAPE = 0
    GENERATED = 1  # a size for Expand, Tile and the like, or an axis of a range, a fill or a mask
    WEIGHT = 2
    MATRIX = 3  # an axis of a weight that is summed over, so cannot be sliced
    BOUND = 4  # a Slice bound, a Split size, a padding, TopK's k or the number of a pooling's outputs
    INPUT = 5


FIXED_ORIGINS = frozenset({Origin.WEIGHT, Origin.MATRIX, Origin.INPUT})


@dataclass
class _Dependants:
    """What has to be looked at again once an unknown is solved. Nothing else is, which keeps a repair linear."""

    equations: list[int] = field(default_factory=list)
    axes: set[Dim] = field(default_factory=set)
    anchors: set[Origin] = field(default_factory=set)
    generated: set[str] = field(default_factory=set)


class Equations(Facts):
    def __init__(self, sizes: Mapping[str, int], frozen: Mapping[str, int]) -> None:
        super().__init__(list(sizes))
        self.values, self.frozen = dict(sizes), dict(frozen)
        self.origins: dict[str, Origin] = {}
        self.solution: dict[str, Dim] = {}
        # For an axis that a Reshape merged: its factors, outermost first.
        self.factors: dict[Dim, list[Dim]] = {}
        self._dependants: dict[str, _Dependants] = {}
        self._deferred: dict[int, Dim] = {}
        self._numbers = itertools.count()
        self._to_retry = deque[int]()
        self._lengths: dict[Dim, int] = {ex.symbol(name): size for name, size in frozen.items()}

    def literal(self, value: int, origin: Origin) -> Dim:
        if value == 0 or (value == 1 and 1 not in self.frozen.values() and origin != Origin.BOUND):
            return value
        name = f"{_PREFIX}{len(self.origins):07}"
        self.values[name], self.origins[name] = value, origin
        generated = {name} if origin == Origin.GENERATED else set()
        self._dependants[name] = _Dependants(anchors={origin} & FIXED_ORIGINS, generated=generated)
        return ex.symbol(name)

    def value(self, dim: Dim) -> int | None:
        try:
            value = ex.substitute(dim, self.values)
        except ZeroDivisionError:
            return None
        return value if isinstance(value, int) else None

    def resolve(self, dim: Dim) -> Dim:
        while solved := [name for name in ex.symbols(dim) if name in self.solution]:
            for name in solved:  # halve the chain for next time
                if not self.solution.keys().isdisjoint(ex.symbols(self.solution[name])):
                    self.solution[name] = ex.substitute(self.solution[name], self.solution)
            dim = ex.substitute(dim, self.solution)
        return dim

    def open_names(self, dim: Dim) -> list[str]:
        return sorted(name for name in ex.symbols(self.resolve(dim)) if name in self.origins)

    def follows_frozen(self, dim: Dim) -> bool:
        return not ex.symbols(self.resolve(dim)).isdisjoint(self.frozen)

    def may_follow(self, dim: Dim) -> bool:
        return self.follows_frozen(dim) or any(self.origins[name] != Origin.INPUT for name in self.open_names(dim))

    def anchors(self, dim: Dim) -> set[Origin]:
        """The kinds of fixed axis, of weights or of inputs, that would have to move with it."""
        return {origin for name in self.open_names(dim) for origin in self._dependants[name].anchors}

    def generated_from(self, dim: Dim) -> list[str]:
        """The generated sizes that are open along with it."""
        return sorted({made for name in self.open_names(dim) for made in self._dependants[name].generated})

    def note_axis(self, dim: Dim) -> None:
        dim = self.resolve(dim)
        if names := self.open_names(dim):
            self._dependants[names[0]].axes.add(dim)
        elif len(names := list(ex.symbols(dim))) == 1 and self.frozen.get(names[0], 0) > 3:
            self._lengths[dim] = self.value(dim) or 0

    def lengths(self) -> dict[Dim, int]:
        """The frozen dims and the axes made from any one of them, such as seq // 2, with their traced sizes."""
        return dict(sorted(self._lengths.items(), key=lambda item: (len(str(item[0])), str(item[0]))))

    def equate(self, a: Dim, b: Dim) -> None:
        self._try(a - b)
        while self._to_retry:
            if (difference := self._deferred.pop(self._to_retry.popleft(), None)) is not None:
                self._try(difference)

    def keep(self, dim: Dim) -> None:
        """Take whatever is still open in a dim to be the constant that it looks like."""
        while names := self.open_names(dim):
            self.equate(ex.symbol(names[0]), self.values[names[0]])

    def settled(self, dims: Iterable[Dim]) -> list[Dim]:
        for dim in (dims := list(dims)):
            self.keep(dim)
        return [self.resolve(dim) for dim in dims]

    def _try(self, difference: Dim) -> None:
        if not self._solve(difference := self.resolve(difference)):
            self._deferred[number := next(self._numbers)] = difference
            for name in self.open_names(difference):
                self._dependants[name].equations.append(number)

    def _assign(self, name: str, value: Dim) -> None:
        self.solution[name], dependants = value, self._dependants.pop(name)
        for inheritor in map(self._dependants.__getitem__, self.open_names(value)):
            inheritor.anchors |= dependants.anchors
            inheritor.generated |= dependants.generated
        for axis in dependants.axes:
            self.note_axis(axis)
        self._to_retry += dependants.equations

    def _solve(self, difference: Dim) -> bool:
        """Whether the equation is used up."""
        names = self.open_names(difference)
        if not names or self.value(difference) != 0:
            return True
        if (
            (factor := ex.common_factor(difference)) != difference
            and len(ex.terms_of(difference)) > 1
            and self.value(factor)
        ):
            difference = ex.exact_quotient(difference, factor) or 0
            names = self.open_names(difference)
        newest_first = reversed(names)
        for name in sorted(newest_first, key=self.origins.__getitem__):
            rest = ex.substitute(difference, {name: 0}) if not self._is_nested(difference, name) else None
            slope = None if rest is None else ex.exact_quotient(difference - rest, ex.symbol(name))
            if rest is None or slope is None or name in ex.symbols(slope) or not self.value(slope):
                continue
            quotient = ex.exact_quotient(-rest, slope)
            if quotient is None and len(names) == 1 and isinstance(rest, ex.Expr):
                quotient = ex.floor_div(-rest, slope)  # the model then needs a divisible size
            if quotient is not None:
                self._assign(name, quotient)
                return True
        return not names

    @staticmethod
    def _is_nested(difference: Dim, name: str) -> bool:
        return any(name in ex.symbols(arg) for atom in ex.atoms(difference) for arg in atom.args)

    # The queries and statements of the shape rules, evaluated at the traced sizes.

    def at_least(self, a: Dim, b: Dim = 0) -> bool:
        value = self.value(a - b)
        return self.interval(a - b)[0] >= 0 if value is None else value >= 0

    def maximum(self, a: Dim, b: Dim) -> Dim:
        """On a tie the first is kept, as in `minimum`: in x[-13:] of 13, the bound matters at other sizes."""
        return a if self.at_least(a, b) else super().maximum(a, b)

    def simplify(self, dim: Dim) -> Dim:
        return dim  # an axis keeps its own symbol, and with it its history

    def require_at_least(self, a: Dim, b: Dim = 0) -> None:
        pass

    def unify(self, a: Dim, b: Dim) -> Dim:
        self.equate(a, b)
        return b if b in self.factors and a not in self.factors else a

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        sizes = self.value(a), self.value(b)
        if a == 1 or b == 1 or None in sizes:
            return b if a == 1 or (sizes[0] is None and b != 1) else a
        if sizes[0] != sizes[1]:
            self.equate(a if sizes[0] == 1 else b, 1)
            return b if sizes[0] == 1 else a
        if sizes[0] != 1:
            return self.unify(a, b)
        # Both were 1. A constant may stay so, but another input's batch axis follows.
        ranks = [self._origin_rank(a), self._origin_rank(b)]
        if min(ranks) >= Origin.INPUT:
            self.equate(a, b)
        return a if ranks[0] >= ranks[1] else b

    def _origin_rank(self, dim: Dim) -> int:
        names = ex.symbols(self.resolve(dim))
        return max((self.origins.get(name, Origin.INPUT + 1) for name in names), default=-1)
