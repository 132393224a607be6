"""Make a graph fail on input sizes at which the original fails, instead of answering wrongly.

A guard is a zero whose computation fails. It is added to what the graph starts from, so that it runs first and no
optimiser prunes it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
import tensorflow as tf

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import requirements_of
from ..analysis.shapes.facts import Facts
from ..ir.capabilities import Can
from . import portable, sizes
from .scope import LazyTensor, Scope

# What they give is known without their operand's values, so an optimiser may cut the graph there.
_READ_ONLY_THE_SHAPE = {"Shape", "Size", "ZerosLike", "OnesLike"}


def guard(scope: Scope, graph: gs.Graph, facts: Facts | None) -> tf.Tensor | None:
    """Check a graph's own requirements, and that the inputs it reads agree on the dims that they share."""
    dims = scope.analysis.dims
    read = [t.name for node in graph.nodes if node.op != "Shape" for t in node.inputs if t.name in dims.shapes]
    unchecked = [name for name in dict.fromkeys(read) if name not in scope.guarded]
    scope.guarded.update(unchecked)
    violations = _unmet_requirements(scope, facts) | _disagreeing_inputs(scope, unchecked)
    if not violations:
        return None
    zero = portable.checked_zero(scope.target, portable.total(list(violations.values())), "; ".join(violations))
    for name in read[:1]:
        scope.values[name] = _after(scope, zero, scope.values[name])
    # A dim that waits for the guard would put off every shape that is made from it.
    if scope.target.can(Can.LATE_SIZES) or graph is not scope.analysis.model.graph:
        current = {symbol: scope.dims[symbol] for symbol in map(ex.symbol, dims.places)}
        scope.forget_dims({s: size if isinstance(size, int) else size + zero for s, size in current.items()})
    return zero


def keep_guard(scope: Scope, zero: tf.Tensor | None, results: list[LazyTensor]) -> list[LazyTensor]:
    """If the guard leads to no result, as when only the shapes of the inputs matter, the first one waits for it."""
    if zero is None or _leads_to(zero, [value.source for value in results if value.array is None]):
        return results
    return [_after(scope, zero, results[0]), *results[1:]]


def _unmet_requirements(scope: Scope, facts: Facts | None) -> dict[str, tf.Tensor]:
    """Each rule, and a number that is 0 if it holds and positive if not."""
    violations = {}
    for constraint in requirements_of(facts) if facts else []:
        excess = scope.dim(constraint.excess)
        if not isinstance(excess, int):
            violations[str(constraint)] = sizes.maximum(-excess, excess if constraint.equality else 0)
    return violations


def _disagreeing_inputs(scope: Scope, inputs: list[str]) -> dict[str, tf.Tensor]:
    dims = scope.analysis.dims
    shared = [(symbol, place) for symbol, places in dims.places.items() for place in places[1:] if place[0] in inputs]
    if not shared:
        return {}
    names = list(dict.fromkeys(name for _, (name, _) in shared))
    ranks = [len(dims.shapes[name]) for name in names]
    starts = dict(zip(names, np.cumsum([0, *ranks[:-1]]).tolist(), strict=True))
    shapes = portable.concat([tf.shape(scope.tensor(scope.values[name])) for name in names], 0)
    actual = tf.gather(shapes, [starts[name] + axis for _, (name, axis) in shared])
    differs = tf.not_equal(actual, sizes.vector([scope.dim(ex.symbol(symbol)) for symbol, _ in shared]))
    rule = f"all inputs agree on {', '.join(dict.fromkeys(symbol for symbol, _ in shared))}"
    return {rule: tf.reduce_max(tf.cast(differs, tf.int32))}


def _after(scope: Scope, zero: tf.Tensor, value: LazyTensor) -> LazyTensor:
    """The same value, once the guard has passed."""
    x, order = (value.source, value.order) if value.array is None else (scope.tensor(value), None)
    return LazyTensor(x | (zero > 0) if x.dtype == tf.bool else x - tf.cast(zero, x.dtype), order)


def _leads_to(start: tf.Tensor, ends: Sequence[tf.Tensor]) -> bool:
    pending, seen = [tensor.op for tensor in ends], set()
    while pending:
        operation = pending.pop()
        if operation is start.op:
            return True
        if operation not in seen and operation.type not in _READ_ONLY_THE_SHAPE:
            seen.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return False
