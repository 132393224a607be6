"""Make a graph fail on input sizes at which the original fails, instead of answering wrongly."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
import tensorflow as tf

from ..ir.capabilities import Can
from ..shapes import expr as ex
from ..shapes.analysis import requirements_of
from ..shapes.facts import Facts
from . import portable, sizes
from .scope import Scope, Value


def guard(scope: Scope, graph: gs.Graph, facts: Facts | None) -> None:
    """Check a graph's own requirements, and that the inputs it reads agree on the dims that they share."""
    dims = scope.analysis.dims
    read = [t.name for node in graph.nodes if node.op != "Shape" for t in node.inputs if t.name in dims.shapes]
    fresh = [name for name in dict.fromkeys(read) if name not in scope.guarded]
    scope.guarded.update(fresh)
    violations, rules = [], []
    for constraint in requirements_of(facts) if facts else []:
        excess = scope.dim(constraint.excess)
        if not isinstance(excess, int):
            violations.append(sizes.maximum(-excess, excess if constraint.equality else 0))
            rules.append(str(constraint))
    shared = [(symbol, place) for symbol, places in dims.places.items() for place in places[1:] if place[0] in fresh]
    if shared:
        names = list(dict.fromkeys(name for _, (name, _) in shared))
        starts = dict(zip(names, np.cumsum([0, *(len(dims.shapes[name]) for name in names)]).tolist(), strict=False))
        shapes = portable.concat(scope.target, [tf.shape(scope.tensor(scope.values[name])) for name in names], 0)
        actual = tf.gather(shapes, [starts[name] + axis for _, (name, axis) in shared])
        differs = tf.not_equal(actual, sizes.vector([scope.dim(ex.symbol(symbol)) for symbol, _ in shared]))
        violations.append(tf.reduce_max(tf.cast(differs, tf.int32)))
        rules.append(f"all inputs agree on {', '.join(dict.fromkeys(symbol for symbol, _ in shared))}")
    if violations:
        _depend_on(scope, _checked_zero(scope, portable.total(violations), rules), read[:1])


def _checked_zero(scope: Scope, violations: tf.Tensor, rules: list[str]) -> tf.Tensor:
    if not scope.target.can(Can.ASSERT):
        return portable.zero_or_fail(violations)
    message = f"the model requires that {'; '.join(rules)}"
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.equal(violations, 0), data=[message])]):
        return portable.zero_or_fail(violations)


def _depend_on(scope: Scope, zero: tf.Tensor, inputs: list[str]) -> None:
    """Route the dims and an input through the check, so that it runs first and no optimiser prunes it."""
    symbols = [ex.symbol(name) for name in scope.analysis.dims.places]
    scope.forget_dims({s: scope.dims[s] if isinstance(scope.dims[s], int) else scope.dims[s] + zero for s in symbols})
    for name in inputs:
        value = scope.values[name]
        x = value.source
        scope.values[name] = Value(x | (zero > 0) if x.dtype == tf.bool else x + tf.cast(zero, x.dtype), value.order)
