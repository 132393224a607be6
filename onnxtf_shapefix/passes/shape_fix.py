"""The shape fix: which passes run on every model, in what order, and why."""

from __future__ import annotations

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..ir.model import Model
from ..results import Change
from . import unroll
from .last_token import keep_last_token
from .manager import Pass, PassManager
from .sequences import eliminate_sequences
from .shape_operands import compute_shape_operands
from .simplify.constant_folding import fold_constants, inline_decided_branches
from .simplify.redundant_nodes import drop_no_ops, merge_repeats
from .simplify.tied_weights import share_weights

# These come first and repeat: each reveals shapes, which may decide another branch or position.
RESTRUCTURE = (Pass("branch inlining", inline_decided_branches), Pass("sequences", eliminate_sequences))
_LAST_TOKEN = Pass("last token", keep_last_token)
# These share one analysis.
_SIMPLIFY = (
    Pass("constant folding", fold_constants, keeps_analysis=True),
    Pass("identity elimination", drop_no_ops, keeps_analysis=True),
    # After folding, which may make weights equal.
    Pass("tied weights", share_weights, keeps_analysis=True),
    Pass("shape operands", compute_shape_operands, keeps_analysis=True),
    # Last: nodes on copies of one weight, or on one size computed in two ways, now count as repeats.
    Pass("common subexpressions", lambda analysis: merge_repeats(analysis.model), keeps_analysis=True),
)
_SETTLING_ROUNDS = 3


def fix_model(model: Model, last_token: bool = False, unroll_loops: bool = False) -> list[Change]:
    """Simplify a model in place, and compute its shape operands from the input dims."""
    manager = PassManager(model)
    manager.repeat(*RESTRUCTURE, *([unroll.RULES.as_pass()] if unroll_loops else []))
    if last_token:
        manager.run(_LAST_TOKEN)
    _simplify(manager)
    changes = list(manager.changes)
    # A node that implied a constraint may be gone now. Repeat until none is lost, so that a second fix changes nothing.
    for _ in range(_SETTLING_ROUNDS):
        before = set(manager.analysis.requirements)
        manager.invalidate()
        if not before or before == set(manager.analysis.requirements):
            break
        _simplify(manager)
    return changes


def _simplify(manager: PassManager) -> None:
    declare_outputs(manager.analysis)
    manager.run(*_SIMPLIFY)


def declare_outputs(analysis: Analysis) -> None:
    """Give the outputs the types and shapes that the analysis finds. Those in the file are often stale."""
    for tensor in analysis.model.graph.outputs:
        info = analysis.info(tensor)
        if not tensor.inputs:
            continue  # it is an input too
        tensor.dtype = tensor.dtype if info.dtype is None else info.dtype
        if info.shape is None:
            tensor.shape = [None] * len(tensor.shape or [])
        else:
            tensor.shape = [d if isinstance(d, int) else str(d) if ex.is_known(d) else None for d in info.shape]
