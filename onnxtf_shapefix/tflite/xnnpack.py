"""Work around two bugs in how XNNPACK plans memory when sizes change. Both passes can be run again after an edit."""

from __future__ import annotations

from .builder import GraphEditor, editors
from .early_sizes import has_late_sizes
from .flatbuffer import LiteModel
from .graph import LiteOp, Operator, Type, operators_named

_BINARY = operators_named("ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU")
# XNNPACK runs these on floats, and they write into the memory that they are given.
DELEGATED = _BINARY | operators_named(
    "BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LOGISTIC RELU SOFTMAX TANH TRANSPOSE"
)
_NEVER_DELEGATED = operators_named("TILE GATHER SELECT_V2 RANGE FILL PACK")


def isolate_broadcasts(lite: LiteModel) -> None:
    """Keep XNNPACK from computing [batch, seq, n] * [batch, 1, n] in the second operand's memory.

    It does so when seq is 1, and keeps that plan for later, longer inputs, which come out wrong.
    It never reuses what it did not make, so the operand goes through a Tile, which it does not take over.
    """
    for editor in editors(lite):
        producers = editor.graph.producers()
        for operator in editor.take_operators():
            if operator.kind in _BINARY:
                for position, index in enumerate(operator.inputs):
                    is_delegated = index in producers and producers[index].kind not in _NEVER_DELEGATED
                    is_size = editor.type(index) in (Type.INT32, Type.INT64)
                    shape = editor.shape(index)
                    if is_delegated and not is_size and _may_fill(shape, editor.shape(operator.outputs[0])):
                        # A scalar's Tile would have no constant repeats, and so would put off all later shapes.
                        operator.inputs[position] = editor.copy(index, Operator.TILE if shape else Operator.PACK)
            editor.keep(operator)


def _may_fill(operand: list[int], result: list[int]) -> bool:
    """Whether an operand is as large as the result at some sizes, and smaller at others."""
    aligned = [1] * (len(result) - len(operand)) + operand
    spread = [new for old, new in zip(aligned, result, strict=False) if old == 1]
    return -1 in spread and max(spread) <= 1


def isolate_copies(lite: LiteModel) -> None:
    """Keep XNNPACK from leaving out a copy, as it does before LiteRT 2.4.

        before   Concatenation(cache, new)           Concatenation(a, b)           Reshape(x)
        after    Concatenation(cache, Same(new))     Same(Concatenation(a, b))     Same(Reshape(Same(x)))

    When its workspace grows, XNNPACK sets each copy up again with stale addresses in LiteRT's arena. If the two ends
    then seem to be one place, it drops the copy until the sizes change. That happens after an empty call, where a
    part's new offset is the old distance between two tensors, and where the workspace is given the arena's old place.
    Same(x) is Maximum(x, x). It is no copy to XNNPACK, and keeps the end of one in the workspace.
    Where sizes are worked out late, any part may have lain where the workspace comes to lie, so each gets a Same.
    """
    every_part = has_late_sizes(lite)
    for editor in editors(lite):
        _CopyIsolator(editor, every_part).run()


class _CopyIsolator:
    def __init__(self, editor: GraphEditor, every_part: bool) -> None:
        self.editor = editor
        self.every_part = every_part
        self.graph = editor.graph
        self.producer_kinds = {index: operator.kind for index, operator in self.graph.producers().items()}
        self.consumers = self.graph.consumers()

    def run(self) -> None:
        for operator in self.editor.take_operators():
            if operator.kind == Operator.CONCATENATION and self._is_dynamic_float(operator.outputs[0]):
                self._concatenate(operator)
            elif operator.kind == Operator.RESHAPE and self._is_dynamic_float(operator.inputs[0]):
                self._reshape(operator)
            else:
                self.editor.keep(operator)

    def _reshape(self, operator: LiteOp) -> None:
        source, shape = operator.inputs
        is_delegated = self.editor.is_constant(shape)
        if is_delegated and not (self.producer_kinds.get(source) in DELEGATED and self._stays_inside(source)):
            operator.inputs = [self._same(source), shape]
        self._keep(operator, then_same=is_delegated and not self._stays_inside(operator.outputs[0]))

    def _concatenate(self, operator: LiteOp) -> None:
        first, *others = operator.inputs
        is_cache = len(others) == 1 and first in self.graph.inputs  # too large for another pass over it
        if self.every_part:
            operator.inputs = [
                index
                if self.producer_kinds.get(index) == Operator.MAXIMUM or self.editor.is_constant(index)
                else self._same(index)
                for index in operator.inputs
            ]
        elif is_cache and self.producer_kinds.get(others[0]) != Operator.MAXIMUM:
            operator.inputs = [first, self._same(others[0])]
        elif not is_cache:
            starts_arena = min(self.graph.inputs, default=None)
            operator.inputs = [self._same(index) if index == starts_arena else index for index in operator.inputs]
        self._keep(operator, then_same=not is_cache and self._consumer_kinds(operator.outputs[0]) != {Operator.MAXIMUM})

    def _keep(self, operator: LiteOp, then_same: bool) -> None:
        self.editor.keep(operator)
        if then_same:
            [result] = operator.outputs
            operator.outputs = [inner := self.editor.like(result)]
            self.editor.op(Operator.MAXIMUM, [inner, inner], result)

    def _same(self, index: int) -> int:
        return self.editor.elementwise(Operator.MAXIMUM, index, index)

    def _consumer_kinds(self, index: int) -> set[int]:
        return {operator.kind for operator in self.consumers[index]}

    def _stays_inside(self, index: int) -> bool:
        """Whether XNNPACK alone is likely to read it."""
        return index not in self.graph.outputs and self._consumer_kinds(index) <= {*DELEGATED, Operator.RESHAPE}

    def _is_dynamic_float(self, index: int) -> bool:
        return self.editor.type(index) == Type.FLOAT32 and -1 in self.editor.shape(index)
