"""Where onnxruntime rounds or is wrong, it runs a corrected copy of the model, and the report says so."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import analyse
from ...ir.model import Builder, Model, all_graphs, all_nodes, operand, producer
from ...ir.operators import MICROSOFT, key_of, operator_of
from ...ir.weights import map_file
from ...onnx_io.exporter import save
from ...onnx_io.importer import proto_graphs
from ...onnx_io.reading import load
from ...onnx_io.skeleton import parse_skeleton
from ...passes.expand.driver import expand_with
from ...passes.expand.expansion import OPSET
from ...passes.integer_operators import spell_out
from ...passes.opsets import raise_opset, upgrade
from . import attention_corrections as attention
from .exact_matmul import PRODUCTS, make_weights_unsigned, may_saturate


@dataclass(frozen=True)
class Correction:
    operators: Collection[tuple[str, str]]
    applies: Callable[[gs.Node], bool]
    apply: Callable[[Model, list[gs.Node]], None]
    note: str

    def nodes(self, model: Model) -> list[gs.Node]:
        return [node for node in all_nodes(model.graph) if key_of(node) in self.operators and self.applies(node)]


def _drop_accuracy_level(model: Model, nodes: list[gs.Node]) -> None:
    for node in nodes:
        del node.attrs["accuracy_level"]


def _expand(model: Model, nodes: list[gs.Node]) -> None:
    names = {node.name for node in nodes}
    expand_with(model, lambda node: operator_of(node).expansion if node.name in names else None)


def _expand_at_opset_21(model: Model, nodes: list[gs.Node]) -> None:
    raise_opset(model, OPSET)
    _expand(model, nodes)


def _spell_out(model: Model, nodes: list[gs.Node]) -> None:
    names = {node.name for node in nodes}
    spell_out(analyse(model), lambda node: node.name in names)


def _hide_counts(model: Model, nodes: list[gs.Node]) -> None:
    """onnxruntime's shape inference does not look through a Reshape."""
    names = {node.name for node in nodes}
    for graph in all_graphs(model.graph):
        ordered = []
        for node in graph.nodes:
            if node.name in names:
                builder = Builder(model, node.name)
                node.inputs[1] = builder.op("Reshape", node.inputs[1], [-1])
                ordered += builder.nodes
            ordered.append(node)
        graph.nodes = ordered


def _has_padded_zero_points(node: gs.Node) -> bool:
    """Whether each row of them ends in unused bits, which older kernels read as the start of the next row."""
    scales, zeros = (operand(node, index) for index in (2, 3))
    if not isinstance(scales, gs.Constant) or not isinstance(zeros, gs.Constant) or zeros.values.dtype != "uint8":
        return False
    return bool(zeros.values.size * 8 > scales.values.size * node.attrs.get("bits", 4))


_GROUPED, _STANDARD = (MICROSOFT, "GroupQueryAttention"), ("", "Attention")
CORRECTIONS = [
    Correction(
        PRODUCTS,
        may_saturate,
        make_weights_unsigned,
        "int8 products were compared with exact sums; on some x86 processors onnxruntime's saturate",
    ),
    Correction(
        [(MICROSOFT, "MatMulNBits")],
        lambda node: node.attrs.get("accuracy_level", 0) > 1,
        _drop_accuracy_level,
        "MatMulNBits was compared with exact products; its accuracy_level lets onnxruntime round the activations",
    ),
    Correction(
        [("", "TopK")],
        lambda node: len(node.inputs) > 1 and producer(node.inputs[1], "Gather") is not None,
        _hide_counts,
        "TopK's k was reshaped for the comparison; onnxruntime may take one gathered from a static shape for a scalar",
    ),
    Correction(
        [(MICROSOFT, "DynamicQuantizeLSTM")],
        lambda node: True,
        _expand,
        "DynamicQuantizeLSTM was compared as an LSTM on its 8-bit weights; onnxruntime also rounds its input and state",
    ),
    Correction(
        [(MICROSOFT, "QLinearSoftmax")],
        lambda node: True,
        _spell_out,
        "QLinearSoftmax was compared with its definition; onnxruntime's overflows to 0 over an axis of one element",
    ),
    Correction(
        [(MICROSOFT, "GatherBlockQuantized")],
        _has_padded_zero_points,
        _expand_at_opset_21,
        "GatherBlockQuantized was compared with its definition; onnxruntime before 1.32 misreads these zero points",
    ),
    Correction(
        [_GROUPED],
        lambda node: bool(node.attrs.get("sliding_window_cache")),
        attention.unroll_windows,
        "GroupQueryAttention's sliding_window_cache was compared with a window on a cache of the full length",
    ),
    Correction(
        [_GROUPED],
        lambda node: True,
        attention.hide_padding,
        "GroupQueryAttention was given a mask for a prompt's padding, where onnxruntime may read memory it never wrote",
    ),
    Correction(
        [_GROUPED],
        lambda node: node.attrs.get("local_window_size", -1) > 0 and attention.window_is_too_wide(),
        attention.narrow_windows,
        "this onnxruntime sees one token more than GroupQueryAttention's local_window_size, and was given one less",
    ),
    Correction(
        [_STANDARD],
        attention.needs_definition,
        _expand,
        "Attention was compared with its definition in onnx 1.24, from which onnxruntime before 1.32 departs",
    ),
    Correction(
        [_STANDARD],
        lambda node: attention.has_mask(node) and not attention.needs_definition(node),
        attention.zero_blind_queries,
        "Attention was compared with zeros where a query sees no key, as onnx 1.24 defines it",
    ),
]


def corrected(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The file itself, or a temporary copy, and what was corrected in it."""
    graphs = proto_graphs(parse_skeleton(memoryview(map_file(path))).graph)
    present = {node.op_type for graph in graphs for node in graph.node}
    if not any(op in present for correction in CORRECTIONS for _, op in correction.operators):
        return path, ()
    model = load(path)
    if not (needed := [(correction, nodes) for correction in CORRECTIONS if (nodes := correction.nodes(model))]):
        return path, ()
    upgrade(model)
    for correction, nodes in needed:
        correction.apply(model, nodes)
    copy = Path(tempfile.mkdtemp()) / "model.onnx"
    save(model, copy, external=True)
    return copy, tuple(correction.note for correction, _ in needed)
