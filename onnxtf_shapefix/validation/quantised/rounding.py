"""Round the original's weights exactly as an artifact stores them, so that the two can be compared tightly."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...formats.job import Precision
from ...formats.record import Format
from ...ir.builder import Builder
from ...ir.model import Model, all_graphs, all_nodes, is_float, producer
from ...ir.operators import Trait, has
from ...ir.weights import StoredConstant, release_pages
from ...onnx_io.exporter import clone
from ...quantise.precision import Fingerprint, Storage, decode, encode, encode_by_channel, fingerprint, is_reducible
from ..reference.oracle import Rounding, Subject

_UNROUNDED = "shapefix/unrounded/"  # starts the name of a constant that the oracle leaves as it is


def find_rounding(format: Format, path: Path) -> Rounding | None:
    """Return a function that rounds a constant as the artifact does. None if it rounds none, or cannot be read."""
    stored: dict[Fingerprint, Storage] = {}
    try:
        for values in format.rounded_weights(path) if format.rounded_weights else ():
            stored[fingerprint(values)] = "uint8" if values.dtype == np.uint8 else "float16"
            release_pages()
    except Exception:
        return None
    candidates = {(size, storage) for (size, _, _), storage in stored.items()}

    def rounded(constant: gs.Constant) -> np.ndarray:
        values = constant.values
        if constant.name.startswith(_UNROUNDED):
            return values
        for storage in sorted(
            {storage for size, storage in candidates if size == values.size and is_float(values.dtype)}
        ):
            with np.errstate(all="ignore"):
                if fingerprint(encoded := encode(values, storage)) in stored:
                    return decode(encoded, values)
                for channels in _channel_axes(values.ndim) if storage == "uint8" else ():
                    codes, scales = encode_by_channel(values, channels)
                    if fingerprint(codes) in stored:
                        return np.asarray((codes - np.float32(128)) * scales, values.dtype)
        return values

    return rounded if stored else None


def _channel_axes(rank: int) -> list[tuple[int, ...]]:
    """List each axis, and the first or the last few, which a reshape may have made into one."""
    axes = tuple(range(rank))
    return [*((axis,) for axis in axes), *(part for count in axes[2:] for part in (axes[:count], axes[-count:]))]


def as_folded(subject: Subject, analysis: Analysis) -> Subject:
    """What is computed from constants alone was computed before any rounding, so it gets unrounded copies of them.

    before   MatMul(table, w), MatMul(x, w)        after   MatMul(copy of table, copy of w), MatMul(x, w)
    """
    folded = {
        node.outputs[0].name for node in all_nodes(analysis.model.graph) if _computes_from_weights(analysis, node)
    }
    if not folded:
        return subject
    return replace(subject, original=_with_copies(subject.original, folded), model=_with_copies(subject.model, folded))


def _computes_from_weights(analysis: Analysis, node: gs.Node) -> bool:
    """Whether a node folds weights into a new constant. A transpose or the like gives the same weight again."""
    results = [analysis.info(tensor).constant for tensor in node.outputs if tensor.name]
    if not results or all(result is None for result in results):
        return False
    operands = (analysis.info(tensor).constant for tensor in node.inputs if tensor.name)
    weights = [values for values in operands if values is not None and is_reducible(values)]
    return bool(weights) and not (len(weights) == 1 and _same_elements(weights[0], results[0]))


def _same_elements(weight: np.ndarray, result: np.ndarray | None) -> bool:
    if result is None or result.size != weight.size or not is_float(result.dtype):
        return False
    return fingerprint(weight.astype(np.float32, copy=False)) == fingerprint(result.astype(np.float32, copy=False))


def _with_copies(model: Model, folded: set[str]) -> Model:
    model = clone(model)
    for graph in all_graphs(model.graph):
        builder = Builder(model, "unrounded")
        for node in graph.nodes:
            if node.outputs[0].name in folded:
                node.inputs = [_unrounded(builder, tensor, folded) for tensor in node.inputs]
            builder.nodes.append(node)
        graph.nodes = builder.nodes
    return model


def _unrounded(builder: Builder, tensor: gs.Tensor, folded: set[str]) -> gs.Tensor:
    if isinstance(tensor, gs.Constant) and is_reducible(tensor.values):
        name = builder.model.tensor_names.claim(_UNROUNDED + tensor.name)
        if isinstance(tensor, StoredConstant):
            return StoredConstant(name, tensor.values, tensor.file, tensor.offset)
        return gs.Constant(name, tensor.values)
    node = producer(tensor)
    if node is None or tensor.name in folded or len(node.outputs) > 1 or not has(node, Trait.REARRANGES):
        return tensor
    return builder.op(node.op, _unrounded(builder, node.inputs[0], folded), *node.inputs[1:], **node.attrs)


def read_precision(format: Format, path: Path) -> Precision:
    """Return the precision of an artifact that this run did not write, as its file shows it."""
    with contextlib.suppress(Exception):  # its runner reports a file that cannot be read
        if format.has_integer_kernels and format.has_integer_kernels(path):
            return Precision.UNKNOWN_INTEGERS
    return Precision.ROUNDED_WEIGHTS if find_rounding(format, path) else Precision.EXACT
