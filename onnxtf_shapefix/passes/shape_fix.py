"""The order of the passes."""

from __future__ import annotations

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis, analyse
from ..ir.model import Model
from ..results import Change
from .last_token import keep_last_token
from .sequences import unroll_sequences
from .shape_operands import compute_shape_operands
from .simplify import drop_no_ops, fold_constants, inline_decided_branches, merge_repeats, share_weights

_SETTLING_ROUNDS = 3


def fix_model(model: Model, last_token: bool = False) -> list[Change]:
    """Rewrite the model in place."""
    analysis, changes = analyse(model), []
    # These change the graph's structure, so that more can be proved afterwards.
    while found := inline_decided_branches(analysis) or unroll_sequences(analysis):
        changes += found
        model.graph.cleanup()
        analysis = analyse(model)
    if last_token:
        changes += keep_last_token(analysis)
        analysis = analyse(model)
    changes += _simplify(analysis)
    # A node that implied a constraint may be gone now. Settle on what the graph still shows, so the result is final.
    for _ in range(_SETTLING_ROUNDS):
        before = set(analysis.requirements)
        if not before or before == set((analysis := analyse(model)).requirements):
            break
        _simplify(analysis)
    return changes


def _simplify(analysis: Analysis) -> list[Change]:
    model = analysis.model
    declare_outputs(analysis)
    fold_constants(analysis)
    drop_no_ops(analysis)
    model.graph.cleanup()
    # Sharing comes before merging: nodes on copies of one weight then count as repeats.
    changes = share_weights(model) + compute_shape_operands(analysis)
    model.graph.cleanup()
    merge_repeats(model)
    model.graph.cleanup()
    return changes


def declare_outputs(analysis: Analysis) -> None:
    """Replace the file's claims about its outputs, which are often stale."""
    for tensor in analysis.model.graph.outputs:
        info = analysis.info(tensor)
        if not tensor.inputs:
            continue  # it is an input too
        tensor.dtype = tensor.dtype if info.dtype is None else info.dtype
        if info.shape is None:
            tensor.shape = [None] * len(tensor.shape or [])
        else:
            tensor.shape = [d if isinstance(d, int) else str(d) if ex.is_known(d) else None for d in info.shape]
