"""Check a file from -oiqt, whose activations have fixed ranges. Outside those, it saturates by design."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import ShapefixError, WorkerError, brief
from ...results import Objection
from ...system.deferred import Deferred
from ..comparator import run_comparison, tolerance_for
from ..comparison import Comparison, Result
from ..context import Context
from ..end_to_end import main_result
from ..io_mapping import InterfaceError
from ..metrics import COARSE
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from ..verdict import failure, inconclusive
from .float_forms import write_unrounded

_FLOOR_ADVICE = ". To accept that much loss from quantising, set a floor of your own with --min-agreement."


def roughly_in_range(context: Context) -> list[Result]:
    """Each output must be within 25% RMS, on inputs like the calibration data. --min-agreement replaces that limit."""
    has_floor = context.options.min_agreement is not None
    tolerance = replace(COARSE, rms=math.inf) if has_floor else COARSE
    expectations = _in_calibrated_range(context)
    name = "roughly against the original, in the calibrated range"
    result = main_result(context, Comparison(name, context.candidate, expectations, tolerance, exact=expectations))
    objections = [_with_advice(result, objection) for objection in result.objections]
    if has_floor and result.quality is None:
        objections.append(inconclusive("quality", "no output has a top-1 to measure. Leave --min-agreement out."))
    return [replace(result, objections=objections)]


def _with_advice(result: Result, objection: Objection) -> Objection:
    outputs = [] if objection.probe is None else result.probes[objection.probe].outputs
    is_loss = any(output.mismatch == "overall" for output in outputs)
    return replace(objection, reason=objection.reason + _FLOOR_ADVICE) if is_loss else objection


def with_float_operators(context: Context) -> list[Result]:
    """With every tensor in float32 again, the file must match the original tightly."""
    name, path = "with its tensors in float32", context.baseline.scratch / "unrounded.tflite"
    try:
        context.worker.call(write_unrounded, context.artifact.path, context.artifact.unquantised, path)
    except WorkerError as error:
        return [Result(name, [failure("pieces", f"{name}, {brief(error)}")])]
    tolerance = tolerance_for(context.expectations, context.options)
    candidate = replace(context.candidate, path=path)
    result = run_comparison(Comparison(name, candidate, context.expectations, tolerance, context.oracle()), context.say)
    failures = [failure("pieces", f"{name}, {found.reason}") for found in result.objections if found.kind == "fault"]
    return [replace(result, objections=failures[:1], notes=[])]


def check_operators(context: Context) -> list[Result]:
    """Each integer operator must give what it gives in float32 on the same operands, but for rounding."""
    name, runner = "operator by operator", Deferred("validation.quantised.operator_runner:OperatorRunner")
    try:
        operators = replace(context.candidate, runner=runner).open(context.expectations)
        for probe in context.small_probes():
            operators.run(probe.feed)
    except (WorkerError, ShapefixError, InterfaceError) as error:
        return [Result(name, [failure("pieces", f"{name}, {brief(error)}")])]
    return [Result(name, notes=[f"its activations are quantised, so it was compared roughly as a whole, and {name}"])]


def _in_calibrated_range(context: Context) -> Expectations:
    """The usual probes, with each real-valued input cut from the calibration data. The user's own feeds stay."""
    baseline = context.baseline
    roles, random = baseline.scenarios[0].roles, np.random.default_rng(context.options.seed)
    names = [name for name, role in roles.items() if role.kind in ("reals", "cache")]

    def refilled(probe: Probe) -> Probe:
        if probe.is_given or not probe.feed or any(probe.feed is sample for sample in baseline.samples):
            return probe
        data = {name: [sample[name] for sample in baseline.samples] for name in names}
        return replace(probe, feed=probe.feed | {name: _like(probe.feed[name], data[name], random) for name in names})

    return baseline.expect(list(map(refilled, context.probes)), context.oracle(), only_these=True)


def _like(values: np.ndarray, samples: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Samples for the first axis; along the others they are cropped or mirrored, which keeps neighbours alike."""
    if not values.size or not samples[0].size:
        return values
    chosen = np.concatenate([samples[index] for index in random.integers(len(samples), size=len(values))])
    cropped = chosen[tuple(slice(size) for size in values.shape)]
    return np.pad(
        cropped, [(0, want - have) for want, have in zip(values.shape, cropped.shape, strict=True)], "symmetric"
    )
