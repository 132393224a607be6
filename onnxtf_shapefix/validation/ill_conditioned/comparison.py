"""Compare an ill-conditioned model segment by segment, at the usual tolerance.

An instrumented build of the artifact also outputs each tensor at which errors explode. The original computes each of
those too, and then goes on from the artifact's value (teacher forcing), provided that the two agree but for rounding.
The artifact itself must give the outputs that the original then gives.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...analysis.shapes import expr as ex
from ...errors import ShapefixError, WorkerError, brief
from ...ir.model import Model
from ...ir.weights import release_pages_after
from ...onnx_io.exporter import save
from ...onnx_io.reading import load
from ...runtime.runner import Tensors
from ..allowances import MOST_FRACTION, MULTIPLE, compare_output, noise_exceeds_tolerance
from ..comparator import describe_place, has_other_values
from ..comparison import Comparison, Result
from ..context import Context, small_probes
from ..end_to_end import main_result, same_weights, tight_comparison
from ..io_mapping import InterfaceError
from ..locate import exposing
from ..metrics import FLOAT32, Tolerance, compare
from ..probes.plan import Probe
from ..quantisers import Quantisers
from ..reference.oracle import NoOracleError, Oracle
from ..reference.sensitivity import measure_sensitivity, perturbed_feed, perturbed_weights, record_movement
from ..substitution import Substitution
from ..verdict import failure, inconclusive
from .cut_points import computes_angles, find_cuts

_NAME = "segment by segment"
_FROM_ONNXRUNTIME = ("original", "repaired")
_ILL_CONDITIONED = "the model is ill-conditioned: a 1-ULP change of its weights exceeds the tolerance"


class _SegmentMismatchError(Exception):
    """The artifact's value at the end of a segment is not the original's."""


def has_unstable_phases(context: Context) -> bool:
    """True for an ill-conditioned model that computes angles. Asked first, to save a comparison that must fail."""
    if not (context.conversion and computes_angles(context.baseline.flow)):
        return False
    return _is_ill_conditioned(context, context.once(same_weights)[1].probes)


def explains_the_mismatch(context: Context) -> bool:
    """True if the model is ill-conditioned on the probes whose values differed."""
    return _is_ill_conditioned(
        context, [probe for probe, result in context.main.compared() if has_other_values(result)]
    )


def _is_ill_conditioned(context: Context, probes: list[Probe]) -> bool:
    if not context.once(_cuts):
        return False
    context.say("measuring how the original amplifies rounding errors")
    oracle, expectations = context.once(same_weights)
    measure_sensitivity(copies := [replace(probe) for probe in small_probes(probes)], oracle)
    return any(noise_exceeds_tolerance(probe, expectations) for probe in copies)


def _cuts(context: Context) -> list[str]:
    subject = context.once(same_weights)[0].subject
    converted = [context.conversion.fixed] if context.conversion else []
    return find_cuts(subject.flow, [subject.original, *converted])


def compare_segments(context: Context) -> list[Result]:
    if context.conversion is None:
        return [_downgrade_value_mismatches(context.main)]
    cuts, tight = context.once(_cuts), tight_comparison(context)
    # Its magnitudes may differ by many orders from probe to probe, so each is judged by its own.
    known = replace(tight.expectations, tied=[], scales={}, lowest_scales={}, empty_probes=[])
    probes: list[Probe] = []
    try:
        with contextlib.closing(_TeacherForcing(context, cuts, replace(tight, expectations=known))) as forcing:
            for number, probe in enumerate(known.probes, 1):
                context.say(f"{_NAME}: probe {number} of {len(known.probes)}")
                probes.append(forcing.run(probe) if probe.expected and probe.evidence in _FROM_ONNXRUNTIME else probe)
    except (_SegmentMismatchError, WorkerError, ShapefixError, NoOracleError, InterfaceError) as error:
        place = describe_place(known.probes[len(probes)].sizes, known.probes[len(probes)].label)
        return [Result(_NAME, [failure("segments", f"{_NAME}, at {place}: {brief(error, 600)}")])]
    # The distance from the original's own outputs comes from its conditioning, and is no loss of quality.
    exact = tight.exact if context.options.min_agreement else None
    comparison = Comparison(_NAME, context.candidate, replace(known, probes=probes), tight.tolerance, exact=exact)
    note = f"{_ILL_CONDITIONED}. It was compared {_NAME}, with its values fed to onnxruntime at {len(cuts)} tensors"
    return [main_result(context, comparison, note)]


def _downgrade_value_mismatches(result: Result) -> Result:
    """Mark value mismatches inconclusive. Without an instrumented build they cannot be told from rounding."""
    advice = f", but {_ILL_CONDITIONED}. Convert it with this tool, which can check such a model."
    objections = [
        inconclusive("unstable", found.reason + advice, found.probe)
        if found.probe is not None and has_other_values(result.probes[found.probe])
        else found
        for found in result.objections
    ]
    return replace(result, objections=objections, is_superseded=False, strategy="")


class _TeacherForcing:
    def __init__(self, context: Context, cuts: Sequence[str], comparison: Comparison) -> None:
        oracle, _ = context.once(same_weights)
        self.comparison = comparison
        self.flow = oracle.subject.flow
        self.run_instrumented = _open_instrumented(context, cuts, oracle)
        self.substitution = Substitution({cut: self.flow.analysis.infos[cut].dtype for cut in cuts})
        self.quantisers = Quantisers(self.flow.analysis)
        self.original = oracle.variant(oracle.rounding, self._instrument)
        self.perturbed = oracle.variant(perturbed_weights(oracle, 0), self.substitution.apply)
        # Each cut's relative tolerance. A phase may be thousands of turns, so only a long sum gets an output's rtol.
        means = {node.outputs[0].name for node in self.flow.nodes if node.op == "ReduceMean"}
        self.limits = {cut: FLOAT32.rtol if cut in means else FLOAT32.atol_fraction for cut in cuts}

    def _instrument(self, model: Model) -> None:
        self.quantisers.mark_ties(model)
        self.substitution.apply(model)

    def close(self) -> None:
        self.original.close()
        self.perturbed.close()

    def run(self, probe: Probe) -> Probe:
        """The probe, with the outputs that the original gives from the artifact's intermediate values."""
        assert probe.expected
        actual = self.run_instrumented(probe.feed)
        outputs, own = self._forced(self.original, probe.feed, probe.evidence, actual)
        expected = probe.as_expected({name: outputs[name] for name in probe.expected})
        probe = replace(probe, expected=expected, sensitivity={}, quiet_sensitivity={}, is_teacher_forced=True)
        known, tolerance = self.comparison.expectations, self.comparison.tolerance
        kept = probe.as_expected(actual)
        checks = (compare_output(probe, name, kept[name], known, tolerance) for name in expected)
        if self._problem(actual, outputs | own, {}) or any(check.problem for check in checks):
            after, moved = self._forced(self.perturbed, perturbed_feed(probe, 0, self.flow), probe.evidence, actual)
            record_movement(probe, expected, probe.as_expected(after))
            for cut in (cut for cut in self.limits if own[cut].dtype.kind == "f"):
                movement = compare(cut, moved[cut], own[cut], Tolerance(rtol=1, atol_fraction=1)).share
                self.limits[cut] = min(max(self.limits[cut], MULTIPLE * movement), MOST_FRACTION)
                release_pages_after(own[cut])
            flips = {cut: np.count_nonzero(moved[cut] != own[cut]) for cut in self.limits if cut in self.quantisers}
            if problem := self._problem(actual, outputs | own, flips):
                raise _SegmentMismatchError(problem)
        return probe

    def _forced(self, oracle: Oracle, feed: Tensors, source: str, actual: Tensors) -> tuple[Tensors, Tensors]:
        outputs, own = self.substitution.split(oracle.run(feed | self.substitution.feed(actual), source))
        return oracle.as_delivered(outputs), own

    def _problem(self, actual: Tensors, own: Tensors, flips: Mapping[str, int]) -> str | None:
        """`flips` counts the quantised values that a 1-ULP change of the weights moves in the original."""
        for cut, limit in self.limits.items():
            if cut in self.quantisers:
                problem = self.quantisers.problem(cut, actual, own, strays=MULTIPLE * flips.get(cut, 0))
            else:
                problem = compare(cut, actual[cut], own[cut], Tolerance(rtol=limit, atol_fraction=limit)).problem
            if problem:
                return f"{cut}: {problem}"
            release_pages_after(own[cut])
        return None


def _open_instrumented(context: Context, cuts: Sequence[str], oracle: Oracle) -> Callable[[Tensors], Tensors]:
    assert context.conversion
    model = exposing(context.conversion.fixed, cuts, keep_outputs=True)
    if oracle.rounding:  # the converter is exact, and the artifact is not
        save(model, path := Path(tempfile.mkdtemp(dir=oracle.scratch), "instrumented.onnx"), True, oracle.rounding)
        model = load(path)
    # A static file runs row by row, and a decoder step by step. An axis that merges two sizes cannot be joined again.
    shapes = (oracle.subject.flow.analysis.infos[cut].shape or () for cut in cuts)
    if context.format.has_fixed_shapes and any(len(ex.symbols(dim)) > 1 for shape in shapes for dim in shape):
        return context.conversion.converter(context.format.name)(model)
    return context.conversion.rebuild(context.artifact, model)
