"""Hold an artifact to the usual tolerance, although the original itself is too unstable for that.

A twin of the artifact shows what its runtime has at each place where errors explode. The original goes on from those
values, once they are seen to be its own but for rounding. What it then answers, the artifact itself must answer.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import ShapefixError, WorkerError, brief
from ...ir.weights import release_pages_after
from ...onnx_io.exporter import save
from ...onnx_io.reading import load
from ...results import Objection, ProbeCheck
from ...runtime.runner import Tensors
from ..allowances import MOST_SHARE, MULTIPLE, first_look, is_swamped
from ..comparator import Standard
from ..context import Trial
from ..io_mapping import InterfaceError
from ..locate import exposing
from ..metrics import FLOAT32, Tolerance, compare
from ..probes.plan import Probe
from ..quantised.piecewise import has_codes, steps_apart, zero_points
from ..reference.oracle import NoOracleError, Oracle
from ..reference.sensitivity import measure_sensitivity, nudged_feed, nudged_weights, record_movement
from ..verdict import doubt, fault
from .teacher_forcing import Follower, find_cuts

_FOLLOWED = ("original", "repaired")
_UNSTABLE = "the original's own answers change when its weights do in their last bit"


class _OffAtCutError(Exception):
    """The runtime's value at a cut is not the original's."""


def unstable_cuts(trial: Trial, probes: Sequence[Probe], standard: Standard, oracle: Oracle) -> list[str]:
    """Nothing if the original is steady enough on these probes, or if no cut could steady it."""
    subject = oracle.subject
    converted = [trial.conversion.fixed] if trial.conversion else []
    if not (cuts := find_cuts(subject.flow, [subject.original, *converted])):
        return []
    trial.say("measuring how the original amplifies rounding errors")
    measure_sensitivity(copies := [replace(probe) for probe in probes], oracle)
    return cuts if any(is_swamped(probe, standard.expectations) for probe in copies) else []


def as_doubts(objections: Sequence[Objection], trial: Trial) -> list[Objection]:
    """Without a twin, other values than the original's prove nothing."""
    advice = f", but {_UNSTABLE}. Convert it with this tool, which can check such a model."
    differing = {index for index, probe in enumerate(trial.check.probes) if has_other_values(probe)}
    return [doubt("unstable", o.reason + advice, o.probe) if o.probe in differing else o for o in objections]


def has_other_values(result: ProbeCheck) -> bool:
    kinds = {output.mismatch for output in result.outputs if output.problem}
    return bool(kinds) and kinds <= {"values", "overall"}


def check_by_following(trial: Trial, cuts: list[str], standard: Standard, oracle: Oracle) -> list[Objection]:
    trial.check.notes.append(f"{_UNSTABLE}, so it followed the artifact's runtime through {len(cuts)} tensors")
    # Its magnitudes may differ by many orders from probe to probe, so each is judged by its own.
    trial.is_followed, known, probes = True, replace(standard.expectations, tied=[], scales={}, lowest_scales={}), []
    try:
        with contextlib.closing(_Walk(trial, cuts, replace(standard, expectations=known), oracle)) as walk:
            for number, probe in enumerate(known.probes, 1):
                trial.say(f"the original follows its twin: probe {number} of {len(known.probes)}")
                probes.append(walk.followed(probe) if probe.expected and probe.evidence in _FOLLOWED else probe)
    except (_OffAtCutError, WorkerError, ShapefixError, NoOracleError, InterfaceError) as error:
        sizes = ", ".join(f"{name}={size}" for name, size in known.probes[len(probes)].sizes.items())
        return [fault("twin", f"in its twin, at {sizes or 'a probe'}: {brief(error, 600)}")]
    # The distance from the original's own answers is its instability, and no loss of quality.
    exact = standard.exact if trial.options.min_agreement else None
    return trial.hold_to(Standard(replace(known, probes=probes), standard.tolerance, exact=exact), oracle)


class _Walk:
    def __init__(self, trial: Trial, cuts: list[str], standard: Standard, oracle: Oracle) -> None:
        self.standard, self.flow = standard, oracle.subject.flow
        self.twin = _open_twin(trial, cuts, oracle)
        self.follower = Follower(oracle, cuts, oracle.rounding)
        self.nudged = Follower(oracle, cuts, nudged_weights(oracle, 0))
        self.zero_points = zero_points(oracle.subject.model)
        # Each cut's rtol and atol. A phase may be thousands of turns, so only a long sum gets an output's rtol.
        means = {node.outputs[0].name for node in self.flow.nodes if node.op == "ReduceMean"}
        self.shares = {cut: FLOAT32.rtol if cut in means else FLOAT32.share for cut in cuts}

    def close(self) -> None:
        self.follower.close()
        self.nudged.close()

    def followed(self, probe: Probe) -> Probe:
        assert probe.expected
        theirs = self.twin(probe.feed)
        outputs, own = self.follower.run(probe.feed, probe.evidence, theirs)
        expected = {name: outputs[name] for name in probe.expected}
        probe = replace(probe, expected=expected, sensitivity={}, quiet_sensitivity={}, is_followed=True)
        known, tolerance = self.standard.expectations, self.standard.tolerance
        looks = (first_look(probe, name, theirs[name], known, tolerance) for name in expected)
        if self._problem(theirs, own) or any(look.problem for look in looks):
            after, moved = self.nudged.run(nudged_feed(probe, 0, self.flow), probe.evidence, theirs)
            record_movement(probe, expected, after)
            for cut in (cut for cut in own if own[cut].dtype.kind == "f"):
                movement = compare(cut, moved[cut], own[cut], Tolerance(rtol=1, share=1)).share
                self.shares[cut] = min(max(self.shares[cut], MULTIPLE * movement), MOST_SHARE)
                release_pages_after(own[cut])
            if problem := self._problem(theirs, own):
                raise _OffAtCutError(problem)
        return probe

    def _problem(self, theirs: Tensors, own: Tensors) -> str | None:
        codes = [cut for cut in self.shares if has_codes(cut, theirs, own)]
        for cut, share in self.shares.items():
            if not has_codes(cut, theirs, own):
                if problem := compare(cut, theirs[cut], own[cut], Tolerance(rtol=share, share=share)).problem:
                    return f"{cut}: {problem}"
                release_pages_after(own[cut])
        return steps_apart(codes, theirs, own, self.zero_points)


def _open_twin(trial: Trial, cuts: list[str], oracle: Oracle) -> Callable[[Tensors], Tensors]:
    assert trial.conversion
    twin = exposing(trial.conversion.fixed, cuts, keep_outputs=True)
    if oracle.rounding:  # the converter is exact, and the artifact is not
        save(twin, path := Path(tempfile.mkdtemp(dir=oracle.scratch), "twin.onnx"), True, oracle.rounding)
        twin = load(path)
    return trial.conversion.converter(trial.format.name)(twin)
