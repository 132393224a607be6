"""Which tensors may have no elements. Several kernels of LiteRT and TF.js fail on those.

A node that may meet one is lowered for a target that says so, and `portable` then gives such kernels a row of zeros to
work on. That costs copies, so the inputs' own dims are taken to be at least 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_graphsurgeon as gs

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..analysis.shapes.facts import Facts
from .scope import LazyTensor, Scope


def may_be_empty(analysis: Analysis, tensor: gs.Tensor) -> bool:
    facts = analysis.node_facts.get(tensor.inputs[0].name, analysis.facts) if tensor.inputs else analysis.facts
    return any(_may_be_zero(facts, dim) for dim in analysis.info(tensor).shape or ())


def _may_be_zero(facts: Facts, dim: ex.Dim) -> bool:
    """A length that depends on the data may, and so may one like `n - 1`, unless the model cannot run then."""
    if ex.is_known(dim):
        with contextlib.suppress(ZeroDivisionError):
            if facts.at_least(ex.substitute(dim, dict.fromkeys(ex.symbols(dim), 1)), 1):
                return False
    return not facts.at_least(dim, 1)


@contextlib.contextmanager
def _tracking(scope: Scope, *tensors: gs.Tensor) -> Iterator[None]:
    before = scope.target
    scope.target = replace(before, sees_empty_tensors=any(may_be_empty(scope.analysis, t) for t in tensors if t.name))
    try:
        yield
    finally:
        scope.target = before


def tracking_empty_tensors(scope: Scope, node: gs.Node) -> contextlib.AbstractContextManager[None]:
    """Within this, the scope's target says whether an operand or a result of the node may be empty."""
    return _tracking(scope, *node.inputs, *node.outputs)


def result_value(scope: Scope, tensor: gs.Tensor) -> LazyTensor:
    """A graph's output. If it may be empty, a transpose that is pending on it is done here, where that is known."""
    with _tracking(scope, tensor):
        value = scope.value(tensor)
        return LazyTensor(scope.tensor(value)) if value.order and scope.target.pads_empty_tensors else value
