"""Estimate how much of LiteRT.js's heap a static file needs. Past the heap's end, its calls fail."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...analysis.dataflow import Flow
from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...errors import ConversionError
from ...ir.model import all_constants
from ...ir.operators import Trait, has

HEAP_BYTES = 2**31
_RUNTIME_BYTES = 64 << 20  # the runtime itself, and what it loses to fragmentation
# For each weight: in the file, and in the copy that XNNPACK makes for each signature. It widens float16 first.
_BYTES = {"float32": (4, 4), "float16": (2, 8), "int8": (1, 1), "int4": (0.57, 0.57)}
_LIVE_TENSORS = 3  # how many of the largest tensors a signature holds at once


@dataclass(frozen=True)
class WeightCounts:
    """How many weights a model has."""

    stored: int
    packed: int  # those of products, which each signature copies; a table is only read

    def copy_bytes(self, precision: str) -> float:
        return self.packed * _BYTES[precision][1]


def count_weights(analysis: Analysis) -> WeightCounts:
    flow, graph = Flow(analysis), analysis.model.graph
    varying = flow.downstream(graph.inputs)
    products = [n for n in flow.nodes if has(n, Trait.CONTRACTS | Trait.CONVOLVES) or n.op == "MatMulInteger"]
    operands = {t.name: t for node in products for t in node.inputs if t.name and t.name not in varying}
    packed = sum(_elements(analysis.info(tensor).shape or (), {}) for tensor in operands.values())
    return WeightCounts(max(sum(constant.values.size for constant in all_constants(graph)), packed), packed)


def heap_needed(
    analysis: Analysis, weights: WeightCounts, precision: str, signatures: Sequence[Mapping[str, int]]
) -> float:
    """The bytes for the file, each signature's packed weights and arena, and the inputs and outputs of one call."""
    graph, dependent = analysis.model.graph, analysis.dependent_dims()
    shapes = {analysis.info(tensor).shape or () for node in graph.nodes for tensor in node.outputs}
    # A constant has the same shape at every size, and is counted among the weights.
    inner = [[ex.substitute(dim, dependent) for dim in shape] for shape in shapes if ex.symbols(ex.product(shape))]
    ends = [
        [ex.substitute(d, dependent) for d in analysis.info(t).shape or ()] for t in (*graph.inputs, *graph.outputs)
    ]
    total = _RUNTIME_BYTES + weights.stored * _BYTES[precision][0]
    for sizes in signatures:
        total += weights.copy_bytes(precision)
        total += 4 * _LIVE_TENSORS * max((_elements(shape, sizes) for shape in inner), default=0)
    return total + 4 * max(sum(_elements(shape, sizes) for shape in ends) for sizes in signatures)


def too_large(needed: float, precision: str, remedies: Sequence[str]) -> ConversionError:
    narrower = {"float32": "int8", "float16": "int8", "int8": "int4"}.get(precision)
    remedies = [*([f"--weights {narrower}"] if narrower else []), *remedies]
    advice = f"Try {', or '.join(remedies)}. " if remedies else ""
    return ConversionError(
        f"with {precision} weights this model would need about {needed / 1e9:.1f} GB in LiteRT.js, which has "
        f"{HEAP_BYTES / 1e9:.1f}: each signature keeps its own copy of the weights. {advice}"
        "Outside a browser, --to tflite_static has no such limit."
    )


def _elements(shape: Sequence[ex.Dim], sizes: Mapping[str, int]) -> int:
    return math.prod(size if isinstance(size := ex.substitute(dim, sizes), int) else 1 for dim in shape)
