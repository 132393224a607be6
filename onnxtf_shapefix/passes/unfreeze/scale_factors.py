"""Find where a length-dependent factor would sit: next to a sum over a freed axis, or on attention's scores.

Linear -> Mul(a) -> ReduceSum over seq -> Div(b)   a and b scale the sum
Linear -> ReduceSum over seq                       a factor of 1 / seq may have been folded into the weights
Softmax over seq -> MatMul over seq                the terms' weights add up to 1, so there is no factor
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.context import NodeContext, UnknownError
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.rules.reductions import reduced_axes
from ...ir.model import is_float, producer, subgraphs
from ...ir.operators import Trait, has
from .size_propagation import SizePropagator

Place = tuple[str, int]  # a node's name and an operand's index
_SUMS = {"ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "CumSum"}
_MEANS = {"ReduceMean", "GlobalAveragePool"}
# A factor on an operand of these comes out as a factor on their result.
_PASS_FACTORS = {"Mul", "Div", "Neg", "Abs", "Sqrt", "Relu", "Reciprocal", "Where", "Dropout", "Clip", "Gather"}
# A factor is never far from its sum. The limit keeps the pass linear.
_NEIGHBOURHOOD = 48


@dataclass
class Neighbourhood:
    factors: list[Place] = field(default_factory=list)
    has_weights: bool = False
    is_normalised: bool = False


def varying_tensors(inputs: Iterable[gs.Tensor], nodes: Iterable[gs.Node]) -> set[str]:
    """The tensors that depend on the inputs' values, as opposed to weights and positions."""
    varying = {tensor.name for tensor in inputs}
    for node in nodes:
        bodies = subgraphs(node)
        if bodies or (node.op not in ("Shape", "Size") and any(tensor.name in varying for tensor in node.inputs)):
            varying.update(tensor.name for tensor in (*node.outputs, *(t for body in bodies for t in body.inputs)))
    return varying - {""}


def uniform_number(values: np.ndarray | None) -> float | None:
    """The one number that a constant holds, if it holds only one."""
    if values is None or not values.size or values.dtype.kind not in "if":
        return None
    first = values.flat[0]
    is_uniform = first == values.flat[-1] == values.flat[values.size // 2] and (values == first).all()
    return first.item() if is_uniform else None


def summed_dims(context: NodeContext) -> list[Dim]:
    op = context.node.op
    try:
        if op == "MatMul":
            return [context.shape()[-1]]
        if op == "Gemm":
            return [context.shape()[0 if context.attr("transA") else 1]]
        if op == "Einsum":
            return _contracted(context)
        if op == "CumSum":
            return [context.shape()[axis] for axis in context.static_ints(1)]
        if op == "GlobalAveragePool":
            return list(context.shape()[2:])
        return [context.shape()[axis] for axis in reduced_axes(context)] if op in _SUMS | _MEANS else []
    except (UnknownError, IndexError):
        return []


def _contracted(context: NodeContext) -> list[Dim]:
    terms, arrow, result = context.attr("equation").replace(" ", "").partition("->")
    dims: dict[str, Dim] = {}
    for term, shape in zip(terms.split(","), context.shapes(), strict=False):
        head, _, tail = term.partition("...")
        dims |= dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))
    return [dim for letter, dim in dims.items() if (letter not in result if arrow else terms.count(letter) > 1)]


class ScaleFactors:
    def __init__(self, propagator: SizePropagator) -> None:
        self.analysis, self.equations = propagator.analysis, propagator.equations
        self.varying = varying_tensors(propagator.model.graph.inputs, (context.node for context in propagator.contexts))
        self.sum_factors: dict[Place, list[Dim]] = {}  # each with the axes that are summed over
        self.score_factors: set[Place] = set()
        self.bare_sums: list[tuple[NodeContext, list[Dim]]] = []
        self.head_sizes: set[int] = set()
        self._weights = {
            (sized.context.node.name, sized.index)
            for sized in propagator.constants
            if not any(map(self.equations.follows_frozen, sized.dims))
        }
        for context in propagator.contexts:
            if self._varies(context.node.outputs[0]) and is_float(context.info().dtype):
                self._visit(context)

    def _varies(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self.varying

    def _visit(self, context: NodeContext) -> None:
        node, dims = context.node, [self.equations.resolve(dim) for dim in summed_dims(context)]
        if self._is_softmax_over_length(node):
            self._collect(scores := Neighbourhood(), node, upstream=True, through_sums=True)
            self.score_factors.update(scores.factors)
        if not any(map(self.equations.follows_frozen, dims)):
            if has(node, Trait.CONTRACTS) and all(map(self._varies, node.inputs)):
                self.head_sizes.update(dim for dim in dims if isinstance(dim, int))
            return
        self._collect(found := Neighbourhood(), node, upstream=True)
        self._collect(found, node, upstream=False)
        if found.is_normalised:
            return
        self.sum_factors |= dict.fromkeys(found.factors, dims)
        if found.has_weights and not found.factors and node.op not in _MEANS and context.attr("alpha", 1) == 1:
            self.bare_sums.append((context, dims))

    def _is_softmax_over_length(self, node: gs.Node) -> bool:
        shape = self.analysis.info(node.inputs[0]).shape if node.op == "Softmax" else None
        return shape is not None and self.equations.follows_frozen(shape[node.attrs.get("axis", -1)])

    def _collect(self, found: Neighbourhood, origin: gs.Node, upstream: bool, through_sums: bool = False) -> None:
        """Walk away from a node for as long as a factor would carry over."""
        queue, seen = deque([origin]), {origin.name}
        while queue and len(seen) < _NEIGHBOURHOOD:
            current = queue.popleft()
            neighbours: Sequence[gs.Node | None]
            if upstream:
                neighbours = [producer(tensor) for tensor in current.inputs if self._varies(tensor)]
            else:
                neighbours = current.outputs[0].outputs[:_NEIGHBOURHOOD]
            for node in neighbours:
                if node is not None and node.name not in seen:
                    seen.add(node.name)
                    if self._passes_factor(found, node, upstream, through_sums):
                        queue.append(node)

    def _passes_factor(self, found: Neighbourhood, node: gs.Node, upstream: bool, through_sums: bool) -> bool:
        constants = [index for index, tensor in enumerate(node.inputs) if tensor.name and not self._varies(tensor)]
        if (upstream and self._is_softmax_over_length(node)) or (node.op == "Div" and self._is_a_sum(node.inputs[1])):
            found.is_normalised = True
            return False
        if has(node, Trait.CONTRACTS) or node.op in ("Mul", "Div"):
            for index in constants:
                number = uniform_number(self.analysis.info(node.inputs[index]).constant)
                if number is not None and node.op in ("Mul", "Div"):
                    found.factors += [(node.name, index)] if abs(number) not in (0, 1) else []
                elif has(node, Trait.CONTRACTS) or (node.name, index) in self._weights:
                    found.has_weights = True
                    return False
            return True
        if node.op in ("Add", "Sub"):  # a bias or an epsilon; on scores, a mask too
            return through_sums or bool(constants)
        return node.op in _PASS_FACTORS or has(node, Trait.REARRANGES) or node.op in _SUMS

    def _is_a_sum(self, tensor: gs.Tensor) -> bool:
        """Whether it is a count that the data gives, as the sum of a mask is."""
        for _ in range(_NEIGHBOURHOOD):
            if not self._varies(tensor) or (node := producer(tensor)) is None:
                return False
            if dims := summed_dims(self.analysis.context(node)):
                return node.op not in _MEANS and (
                    self.equations.follows_frozen(ex.product(dims)) or has(node, Trait.CONTRACTS)
                )
            if not has(node, Trait.REARRANGES) and node.op not in ("Clip", "Max", "Add", "Sqrt"):
                return False
            tensor = next(filter(self._varies, node.inputs))
        return False
