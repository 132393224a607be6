"""Rewrite a fixed model into the ONNX that unmodified onnx2tf converts rightly at every size.

onnx2tf guesses each tensor's layout from its declared shape, and many of its handlers need static sizes. So the
model is reduced to the few operators whose handlers need neither, and declares next to nothing.
The passes work only together: with some left out, a failure can turn into a wrong result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ...analysis.shapes.analysis import Analysis, analyse
from ...ir.model import Model
from ...results import Change
from ..shape_fix import fix_model
from . import control_flow, core_forms, indexing, layers, litert, numbers, quantised, recurrent, windows
from .constants import fence_constants
from .convolutions import mark_convolutions
from .keras_config import forgo_keras_config
from .value_info import declare_types, forget_shapes

Pass = Callable[[Analysis], list[Change]]
# Each may write operators that another expands, so they repeat until none finds anything.
_EXPANSIONS: list[Pass] = [
    quantised.expand_integer_operators,
    quantised.RULES,
    recurrent.RULES,
    windows.RULES,
    layers.RULES,
    indexing.RULES,
]
# Each runs once, and writes only what the later ones take.
_FORMS: list[Pass] = [
    numbers.compute_in_float32,
    litert.copy_outputs,
    control_flow.RULES,
    litert.RULES,
    numbers.RULES,
    core_forms.SLICES,
    litert.BROADCASTS,
    core_forms.RULES,
    litert.COPIES,
    control_flow.close_loops,  # after all that may make a body use an outer tensor
    forget_shapes,
    mark_convolutions,  # the one pass that declares shapes
    litert.part_transposes,
    fence_constants,  # after all that may write constants
    declare_types,
]
_FOR_LITERT_ONLY: list[Pass] = [
    litert.RULES,
    litert.BROADCASTS,
    litert.COPIES,
    litert.copy_outputs,
    litert.part_transposes,
]


def rewrite_for_onnx2tf(
    model: Model, for_litert: bool, without: Collection[Pass] = (), keras_config: bool = True
) -> list[Change]:
    """In place. `without` leaves passes out, to show what each is for."""
    left_out = [*without, *([] if for_litert else _FOR_LITERT_ONLY)]
    changes: list[Change] = []
    while found := _run(model, _EXPANSIONS, left_out):
        changes += found
        fix_model(model)  # folds what the expansions do to weights, and shares their shape arithmetic
    changes += [] if keras_config else forgo_keras_config(model)
    return changes + _run(model, _FORMS, left_out)


def _run(model: Model, passes: Sequence[Pass], left_out: Sequence[Pass]) -> list[Change]:
    analysis, changes = None, list[Change]()
    for step in (step for step in passes if step not in left_out):
        analysis = analysis or analyse(model)
        if found := step(analysis):
            model.graph.cleanup()
            analysis, changes = None, changes + found
    return changes
