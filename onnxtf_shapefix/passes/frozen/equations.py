"""Every literal size becomes an unknown, and the graph's own shape rules give the equations between them.

Each unknown keeps the value that it had when the model was traced. Those values decide comparisons
and which axes broadcast; they never decide which dim a literal stands for.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

from ...shapes import expr as ex
from ...shapes.expr import Dim
from ...shapes.facts import Facts

_PREFIX = ex.UNKNOWN + "literal"


class Origin(IntEnum):
    """Where an unknown comes from. An equation is solved for the lowest, so the highest remain to be decided."""

    RESHAPE = 0
    GENERATED = 1  # a size for Expand, Tile, Pad and the like, or an axis of a range, a fill or a mask
    WEIGHT = 2
    BOUND = 3  # a Slice bound or a Split size
    INPUT = 4


class Equations(Facts):
    def __init__(self, sizes: Mapping[str, int], frozen: Mapping[str, int]) -> None:
        super().__init__(list(sizes))
        self.values, self.frozen = dict(sizes), dict(frozen)
        self.origins: dict[str, Origin] = {}
        self.solution: dict[str, Dim] = {}
        # For an axis that a Reshape merged: its factors, outermost first.
        self.factors: dict[Dim, list[Dim]] = {}
        self._pending: list[Dim] = []

    def literal(self, value: int, origin: Origin) -> Dim:
        if value == 0 or (value == 1 and 1 not in self.frozen.values() and origin != Origin.BOUND):
            return value
        name = f"{_PREFIX}{len(self.origins):07}"
        self.values[name], self.origins[name] = value, origin
        return ex.symbol(name)

    def value(self, dim: Dim) -> int | None:
        try:
            value = ex.substitute(dim, self.values)
        except ZeroDivisionError:
            return None
        return value if isinstance(value, int) else None

    def resolve(self, dim: Dim) -> Dim:
        while not self.solution.keys().isdisjoint(names := ex.symbols(dim)):
            dim = ex.substitute(dim, self.solution)
            if len(names) == 1 and (name := names.pop()) in self.solution:  # shorten the chain for next time
                self.solution[name] = ex.substitute(self.solution[name], self.solution)
        return dim

    def open_names(self, dim: Dim) -> list[str]:
        return sorted(ex.symbols(self.resolve(dim)) & self.origins.keys())

    def follows_frozen(self, dim: Dim) -> bool:
        return not ex.symbols(self.resolve(dim)).isdisjoint(self.frozen)

    def equate(self, a: Dim, b: Dim) -> None:
        if not self._solve(self.resolve(a - b)):
            self._pending.append(a - b)

    def propagate(self) -> None:
        """Try the equations that were put off, until a round solves nothing."""
        while True:
            solved, pending, self._pending = len(self.solution), self._pending, []
            for excess in pending:
                self.equate(excess, 0)
            if len(self.solution) == solved:
                return

    def keep(self, dim: Dim) -> None:
        """Take whatever is still open in a dim to be the constant that it looks like."""
        while names := self.open_names(dim):
            self.solution[names[0]] = self.values[names[0]]
            self.propagate()

    def _solve(self, excess: Dim) -> bool:
        """Whether the equation is used up."""
        names = ex.symbols(excess) & self.origins.keys()
        if not names or self.value(excess) != 0:
            return True
        if (factor := ex.common_factor(excess)) != excess and len(ex.terms_of(excess)) > 1 and self.value(factor):
            excess = ex.exact_quotient(excess, factor) or 0
            names = ex.symbols(excess) & self.origins.keys()
        newest_first = sorted(names, reverse=True)
        for name in sorted(newest_first, key=self.origins.__getitem__):
            rest = ex.substitute(excess, {name: 0}) if not self._is_nested(excess, name) else None
            slope = None if rest is None else ex.exact_quotient(excess - rest, ex.symbol(name))
            if rest is None or slope is None or name in ex.symbols(slope) or not self.value(slope):
                continue
            quotient = ex.exact_quotient(-rest, slope)
            if quotient is None and len(names) == 1 and isinstance(rest, ex.Expr):
                quotient = ex.floor_div(-rest, slope)  # the model then needs a divisible size
            if quotient is not None:
                self.solution[name] = quotient
                return True
        return not names

    @staticmethod
    def _is_nested(excess: Dim, name: str) -> bool:
        return any(name in ex.symbols(arg) for atom in ex.atoms(excess) for arg in atom.args)

    # The questions and statements of the shape rules, answered at the traced sizes.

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
        ranks = [self._standing(a), self._standing(b)]
        if min(ranks) >= Origin.INPUT:
            self.equate(a, b)
        return a if ranks[0] >= ranks[1] else b

    def _standing(self, dim: Dim) -> int:
        names = ex.symbols(self.resolve(dim))
        return max((self.origins.get(name, Origin.INPUT + 1) for name in names), default=-1)
