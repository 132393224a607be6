"""Unroll the loops whose number of steps is a constant, for the formats with fixed shapes.

before   h, rows = Loop(2, h0) { h = f(h); stack h }
after    h1 = f(h0)    h = f(h1)    rows = Concat(Unsqueeze(h1), Unsqueeze(h))

A GPU runs no loop, and only its own copy of the body gives each step shapes of its own.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analyser
from ..analysis.shapes.info import Info, of_constant
from ..ir.builder import Builder, Value
from ..ir.limits import MAX_UNROLLED_STEPS
from ..ir.model import Model, all_nodes, detach
from .rules import RewriteContext, Rules

RULES = Rules("loop unrolling")
_MAX_NODES = 20_000  # in the copies of one body


@RULES.on("Loop")
def loop(ctx: RewriteContext) -> Any:
    body, state = ctx.attr("body"), list(ctx.node.inputs[2:])
    steps, rows = _count_steps(ctx, _most_steps(ctx)), []
    if not steps:
        return None
    for counter in range(steps):
        _, *results = _inline(ctx, body, [counter, np.array(True), *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    _drop(body)
    return [*state, *(_stack(ctx, column, 0) for column in zip(*rows, strict=True))]


@RULES.on("Scan")
def scan(ctx: RewriteContext) -> Any:
    body, scanned = ctx.attr("body"), ctx.attr("num_scan_inputs")
    state, sources = list(ctx.node.inputs[:-scanned]), ctx.node.inputs[-scanned:]

    def setting(name: str, index: int) -> int:
        return int(ctx.attr(name)[index]) if ctx.attr(name) else 0

    steps, rows = ctx.known.shape(len(state))[setting("scan_input_axes", 0)], []
    if not isinstance(steps, int) or not 0 < steps <= _most_steps(ctx):
        return None
    for counter in range(steps):
        slices = []
        for index, source in enumerate(sources):
            position = steps - 1 - counter if setting("scan_input_directions", index) else counter
            slices.append(ctx.op("Gather", source, position, axis=setting("scan_input_axes", index)))
        results = _inline(ctx, body, [*state, *slices])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    _drop(body)
    stacks = [
        _stack(ctx, column[:: -1 if setting("scan_output_directions", i) else 1], setting("scan_output_axes", i))
        for i, column in enumerate(zip(*rows, strict=True))
    ]
    return [*state, *stacks]


def _most_steps(ctx: RewriteContext) -> int:
    """A long loop is unrolled only if it cannot have fixed shapes otherwise."""
    nodes = list(all_nodes(ctx.attr("body")))
    shapes = (ctx.analysis.info(t).static_shape for node in (ctx.node, *nodes) for t in node.outputs if t.name)
    affordable = _MAX_NODES // max(len(nodes), 1)
    has_fixed_shapes = all(shape is not None and None not in shape for shape in shapes)
    return min(affordable, MAX_UNROLLED_STEPS) if has_fixed_shapes else affordable


def _count_steps(ctx: RewriteContext, most: int) -> int | None:
    """Return how many steps a Loop takes, or None if that depends on the data or is more than `most`.

    A condition such as `i < n` is followed by analysing the body once for each step.
    """
    limit = ctx.known.static_ints(0)[0] if ctx.has(0) else most + 1
    if not ctx.has(1):
        return limit if 0 <= limit <= most else None
    going, *state = (ctx.known.info(index) for index in range(1, len(ctx.node.inputs)))
    for counter in range(most + 1):
        if counter >= limit or (going.constant is not None and not going.constant.item()):
            return counter
        if going.constant is None:
            break
        going, *state = _analyse_step(ctx, [of_constant(np.array(counter, np.int64)), going, *state])[: 1 + len(state)]
    return None


def _analyse_step(ctx: RewriteContext, inputs: list[Info], varying: Any = None) -> list[Info]:
    walk, body = Analyser(ctx.model, ctx.analysis.dims, {}), ctx.attr("body")
    walk.analysis.infos = ChainMap({}, ctx.analysis.infos)  # type: ignore[assignment]
    walk.varying = varying or {}
    results = walk.visit(body, inputs, walk.inner_facts(body, ctx.known.facts))
    return _analyse_step(ctx, inputs, walk.varying) if walk.must_restart else results  # for an inner loop's state


def _stack(builder: Builder, rows: Sequence[gs.Tensor], axis: int) -> Value:
    return builder.call("Concat", *(builder.unsqueeze(row, axis) for row in rows), axis=axis)


def _inline(builder: Builder, body: gs.Graph, operands: Sequence[Any]) -> list[gs.Tensor]:
    """Add a copy of a body's nodes, and return its results."""
    copies = {formal.name: builder.tensor(given) for formal, given in zip(body.inputs, operands, strict=True)}
    builder.keep(*(_copy_node(builder.model, node, copies) for node in body.nodes))
    return [copies.get(tensor.name, tensor) for tensor in body.outputs]


def _copy_node(model: Model, node: gs.Node, copies: dict[str, gs.Tensor]) -> gs.Node:
    def fresh(tensor: gs.Variable) -> gs.Variable:
        if not tensor.name:
            return gs.Variable.empty()
        copies[tensor.name] = copy = gs.Variable(model.tensor_names.claim(tensor.name), tensor.dtype)
        return copy

    def copy_graph(graph: gs.Graph) -> gs.Graph:
        inputs = [fresh(tensor) for tensor in graph.inputs]
        for original, copy in zip(graph.inputs, inputs, strict=True):
            copy.shape = original.shape
        nodes = [_copy_node(model, inner, copies) for inner in graph.nodes]
        return gs.Graph(nodes, inputs, [copies[tensor.name] for tensor in graph.outputs], graph.name, model.opset)

    attrs = {name: copy_graph(value) if isinstance(value, gs.Graph) else value for name, value in node.attrs.items()}
    inputs = [copies.get(tensor.name, tensor) for tensor in node.inputs]
    return gs.Node(node.op, model.node_names.claim(node.name), attrs, inputs, [*map(fresh, node.outputs)], node.domain)


def _drop(body: gs.Graph) -> None:
    """Detach a body's nodes, which would otherwise still count as consumers of the outer tensors that they read."""
    for node in list(all_nodes(body)):
        detach(node)
