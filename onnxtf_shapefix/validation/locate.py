"""Find the first ONNX node whose converted result is wrong, and save it as a model of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import analyse
from ..errors import ShapefixError, WorkerError, brief
from ..ir.interface_edits import cut
from ..ir.model import Model, all_nodes, subgraphs
from ..onnx_io.exporter import clone, save
from ..results import Fault
from ..runtime.runner import Tensors
from .metrics import Tolerance, compare
from .probes.plan import Probe
from .substitution import results_of

# Gives a function that runs the model: in onnxruntime, or converted.
Opener = Callable[[Model], Callable[[Tensors], Tensors]]


def exposing(model: Model, names: Sequence[str], keep_outputs: bool = False) -> Model:
    """A copy whose outputs are these tensors."""
    copy = clone(model)
    analysis, tensors = analyse(copy), results_of(copy)
    for name in names:
        info = analysis.info(tensors[name])
        tensors[name].dtype, tensors[name].shape = info.dtype, info.static_shape
    kept = [tensor for tensor in copy.graph.outputs if keep_outputs and tensor.name not in names]
    copy.graph.outputs = [*kept, *(tensors[name] for name in names)]
    copy.graph.cleanup()
    return copy


def locate(
    fixed: Model, reference: Model, probe: Probe, tolerance: Tolerance, oracle: Opener, converted: Opener, folder: Path
) -> Fault | None:
    """`reference` is the model before the rewrite, so that a fault of the rewrite is found too."""
    analysis = analyse(fixed)
    shared = results_of(reference)
    makers = {
        t.name: node for node in fixed.graph.nodes for t in node.outputs
        if t.name in shared and analysis.info(t).dtype is not None and (t.outputs or t in fixed.graph.outputs)
    }  # fmt: skip
    names = list(makers)
    expected = oracle(exposing(reference, names))(probe.feed)

    def attempt(count: int) -> Tensors | str:
        try:
            return converted(exposing(fixed, names[:count]))(probe.feed)
        except (WorkerError, ShapefixError) as error:
            return brief(error)

    actual, crash, works = attempt(len(names)), "", len(names)
    if isinstance(actual, str):  # find the longest beginning of the graph that still runs
        works, fails, crash, actual = 0, len(names), actual, {}
        while fails - works > 1:
            if isinstance(result := attempt(middle := (works + fails) // 2), str):
                fails, crash = middle, result
            else:
                works, actual = middle, result
    # Every later tensor inherits an error, so the first one counts even if it is only just out.
    found = (
        (name, compare(name, actual[name], expected[name], replace(tolerance, atol=None)).problem)
        for name in names[:works]
    )
    name, problem = next(
        ((name, problem) for name, problem in found if problem), (names[works] if crash else None, crash)
    )
    if name is None or not problem:
        return None
    path = _save_reproducer(fixed, makers[name], probe.feed, oracle, folder)
    shape = list(actual[name].shape) if name in actual else None
    return Fault(makers[name].name, makers[name].op, probe.sizes, list(expected[name].shape), shape, problem, str(path))


def _save_reproducer(fixed: Model, node: gs.Node, feed: Tensors, oracle: Opener, folder: Path) -> Path:
    outer = {t.name for t in (*fixed.graph.inputs, *(t for other in fixed.graph.nodes for t in other.outputs))}
    readers = [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]
    operands = list(dict.fromkeys(t.name for reader in readers for t in reader.inputs if t.name in outer))
    made = [name for name in operands if name not in feed]
    values = feed | (oracle(exposing(fixed, made))(feed) if made else {})
    model = exposing(fixed, [tensor.name for tensor in node.outputs if tensor.name])
    analysis, tensors = analyse(model), results_of(model)
    for name in made:
        tensors[name].dtype = values[name].dtype
        tensors[name].shape = analysis.info(tensors[name]).static_shape or [None] * values[name].ndim
    cut(model, [tensors[name] for name in made], [])
    folder.mkdir(parents=True, exist_ok=True)
    save(model, folder / "node.onnx")
    np.savez(folder / "node_inputs.npz", **{tensor.name: values[tensor.name] for tensor in model.graph.inputs})  # type: ignore[arg-type]
    return folder / "node.onnx"
