"""The one form of control flow that onnx2tf converts: a Loop that is passed all it uses, and stacks nothing.

before   If(c) { a } else { b }                   onnx2tf computes both, and one may fail on these inputs
after    Loop(1 - c, Loop(c, zeros) { a }) { b }

before   Loop { ...; stack row }                  its TensorArray has no built-in form in LiteRT
after    Loop(rows) { ...; Concat(rows, flat row) } -> Reshape

before   Loop { uses an outer tensor }            Keras cannot trace that
after    Loop(that tensor) { uses its own input }
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.context import UnknownError
from ...ir.model import Builder, Model, all_graphs, subgraphs
from ...results import Change
from .rule import INT64, Rules, Site, Size, Term

RULES = Rules("control flow")
_BOOL = np.dtype(bool)
_MOST_TRIPS = np.iinfo(np.int32).max


def _variable(model: Model, name: str, dtype: Any) -> gs.Variable:
    tensor = model.variable(name)
    tensor.dtype = dtype
    return tensor


def build_loop(site: Site, trips: Size, initial: Sequence[Any], step: Callable[..., list[Term]]) -> list[Term]:
    """`step` takes the counter and the state, and gives the next state, then any rows to stack."""
    model, outer, name = site.builder.model, site.builder.nodes, site.node.name
    dtypes = [INT64, _BOOL, *(value.dtype for value in initial)]
    counter, going, *state = (Term(site, _variable(model, f"{name}/state", dtype), dtype) for dtype in dtypes)
    site.builder.nodes = []
    results = [site.op("Identity", value) for value in (going, *step(counter, *state))]
    nodes, site.builder.nodes = site.builder.nodes, outer
    for result in results:
        result.tensor.dtype = result.dtype
    inputs, outputs = ([term.tensor for term in side] for side in ((counter, going, *state), results))
    site.op("Loop", trips, np.array(True), *initial, body=gs.Graph(nodes, inputs, outputs, "body", opset=model.opset))
    loop = outer[-1]
    loop.outputs.extend([model.variable(loop.name) for _ in results[2:]])
    return [Term(site, tensor, result.dtype) for tensor, result in zip(loop.outputs, results[1:], strict=True)]


@RULES.on("If")
def branch(site: Site) -> Any:
    outputs = site.node.outputs
    try:
        results: list[Any] = [
            np.zeros([1] * len(site.result_shape(i)), site.term(tensor).dtype) for i, tensor in enumerate(outputs)
        ]
    except UnknownError:
        raise site.refusal("its branches give results of different or unknown ranks") from None
    taken = site.cast(site.reshape(site.input(), []), INT64)
    for trips, graph in ((taken, site.attr("then_branch")), (1 - taken, site.attr("else_branch"))):

        def step(*_: Term, graph: gs.Graph = graph) -> list[Term]:
            site.builder.nodes += graph.nodes
            return [
                Term(site, inner, site.term(outer).dtype) for inner, outer in zip(graph.outputs, outputs, strict=True)
            ]

        results = build_loop(site, trips, results, step)
    return results


@RULES.on("Loop")
def stacked_rows(site: Site) -> Any:
    body, states = site.attr("body"), len(site.node.inputs) - 2
    if len(site.node.outputs) == states:
        return None
    rows = [site.term(tensor) for tensor in body.outputs[1 + states :]]
    shapes = [site.result_shape(states + index) for index in range(len(rows))]
    model, outer, initial = site.builder.model, site.builder.nodes, list[Any]()
    site.builder.nodes, body.outputs = list(body.nodes), list(body.outputs[: 1 + states])
    for row, shape in zip(rows, shapes, strict=True):
        # LiteRT loses an empty state, so the rows follow one spare element.
        initial += [np.zeros(1, row.dtype), np.array([0, *(dim or 0 for dim in shape[1:])], np.int64)]
        so_far, stacked_shape = (_variable(model, f"{site.node.name}/rows", value.dtype) for value in initial[-2:])
        longer = site.op("Concat", Term(site, so_far, row.dtype), site.reshape(row, [-1]), axis=0)
        count = site.unsqueeze(Term(site, body.inputs[0], INT64) + 1, 0)
        new_shape = site.op("Concat", count, site.op("Shape", row), axis=0) if len(shape) > 1 else count
        longer.tensor.dtype, new_shape.tensor.dtype = row.dtype, INT64
        body.inputs, body.outputs = (
            [*body.inputs, so_far, stacked_shape],
            [*body.outputs, longer.tensor, new_shape.tensor],
        )
    body.nodes, site.builder.nodes = site.builder.nodes, outer
    site.op("Loop", *site.inputs(), *initial, body=body)
    loop = outer[-1]
    loop.outputs.extend([model.variable(loop.name) for _ in loop.inputs[3:]])
    results: list[Any] = list(loop.outputs[:states])
    for row, shape, flat, target in zip(
        rows, shapes, loop.outputs[states::2], loop.outputs[states + 1 :: 2], strict=True
    ):
        sizes = [site.op("Gather", target, axis) if dim is None else dim for axis, dim in enumerate(shape)]
        results.append(site.reshape(site.op("Slice", Term(site, flat, row.dtype), [1], [_MOST_TRIPS]), sizes))
    return results


def close_loops(analysis: Analysis) -> list[Change]:
    """Inner loops first: what they are passed is then used by the loop around them."""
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
        for index, tensor in enumerate(node.inputs):
            if tensor.name in inside:
                node.inputs[index] = inside[tensor.name]
    results = []
    for tensor in (*body.outputs, *passed.values()):
        results.append(exit.op("Identity", inside.get(tensor.name, tensor)))
        results[-1].dtype = analysis.info(tensor).dtype
    body.nodes = [*entry.nodes, *body.nodes, *exit.nodes]
    body.inputs, body.outputs = [*body.inputs, *passed.values()], results
    loop.inputs.extend(list(captured.values()))
    loop.outputs.extend([model.variable(f"{loop.name}/unused") for _ in captured])
