"""Track which tensors may have no elements. Several kernels of LiteRT and TF.js fail on those.

A node that may meet one is lowered for a target that says so, and `portable` then gives such kernels a row of zeros to
work on. That costs copies, so the inputs' own dims are taken to be at least 1. Only convolutions and poolings go wrong
when they are not, and `empty_inputs` spares most of those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_graphsurgeon as gs

from ..analysis.empty_inputs import slides_a_window
from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..analysis.shapes.facts import Facts
from .scope import LazyTensor, Scope


def may_be_empty(analysis: Analysis, tensor: gs.Tensor) -> bool:
    facts = analysis.node_facts.get(tensor.inputs[0].name, analysis.facts) if tensor.inputs else analysis.facts
    return any(_may_be_zero(facts, dim, analysis.dims.places) for dim in analysis.info(tensor).shape or ())


def _may_be_zero(facts: Facts, dim: ex.Dim, nonempty: Collection[str]) -> bool:
    """Whether a dim can be 0 while the `nonempty` input dims are not, as `n - 1` or a data-dependent length can."""
    if ex.is_known(dim):
        with contextlib.suppress(ZeroDivisionError):
            if facts.at_least(ex.substitute(dim, {name: int(name in nonempty) for name in ex.symbols(dim)}), 1):
                return False
    return not facts.at_least(dim, 1)


@contextlib.contextmanager
def _tracking(scope: Scope, sees_empty_tensors: bool) -> Iterator[None]:
    before = scope.target
    scope.target = replace(before, sees_empty_tensors=sees_empty_tensors)
    try:
        yield
    finally:
        scope.target = before


def tracking_empty_tensors(scope: Scope, node: gs.Node) -> contextlib.AbstractContextManager[None]:
    """Within this, the scope's target says whether an operand or a result of the node may be empty."""
    analysis = scope.analysis
    found = any(may_be_empty(analysis, tensor) for tensor in (*node.inputs, *node.outputs) if tensor.name)
    if slides_a_window(node) and (shape := analysis.info(node.inputs[0]).shape):
        found |= _may_be_zero(analysis.context(node).facts, shape[0], scope.precautions.nonempty_dims)
    return _tracking(scope, found)


def result_value(scope: Scope, tensor: gs.Tensor) -> LazyTensor:
    """Return a graph's output. If it may be empty, a transpose that is pending on it is done here."""
    with _tracking(scope, may_be_empty(scope.analysis, tensor)):
        value = scope.value(tensor)
        return LazyTensor(scope.tensor(value)) if value.order and scope.target.pads_empty_tensors else value
