"""Rewrite a fixed model into the ONNX that unmodified onnx2tf converts rightly at every size.

onnx2tf guesses each tensor's layout from its declared shape, and many of its handlers need static sizes. So the
model is reduced to the few operators whose handlers need neither, and declares next to nothing.
The passes work only together: with some left out, a failure can turn into a wrong result.
"""

from __future__ import annotations

from collections.abc import Collection

from ...ir.model import Model
from ...results import Change
from ..manager import Pass, PassManager
from ..shape_fix import fix_model
from . import control_flow, core_forms, indexing, layers, litert, numbers, quantised, recurrent, windows
from .constants import fence_constants
from .convolutions import mark_convolutions
from .empty_inputs import refuse_empty_inputs
from .keras_config import forgo_keras_config
from .value_info import declare_types, forget_shapes, use_plain_names

# Each may write operators that another decomposes, so they repeat until none finds anything.
DECOMPOSITIONS = (
    Pass("integer operators", quantised.expand_integer_operators),
    quantised.RULES.as_pass(),
    recurrent.RULES.as_pass(),
    windows.RULES.as_pass(),
    layers.RULES.as_pass(),
    indexing.RULES.as_pass(),
)
# Each runs once, and writes only what the later ones take.
FORMS = (
    Pass("empty inputs", refuse_empty_inputs),
    Pass("float32", numbers.compute_in_float32),
    Pass("LiteRT's outputs", litert.copy_outputs),
    control_flow.RULES.as_pass(),
    litert.RULES.as_pass(),
    numbers.RULES.as_pass(),
    core_forms.SLICES.as_pass(),
    litert.BROADCASTS.as_pass(),
    core_forms.RULES.as_pass(),
    litert.COPIES.as_pass(),
    Pass("closed loops", control_flow.close_loops),  # after all that may make a body use an outer tensor
    Pass("declared shapes", forget_shapes),
    Pass("convolutions", mark_convolutions),  # the one pass that declares shapes
    Pass("LiteRT's transposes", litert.separate_transposes),
    Pass("constants", fence_constants),  # after all that may write constants
    Pass("types", declare_types, keeps_analysis=True),
)
FOR_LITERT_ONLY = frozenset(step.name for step in FORMS if step.name.startswith("LiteRT's"))


def rewrite_for_onnx2tf(
    model: Model, for_litert: bool, without: Collection[str] = (), keras_config: bool = True
) -> list[Change]:
    """Rewrite the model in place. `without` names passes to leave out, so that a test can show what each is for."""
    left_out = {*without, *(() if for_litert else FOR_LITERT_ONLY)}
    manager = PassManager(model)
    while manager.run(*(step for step in DECOMPOSITIONS if step.name not in left_out)):
        fix_model(model)  # folds what the decompositions do to weights, and shares their shape arithmetic
        manager.invalidate()
    if not keras_config:
        manager.run(Pass("Keras's configuration", lambda _: forgo_keras_config(model)))
    manager.run(*(step for step in FORMS if step.name not in left_out))
    use_plain_names(model)
    return manager.changes
