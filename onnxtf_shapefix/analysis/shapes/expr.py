"""Integer expressions over named dims, in a normal form so that equal ones compare equal.

A `Dim` is a plain int, or a polynomial with integer coefficients over atoms. An atom is a
symbol, or one of `a // b`, `min(a, b)` and `broadcast(a, b)`; max and mod reduce to those.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
# Symbols that start with this are known only at run time; the others are input dims.
UNKNOWN = "?"


class ZeroDimError(ZeroDivisionError):
    """A dim is divided by zero."""


class AtomKind(StrEnum):
    SYMBOL = "symbol"
    DIV = "div"
    MIN = "min"
    BROADCAST = "broadcast"


@dataclass(frozen=True, order=True)
class Atom:
    text: str  # identifies the atom, and orders it
    kind: AtomKind = field(default=AtomKind.SYMBOL, compare=False)
    args: tuple[Dim, ...] = field(default=(), compare=False)

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Expr:
    __slots__ = ("_atoms", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self._atoms: frozenset[Atom] | None = None

    @property
    def atoms(self) -> frozenset[Atom]:
        if self._atoms is None:
            outermost = outer_atoms(self)
            self._atoms = outermost.union(*(atoms(arg) for atom in outermost for arg in atom.args))
        return self._atoms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Expr], tuple[dict[Monomial, int]]]:
        return Expr, (self.terms,)  # string hashes differ between processes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __str__(self) -> str:
        text = ""
        for monomial, coefficient in ordered_terms(self):
            if text:
                sign = " - " if coefficient < 0 else " + "
            else:
                sign = "-" if coefficient < 0 else ""
            # A quotient needs brackets beside a factor, or after a leading minus.
            alone = len(monomial) == 1 and abs(coefficient) == 1 and sign != "-"
            factors = [f"({a.text})" if a.kind == AtomKind.DIV and not alone else a.text for a in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += sign + "*".join(factors)
        return text

    __repr__ = __str__


def symbol(name: str) -> Expr:
    return Atom(name).expr


def terms_of(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)} if dim else {}


def ordered_terms(dim: Dim) -> list[tuple[Monomial, int]]:
    """Added terms before subtracted ones, and the constant last among each."""
    return sorted(terms_of(dim).items(), key=lambda term: (term[1] < 0, not term[0], term[0]))


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def as_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        [(monomial, coefficient)] = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def outer_atoms(dim: Dim) -> frozenset[Atom]:
    return frozenset(atom for monomial in terms_of(dim) for atom in monomial)


def atoms(dim: Dim) -> frozenset[Atom]:
    """All atoms, nested ones too."""
    return dim.atoms if isinstance(dim, Expr) else frozenset()


def linear_atoms(dim: Dim) -> list[tuple[Atom, int]]:
    """The atoms that are terms by themselves, with their coefficients."""
    return sorted((monomial[0], c) for monomial, c in terms_of(dim).items() if len(monomial) == 1)


def as_clamped(dim: Dim) -> tuple[Dim, int] | None:
    """(formula, least), if the dim is the larger of a formula and a number."""
    for atom, coefficient in linear_atoms(dim):
        if atom.kind == AtomKind.MIN and coefficient < 0:
            least, formula = (dim + (arg - atom.expr) * coefficient for arg in atom.args)
            if isinstance(least, int):
                return formula, least
    return None


def symbols(dim: Dim) -> set[str]:
    return {atom.text for atom in atoms(dim) if atom.kind == AtomKind.SYMBOL}


def is_known(dim: Dim) -> bool:
    """Whether it can be computed from the input dims alone."""
    return isinstance(dim, int) or not any(name.startswith(UNKNOWN) for name in symbols(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def sides(dim: Dim) -> tuple[Dim, Dim]:
    """(p, n) with no minus sign in either, such that dim == p - n."""
    positive = from_terms({m: c for m, c in terms_of(dim).items() if c > 0})
    return positive, positive - dim


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial q with q * divisor == dividend, if there is one."""
    if divisor == 0:
        return None

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0]))

    quotient: Dim = 0
    factors, scale = leading(divisor)
    while dividend != 0:
        monomial, coefficient = leading(dividend)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        step = from_terms({tuple(sorted((Counter(monomial) - Counter(factors)).elements())): coefficient // scale})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def common_factor(*dims: Dim) -> Dim:
    """The largest single term that divides every term of every dim."""
    terms = [term for dim in dims for term in terms_of(dim).items()]
    if not terms:
        return 1
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    return from_terms({tuple(sorted(shared.elements())): math.gcd(*(c for _, c in terms))})


def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ZeroDimError("a dim is divided by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if (factor := common_factor(dividend, divisor)) != 1:
        return floor_div(exact_quotient(dividend, factor) or 0, exact_quotient(divisor, factor) or 0)
    if isinstance(divisor, Expr):
        return _call(AtomKind.DIV, dividend, divisor)
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    terms = terms_of(dividend)
    whole = from_terms({m: c // divisor for m, c in terms.items() if c % divisor == 0 or not m})
    rest = dividend - whole * divisor
    offset = terms_of(rest).get((), 0)
    if isinstance(rest, int):
        return whole
    if (inner := as_atom(rest - offset)) and inner.kind == AtomKind.DIV and isinstance(inner.args[1], int):
        return whole + floor_div(inner.args[0] + offset * inner.args[1], inner.args[1] * divisor)
    if (shared := math.gcd(divisor, *(c for m, c in terms_of(rest).items() if m))) > 1:
        return whole + floor_div(from_terms({m: c // shared for m, c in terms_of(rest).items()}), divisor // shared)
    return whole + _call(AtomKind.DIV, rest, divisor)


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    """For a positive divisor."""
    return floor_div(dividend + divisor - 1, divisor)


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(difference := a - b, int):
        return a if difference <= 0 else b
    first, second = sides(difference)
    return a - first + _call(AtomKind.MIN, *sorted((first, second), key=lambda dim: (isinstance(dim, int), str(dim))))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two dims broadcast to: they are equal, or one of them is 1."""
    if a == b or b == 1 or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    return _call(AtomKind.BROADCAST, *sorted({*alternatives(a), *alternatives(b)}, key=str))


def alternatives(dim: Dim) -> tuple[Dim, ...]:
    atom = as_atom(dim)
    return atom.args if atom and atom.kind == AtomKind.BROADCAST else (dim,)


def _call(kind: AtomKind, *args: Dim) -> Expr:
    if kind == AtomKind.DIV:
        text = " // ".join(map(_as_operand, args))
    else:
        text = f"{kind}({', '.join(map(str, args))})"
    return Atom(text, kind, args).expr


def _as_operand(dim: Dim) -> str:
    atom = as_atom(dim)
    needs_no_brackets = isinstance(dim, int) or (atom is not None and atom.kind != AtomKind.DIV)
    return str(dim) if needs_no_brackets else f"({dim})"


_FUNCTIONS = {AtomKind.DIV: floor_div, AtomKind.MIN: minimum, AtomKind.BROADCAST: broadcast}


def rebuild(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    """The same polynomial over other atoms."""
    if not isinstance(dim, Expr):
        return dim
    total: Dim = 0
    for monomial, coefficient in dim.terms.items():
        total = total + product(map(replace, monomial)) * coefficient
    return total


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace atoms by their text. With a size for every symbol, the result is an int."""

    def replace(atom: Atom) -> Dim:
        if atom.text in values or atom.kind == AtomKind.SYMBOL:
            return values.get(atom.text, atom.expr)
        result, *rest = (substitute(arg, values) for arg in atom.args)
        for arg in rest:
            result = _FUNCTIONS[atom.kind](result, arg)
        return result

    return rebuild(dim, replace)
