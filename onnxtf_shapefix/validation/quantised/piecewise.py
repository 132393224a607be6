"""Check a model with quantised activations piece by piece.

One rounding that flips moves everything after it, so whole outputs cannot be compared tightly.
A copy of the model is converted in which each quantiser's results are outputs, and whatever read
them reads the oracle's values instead. No piece then sees another's error.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...analysis.shapes.analysis import Analysis
from ...ir.model import Builder, Model
from ...ir.weights import release_pages_after
from ...onnx_io.exporter import clone
from ...passes.integer_operators import is_integer_operator
from ...runtime.runner import Tensors
from ..locate import Opener, exposing
from ..metrics import Tolerance, compare
from ..probes.plan import Probe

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
    """A tie may round either way. A zero point that does so is judged itself, not again in each value."""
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


def has_codes(name: str, actual: Tensors, expected: Tensors) -> bool:
    return actual[name].dtype.kind in "iu" and actual[name].shape == expected[name].shape


def check_pieces(
    fixed: Model,
    reference: Model,
    names: Sequence[str],
    probes: Sequence[Probe],
    tolerance: Tolerance,
    oracle: Opener,
    converted: Opener,
) -> str | None:
    """Returns the first problem."""
    present = {tensor.name for node in fixed.graph.nodes for tensor in node.outputs}
    isolated, given = _isolated(exposing(fixed, [name for name in names if name in present], keep_outputs=True), names)
    run_oracle, run_isolated = oracle(exposing(reference, names, keep_outputs=True)), converted(isolated)
    zeros = zero_points(fixed)
    for probe in probes:
        expected = run_oracle(probe.feed)
        actual = run_isolated(probe.feed | {given[name]: expected[name].reshape(-1) for name in given})
        codes = [name for name in given if name in actual and has_codes(name, actual, expected)]
        if problem := steps_apart(codes, actual, expected, zeros):
            return problem
        for name in sorted(actual.keys() - codes):
            want = expected[name] if name in given or not probe.expected else probe.expected[name]
            if problem := compare(name, actual[name], want, tolerance, undefined=probe.undefined.get(name)).problem:
                return f"{name}: {problem}"
    return None


def _isolated(model: Model, names: Sequence[str]) -> tuple[Model, dict[str, str]]:
    model, given, nodes = clone(model), {}, []
    for node in model.graph.nodes:
        nodes.append(node)
        for tensor in (tensor for tensor in node.outputs if tensor.name in names):
            readers, builder = list(tensor.outputs), Builder(model, "oracle")
            flat = model.variable("oracle_value")
            flat.dtype, flat.shape, given[tensor.name] = tensor.dtype, [None], flat.name
            model.graph.inputs.append(flat)
            # The value arrives flat and takes its shape from the graph, which keeps the analysis whole.
            shaped = builder.op("Reshape", flat, builder.op("Shape", tensor), allowzero=1)
            for reader in readers:
                reader.inputs = [shaped if operand is tensor else operand for operand in reader.inputs]
            nodes += builder.nodes
    model.graph.nodes = nodes
    return model, given
