"""Check a model with quantised activations piece by piece.

One rounding that flips moves everything after it, so whole outputs cannot be compared tightly.
A copy of the model is converted in which each quantiser's results are outputs, and whatever read
them reads the oracle's values instead. No piece then sees another's error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...formats.running import Tensors
from ...ir.model import Builder, Model
from ...onnx_io.exporting import clone
from ...passes.integer_operators import is_integer_operator
from ...shapes.analysis import Analysis
from ..compare import Tolerance, compare
from ..locate import Opener, exposing
from ..probes.planning import Probe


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


def steps_apart(name: str, actual: Tensors, expected: Tensors, zeros: Mapping[str, str]) -> str | None:
    """A tie may round either way. A zero point that does so is judged itself, not again in each value."""
    zero = zeros.get(name)
    shift = actual[zero].astype(np.int32) - expected[zero] if zero in actual else 0
    steps = int(np.abs(actual[name].astype(np.int64) - shift - expected[name]).max(initial=0))
    return f"quantised values differ by {steps} steps" if steps > 1 else None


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
        for name, values in actual.items():
            want = expected[name] if name in given or not probe.expected else probe.expected[name]
            if name in given and values.dtype.kind in "iu" and values.shape == want.shape:
                problem = steps_apart(name, actual, expected, zeros)
            else:
                problem = compare(name, values, want, tolerance, undefined=probe.undefined.get(name)).problem
            if problem:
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
