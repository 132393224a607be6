"""Passes that make the graph smaller without changing what it computes.

If(true) { a } else { b }                  becomes   a
Add(constant, constant)                    becomes   a constant
x -> Identity, or a Cast to x's own type   becomes   x
Slice(mask, ...) in each layer             becomes   one Slice
Gather(w, ids), MatMul(h, copy of w.T)     becomes   Gather(w, ids), MatMul(h, Transpose(w))
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.limits import WEIGHT_BYTES
from ..ir.model import Builder, Model, all_constants, all_graphs, all_nodes, detach, subgraphs
from ..ir.operators import Trait, has
from ..ir.weights import release_pages
from ..results import Change

_BLOCK = 256


def redirect(model: Model, replacements: Mapping[str, gs.Tensor]) -> None:
    for node in all_nodes(model.graph):
        _redirect_inputs(node, replacements)


def _redirect_inputs(node: gs.Node, replacements: Mapping[str, gs.Tensor]) -> None:
    for index, tensor in enumerate(node.inputs):
        if tensor.name in replacements:
            node.inputs[index] = replacements[tensor.name]


def inline_decided_branches(analysis: Analysis) -> list[Change]:
    """An If whose condition is proved becomes the branch that it takes."""
    changes = []
    for graph in all_graphs(analysis.model.graph):
        builder = Builder(analysis.model, "branch")
        for node in graph.nodes:
            condition = analysis.info(node.inputs[0]).constant if node.op == "If" else None
            if condition is None:
                builder.nodes.append(node)
                continue
            taken = "then_branch" if condition.item() else "else_branch"
            builder.nodes += node.attrs[taken].nodes
            for inner, outer in zip(node.attrs[taken].outputs, list(node.outputs), strict=True):
                builder.op("Identity", inner, out=outer)
            detach(node)
            changes.append(Change("decided branches", node.name, f"always takes its {taken}"))
        graph.nodes = builder.nodes
    return changes


def fold_constants(analysis: Analysis) -> None:
    model, replacements = analysis.model, dict[str, gs.Constant]()
    for graph in all_graphs(model.graph):
        results = {tensor.name for tensor in graph.outputs}
        for node in graph.nodes:
            for tensor in node.outputs:
                if tensor.name in results or (values := analysis.info(tensor).constant) is None:
                    continue
                source = next((t for t in node.inputs if analysis.info(t).constant is values), None)
                if source is not None:  # the same array: keep it mapped to its file
                    replacements[tensor.name] = replacements.get(source.name, source)
                else:
                    replacements[tensor.name] = model.constant(values, name=f"{tensor.name}/folded")
                    analysis.infos[replacements[tensor.name].name] = analysis.info(tensor)
    redirect(model, replacements)


def drop_no_ops(analysis: Analysis) -> None:
    replacements: dict[str, gs.Tensor] = {}
    for graph in all_graphs(analysis.model.graph):
        results = {tensor.name for tensor in graph.outputs}
        for node in graph.nodes:
            _redirect_inputs(node, replacements)
            if node.outputs[0].name not in results and not node.domain and _changes_nothing(analysis, node):
                replacements[node.outputs[0].name] = node.inputs[0]


def _changes_nothing(analysis: Analysis, node: gs.Node) -> bool:
    if node.op == "Cast":
        dtype = analysis.info(node.inputs[0]).dtype
        return dtype is not None and dtype == analysis.info(node.outputs[0]).dtype
    if node.op == "Dropout":
        training = analysis.context(node).info(2).constant if len(node.inputs) > 2 else False
        return training is not None and not training
    return bool(node.op == "Identity")


def merge_repeats(model: Model) -> None:
    """Nodes that do the same to the same tensors, as each layer's mask slicing does, become one."""
    replacements: dict[str, gs.Tensor] = {}
    for graph in all_graphs(model.graph):
        results, seen = {tensor.name for tensor in graph.outputs}, dict[Hashable, gs.Node]()
        for node in graph.nodes:
            _redirect_inputs(node, replacements)
            if has(node, Trait.RANDOM) or node.op == "Dropout" or node.domain or subgraphs(node):
                continue
            attrs = tuple((name, _identity(value)) for name, value in sorted(node.attrs.items()))
            key = (node.op, attrs, tuple(map(_identity, node.inputs)), tuple(bool(t.name) for t in node.outputs))
            first = seen.setdefault(key, node)
            if first is not node and not any(tensor.name in results for tensor in node.outputs):
                replacements |= {
                    old.name: new for old, new in zip(node.outputs, first.outputs, strict=True) if old.name
                }


def _identity(value: Any) -> Hashable:
    if isinstance(value, gs.Constant) and value.values.nbytes < WEIGHT_BYTES and value.values.dtype != object:
        return value.values.dtype.name, value.values.shape, value.values.tobytes()
    return id(value) if isinstance(value, gs.Tensor) and value.name else repr(value)


def share_weights(model: Model) -> list[Change]:
    """Equal weights are stored once. So is an output projection that is the embedding, transposed."""
    builder, changes = Builder(model, "tied"), []
    replacements: dict[str, gs.Tensor] = {}
    kept: dict[Hashable, list[gs.Constant]] = {}
    for constant in all_constants(model.graph):
        values = constant.values
        if values.nbytes < WEIGHT_BYTES or values.dtype.kind not in "fiub":
            continue
        # The diagonal is the same in a transposed copy, and cheap to read.
        sample = values.diagonal()[:16] if values.ndim == 2 else values.reshape(-1)[:: values.size // 16]
        alike = kept.setdefault((values.dtype, tuple(sorted(values.shape)), sample.tobytes()), [])
        if first := next((t for t in alike if _same_bits(t.values, values)), None):
            replacements[constant.name] = first
        elif first := next((t for t in alike if values.ndim == 2 and _same_bits(t.values, values.T)), None):
            replacements[constant.name] = builder.op("Transpose", first, perm=[1, 0])
        else:
            alike.append(constant)
            continue
        changes.append(Change("tied weights", constant.name, f"is stored once, as {first.name}"))
    redirect(model, replacements)
    model.graph.nodes = builder.nodes + list(model.graph.nodes)
    release_pages()
    return changes


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(a), _BLOCK))
    return a.shape == b.shape and all(np.array_equal(a[rows].view(bits), b[rows].view(bits)) for rows in blocks)
