"""Plan the precision of each weight before lowering, by running the model in onnxruntime."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from ..formats.record import Format
from ..formats.tflite.precisions import INTEGER_BITS, dynamic_files, static_precision
from ..ir.model import Model
from ..options import Options
from ..quantise.plan import Plan
from ..validation.baseline import Baseline
from .float16_weights import find_harmed_weights
from .integer_weights import plan_integers
from .widening import Sessions


def plan_precision(fixed: Model, formats: Sequence[Format], options: Options, baseline: Callable[[], Baseline]) -> Plan:
    """Return the plan for the files that these formats will write. It is the same with and without validation.

    `baseline` gives the original's probes and samples. It is called only if a file has fewer bits.
    """
    precisions = set(dynamic_files(fixed, options).values())
    for format in formats:
        if format.has_fixed_shapes:
            precisions.add(static_precision(fixed, options, for_browser=format.name == "litertjs"))
    if precisions <= {"float32"}:
        return Plan()
    with contextlib.closing(Sessions(baseline())) as sessions:
        integers = {name: plan_integers(fixed, name, sessions) for name in INTEGER_BITS if name in precisions}
        return Plan(integers, find_harmed_weights(fixed, sessions) if "float16" in precisions else {})
