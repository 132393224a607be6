"""For a .tflite file: what LiteRT has no built-in operator for, or gets wrong when sizes change.

before   Erf(x)            [batch, seq, n] * [batch, 1, n]
after    a polynomial      [batch, seq, n] * Gather([batch, 1, n], [0], axis=1)

before   Transpose -> Reshape -> Transpose
after    Transpose -> Unsqueeze -> Squeeze -> Reshape -> Transpose
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.model import Builder, all_graphs, producer
from ...results import Change
from .numbers import magnitude
from .rule import Rules, Site, Term

RULES = Rules("LiteRT's operators")
BROADCASTS = Rules("LiteRT's broadcasts")
COPIES = Rules("LiteRT's copies")
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
_ERF_SCALE, _ERF_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@RULES.on("Erf")
def erf(site: Site) -> Any:
    x = site.input()
    t = 1 / (site.op("Abs", x) * _ERF_SCALE + 1)
    polynomial: Any = 0
    for coefficient in _ERF_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    return site.op("Sign", x) * (1 - polynomial * site.op("Exp", site.op("Neg", x * x)))


@RULES.on("Abs")
def absolute(site: Site) -> Any:
    return magnitude(site, site.input()) if site.input().dtype.kind == "i" else None


@RULES.on("Sign")
def sign(site: Site) -> Any:
    x = site.input()
    return site.cast(x > 0, x.dtype) - site.cast(x < 0, x.dtype) if x.dtype.kind == "i" else None


@RULES.on("Tan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
def by_identity(site: Site) -> Any:
    x, op = site.input(), site.op
    forms = {
        "Tan": lambda: op("Sin", x) / op("Cos", x),
        "Sinh": lambda: op("Tanh", x) * (op("Exp", x) + op("Exp", 0 - x)) / 2,
        "Cosh": lambda: (op("Exp", x) + op("Exp", 0 - x)) / 2,
        "Asinh": lambda: op("Sign", x) * op("Log", op("Abs", x) + op("Sqrt", x * x + 1)),
        "Acosh": lambda: op("Log", x + op("Sqrt", x * x - 1)),
        "Atanh": lambda: op("Log", (1 + x) / (1 - x)) / 2,
    }
    return forms[site.node.op]()


@RULES.on("Squeeze")
def squeeze(site: Site) -> Any:
    """After a Transpose, the converter may reject a Squeeze for its `squeeze_dims`."""
    if not (axes := site.context.axes(1, site.rank())) or not producer(site.node.inputs[0], "Transpose"):
        return None
    return reduce(lambda x, axis: site.op("Gather", x, 0, axis=axis), sorted(axes, reverse=True), site.input())


@RULES.on("ScatterElements")
def scatter(site: Site) -> Any:
    """The converter clears old values by multiplying, which fails on an infinity, and sums repeated updates."""
    if site.attr("reduction", "none") != "none":
        return None
    data, places, updates = site.inputs()
    dtype = np.dtype(np.int32) if data.dtype == bool else data.dtype

    def filled(like: Term, value: int) -> Term:
        return site.filled(site.op("Shape", like), value, dtype)

    [counts], [sums] = (site.again(filled(data, 0), places, x) for x in (filled(updates, 1), site.cast(updates, dtype)))
    return site.cast(site.where(counts > 0, sums / site.maximum(counts, 1), site.cast(data, dtype)), data.dtype)


def part_transposes(analysis: Analysis) -> list[Change]:
    """The converter folds a Reshape between two transposes of one rank into a static one, which it then rejects."""
    changes = []
    for graph in all_graphs(analysis.model.graph):
        builder, parted = Builder(analysis.model, "parting"), set()
        for node in graph.nodes:
            if node.op in ("Transpose", "Conv") and (reshape := _reshape_after_transpose(analysis, node.inputs[0])):
                parted.add(id(reshape))
        for node in graph.nodes:
            if id(node) in parted:
                node.inputs[0] = builder.op("Squeeze", builder.op("Unsqueeze", node.inputs[0], [0]), [0])
                changes.append(Change("parted transposes", node.name, "is kept from being folded"))
            builder.nodes.append(node)
        graph.nodes = builder.nodes
    return changes


def _reshape_after_transpose(analysis: Analysis, tensor: gs.Tensor) -> gs.Node | None:
    rank, first = len(analysis.info(tensor).shape or ()), None
    while node := producer(tensor, "Reshape", "Identity"):
        tensor, first = node.inputs[0], node if node.op == "Reshape" else first
    return first if producer(tensor, "Transpose") and len(analysis.info(tensor).shape or ()) == rank else None


@BROADCASTS.on("Add", "Sub", "Mul", "Div", "Max", "Min")
def broadcast(site: Site) -> Any:
    """XNNPACK plans to compute the product in the smaller operand's memory if it first sees a `seq` of 1.

    It keeps that plan for longer inputs, which come out wrong. It never reuses what a Gather made.
    """
    result, operands, changed = site.result_shape(), site.inputs(), False
    for index, x in enumerate(operands):
        shape = site.context.info(index).static_shape
        if shape is None or x.dtype != np.float32 or site.constant(index) is not None:
            continue
        missing = len(result) - len(shape)
        spread = {
            axis: result[axis] for axis, dim in enumerate([1] * missing + shape) if dim == 1 and result[axis] != 1
        }
        if spread and set(spread.values()) == {None}:
            operands[index] = site.op("Gather", site.unsqueeze(x, *range(missing)), [0], axis=min(spread))
            changed = True
    return site.again(*operands) if changed else None


@COPIES.on("Concat")
def concatenation(site: Site) -> Any:
    """Or XNNPACK may leave a part out when sizes grow; `tflite/copies.py` says why."""
    if site.input().dtype != np.float32 or None not in site.result_shape():
        return None
    [joined] = site.again(*site.inputs())
    return site.op("Max", joined, joined)


def copy_outputs(analysis: Analysis) -> list[Change]:
    """The Interpreter fails to read an output of run-time size once it is empty, but not a Maximum of it."""
    graph, builder = analysis.model.graph, Builder(analysis.model, "copy")
    for position, tensor in enumerate(graph.outputs):
        info = analysis.info(tensor)
        may_be_empty = not all(analysis.facts.at_least(dim, 1) for dim in info.shape or ())
        if may_be_empty and tensor.inputs and info.dtype in (np.float32, np.int32, np.int64):
            copy = gs.Variable(tensor.name, tensor.dtype, tensor.shape)
            tensor.name = analysis.model.tensor_names.claim(tensor.name)
            graph.outputs[position] = builder.op("Max", tensor, tensor, out=copy)
    graph.nodes += builder.nodes
    return [Change("copied outputs", node.name, "can be read when it is empty") for node in builder.nodes]
