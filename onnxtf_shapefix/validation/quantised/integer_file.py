"""Judge a file that this run wrote with integer weights. No step depends on how much the fewer bits lose.

1. Each stored weight is the rounding of its source.
2. With the sources put back, the file matches the original as tightly as a float32 file must.
3. The file itself is as near to its float twin as the rounding of activations allows.
"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import analyse
from ...errors import WorkerError, brief
from ...onnx_io.exporter import clone
from ...passes.activation_rounding import drop_activation_rounding
from ...results import ArtifactCheck, Objection
from ...system.resources import return_freed_memory
from ..comparator import Standard
from ..context import Trial
from ..metrics import COARSE
from ..reference.expectations import Expectations
from ..verdict import fault, has_fault
from .dequantised_copies import Twin, check_weights, write_twin
from .kernel_noise import KernelNoise

# Weights that are off by more than this would hide the kernels' error behind their own. 8 bits are off by 1%.
_COARSE_WEIGHTS = 0.03


def check_integer_file(trial: Trial, check_floats: Callable[[Trial], list[Objection]]) -> list[Objection]:
    trial.say("checking the stored weights")
    try:
        weight_error = trial.worker.call(check_weights, _flatbuffer(trial), trial.artifact.source_weights)
    except WorkerError as error:
        return [fault("weights", brief(error, 600))]
    twin_trial = _without_activation_rounding(trial)
    with _twin(trial, "unrounded") as path:
        first_runner = dict(list(trial.format.runners.items())[:1])
        twin_trial.candidate = replace(trial.candidate, path=path, format=replace(trial.format, runners=first_runner))
        twin_trial.artifact = replace(trial.artifact, path=path, source_weights=None)
        objections = check_floats(twin_trial)
    trial.check.notes += twin_trial.check.notes
    if has_fault(objections):
        trial.check.probes = twin_trial.check.probes
        return [replace(found, reason=f"with its rounding undone, {found.reason}") for found in objections]
    expectations = twin_trial.expectations
    try:
        if weight_error > _COARSE_WEIGHTS:
            expectations = _answers_of_twin(trial, expectations)
        noise = _simulate(trial, expectations)
    except WorkerError as error:
        return [fault("outputs", f"it fails with its weights as floats: {brief(error, 600)}")]
    trial.check.notes.append("checked tightly with its rounding undone, and its kernels against a simulation")
    standard = Standard(expectations, COARSE, exact=trial.expectations, own_comparison=noise.compare)
    return list(dict.fromkeys([*trial.hold_to(standard), *objections]))


def _flatbuffer(trial: Trial) -> Path:
    return next(file for file in trial.artifact.files if file.suffix == ".tflite")


@contextlib.contextmanager
def _twin(trial: Trial, kind: Twin) -> Iterator[Path]:
    """Gives the path of a copy of the artifact, in which the flatbuffer is that twin."""
    artifact, flatbuffer = trial.artifact, _flatbuffer(trial)
    trial.say(f"running it in float32 ({kind})")
    with tempfile.TemporaryDirectory(dir=trial.validator.scratch) as name:
        folder = Path(name)
        for file in set(artifact.files) - {flatbuffer}:
            shutil.copy(file, folder)
        trial.worker.call(write_twin, flatbuffer, artifact.source_weights, kind, folder / flatbuffer.name)
        yield folder if artifact.path.is_dir() else folder / artifact.path.name


def _without_activation_rounding(trial: Trial) -> Trial:
    """A trial of its own for the twin. If the model rounds activations, the writer took that out, and so does this."""
    validator, check = trial.validator, ArtifactCheck(trial.check.format, trial.check.path, "failed")
    own, subject = replace(trial, check=check), validator.subject
    model = clone(subject.model)
    if not (places := drop_activation_rounding(model, for_oracle=True)):
        own.probes, own.expectations = trial.probes, trial.expectations
        return own
    original = clone(subject.original)
    if drop_activation_rounding(original, for_oracle=True) != places:  # some are inside fused operators
        original = model
    assert trial.conversion
    drop_activation_rounding(fixed := clone(trial.conversion.fixed), for_oracle=True)
    subject = replace(subject, path=None, original=original, model=model)
    own.validator = type(validator)(subject, analyse(model), trial.options, validator.scratch, validator.samples)
    for probe in own.validator.probes:
        probe.answers = {}  # they are those of the model that rounds
    own.conversion = replace(trial.conversion, fixed=fixed)
    check.notes.append(f"its kernels round activations themselves, so the model's own {places} roundings are left out")
    return own


def _answers_of_twin(trial: Trial, expectations: Expectations) -> Expectations:
    with _twin(trial, "weights") as path:
        runner, probes = replace(trial.candidate, path=path).open(expectations), []
        for probe in expectations.probes:
            if probe.expected and not probe.skipped:
                outputs = runner.run(probe.feed)
                probe = replace(probe, expected={name: outputs[name] for name in probe.expected})
            probes.append(probe)
    return replace(expectations, probes=probes)


def _simulate(trial: Trial, expectations: Expectations) -> KernelNoise:
    analysis = trial.validator.analysis
    shapes = {tensor.name: analysis.info(tensor).shape for tensor in analysis.model.graph.outputs}
    data_dependent = [
        name for name, shape in shapes.items() if shape is None or not all(ex.is_known(dim) for dim in shape)
    ]
    noise = KernelNoise(expectations.scales, data_dependent)
    with _twin(trial, "simulated") as path:
        runner = replace(trial.candidate, path=path).open(expectations)
        for probe in expectations.probes:
            if probe.expected and not probe.skipped:
                noise.record(probe, runner.run(probe.feed))
                return_freed_memory()
    return noise
