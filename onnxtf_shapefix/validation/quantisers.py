"""Compare the results of a model's quantisers: a value may be one step off where it was near a tie."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from ..analysis.shapes.analysis import Analysis
from ..ir.model import Model
from ..ir.weights import release_pages_after
from ..passes.integer_operators import is_integer_operator
from ..runtime.runner import Tensors

_MOST_BIAS = 0.35  # in steps; truncating gives 0.5
_ENOUGH_VALUES = 256


def quantised_activations(analysis: Analysis) -> list[str]:
    return [
        tensor.name
        for node in analysis.model.graph.nodes
        if node.op in ("DynamicQuantizeLinear", "QuantizeLinear") or is_integer_operator(node)
        if any(analysis.info(tensor).constant is None for tensor in node.inputs if tensor.name)
        for tensor in node.outputs
        if tensor.name
    ]


def zero_points(model: Model) -> dict[str, str]:
    """By the name of its values: each zero point that is computed at run time."""
    dynamic = (node for node in model.graph.nodes if node.op == "DynamicQuantizeLinear")
    return {node.outputs[0].name: node.outputs[2].name for node in dynamic}


def steps_apart(names: Iterable[str], actual: Tensors, expected: Tensors, zeros: Mapping[str, str]) -> str | None:
    """Say what is wrong with these quantised tensors, if anything.

    A tie may round either way. A zero point that does so is judged itself, not again in each value.
    """
    biases = []
    for name in names:
        zero = zeros.get(name)
        shift = actual[zero].astype(np.int32) - expected[zero] if zero in actual else 0
        gaps = actual[name].astype(np.int64) - shift - expected[name]
        if (steps := int(np.abs(gaps).max(initial=0))) > 1:
            return f"{name}: quantised values differ by {steps} steps"
        biases += [abs(float(gaps.mean()))] if gaps.size >= _ENOUGH_VALUES else []
        release_pages_after(expected[name])
    # One quantiser may meet nothing but ties, as after the 1 that GELU adds. Most of them do not.
    if biases and (bias := statistics.median_low(biases)) > _MOST_BIAS:
        return f"its quantisers round to one side, by {bias:.2f} steps on average"
    return None


def are_quantised(name: str, actual: Tensors, expected: Tensors) -> bool:
    return actual[name].dtype.kind in "iu" and actual[name].shape == expected[name].shape
