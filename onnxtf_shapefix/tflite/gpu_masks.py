"""Keep attention masks finite in float16, where -3.4e38 is -inf, and 0 * -inf is NaN.

    before   SOFTMAX(scores + hidden * -3.4e38)
    after    SOFTMAX(MAXIMUM(scores + hidden * -30000, -15000))

While scores stay under 14,000 in magnitude, both give the same weights in float32. The clamp makes all hidden scores
equal, as the rounding of -3.4e38 did, which matters in a row that is hidden whole.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from .builder import GraphEditor
from .graph import LiteOp, Operator, Type, operators_named

_HIDDEN = -30000.0  # the sum of two is finite in float16
_CLAMP = _HIDDEN / 2
_WEAKEST_MASK = -1e4  # BERT's own
LARGEST_SCORE = 2048.0  # past this, float16 no longer holds whole numbers
MOVES_VALUES = operators_named(
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V GATHER TILE BROADCAST_TO CONCATENATION
    PACK UNPACK PAD PADV2 REVERSE_V2 DYNAMIC_UPDATE_SLICE"""
)
_COMBINES = operators_named("ADD SELECT SELECT_V2 MAXIMUM MINIMUM")
_EQUALITIES = operators_named("EQUAL NOT_EQUAL")
_COMPARISONS = _EQUALITIES | operators_named("LESS LESS_EQUAL GREATER GREATER_EQUAL")
Use = tuple[LiteOp, int]  # an operator, and the position of one of its operands


@dataclass
class Masks:
    """The part of a graph between its mask constants and the softmaxes that they end in."""

    uses: list[Use] = field(default_factory=list)  # of the constants
    tensors: set[int] = field(default_factory=set)  # those that hold a mask's values
    softmaxes: set[int] = field(default_factory=set)  # by their results

    def scores(self, editor: GraphEditor) -> set[int]:
        """The computed tensors that the masks are combined with."""
        combining = [op for op in editor.graph.operators if op.kind in _COMBINES and op.outputs[0] in self.tensors]
        operands = {index for operator in combining for index in operator.inputs} - self.tensors
        return {index for index in operands if editor.type(index) == Type.FLOAT32 and not editor.is_constant(index)}


def find_masks(editor: GraphEditor, peaks: Mapping[int, float]) -> Masks:
    """Find each very negative constant whose size cannot be seen, since it only ever hides a softmax's scores."""
    masks, consumers = Masks(), editor.graph.consumers()
    for operator in editor.graph.operators:
        if operator.kind not in MOVES_VALUES | _COMBINES | {Operator.MUL}:
            continue
        for position, index in enumerate(operator.inputs):
            if _lowest(editor, index) <= _WEAKEST_MASK and (found := _follow(editor, operator, consumers, peaks)):
                masks.uses += [(operator, position), *found.uses]
                masks.tensors |= found.tensors
                masks.softmaxes |= found.softmaxes
    return masks


def soften_masks(editor: GraphEditor, masks: Masks, may_hide_whole_rows: bool) -> None:
    """Replace the constants. -inf is kept where a row may be hidden whole, since that row must then be NaN."""
    is_changed = False
    for operator, position in masks.uses:
        tensor = editor.graph.tensors[operator.inputs[position]]
        values = editor.lite.contents(tensor, np.float32).reshape(tensor.dims)
        too_low = (values < _HIDDEN) & (np.isfinite(values) | (not may_hide_whole_rows))
        if too_low.any():
            softened = np.where(too_low, _HIDDEN, values)
            operator.inputs[position] = editor.constant(softened, np.float32, streamed=softened.size > 1)
            is_changed = True
    for operator in editor.take_operators():
        if is_changed and may_hide_whole_rows and operator.outputs[0] in masks.softmaxes:
            clamp = editor.constant(_CLAMP, np.float32)
            operator.inputs[0] = editor.elementwise(Operator.MAXIMUM, operator.inputs[0], clamp)
        editor.keep(operator)


def _lowest(editor: GraphEditor, index: int) -> float:
    """The least element of a float constant, and 0 for any other tensor."""
    if index < 0 or editor.type(index) != Type.FLOAT32 or not editor.is_constant(index):
        return 0.0
    return float(editor.lite.contents(editor.graph.tensors[index], np.float32).min(initial=0))


def _follow(
    editor: GraphEditor, first: LiteOp, consumers: Mapping[int, list[LiteOp]], peaks: Mapping[int, float]
) -> Masks | None:
    """Follow a constant from the operator that reads it. None if it is no mask."""
    found, waiting = Masks(), list(first.outputs)
    while waiting:
        index = waiting.pop()
        if index in editor.graph.outputs:
            return None
        if index in found.tensors:
            continue
        found.tensors.add(index)
        for operator in consumers[index]:
            others = [other for other in operator.inputs if other != index]
            if operator.kind == Operator.SOFTMAX:
                found.softmaxes.add(operator.outputs[0])
            elif operator.kind in _COMPARISONS:
                low = [place for place, other in enumerate(operator.inputs) if _lowest(editor, other) < _CLAMP]
                if not all(map(editor.is_constant, others)) or (low and operator.kind not in _EQUALITIES):
                    return None
                found.uses += [(operator, place) for place in low]
            elif operator.kind == Operator.CAST and editor.type(operator.outputs[0]) == Type.BOOL:
                continue
            elif operator.kind in MOVES_VALUES | _COMBINES or _is_switched(editor, operator, others, peaks):
                waiting += operator.outputs
            else:
                return None
    # A mask may also be filled in only to be turned back into booleans.
    return found if found.softmaxes or first.kind == Operator.SELECT_V2 else None


def _is_switched(editor: GraphEditor, operator: LiteOp, others: list[int], peaks: Mapping[int, float]) -> bool:
    """Whether the operator multiplies a mask by zeros and ones, which leaves it as strong as it was."""
    if operator.kind != Operator.MUL or len(others) != 1:
        return False
    if editor.is_constant(others[0]):
        return bool(np.isin(editor.lite.contents(editor.graph.tensors[others[0]], np.float32), (0, 1)).all())
    return peaks.get(others[0]) in (0, 1)
