"""Feed a model another runtime's values for some of its tensors, so that no error passes from one part to the next.

before   u = f(x)    y = g(u)
after    u = f(x)    y = g(an input)        u is an output too, to be compared with what was fed in
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.builder import Builder
from ..ir.model import Model
from ..runtime.runner import Tensors
from .reference.instruments import PREFIX, add_input, rewrite_results


@dataclass(frozen=True)
class Substitution:
    dtypes: Mapping[str, np.dtype | None]  # of the tensors, by name

    def apply(self, model: Model) -> None:
        def substituted(builder: Builder, tensor: gs.Tensor, name: str) -> gs.Tensor:
            self._output(builder, tensor, name)
            # The value arrives flat and takes its shape from the graph, which keeps the shape analysis whole.
            flat = add_input(model, _given(name), self.dtypes[name], [None])
            return builder.op("Reshape", flat, builder.op("Shape", tensor), allowzero=1)

        rewrite_results(model, self.dtypes, substituted)

    def expose(self, model: Model) -> None:
        """Add the same outputs as `apply` does, and substitute nothing."""
        builder, results = Builder(model, PREFIX), results_of(model)
        for name in self.dtypes:
            self._output(builder, results[name], name)
        model.graph.nodes = [*model.graph.nodes, *builder.nodes]

    def _output(self, builder: Builder, tensor: gs.Tensor, name: str) -> None:
        own = gs.Variable(_own(name), self.dtypes[name])
        builder.model.graph.outputs.append(builder.op("Identity", tensor, out=own))

    def feed(self, values: Tensors) -> Tensors:
        """The further inputs that give the model these values."""
        return {_given(name): values[name].reshape(-1) for name in self.dtypes}

    def split(self, results: Tensors) -> tuple[Tensors, Tensors]:
        """Separate the model's outputs from its own values for the substituted tensors."""
        outputs = dict(results)
        own = {name: outputs.pop(_own(name)) for name in self.dtypes}
        return outputs, own


def results_of(model: Model) -> dict[str, gs.Variable]:
    """The tensors that the nodes of the main graph compute, by name."""
    return {tensor.name: tensor for node in model.graph.nodes for tensor in node.outputs}


def _own(name: str) -> str:
    return f"{PREFIX}/own/{name}"


def _given(name: str) -> str:
    return f"{PREFIX}/given/{name}"
