"""One node as a shape rule sees it, and the decorator that gives an operator its rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.limits import MAX_FOLDED_ELEMENTS, MAX_RANK
from ...ir.operators import declare
from . import expr as ex
from .expr import Dim
from .facts import SIGNED, ContradictionError, Facts
from .info import MAX_SYMBOLIC_ELEMENTS, Info, Shape, of_constant, of_elements

# A shape or an Info for every output, or a list with one for each.
Result = Shape | Info | list[Any]
_SMALL_FOLD = 1 << 12
_Item = TypeVar("_Item")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnknownError(Exception):
    """The rule needs something that is not known; the outputs stay unknown too."""


def rule(*ops: str, domain: str = "") -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        declare(ops, domain=domain, rule=function)
        return function

    return decorate


class GraphVisitor(Protocol):
    """What a rule may ask of the analysis that runs it."""

    varying: dict[str, set[tuple[int, int]]]  # for each loop, the (state, axis) pairs whose size changes
    must_restart: bool

    def visit(self, graph: gs.Graph, inputs: list[Info], facts: Facts) -> list[Info]: ...

    def inner_facts(self, graph: gs.Graph, outer: Facts) -> Facts: ...

    def apply_rule(self, context: NodeContext) -> Result: ...


class NodeContext:
    analyser: GraphVisitor  # set while a rule runs

    def __init__(self, node: gs.Node, inputs: list[Info | None], facts: Facts, opset: int) -> None:
        self.node, self.inputs, self.facts, self.opset = node, inputs, facts, opset
        self._unknowns = 0

    def attr(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def info(self, index: int = 0) -> Info:
        require(index < len(self.inputs), f"it lacks operand {index}")
        return self.inputs[index] or Info()

    def shape(self, index: int = 0, rank: int | None = None, min_rank: int = 0) -> Shape:
        """An operand's shape. The node is malformed unless that has the rank, or the least rank, that is given."""
        if (shape := self.info(index).shape) is None:
            raise UnknownError
        if len(shape) < min_rank or rank not in (None, len(shape)):
            wanted = f"at least {min_rank}" if rank is None else rank
            raise ContradictionError(f"operand {index} has rank {len(shape)}, and must have rank {wanted}")
        return shape

    def shapes(self) -> list[Shape]:
        return [self.shape(index) for index in range(len(self.inputs)) if self.has(index)]

    def axis(self, default: int = 0, rank: int | None = None, name: str = "axis") -> int:
        return positive_axis(self.attr(name, default), len(self.shape()) if rank is None else rank)

    def unknown(self, signed: bool = False) -> Dim:
        """A symbol for something that only run time knows."""
        self._unknowns += 1
        return ex.symbol(f"{SIGNED if signed else ex.UNKNOWN}:{self.node.name}:{self._unknowns}")

    def ints(self, index: int) -> list[Dim]:
        """The elements of an integer operand; unknown symbols where only their number is known."""
        if (elements := self.info(index).elements()) is not None:
            return elements
        count = ex.product(self.shape(index))
        if not isinstance(count, int) or count > max(2 * MAX_RANK, len(self.node.outputs)):
            raise UnknownError
        return [self.unknown(signed=True) for _ in range(count)]

    def sizes(self, index: int) -> list[Dim]:
        """An operand whose elements are sizes, so cannot be negative."""
        elements = self.ints(index)
        for element in filter(ex.is_known, elements):
            self.facts.require_at_least(element)
        return [e if self.facts.at_least(e) else self.unknown() for e in elements]

    def size(self, index: int) -> Dim:
        """An operand that holds one size."""
        return with_length(self.sizes(index), 1, f"operand {index}")[0]

    def static_ints(self, index: int) -> list[int]:
        if (constant := self.info(index).constant) is None:
            raise UnknownError
        return [int(item) for item in constant.reshape(-1)]

    def axes(self, index: int, rank: int) -> list[int] | None:
        """An `axes` attribute or operand, made positive."""
        axes = self.static_ints(index) if self.has(index) else self.attr("axes")
        return None if axes is None else [positive_axis(axis, rank) for axis in axes]

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, dim in enumerate(shape, rank - len(shape)):
                result[axis] = self.facts.broadcast(result[axis], dim)
        return tuple(result)

    def may_fold(self, shape: Sequence[Dim], dtype: Any = None) -> bool:
        """Folding must not make the model larger, beyond a small allowance."""
        sizes = [dim for dim in shape if isinstance(dim, int)]
        if len(sizes) < len(shape) or (count := math.prod(sizes)) > MAX_FOLDED_ELEMENTS:
            return False
        held = [info.constant.nbytes for info in self.inputs if info and info.constant is not None]
        return count <= _SMALL_FOLD or count * np.dtype(dtype or self.info().dtype).itemsize <= max(held, default=0)

    def rearranged(self, shape: Sequence[Dim], move: Callable[[np.ndarray], Any], keeps_all: bool = False) -> Info:
        """The result of rearranging the first operand; `keeps_all` if no element is dropped."""
        source = self.info()
        unknown = Info(source.dtype, tuple(shape), span=source.extremes() if keeps_all else None)
        if source.value is None or not self.may_fold(shape):
            return unknown
        try:
            values = np.asarray(move(source.value), source.value.dtype)
        except UnknownError:
            return unknown
        if not source.is_symbolic:
            return of_constant(values)
        if values.size > MAX_SYMBOLIC_ELEMENTS:
            return unknown
        return of_elements(values.reshape(-1).tolist(), values.shape, source.dtype, source.denominator)


def require(condition: object, reason: str) -> None:
    """Declare the node malformed, for this reason, unless the condition holds."""
    if not condition:
        raise ContradictionError(reason)


def with_length(items: Sequence[_Item], length: int, name: str) -> Sequence[_Item]:
    """Return the elements of an operand or an attribute, which must have this many."""
    require(len(items) == length, f"{name} has {len(items)} elements, and must have {length}")
    return items


def positive_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def static(dims: Sequence[Dim]) -> list[int]:
    if not all(isinstance(dim, int) for dim in dims):
        raise UnknownError
    return [dim for dim in dims if isinstance(dim, int)]


def with_dim(shape: Sequence[Dim], axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])
