"""Propagate the axes through the graph, with an unknown in place of every literal size.

x[1, seq, 32] -> Add(table[13, 32])       becomes   Add(table[a, b])        with a = seq, b = 32
x[1, seq, 32] -> Reshape([1, 13, 4, 8])   becomes   Reshape([1, seq, c, d]) with c * d = 32
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analyser
from ...analysis.shapes.context import NodeContext, Result
from ...analysis.shapes.dims import InputDims
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.facts import Facts
from ...analysis.shapes.info import Info, of_elements
from ...analysis.shapes.rules.indexing import ENDLESS
from ...ir.model import Model, subgraphs
from ...ir.operators import Trait, has, operator_of
from .constants.forms import is_generated
from .equations import Equations, Origin
from .pooling import POOLS, Pool, symbolic_pools

_BOUND_OPERANDS = {"Pad": 1, "Split": 1, "TopK": 1}


@dataclass
class Operand:
    """An operand whose elements are sizes or bounds."""

    context: NodeContext
    index: int
    written: list[Dim]
    symbolic: list[Dim]
    # For a Reshape: each factor that it cuts, as its pieces (with their places in the target) and the whole.
    cuts: list[tuple[list[tuple[int, Dim]], Dim]] = field(default_factory=list)


@dataclass
class SizedConstant:
    """A constant, some of whose axes may turn out to follow a dim."""

    context: NodeContext
    index: int
    values: np.ndarray
    dims: tuple[Dim, ...]


class SizePropagator(Analyser):
    def __init__(self, model: Model, dims: InputDims, equations: Equations) -> None:
        super().__init__(model, dims, {})
        self.equations = self.analysis.facts = equations
        self.size_uses: list[Operand | Pool] = []  # in the order of the graph
        self.constants: list[SizedConstant] = []
        self.contexts: list[NodeContext] = []
        self.producers: dict[str, gs.Node] = {}  # for each size that a tensor is generated at, the node that does so

    @property
    def operands(self) -> list[Operand]:
        return [use for use in self.size_uses if isinstance(use, Operand)]

    def trace(self) -> None:
        graph, unknown = self.model.graph, self.equations.literal
        shapes = [
            [unknown(d, Origin.INPUT) if isinstance(d, int) else d for d in self.dims.shapes[t.name]]
            for t in graph.inputs
        ]
        self.visit(
            graph, [Info(t.dtype, tuple(shape)) for t, shape in zip(graph.inputs, shapes, strict=True)], self.equations
        )
        for dim in {dim for info in self.analysis.infos.values() for dim in info.shape or ()}:
            self.equations.note_axis(dim)

    def inner_facts(self, graph: gs.Graph, outer: Facts) -> Facts:
        return outer

    def apply_rule(self, context: NodeContext) -> Result:
        if (result := self._shape_arithmetic(context)) is not None:
            return result
        self.contexts.append(context)
        op, operator = context.node.op, operator_of(context.node)
        for index in (*range(min(operator.data_operands, len(context.inputs))), *operator.state_operands):
            values = context.info(index).constant if context.has(index) else None
            if values is not None and values.ndim and values.size:
                self._track_constant(context, index, values)
        special: dict[str, Callable[[NodeContext], Result | None]] = {
            "Reshape": self._reshape, "Slice": self._slice, "ScatterND": self._scatter, "Conv": self._pool,
            **dict.fromkeys(POOLS, self._pool),
        }  # fmt: skip
        if op in _BOUND_OPERANDS:
            self._make_symbolic(context, _BOUND_OPERANDS[op], Origin.BOUND)
        elif operator.size_operand is not None:
            self._make_symbolic(context, operator.size_operand, Origin.GENERATED)
        result = special[op](context) if op in special else None
        return super().apply_rule(context) if result is None else result

    def _unknown(self, node: gs.Node, size: int, origin: Origin) -> Dim:
        dim = self.equations.literal(size, origin)
        if origin == Origin.GENERATED and isinstance(dim, ex.Expr):
            self.producers[str(dim)] = node
        return dim

    def _track_constant(self, context: NodeContext, index: int, values: np.ndarray) -> None:
        learnt = Origin.MATRIX if has(context.node, Trait.CONTRACTS) else Origin.WEIGHT
        dims = tuple(
            self._unknown(context.node, size, Origin.GENERATED if is_generated(values, axis) else learnt)
            for axis, size in enumerate(values.shape)
        )
        self.constants.append(SizedConstant(context, index, values, dims))
        context.inputs[index] = Info(values.dtype, dims)

    def _pool(self, context: NodeContext) -> Result | None:
        pools = symbolic_pools(context, self.equations)
        self.size_uses += pools
        return (*context.shape()[:2], *(pool.outputs for pool in pools)) if context.node.op in POOLS else None

    def _shape_arithmetic(self, context: NodeContext) -> Result | None:
        """Scalars and short integer lists are worked out as usual; their literals become unknowns where used."""
        rule = operator_of(context.node).rule
        if rule is None or subgraphs(context.node) or any(info and info.value is None for info in context.inputs):
            return None
        result = rule(context)
        first = result[0] if isinstance(result, list) else result
        info = self._complete(context, 0, first if isinstance(first, Info) else Info(shape=first))
        self._folded.clear()  # discard the speculative fold: data tensors must stay symbolic
        if info.value is None or info.dtype is None:
            return None
        shape = info.value.shape
        if shape in ((), (1,)) or info.is_symbolic:
            return result
        # PyTorch reorders Pad's amounts as a list of pairs.
        is_pairs = len(shape) == 2 and 2 in shape and context.node.op in ("Reshape", "Slice", "Transpose")
        return result if info.dtype.kind in "ib" and (len(shape) == 1 or is_pairs) else None

    def _make_symbolic(self, context: NodeContext, index: int, origin: Origin) -> None:
        info = context.info(index) if context.has(index) else Info()
        if info.constant is not None and info.constant.dtype.kind == "f" and (info.constant % 1 == 0).all():
            info = replace(info, value=info.constant.astype(np.int64))
        if (written := info.elements()) is not None and info.value is not None:
            symbolic = [
                self._unknown(context.node, size, origin) if isinstance(size, int) else size for size in written
            ]
            self.size_uses.append(Operand(context, index, written, symbolic))
            context.inputs[index] = of_elements(symbolic, info.value.shape, info.dtype)

    def _scatter(self, context: NodeContext) -> None:
        """`x[...] = y` is exported as a scatter on a grid of indices, which may cover a whole axis and so follow it."""
        grid, value = context.shape(1)[:-1], self.equations.value
        if len(grid) == value(context.shape(1)[-1]):
            for covered, dim in zip(grid, context.shape(), strict=False):
                if value(covered) == value(dim) != 1:
                    self.equations.equate(covered, dim)

    def _slice(self, context: NodeContext) -> Result | None:
        starts, ends, equations = context.info(1).elements(), context.info(2).elements(), self.equations
        if starts is None or ends is None:
            return None
        axes = context.axes(3, len(context.shape())) or range(len(starts))
        for index, written in ((1, starts), (2, ends)):
            symbolic = []
            for bound, axis in zip(written, axes, strict=True):
                size = equations.value(context.shape()[axis])
                # A bound beyond the axis was not taken from it, and -1 is "the last" at any length.
                if isinstance(bound, int) and size is not None and abs(bound) <= min(size, ENDLESS - 1) and bound != -1:
                    bound = equations.literal(abs(bound), Origin.BOUND) * (1 if bound > 0 else -1)
                symbolic.append(bound)
            self.size_uses.append(Operand(context, index, written, symbolic))
            context.inputs[index] = of_elements(symbolic, [len(symbolic)], np.int64)
        return None

    def _reshape(self, context: NodeContext) -> Result | None:
        """Row-major order says which input axes make up each target dim, whatever their sizes."""
        equations, written = self.equations, context.info(1).elements()
        if written is None or context.info().shape is None:
            return None
        written = [
            context.shape()[i] if dim == 0 and not context.attr("allowzero") else dim for i, dim in enumerate(written)
        ]
        factors = [factor for dim in context.shape() for factor in equations.factors.get(dim, [dim])]
        wanted, held = [equations.value(dim) or 0 for dim in written], [equations.value(dim) or 0 for dim in factors]
        if 0 in wanted or 0 in held:
            return None
        wanted = [math.prod(held) // -math.prod(wanted) if size == -1 else size for size in wanted]
        if math.prod(wanted) != math.prod(held):
            return None
        operand = Operand(context, 1, written, [])
        self.size_uses.append(operand)
        for parts in _Alignment(equations, factors, wanted, operand).parts():
            operand.symbolic.append(self._merged(parts))
        return Info(context.info().dtype, tuple(operand.symbolic))

    def _merged(self, parts: list[Dim]) -> Dim:
        parts = [part for part in parts if part != 1]
        if len(parts) <= 1:
            return ex.product(parts)
        merged = self.equations.literal(self.equations.value(ex.product(parts)) or 0, Origin.RESHAPE)
        self.equations.equate(merged, ex.product(parts))
        if isinstance(merged, ex.Expr):
            self.equations.factors[merged] = parts
        return merged


class _Alignment:
    """Assigns the input's factors to the target's dims, in order. A factor that straddles two dims is cut."""

    def __init__(self, equations: Equations, factors: list[Dim], wanted: list[int], operand: Operand) -> None:
        self.equations, self.wanted, self.operand = equations, wanted, operand
        self.queue = [(factor, equations.value(factor) or 1) for factor in factors]
        self.assigned: list[list[Dim]] = [[] for _ in wanted]
        self.needed = list(wanted)

    def parts(self) -> list[list[Dim]]:
        position = 0
        while self.queue:
            factor, size = self.queue.pop(0)
            position = self._assign_unit_axis(factor, position) if size == 1 else self._assign(factor, size, position)
        return self.assigned

    def _assign_unit_axis(self, factor: Dim, position: int) -> int:
        """Map a size-1 input axis to a size-1 target axis, or merge it into a neighbour other than the last."""
        wanted, last = self.wanted, len(self.wanted) - 1
        if position <= last and wanted[position] == 1:
            self.assigned[position].append(factor)
            return position + 1
        untouched = position > last or self.needed[position] == wanted[position]
        backwards = position > 0 and untouched and (position >= last or wanted[position - 1] == 1)
        if wanted:
            self.assigned[position - 1 if backwards else position].append(factor)
        return position

    def _past_if_full(self, position: int) -> int:
        return position + 1 if self.needed[position] == 1 else position

    def _assign(self, factor: Dim, size: int, position: int) -> int:
        while self.needed[position] == 1:
            position += 1
        if self.needed[position] % size == 0:
            self.assigned[position].append(factor)
            self.needed[position] //= size
            return self._past_if_full(position)
        whole, pieces, places = factor, list[Dim](), []
        while size > 1:
            while size % self.needed[position] and self.needed[position] % size:
                extra, more = self.queue.pop(0)  # the boundaries cross, as in [n, n + 1] -> [n + 1, n]
                whole, size = whole * extra, size * more
            part = min(size, self.needed[position])
            if part > 1:
                pieces.append(self.equations.literal(part, Origin.RESHAPE))
                places.append(position)
                self.assigned[position].append(pieces[-1])
            size, self.needed[position] = size // part, self.needed[position] // part
            position = self._past_if_full(position)
        self.equations.equate(ex.product(pieces), whole)
        self.operand.cuts.append((list(zip(places, pieces, strict=True)), whole))
        return position
