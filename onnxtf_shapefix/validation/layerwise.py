"""Check a model with quantised activations layer by layer.

One rounding that flips moves everything after it, so whole outputs cannot be compared tightly. Instead a copy of the
model is converted in which each quantiser's result is replaced by onnxruntime's, and so is each operand that is ranked,
rounded or compared. No layer then sees another's error. The copy is run on every probe.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from ..errors import ShapefixError, WorkerError, brief
from ..ir.model import Model
from ..ir.weights import release_pages
from ..onnx_io.exporter import clone
from .comparator import describe_place, needs_64_bits, tolerance_for
from .comparison import Result
from .context import Context
from .io_mapping import InterfaceError
from .metrics import COARSE, compare
from .probes.plan import Probe
from .quantisers import Quantisers, quantised_activations
from .reference.oracle import NoOracleError
from .reference.ties import tie_operands
from .substitution import Substitution, results_of
from .verdict import failure, inconclusive

_NAME = "layer by layer"
_NEEDS_OUR_CONVERSION = (
    "its activations are quantised, so outputs agree only roughly. Convert it with this tool, "
    "which checks it layer by layer, or accept it on its quality with --min-agreement."
)
# On extreme inputs one layer can amplify rounding errors past any tolerance for single values.
_ON_EDGE_VALUES = replace(COARSE, rms=0.01)


def quantises_activations(context: Context) -> bool:
    return bool(quantised_activations(context.baseline.analysis))


def compare_layers(context: Context) -> list[Result]:
    context.worker.stop()
    if context.conversion is None:
        is_accepted = context.options.min_agreement is not None
        return [] if is_accepted else [Result(_NAME, [inconclusive("pieces", _NEEDS_OUR_CONVERSION)])]
    key, shared = (compare_layers, context.format.name), context.baseline.shared  # a format's files share the result
    if key not in shared:
        shared[key] = _first_problem(context)
    note = "its activations are quantised, so it was compared roughly as a whole, and tightly layer by layer"
    return [Result(_NAME, [failure("pieces", f"{_NAME}, {shared[key]}")] if shared[key] else [], [note])]


def _first_problem(context: Context) -> str | None:
    probes = [probe for probe in context.expectations.probes if probe.expected and not probe.partial]
    probes = [probe for probe in probes if not (context.format.narrows_types and needs_64_bits(probe))]
    try:
        with contextlib.closing(_Layers(context)) as layers:
            for number, probe in enumerate(probes, 1):
                context.say(f"{_NAME}: probe {number} of {len(probes)}")
                if problem := layers.problem(probe):
                    return f"at {describe_place(probe.sizes, probe.label)}: {problem}"
                release_pages()
    except (WorkerError, ShapefixError, NoOracleError, InterfaceError) as error:
        return brief(error)
    return None


class _Layers:
    """The original with its layers' results as outputs, and the converted copy that is fed them."""

    def __init__(self, context: Context) -> None:
        assert context.conversion
        analysis, model = context.baseline.analysis, clone(context.conversion.fixed)
        in_original, in_copy = results_of(context.baseline.subject.original), results_of(model)
        quantised = [name for name in quantised_activations(analysis) if name in in_copy]
        self.has_original = in_original.keys() >= set(quantised)  # unless a fused operator hides one
        names = [*quantised, *(name for name in _operands_at_ties(context) if name in in_copy and name in in_original)]
        self.context, self.quantisers = context, Quantisers(analysis)
        self.substitution = Substitution({name: analysis.infos[name].dtype for name in names})
        self.substitution.apply(model)
        self.run_converted = context.conversion.converter(context.format.name)(model)
        self.oracle = context.oracle().variant(None, self._expose)

    def close(self) -> None:
        self.oracle.close()

    def _expose(self, model: Model) -> None:
        self.quantisers.mark_ties(model)
        self.substitution.expose(model)

    def problem(self, probe: Probe) -> str | None:
        source = self.oracle.source_for(probe.sizes) if self.has_original else "repaired"
        results = self.oracle.as_delivered(self.oracle.run(probe.feed, source))
        expected_outputs, expected = self.substitution.split(results)
        outputs, own = self.substitution.split(self.run_converted(probe.feed | self.substitution.feed(expected)))
        expected = expected_outputs | expected
        for name in own:
            if name not in self.quantisers:
                problem = self._compare(probe, name, own[name], expected[name])
            elif probe.edge_inputs:
                problem = self.quantisers.rough_problem(name, own, expected)
            else:  # a large mask costs the scores of a fully masked row most of their bits
                problem = self.quantisers.problem(name, own, expected, strays=0 if probe.undefined else None)
            if problem:
                return f"{name}: {problem}"
        for name in outputs:
            if problem := self._compare(probe, name, outputs[name], expected_outputs[name]):
                return f"{name}: {problem}"
        return None

    def _compare(self, probe: Probe, name: str, actual: np.ndarray, expected: np.ndarray) -> str | None:
        known = self.context.expectations
        tolerance = _ON_EDGE_VALUES if probe.edge_inputs else tolerance_for(known, self.context.options)
        return compare(name, actual, expected, tolerance, known.scales.get(name, 0), probe.undefined.get(name)).problem


def _operands_at_ties(context: Context) -> list[str]:
    flow = context.baseline.flow
    ties = tie_operands(flow)
    operands = (node.inputs[index] for node in flow.graph.nodes for index in ties.get(node.outputs[0].name, ()))
    return [t.name for t in operands if t.name in flow.measured and flow.analysis.info(t).shape is not None]
