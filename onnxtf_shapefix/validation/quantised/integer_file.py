"""Judge a file that this run wrote with integer weights. No step depends on how much the fewer bits lose.

1. Each stored weight is the rounding of its source.
2. With the sources put back, the file matches the original as tightly as a float32 file must.
3. The file itself is as near to its dequantised copy as the rounding of activations allows.
"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import analyse
from ...errors import WorkerError, brief
from ...formats.job import Precision
from ...ir.model import all_nodes
from ...onnx_io.exporter import clone
from ...passes.activation_rounding import drop_activation_rounding
from ...passes.integer_operators import is_integer_operator
from ...system.resources import return_freed_memory
from ..baseline import Baseline
from ..comparator import has_other_values
from ..comparison import Comparison, Result
from ..context import Context
from ..end_to_end import main_result
from ..metrics import COARSE
from ..reference.expectations import Expectations
from ..static.float_copies import for_float_copies, without_long_prompts
from ..verdict import failure
from .dequantised_copies import KERNEL_STEPS, Copy, check_weights, write_copy
from .kernel_noise import KernelNoise

_KERNELS = "against a simulation of its integer kernels"
# Weights that are off by more than this would hide the kernels' error behind their own. 8 bits are off by 1%.
_COARSE_WEIGHTS = 0.03
# An error may be mostly one number, such as a shift of a whole row of logits, and then one simulation says little of
# its size. After a miss, these other grids give further samples of it. A fault misses more than a few probes.
_OTHER_STEPS, _MOST_RESAMPLED = (253, 254, 256, 257), 1 / 3


def check_stored_weights(context: Context) -> list[Result]:
    """Each stored weight must be the rounding of its source."""
    context.say("checking the stored weights")
    try:
        context.once(_weight_error)
    except WorkerError as error:
        return [Result("stored weights", [failure("weights", brief(error, 600))])]
    return [Result("stored weights")]


@contextlib.contextmanager
def with_float_weights(context: Context) -> Iterator[Context]:
    """Make a copy of the artifact in which each rounded weight is its float source again."""
    unrounded = context.once(without_activation_rounding) if _has_integer_weights(context) else context
    with _copy(context, Copy.UNROUNDED) as path:
        artifact = replace(
            for_float_copies(context).artifact, path=path, source_weights=None, precision=Precision.EXACT
        )
        copy = replace(unrounded, artifact=artifact)
        vars(copy).update(probes=unrounded.probes, expectations=unrounded.expectations)  # the oracle has run them
        yield copy


def compare_kernels(context: Context, against_copy: bool = False) -> list[Result]:
    """The file's error must be no larger than a simulation of its kernels' rounding accounts for.

    With `against_copy`, the expected outputs are those of its dequantised copy.
    """
    unrounded = context.once(without_activation_rounding)
    notes = ["it matches the original with its float weights put back, and its integer kernels match a simulation"]
    if unrounded is not context:
        notes.append("its kernels round activations themselves, so the model's own roundings are left out")
    expectations = without_long_prompts(context, unrounded.expectations)
    try:
        if against_copy or context.once(_weight_error) > _COARSE_WEIGHTS:
            expectations = _dequantised_outputs(context, expectations)
        return [_against_simulation(context, expectations, *notes)]
    except WorkerError as error:
        return [Result(_KERNELS, [failure("outputs", f"it fails with its weights as floats: {brief(error, 600)}")])]


def _against_simulation(context: Context, expectations: Expectations, *notes: str) -> Result:
    noise = KernelNoise(expectations.scales, _data_dependent_outputs(context))
    _simulate(context, expectations, noise, KERNEL_STEPS)
    exact = context.once(loss_reference).expectations
    comparison = Comparison(_KERNELS, context.candidate, expectations, COARSE, None, exact, noise.compare)
    result = main_result(context, comparison, *notes)
    missed = [probe for probe, check in result.compared() if has_other_values(check)]
    if not 0 < len(missed) <= _MOST_RESAMPLED * sum(check.status in ("match", "mismatch") for check in result.probes):
        return result
    for steps in _OTHER_STEPS:
        _simulate(context, replace(expectations, probes=missed), noise, steps)
    return main_result(context, comparison, *notes)


def loss_reference(context: Context) -> Context:
    """Return the context whose original the loss is measured against.

    A dynamic quantiser only adds noise, so the exact original is the model without it. Fixed ranges may be part of
    what a model means, so they stay.
    """
    is_noise = _has_integer_weights(context) and not has_fixed_ranges(context)
    return context.once(without_activation_rounding) if is_noise else context


def _has_integer_weights(context: Context) -> bool:
    return context.artifact.precision is Precision.INTEGER_WEIGHTS


def has_fixed_ranges(context: Context) -> bool:
    nodes = all_nodes(context.baseline.subject.model.graph)
    return any(node.op == "QuantizeLinear" or is_integer_operator(node) for node in nodes)


def _weight_error(context: Context) -> float:
    return context.worker.call(check_weights, _flatbuffer(context), context.artifact.source_weights)


def _flatbuffer(context: Context) -> Path:
    return next(file for file in context.artifact.files if file.suffix == ".tflite")


@contextlib.contextmanager
def _copy(context: Context, kind: Copy, steps: int = KERNEL_STEPS) -> Iterator[Path]:
    """Yield the path of a copy of the artifact, in which the flatbuffer is that kind of float32 copy."""
    artifact, flatbuffer = context.artifact, _flatbuffer(context)
    context.say(f"running it in float32 ({kind.value})")
    with tempfile.TemporaryDirectory(dir=context.baseline.scratch) as name:
        folder = Path(name)
        for file in set(artifact.files) - {flatbuffer}:
            shutil.copy(file, folder)
        context.worker.call(write_copy, flatbuffer, artifact.source_weights, kind, folder / flatbuffer.name, steps)
        yield folder if artifact.path.is_dir() else folder / artifact.path.name


def without_activation_rounding(context: Context) -> Context:
    """Return the context with the model's own rounding of activations taken out, as the writer took it out."""
    baseline, subject = context.baseline, context.baseline.subject
    model = clone(subject.model)
    if not (places := drop_activation_rounding(model, for_oracle=True)):
        return context
    original = clone(subject.original)
    if drop_activation_rounding(original, for_oracle=True) != places:  # some are inside fused operators
        original = model
    assert context.conversion
    drop_activation_rounding(fixed := clone(context.conversion.fixed), for_oracle=True)
    subject = replace(subject, path=None, original=original, model=model)
    baseline = Baseline(subject, analyse(model), context.options, baseline.scratch, baseline.samples, baseline.encoded)
    for probe in baseline.probes:
        probe.answers = {}  # they are those of the model that rounds
    return replace(context, baseline=baseline, conversion=replace(context.conversion, fixed=fixed))


def _dequantised_outputs(context: Context, expectations: Expectations) -> Expectations:
    with _copy(context, Copy.DEQUANTISED) as path:
        runner, probes = replace(for_float_copies(context).candidate, path=path).open(expectations), []
        for probe in expectations.probes:
            if probe.expected and not probe.skipped:
                outputs = runner.run(probe.feed)
                probe = replace(probe, expected={name: outputs[name] for name in probe.expected})
            probes.append(probe)
    return replace(expectations, probes=probes)


def _data_dependent_outputs(context: Context) -> list[str]:
    analysis = context.baseline.analysis
    shapes = {tensor.name: analysis.info(tensor).shape for tensor in analysis.model.graph.outputs}
    return [name for name, shape in shapes.items() if shape is None or not all(ex.is_known(dim) for dim in shape)]


def _simulate(context: Context, expectations: Expectations, noise: KernelNoise, steps: int) -> None:
    with _copy(context, Copy.SIMULATED, steps) as path:
        runner = replace(for_float_copies(context).candidate, path=path).open(expectations)
        for probe in expectations.probes:
            if probe.expected and not probe.skipped:
                noise.record(probe, runner.run(probe.feed))
                return_freed_memory()
