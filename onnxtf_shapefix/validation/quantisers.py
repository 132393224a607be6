"""Compare the results of a model's quantisers. A value may be one step off, but only where it was near a tie.

The original marks those places itself, in further outputs:

before   q = QuantizeLinear(x)
after    q = QuantizeLinear(x)    near_tie = QuantizeLinear(x - margin) != QuantizeLinear(x + margin)
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis
from ..ir.builder import Builder
from ..ir.model import Model, operand
from ..ir.operators import operator_of
from ..ir.rewrite import rewrite_nodes
from ..ir.weights import release_pages_after
from ..runtime.runner import Tensors
from .reference.instruments import PREFIX

# In steps. Of 256 steps, it is about the fraction that float32's tolerance allows.
_MARGIN = 1 / 32
# An integer operator's unrounded result cannot be seen, so its result's scale is changed by this fraction instead.
_SCALE_MARGIN = 1e-3
# onnxruntime's QLinearSoftmax rounds 1 / scale down to a whole number.
_SOFTMAX_SCALE_MARGIN = 2 / 255
# The fraction of values that may be a step off away from a tie, where the margin is known to be too narrow for some.
_FEW = 1e-3
_MOST_BIAS = 0.35  # in steps; truncating gives 0.5
_ENOUGH_VALUES = 256


def quantised_activations(analysis: Analysis) -> list[str]:
    """The results of the quantisers that work at run time, with their scales and zero points."""
    return [tensor.name for node in _quantisers(analysis) for tensor in node.outputs if tensor.name]


def _quantisers(analysis: Analysis) -> Iterator[gs.Node]:
    for node in analysis.model.graph.nodes:
        if node.op in ("DynamicQuantizeLinear", "QuantizeLinear") or operator_of(node).float_form:
            if any(analysis.info(tensor).constant is None for tensor in node.inputs if tensor.name):
                yield node


class Quantisers:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        nodes = [node for node in _quantisers(analysis) if self._dtype(node.outputs[0]).kind in "iu"]
        self._nodes = {node.outputs[0].name: node for node in nodes}
        self._zero_points = {node.outputs[0].name: node.outputs[2].name for node in nodes if len(node.outputs) == 3}

    def __contains__(self, name: str) -> bool:
        """Whether the tensor holds quantised values or their zero point."""
        return name in self._nodes or name in self._zero_points.values()

    def mark_ties(self, model: Model) -> None:
        """Give the model an output for each quantiser, which is true where its operand is near a tie."""

        def mark(builder: Builder, node: gs.Node) -> None:
            name = node.outputs[0].name
            if name in self._nodes and self._rounds_float32(self._nodes[name]):
                builder.keep(node)
                low, high = (builder.cast(_moved(builder, node, sign), np.int32) for sign in (-1, 1))
                marks = gs.Variable(_near_tie(name), np.dtype(bool))
                model.graph.outputs.append(builder.op("Not", builder.op("Equal", low, high), out=marks))

        rewrite_nodes(model, mark, PREFIX, main_graph_only=True)

    def problem(self, name: str, actual: Tensors, expected: Tensors, strays: int | None = None) -> str | None:
        """Say what is wrong with a quantised tensor, if anything. `expected` comes from a model with marked ties.

        Give `strays` if the operand is noisier than usual: that many more values may be a step off, and a few besides.
        """
        if actual[name].shape != expected[name].shape:
            return f"shape {list(actual[name].shape)}, expected {list(expected[name].shape)}"
        gaps, shift = self._gaps(name, actual, expected)
        if (steps := int(np.abs(gaps).max(initial=0))) > 1:
            return f"quantised values differ by {steps} steps"
        if not steps or name not in self._nodes:
            return None
        may_differ = expected.get(_near_tie(name), np.zeros(gaps.shape, bool))
        if shift:  # the range moved by a step, so other values saturate
            may_differ = may_differ | np.isin(expected[name], (0, 255))
        clear = gaps[~may_differ]
        if clear.size >= _ENOUGH_VALUES and (bias := abs(float(clear.mean()))) > _MOST_BIAS:
            return f"it rounds to one side, by {bias:.2f} steps on average"
        if (count := np.count_nonzero(clear)) > self._most_strays(self._nodes[name], gaps.size, strays):
            return f"{count} of {gaps.size} quantised values are a step off, and not near a tie"
        return None

    def rough_problem(self, name: str, actual: Tensors, expected: Tensors) -> str | None:
        """As `problem`, for inputs on which the original may amplify rounding errors: one step RMS is allowed."""
        if actual[name].shape != expected[name].shape:
            return self.problem(name, actual, expected)
        gaps, _ = self._gaps(name, actual, expected)
        unit = max(np.iinfo(expected[name].dtype).max // 255, 1)  # a step of 8 bits
        steps = math.sqrt(np.square(gaps, dtype=np.float64).sum() / max(gaps.size, 1))
        return f"quantised values differ by {steps:.1f} steps RMS" if steps > unit else None

    def _gaps(self, name: str, actual: Tensors, expected: Tensors) -> tuple[np.ndarray, int]:
        """The differences in steps, and that of the zero point, which is judged itself and not again in each value."""
        zero = self._zero_points.get(name, "")
        shift = int(actual[zero]) - int(expected[zero]) if zero in actual else 0
        gaps = np.asarray(actual[name].astype(np.int32) - shift - expected[name])
        release_pages_after(expected[name])
        return gaps, shift

    def _most_strays(self, node: gs.Node, size: int, strays: int | None) -> int:
        if not self._rounds_float32(node) or self._dtype(node.outputs[0]).itemsize > 1:
            return size  # a step is no larger than the error of the operand
        if strays is None and not operator_of(node).float_form:
            return 0
        return math.ceil(_FEW * size) + (strays or 0)

    def _rounds_float32(self, node: gs.Node) -> bool:
        form = operator_of(node).float_form
        floats = [operand(node, form.result_scale)] if form else node.inputs[:2]
        return all(tensor is not None and self._dtype(tensor) == np.float32 for tensor in floats)

    def _dtype(self, tensor: gs.Tensor) -> np.dtype:
        return self._analysis.info(tensor).dtype or np.dtype(object)


def _moved(builder: Builder, node: gs.Node, sign: int) -> gs.Variable:
    """The quantiser's result if what it rounds were larger or smaller by the margin."""
    operands = list(node.inputs)
    if form := operator_of(node).float_form:
        margin = _SOFTMAX_SCALE_MARGIN if form.op == "Softmax" else _SCALE_MARGIN
        operands[form.result_scale] = builder.op("Mul", operands[form.result_scale], 1 + sign * margin)
        result = builder.op(node.op, *operands, **node.attrs)
        result.inputs[0].domain = node.domain
        return result
    operands += node.outputs[1:]  # a dynamic quantiser's scale and zero point
    step = builder.op("ReduceMax", operands[1], keepdims=0)
    operands[0] = builder.op("Add", operands[0], builder.op("Mul", step, sign * _MARGIN))
    return builder.op("QuantizeLinear", *operands, **node.attrs)


def _near_tie(name: str) -> str:
    return f"{PREFIX}/near_tie/{name}"
