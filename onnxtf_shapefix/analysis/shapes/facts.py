"""What must hold for the model to run at all, and what follows from that.

Nothing here is a guess: a constraint is recorded only where the original model fails without it.
Dims that merely broadcast together are kept as `usual`: probes honour those, proofs do not.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from . import expr as ex
from .expr import Atom, AtomKind, Dim, Expr

Interval = tuple[float, float]
# Symbols for the values (not the sizes) of tensors may be negative.
SIGNED = ex.UNKNOWN + "value"
_PROOF_DEPTH = 5
_SMALL_SIZES = 257


class ContradictionError(Exception):
    """No input can get past this node."""


@dataclass(frozen=True)
class Constraint:
    """`excess >= 0`, or `excess == 0`."""

    excess: Expr
    equality: bool
    node: str = field(default="", compare=False)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            value = ex.substitute(self.excess, sizes)
        except ZeroDivisionError:
            return False
        return not isinstance(value, int) or (value == 0 if self.equality else value >= 0)

    @property
    def is_upper_bound(self) -> bool:
        return not self.equality and isinstance(ex.sides(self.excess)[0], int)

    def __str__(self) -> str:
        more, less = ex.sides(self.excess)
        if self.equality:
            left, right = sorted((more, less), key=lambda side: (isinstance(side, int), ex.as_atom(side) is None))
            return f"{left} == {right}"
        return f"{less} <= {more}" if isinstance(more, int) else f"{more} >= {less}"


class Facts:
    """The constraints of one graph. A subgraph adds its own to those of the graphs around it."""

    def __init__(self, order: list[str], outer: Facts | None = None) -> None:
        self.order, self.outer = order, outer
        self.constraints: list[Constraint] = []
        self.usual: list[Constraint] = []
        self.thresholds: set[Expr] = set()  # behaviour changes where one of these crosses zero
        self.node = ""
        self._solved: dict[str, Dim] = {}
        self._proofs: dict[Dim, bool] = {}
        self._simplified: dict[Dim, Dim] = {}
        self._ranges: dict[Atom, Interval] = {}

    def all_constraints(self) -> list[Constraint]:
        return (self.outer.all_constraints() if self.outer else []) + self.constraints

    def solutions(self) -> dict[str, Dim]:
        return (self.outer.solutions() if self.outer else {}) | self._solved

    def forget_proofs(self) -> None:
        self._proofs, self._simplified, self._ranges = {}, {}, {}

    # Questions

    def at_least(self, a: Dim, b: Dim = 0) -> bool:
        """Whether a >= b is proved. False means only that it is not."""
        excess = a - b
        if isinstance(excess, int):
            return excess >= 0
        if excess not in self._proofs:
            self._proofs[excess] = self._prove(excess, _PROOF_DEPTH)
        return self._proofs[excess]

    def same(self, a: Dim, b: Dim) -> bool:
        return a == b or (self.at_least(a, b) and self.at_least(b, a))

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.at_least(b, a):
            return a
        if self.at_least(a, b):
            return b
        self.note_threshold(a - b)
        return ex.minimum(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return a + b - self.minimum(a, b)

    def broadcast_together(self, a: Dim, b: Dim) -> bool:
        """Whether some node that always runs broadcasts these two dims."""
        excesses = [reduced(x, y, symbolic=False) for x in ex.alternatives(a) for y in ex.alternatives(b)]
        return all(any(usual.excess == excess for usual in self.usual) for excess in excesses) or bool(
            self.outer and self.outer.broadcast_together(a, b)
        )

    def simplify(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim not in self._simplified:
            self._simplified[dim] = ex.rebuild(dim, self._simplify_atom)
        return self._simplified[dim]

    def interval(self, dim: Dim) -> Interval:
        low = high = 0.0
        for monomial, coefficient in ex.terms_of(dim).items():
            term = reduce(_multiply, map(self._atom_interval, monomial), (float(coefficient), float(coefficient)))
            low, high = low + term[0], high + term[1]
        return low, high

    # Statements

    def require_at_least(self, a: Dim, b: Dim = 0) -> None:
        excess = self.simplify(a - b)
        if self.at_least(excess):
            return
        if isinstance(excess, int):
            raise ContradictionError(f"{a} is less than {b}")
        for atom, coefficient in ex.linear_atoms(excess):
            rest = excess - atom.expr * coefficient
            if atom.kind == AtomKind.MIN and coefficient > 0:
                for arg in atom.args:
                    self.require_at_least(rest + arg * coefficient)
                return
            if atom.kind == AtomKind.MIN:
                for kept, other in (atom.args, atom.args[::-1]):
                    if self.at_least(-1, rest + other * coefficient):
                        self.require_at_least(rest + kept * coefficient)
                        return
            if atom.kind == AtomKind.DIV and abs(coefficient) == 1 and isinstance(atom.args[1], int):
                slack = 0 if coefficient > 0 else atom.args[1] - 1
                self.require_at_least(rest * atom.args[1] + atom.args[0] * coefficient + slack)
                return
        scale = math.gcd(*(c for monomial, c in excess.terms.items() if monomial))
        self._record(Constraint(Expr({m: c // scale for m, c in excess.terms.items() if c // scale}), False, self.node))

    def unify(self, a: Dim, b: Dim) -> Dim:
        """Record that two dims must be equal, and return the plainer one."""
        excess = 0 if a == b else self.simplify(a - b)
        if isinstance(excess, int):
            if excess:
                raise ContradictionError(f"sizes {a} and {b} should be equal")
        elif not self.same(a, b):
            self._equate(reduced(self.simplify(a), self.simplify(b)))
        return min(self.simplify(a), self.simplify(b), key=_complexity)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or a == 1 or b == 1:
            return b if a == 1 else a
        a, b = self.simplify(a), self.simplify(b)
        if isinstance(a, int) and isinstance(b, int) and 1 not in (a, b):
            return self.unify(a, b)
        for plain, other in ((a, b), (b, a)):
            # x[-n:] is n long unless n is 0, and then the result is empty anyway.
            if isinstance(plain, Expr) and ex.substitute(other, {str(ex.minimum(plain, 1)): 1}) == plain:
                return plain
        for first in ex.alternatives(a):
            for second in ex.alternatives(b):
                self._relate(first, second)
        return self.simplify(ex.broadcast(a, b))

    def note_threshold(self, excess: Dim) -> None:
        if isinstance(excess, Expr) and ex.is_known(excess):
            self.thresholds.add(excess)

    def _relate(self, a: Dim, b: Dim) -> None:
        if self.same(a, b) or self.at_least(1, a) or self.at_least(1, b):
            return
        for clipped, full in ((a, b), (b, a)):
            for atom, sign in ex.linear_atoms(clipped):
                # table[:n] meets something n long. Past the table's end they differ, and neither is 1.
                if atom.kind == AtomKind.MIN and sign == 1 and isinstance(atom.args[1], int):
                    rest = clipped - atom.expr
                    if rest + atom.args[0] == full and self.at_least(rest + atom.args[1], 2):
                        self.require_at_least(atom.args[1], atom.args[0])
                        return
        if isinstance(excess := reduced(a, b, symbolic=False), Expr) and ex.is_known(excess):
            if (usual := Constraint(excess, True, self.node)) not in self.usual:
                self.usual.append(usual)

    def _equate(self, excess: Dim) -> None:
        if isinstance(excess, int):
            if excess:
                raise ContradictionError("two sizes that should be equal never are")
            return
        for atom, coefficient in ex.linear_atoms(excess):
            if atom.kind == AtomKind.MIN:
                for kept, other in (atom.args, atom.args[::-1]):
                    if excess + (kept - atom.expr) * coefficient == 0:
                        self.require_at_least(other, kept)
                        return
        if self._rule_out_small_sizes(excess):
            self._equate(reduced(*ex.sides(self.simplify(excess))))
            return
        self._record(Constraint(excess, True, self.node))
        if solution := solve(excess, self.order):
            self._solved[solution[0]] = solution[1]

    def _rule_out_small_sizes(self, excess: Expr) -> bool:
        """A U-Net's paths never meet at sizes so small that a pooling is clamped. Says whether that bound is new."""
        names = ex.symbols(excess)
        if len(names) != 1 or not ex.is_known(excess) or all(atom.kind != AtomKind.MIN for atom in ex.atoms(excess)):
            return False
        [name], equality = names, Constraint(excess, True)
        start = int(self.interval(ex.symbol(name))[0])
        least = next((size for size in range(start, _SMALL_SIZES) if equality.holds({name: size})), start)
        self.require_at_least(ex.symbol(name), least)
        return least > start

    def _record(self, constraint: Constraint) -> None:
        if constraint not in self.constraints:
            self.constraints.append(constraint)
            self.forget_proofs()

    def _simplify_atom(self, atom: Atom) -> Dim:
        if atom.text in (solved := self.solutions()):
            return self.simplify(solved[atom.text])
        if atom.kind == AtomKind.SYMBOL:
            return atom.expr
        args = [self.simplify(arg) for arg in atom.args]
        if atom.kind == AtomKind.MIN:
            return self.minimum(*args)
        if atom.kind == AtomKind.DIV:
            return ex.floor_div(*args)
        distinct = [a for i, a in enumerate(args) if not any(self.same(a, b) for b in args[:i])]
        return reduce(ex.broadcast, distinct)

    def _prove(self, excess: Dim, depth: int) -> bool:
        if self.interval(excess)[0] >= 0:
            return True
        if isinstance(excess, int):
            return False
        for known in self.all_constraints():
            for slack in (known.excess, -known.excess) if known.equality else (known.excess,):
                shared = [(c, excess.terms[m]) for m, c in ex.terms_of(slack).items() if m and m in excess.terms]
                if any(c * d > 0 and self.interval(excess * abs(c) - slack * abs(d))[0] >= 0 for c, d in shared):
                    return True
        for atom, coefficient in ex.linear_atoms(excess) if depth else ():
            rest = excess - atom.expr * coefficient
            if atom.kind in (AtomKind.MIN, AtomKind.BROADCAST):
                cases = (self._prove(rest + arg * coefficient, depth - 1) for arg in atom.args)
                return any(cases) if atom.kind == AtomKind.MIN and coefficient < 0 else all(cases)
            if atom.kind == AtomKind.DIV and isinstance(divisor := atom.args[1], int):
                worst = atom.args[0] - (divisor - 1) * (coefficient > 0)
                return self._prove(rest * divisor + worst * coefficient + divisor - 1, depth - 1)
        for atom in sorted(
            atom for monomial in excess.terms for atom in monomial if depth and atom.kind == AtomKind.MIN
        ):
            if self._atom_interval(atom) == (0, 1):
                return all(self._prove(ex.substitute(excess, {atom.text: value}), depth - 1) for value in (0, 1))
        return False

    def _atom_interval(self, atom: Atom) -> Interval:
        if atom in self._ranges:
            return self._ranges[atom]
        lows, highs = zip(*map(self.interval, atom.args), strict=True) if atom.args else ((), ())
        if atom.kind == AtomKind.SYMBOL:
            low, high = -math.inf if atom.text.startswith(SIGNED) else 0.0, math.inf
        elif atom.kind == AtomKind.DIV and isinstance(divisor := atom.args[1], int):
            low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
        elif atom.kind == AtomKind.DIV:
            low, high = (0.0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)
        else:
            low, high = min(lows), min(highs) if atom.kind == AtomKind.MIN else max(highs)
        for known in self.all_constraints():
            terms = known.excess.terms
            if not known.equality and set(terms) <= {(atom,), ()} and abs(terms[atom,]) == 1:
                offset = terms.get((), 0)
                low, high = (max(low, -offset), high) if terms[atom,] > 0 else (low, min(high, offset))
        self._ranges[atom] = low, high
        return low, high


def reduced(a: Dim, b: Dim, symbolic: bool = True) -> Dim:
    """a - b without the factors that both share, and with a fixed sign."""
    factor = ex.common_factor(a, b)
    if not symbolic:
        [factor] = ex.terms_of(factor).values()
    excess = ex.exact_quotient(a - b, factor) or 0
    return -excess if isinstance(excess, Expr) and excess.terms[max(excess.terms)] < 0 else excess


def solve(excess: Dim, order: list[str]) -> tuple[str, Dim] | None:
    """Pick an atom of `excess == 0` to express by the others: an unknown first, else the latest input dim."""
    choices = []
    for atom, coefficient in ex.linear_atoms(excess):
        value = ex.exact_quotient(atom.expr * coefficient - excess, coefficient)
        if value is None or atom in ex.atoms(value) or atom.kind in (AtomKind.MIN, AtomKind.DIV):
            continue
        if ex.is_known(atom.expr) and not ex.is_known(value):
            continue
        if atom.kind == AtomKind.SYMBOL and atom.text in order and ex.sides(value)[1] != 0:
            continue
        position = order.index(atom.text) if atom.text in order else len(order)
        choices.append(((not ex.is_known(atom.expr), position, atom.text), value))
    if not choices:
        return None
    rank, value = max(choices, key=lambda choice: choice[0])
    return rank[2], value


def _complexity(dim: Dim) -> tuple[bool, int]:
    return not ex.is_known(dim), len(ex.atoms(dim))


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)
