"""Hold an artifact to the standard that its precision allows, and tell a loss from rounding apart from a fault."""

from __future__ import annotations

import math
from dataclasses import replace

from ..errors import ShapefixError, WorkerError, brief
from ..results import Objection
from ..runtime.worker import Worker
from ..system.deferred import Deferred
from .comparator import Standard, judge, tolerance_for
from .context import Trial, small_probes
from .ill_conditioned.comparison import as_doubts, check_by_following, has_other_values, unstable_cuts
from .ill_conditioned.teacher_forcing import computes_angles
from .io_mapping import InterfaceError
from .metrics import COARSE, FLOAT16, FLOAT32
from .quantised.calibrated import in_calibrated_range
from .quantised.float_forms import write_unrounded
from .quantised.integer_file import check_integer_file
from .quantised.loss import measure_loss
from .quantised.piecewise import check_pieces, quantised_activations
from .quantised.rounding import as_folded, find_rounding, is_quantised_file
from .reference.expectations import Expectations
from .reference.oracle import Oracle, Rounding
from .reference.upcast import in_float32
from .verdict import doubt, fault, has_fault

# A model that is further from its float32 self relies on rounding to float16.
_NEAR_FLOAT16 = replace(COARSE, rms=0.1)
_FLOOR_ADVICE = ". To accept that much loss from quantising, set a floor of your own with --min-agreement."


def check_outputs(trial: Trial) -> list[Objection]:
    if trial.artifact.source_weights:
        objections = check_integer_file(trial, _check_floats)
    elif is_quantised_file(trial.format, trial.artifact.path):
        objections = _check_integer_kernels(trial)
    else:
        objections = _check_floats(trial, find_rounding(trial.format, trial.artifact.path))
    if trial.standard and trial.standard.exact and not has_fault(objections):
        measure_loss(trial)
    return [*objections, *_floor(trial)]


def _check_floats(trial: Trial, rounding: Rounding | None = None) -> list[Objection]:
    """Tightly, against the original with its weights rounded the same way."""
    exact = expectations = trial.expectations
    oracle = trial.oracle(rounding)
    if rounding:
        oracle.subject = as_folded(oracle.subject, trial.validator.analysis)
        expectations = trial.expect(oracle)
        trial.check.notes.append("compared with the original after rounding its weights the same way")
    pieces = quantised_activations(trial.validator.analysis)
    tight = Standard(
        expectations, tolerance_for(expectations, trial.options),
        None if pieces else oracle, exact if rounding or pieces else None,
    )  # fmt: skip
    if trial.conversion and computes_angles(trial.validator.flow):  # a comparison that is bound to fail is spared
        if cuts := unstable_cuts(trial, small_probes(expectations.probes), tight, oracle):
            return check_by_following(trial, cuts, tight, oracle)
    objections = trial.hold_to(tight, oracle)
    misses = [result for result in trial.check.probes if result.status in ("mismatch", "crash")]
    if tight.tolerance == FLOAT16 and not pieces and misses and all(map(has_other_values, misses)):
        return _without_half_rounding(trial, expectations, oracle, exact)
    if pieces and has_fault(objections):
        objections = _roughly_then_in_pieces(trial, Standard(expectations, COARSE, exact=exact), oracle, pieces)
    missed = [probe for probe, result in trial.compared() if has_other_values(result)]
    if missed and (cuts := unstable_cuts(trial, small_probes(missed), tight, oracle)):
        return check_by_following(trial, cuts, tight, oracle) if trial.conversion else as_doubts(objections, trial)
    return objections


def _without_half_rounding(trial: Trial, rounded: Expectations, oracle: Oracle, exact: Expectations) -> list[Objection]:
    """How far float16 arithmetic strays depends on the model. Without it, the float32 tolerance must do."""
    if has_fault(objections := trial.hold_to(Standard(rounded, _NEAR_FLOAT16), oracle)):
        return objections
    trial.say("comparing with the original computing in float32")
    trial.worker.stop()
    wide = Oracle(in_float32(oracle.subject), oracle.scratch, oracle.options, oracle.rounding)
    trial.check.notes.append("onnxruntime's float16 arithmetic strays, so it was compared with the original in float32")
    return trial.hold_to(Standard(trial.expect(wide), FLOAT32, wide, exact), wide)


def _check_integer_kernels(trial: Trial) -> list[Objection]:
    """A file from TensorFlow's quantiser, or from someone else."""
    own_floor = bool(trial.artifact.unquantised) and trial.options.min_agreement is not None
    tolerance = replace(COARSE, rms=math.inf) if own_floor else COARSE  # the user's floor takes the place of ours
    expectations = in_calibrated_range(trial) if trial.artifact.unquantised else trial.expectations
    pieces = quantised_activations(trial.validator.analysis)
    standard = Standard(expectations, tolerance, exact=expectations)
    objections = _roughly_then_in_pieces(trial, standard, trial.oracle(), pieces)
    if own_floor and trial.check.quality is None:
        objections.append(doubt("quality", "no output has a top-1 to measure. Leave --min-agreement out."))
    return [_with_advice(trial, objection) for objection in objections]


def _roughly_then_in_pieces(trial: Trial, standard: Standard, oracle: Oracle, pieces: list[str]) -> list[Objection]:
    objections = trial.hold_to(standard, oracle)
    trial.worker.stop()
    if trial.conversion is None:
        return objections + _without_a_twin(trial)
    return objections if has_fault(objections) else objections + _piece_by_piece(trial, pieces)


def _with_advice(trial: Trial, objection: Objection) -> Objection:
    outputs = [] if objection.probe is None else trial.check.probes[objection.probe].outputs
    is_loss = trial.artifact.unquantised and any(output.mismatch == "overall" for output in outputs)
    return replace(objection, reason=objection.reason + _FLOOR_ADVICE) if is_loss else objection


def _floor(trial: Trial) -> list[Objection]:
    floor, quality = trial.options.min_agreement, trial.check.quality
    if not (floor and quality and quality.top1_agreement < floor):
        return []
    return [fault("quality", f"its top-1 agreement is {quality.top1_agreement:.1%}, under --min-agreement {floor:g}")]


def _without_a_twin(trial: Trial) -> list[Objection]:
    reason = (
        "its activations are quantised, so outputs agree only roughly. Convert it with this tool, "
        "which checks it piece by piece, or accept it on its quality with --min-agreement."
    )
    return [doubt("pieces", reason)] if trial.options.min_agreement is None else []


def _piece_by_piece(trial: Trial, pieces: list[str]) -> list[Objection]:
    assert trial.conversion
    trial.say("checking piece by piece")
    worker = Worker(trial.validator.scratch)
    try:
        if trial.artifact.unquantised:
            problem = _check_quantised_file(trial, worker)
        else:
            problem = check_pieces(
                trial.conversion.fixed, trial.validator.subject.model, pieces, trial.small_probes(),
                tolerance_for(trial.expectations, trial.options),
                trial.in_onnxruntime(worker), trial.conversion.converter(trial.format.name),
            )  # fmt: skip
    except (WorkerError, ShapefixError, InterfaceError) as error:
        problem = brief(error)
    finally:
        worker.stop()
    trial.check.notes.append("its activations are quantised: checked roughly as a whole, and tightly piece by piece")
    return [fault("pieces", f"piece by piece, {problem}")] if problem else []


def _check_quantised_file(trial: Trial, worker: Worker) -> str | None:
    """With its rounding undone it must match the original tightly, and each operator must only round."""
    expectations, unrounded = trial.expectations, trial.validator.scratch / "unrounded.tflite"
    candidate = replace(trial.candidate, worker=worker)
    worker.call(write_unrounded, trial.artifact.path, trial.artifact.unquantised, unrounded)
    tight = Standard(expectations, tolerance_for(expectations, trial.options), trial.oracle())
    judgement = judge(replace(candidate, path=unrounded).open(expectations), tight, trial.say)
    if has_fault(judgement.objections):
        return f"with its rounding undone, {judgement.objections[0].reason}"
    operators = candidate.open(expectations, Deferred("validation.quantised.operator_runner:Runner"))
    for probe in trial.small_probes():
        operators.run(probe.feed)
    return None
