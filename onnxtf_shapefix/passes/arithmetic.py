"""Build the ONNX nodes that compute expressions of the input dims, each expression once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes import expr as ex
from ..analysis.shapes.dims import InputDims
from ..analysis.shapes.expr import Atom, Dim
from ..analysis.shapes.facts import Facts
from ..ir.builder import Builder
from ..ir.model import Model, all_nodes, onnx_type

PREFIX = "shapefix/"


class DimArithmetic:
    """Builds sizes. Each tensor is named after its expression, so the fixed graph reads well and is reproducible."""

    def __init__(self, model: Model, dims: InputDims, facts: Facts) -> None:
        self.model, self.dims, self.facts = model, dims, facts
        self._builder = Builder(model, PREFIX)
        self._inputs = {tensor.name: tensor for tensor in model.graph.inputs}
        _release_names(model)

    def insert(self) -> None:
        """Put the new nodes first in the main graph. They read only its inputs, and serve subgraphs too."""
        self.model.graph.nodes = self._builder.nodes + list(self.model.graph.nodes)

    def tensor(self, elements: Sequence[Dim], shape: Sequence[int], dtype: Any = np.int64) -> gs.Tensor:
        result = self.vector(elements)
        text = result.name.removeprefix(PREFIX)
        if len(shape) != 1:
            text = f"{text} as {list(shape)}"
            result = (
                self._op(text, "Reshape", result, self.vector(shape)) if shape else self._op(text, "Squeeze", result)
            )
        if dtype != np.int64:
            result = self._op(f"{text} as {np.dtype(dtype)}", "Cast", result, to=onnx_type(dtype))
        return result

    def vector(self, elements: Sequence[Dim]) -> gs.Tensor:
        elements = [self._safe(element) for element in elements]
        text = str(elements)
        if all(isinstance(element, int) for element in elements):
            return self._builder.once(text, lambda: self.model.constant(elements, np.int64, PREFIX + text))
        if len(elements) == 1:
            return self._sum(elements[0])
        return self._op(text, "Concat", *(self.vector([element]) for element in elements), axis=0)

    def _safe(self, dim: Dim) -> Dim:
        """Guard each division against a dim of 0, which would kill the process. Any quotient will do then."""

        def guard(atom: Atom) -> Dim:
            if atom.kind == "div" and self.facts.at_least(atom.args[1]):
                return ex.floor_div(self._safe(atom.args[0]), self.facts.maximum(self._safe(atom.args[1]), 1))
            return atom.expr

        return ex.rebuild(dim, guard)

    def _sum(self, dim: Dim) -> gs.Tensor:
        if isinstance(dim, int):
            return self.vector([dim])
        if atom := ex.as_atom(dim):
            return self._atom(atom)
        *earlier, (monomial, coefficient) = ex.ordered_terms(dim)
        if earlier:
            op, last = "Add" if coefficient > 0 else "Sub", ex.from_terms({monomial: abs(coefficient)})
            return self._op(f"[{dim}]", op, self._sum(ex.from_terms(dict(earlier))), self._sum(last))
        factor = coefficient if coefficient != 1 else monomial[-1].expr
        return self._op(f"[{dim}]", "Mul", self._sum(dim // factor), self._sum(factor))

    def _atom(self, atom: Atom) -> gs.Tensor:
        text = f"[{atom.text}]"
        if atom.kind == "symbol":
            name, axis = self.dims.places[atom.text][0]
            shape = self._op(f"shape({name})", "Shape", self._inputs[name])
            return self._op(text, "Gather", shape, self.vector([axis]), axis=0)
        first, last = self._sum(reduce(ex.broadcast, atom.args[:-1])), self._sum(atom.args[-1])
        if atom.kind == "min":
            return self._op(text, "Min", first, last)
        if atom.kind == "broadcast":
            return self._op(text, "Where", self._op(f"{text} 1", "Equal", first, self.vector([1])), last, first)
        if not all(map(self.facts.at_least, atom.args)):  # Div rounds towards zero, not down
            first = self._op(f"{text} whole", "Sub", first, self._op(f"{text} rest", "Mod", first, last))
        elif atom.args[0] == 1:  # onnxruntime's optimiser turns (1 / n) * m into m / n, for integers too
            first, last = self.vector([2]), self._sum(2 * atom.args[1])
        return self._op(text, "Div", first, last)

    def _op(self, text: str, op: str, *operands: gs.Tensor, **attrs: Any) -> gs.Tensor:
        def make() -> gs.Tensor:
            return self._builder.op(op, *operands, out=self.model.variable(PREFIX + text), name=PREFIX + text, **attrs)

        return self._builder.once(text, make)


def _release_names(model: Model) -> None:
    """Free the names of an earlier run's arithmetic, which the new nodes are about to replace."""
    for names in (model.tensor_names, model.node_names):
        names.taken -= {name for name in names.taken if name.startswith(PREFIX)}


def settle_names(model: Model) -> None:
    """Rename what is left of an earlier run's arithmetic, where a new node or tensor took its name."""
    nodes = list(all_nodes(model.graph))
    tensors = {id(t): t for node in nodes for t in (*node.inputs, *node.outputs)}.values()
    for items, names in ((nodes, model.node_names), (tensors, model.tensor_names)):
        seen: set[str] = set()
        ours = [item for item in items if item.name.startswith(PREFIX)]
        names.taken |= {item.name for item in ours}
        for item in ours:
            if item.name in seen:
                item.name = names.claim(item.name)
            seen.add(item.name)
