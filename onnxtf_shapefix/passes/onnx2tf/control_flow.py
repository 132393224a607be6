"""Reduce control flow to the one form that onnx2tf converts: a Loop that is passed all it uses, and stacks nothing.

before   If(c) { a } else { b }                   onnx2tf computes both, and one may fail on these inputs
after    Loop(1 - c, Loop(c, zeros) { a }) { b }

before   Loop { ...; stack row }                  its TensorArray has no built-in form in LiteRT
after    Loop(rows) { ...; Concat(rows, flat row) } -> Reshape

before   Loop { uses an outer tensor }            Keras cannot trace that
after    Loop(that tensor) { uses its own input }
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import INT64, Builder, Value
from ...ir.model import Model, all_graphs, subgraphs
from ...ir.rewrite import redirect_inputs
from ...results import Change
from ..rules import RewriteContext, Rules
from .refusal import refusal

RULES = Rules("control flow")
_MOST_TRIPS = np.iinfo(np.int32).max


def _variable(model: Model, name: str, dtype: Any) -> gs.Variable:
    tensor = model.variable(name)
    tensor.dtype = dtype
    return tensor


@RULES.on("If")
def branch(ctx: RewriteContext) -> Any:
    dtypes = [ctx.dtype_of(tensor) for tensor in ctx.node.outputs]
    shapes = [ctx.analysis.info(tensor).shape for tensor in ctx.node.outputs]
    if any(known is None for known in (*dtypes, *shapes)):
        raise refusal(ctx.node, "its branches give results of different or unknown ranks")
    results: list[Any] = [np.zeros([1] * len(shape or ()), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    taken = ctx.cast(ctx.reshape(ctx.input(), []), INT64)
    for trips, graph in ((taken, ctx.attr("then_branch")), (1 - taken, ctx.attr("else_branch"))):

        def step(*_: Value, graph: gs.Graph = graph) -> list[Value]:
            ctx.keep(*graph.nodes)
            return [ctx.value(tensor, dtype) for tensor, dtype in zip(graph.outputs, dtypes, strict=True)]

        results = ctx.loop(trips, results, step)
    return results


@RULES.on("Loop")
def stacked_rows(ctx: RewriteContext) -> Any:
    body, states = ctx.attr("body"), len(ctx.node.inputs) - 2
    if len(ctx.node.outputs) == states:
        return None
    inner = Builder(ctx.model, ctx.node.name)
    rows = [inner.value(tensor, ctx.value(tensor).dtype) for tensor in body.outputs[1 + states :]]
    shapes = [ctx.result_shape(states + index) for index in range(len(rows))]
    initial = []
    del body.outputs[1 + states :]
    for row, shape in zip(rows, shapes, strict=True):
        # LiteRT loses an empty state, so the rows follow one spare element.
        initial += [np.zeros(1, row.dtype), np.array([0, *(dim or 0 for dim in shape[1:])], np.int64)]
        so_far, old_shape = (_variable(ctx.model, f"{ctx.node.name}/rows", dtype) for dtype in (row.dtype, INT64))
        longer = inner.op("Concat", so_far, inner.reshape(row, [-1]), axis=0)
        count = inner.unsqueeze(inner.value(body.inputs[0], INT64) + 1, 0).tensor
        new_shape = inner.op("Concat", count, inner.op("Shape", row), axis=0) if len(shape) > 1 else count
        longer.dtype, new_shape.dtype = row.dtype, INT64
        body.inputs += [so_far, old_shape]
        body.outputs += [longer, new_shape]
    body.nodes += inner.nodes
    finals = ctx.results("Loop", states + len(initial), *ctx.inputs(), *initial, body=body)
    results = finals[:states]
    for shape, flat, target in zip(shapes, finals[states::2], finals[states + 1 :: 2], strict=True):
        sizes = [ctx.call("Gather", target, axis) if dim is None else dim for axis, dim in enumerate(shape)]
        results.append(ctx.reshape(ctx.slice(flat, 0, 1, _MOST_TRIPS), sizes))
    return results


def close_loops(analysis: Analysis) -> list[Change]:
    """Pass each Loop the outer tensors that it uses. Inner loops go first, as the loop around them then uses those."""
    graphs = reversed(list(all_graphs(analysis.model.graph)))
    loops = [node for graph in graphs for node in graph.nodes if node.op == "Loop"]
    for loop in loops:
        _close(analysis, loop)
    return [Change("closed loops", loop.name, "is passed all that it uses") for loop in loops]


def _close(analysis: Analysis, loop: gs.Node) -> None:
    model, [body] = analysis.model, subgraphs(loop)
    entry, exit = Builder(model, loop.name), Builder(model, loop.name)
    if not loop.inputs[0].name:
        loop.inputs[0] = entry.tensor(_MOST_TRIPS)
    if not loop.inputs[1].name:  # then the body's own condition is ignored
        loop.inputs[1], body.outputs[0] = entry.tensor(np.array(True)), body.inputs[1]
    own = {tensor.name for tensor in (*body.inputs, *(t for node in body.nodes for t in node.outputs))}
    used = [*(tensor for node in body.nodes for tensor in node.inputs), *body.outputs]
    captured = {t.name: t for t in used if t.name and t.name not in own and not isinstance(t, gs.Constant)}
    passed = {name: _variable(model, name, analysis.info(tensor).dtype) for name, tensor in captured.items()}
    # onnx2tf takes a body's inputs for transposed, and forgets their sizes, without which a Reshape has no rank.
    inside = {}
    for outer, formal in zip([*body.inputs, *captured.values()], [*body.inputs, *passed.values()], strict=True):
        shape = analysis.info(outer).static_shape
        inside[outer.name] = entry.op("Identity", formal)
        if shape and len(shape) == 1 and shape[0]:
            inside[outer.name] = entry.op("Reshape", inside[outer.name], shape)
        analysis.infos[inside[outer.name].name] = analysis.infos[formal.name] = analysis.info(outer)
    for node in body.nodes:
        redirect_inputs(node, inside)
    results = []
    for tensor in (*body.outputs, *passed.values()):
        results.append(exit.op("Identity", inside.get(tensor.name, tensor)))
        results[-1].dtype = analysis.info(tensor).dtype
    body.nodes = [*entry.nodes, *body.nodes, *exit.nodes]
    body.inputs, body.outputs = [*body.inputs, *passed.values()], results
    loop.inputs.extend(list(captured.values()))
    loop.outputs.extend([model.variable(f"{loop.name}/unused") for _ in captured])
