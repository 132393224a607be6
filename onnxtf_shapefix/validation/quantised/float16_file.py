"""Hold a float16 file to the exact original. Its tight comparison is with an oracle that shares its rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ...formats.job import Precision
from ...results import OutputCheck
from ...runtime.runner import Tensors
from ..comparison import Comparison, Result
from ..context import Context
from ..end_to_end import main_result, same_weights
from ..metrics import COARSE, compare_kinds
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from ..verdict import failure
from .kernel_noise import FEW_VALUES, distance

FLOAT16_LIMIT = 0.01  # RMS, as a fraction of the output's
_LARGEST_ERROR = 1e30  # a report holds no infinity
_NAME = "against the original at full precision"


def check_float16_file(context: Context) -> list[Result]:
    """The original with the file's rounding, which the file has matched, must be within 1% RMS of the exact one."""
    is_float16_file = context.artifact.precision is Precision.ROUNDED_WEIGHTS and any(
        file.suffix == ".tflite" for file in context.artifact.files
    )
    if not is_float16_file or context.options.max_loss is not None or context.comparison.name == _NAME:
        return []
    exact = context.expectations
    _, rounded = context.once(same_weights)
    worst, place = max(_errors(rounded, exact), default=(0.0, ""))
    if worst <= FLOAT16_LIMIT:
        return [Result(_NAME)]
    reason = (
        f"rounding its weights to float16 changes {place} by {worst:.1%} RMS, and the limit is {FLOAT16_LIMIT:.0%}. "
        "Use --weights float32, or accept the loss with --max-loss."
    )
    return [Result(_NAME, [failure("quality", reason)])]


def has_source_weights(context: Context) -> bool:
    """Whether it is a float16 file that can be judged with its float32 weights put back."""
    return context.artifact.precision is Precision.ROUNDED_WEIGHTS and context.artifact.source_weights is not None


def near_exact(context: Context) -> list[Result]:
    """The file itself must be within 1% RMS of the exact original. A tight check must follow."""
    exact = context.expectations
    limit = FLOAT16_LIMIT if context.options.max_loss is None else COARSE.rms or 0.0

    def compare(probe: Probe, name: str, actual: np.ndarray) -> OutputCheck:
        expected = (probe.expected or {})[name]
        check = compare_kinds(name, actual, expected, shape_varies=False)
        if not check.problem and (error := relative_errors(probe, {name: actual}, {name: expected}, exact.scales)):
            check.relative_error, check.relative_limit = min(error[name], _LARGEST_ERROR), limit
            check.share = check.relative_error / limit
            if error[name] > limit:
                check.problem, check.mismatch = f"off by {error[name]:.1%} RMS, and the limit is {limit:.0%}", "overall"
        return check

    comparison = Comparison(_NAME, context.candidate, exact, COARSE, None, exact, compare)
    return [main_result(context, comparison, "it matches the original with its float32 weights put back")]


def _errors(rounded: Expectations, exact: Expectations) -> Iterator[tuple[float, str]]:
    answered = {(id(probe.feed), probe.evidence): probe for probe in exact.probes if probe.expected}
    for probe in rounded.probes:
        if probe.expected and (original := answered.get((id(probe.feed), probe.evidence))) and original.expected:
            sizes = ", ".join(filter(None, [*(f"{dim}={size}" for dim, size in probe.sizes.items()), probe.label]))
            for name, error in relative_errors(original, probe.expected, original.expected, exact.scales).items():
                yield error, f"{name} at {sizes}"


def relative_errors(probe: Probe, actual: Tensors, expected: Tensors, scales: dict[str, float]) -> dict[str, float]:
    """Return the RMS error of each float output, as a fraction. `scales` has the usual magnitude of each."""
    errors = {}
    for name, values in expected.items():
        if values.dtype.kind == "f" and name in actual and actual[name].shape == values.shape:
            scale = scales.get(name, 0.0) if values.size < FEW_VALUES else 0.0  # a few may be small by chance
            undefined = probe.undefined.get(name)
            with np.errstate(all="ignore"):
                error = distance(actual[name], values, undefined, scale).fraction
            errors[name] = math.inf if math.isnan(error) else error
    return errors
