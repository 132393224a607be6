"""LSTM, GRU and RNN as loops. onnx2tf's Keras cells need a static batch and length.

before   LSTM(x, W, R, B)
after    projected = MatMul(x, W);  Loop(length) { gates = projected[t] + MatMul(h, R); ... }
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.builder import INT64, Value
from ..rules import RewriteContext, Rules
from .refusal import refusal

RULES = Rules("recurrent layers")
_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_WITHOUT_PARAMETERS = ("Sigmoid", "Tanh", "Relu", "Softplus", "Softsign")
Cell = Callable[..., list[Value]]


class Direction:
    """The operands of one of a node's one or two passes over the sequence."""

    def __init__(self, ctx: RewriteContext, index: int) -> None:
        self.ctx, self.index, self.hidden = ctx, index, ctx.dim(2, 2)
        usual = _USUAL_ACTIVATIONS[ctx.node.op]
        names = [name.capitalize() for name in ctx.attr("activations") or usual * 2]
        self.activations = names[index * len(usual) :][: len(usual)]
        if unknown := set(self.activations) - set(_WITHOUT_PARAMETERS):
            raise refusal(ctx.node, f"it has the activation {min(unknown)}")

    def operand(self, position: int, axis: int = 0) -> Value:
        return self.ctx.call("Gather", self.ctx.input(position), self.index, axis=axis)

    def parts(self, x: Value, count: int, axis: int) -> list[Value]:
        return [self.ctx.slice(x, axis, self.hidden * part, self.hidden * (part + 1)) for part in range(count)]

    def bias(self, half: int) -> Any:
        """Return the bias of the input (half 0) or of the state (half 1)."""
        ctx, gates = self.ctx, self.ctx.dim(1, 2)
        return ctx.slice(self.operand(3), 0, gates * half, gates * (half + 1)) if ctx.has(3) else 0

    def gate(self, activation: int, x: Value) -> Value:
        limit = self.ctx.attr("clip")
        bounded = self.ctx.combine("Clip", x, -limit, limit) if limit else x
        return self.ctx.call(self.activations[activation], bounded)


@RULES.on("LSTM", "GRU", "RNN")
def recurrent(ctx: RewriteContext) -> Any:
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    passes = [_run(Direction(ctx, i), back) for i, back in enumerate(backwards[ctx.attr("direction", "forward")])]
    rows, *finals = zip(*passes, strict=True)
    results = [
        ctx.call("Concat", *(ctx.unsqueeze(part, axis) for part in parts), axis=axis)
        for parts, axis in [(rows, 1), *((states, ctx.attr("layout", 0)) for states in finals)]
    ]
    return [ctx.transpose(results[0], [2, 0, 1, 3]), *results[1:]] if ctx.attr("layout") else results


def _run(direction: Direction, backwards: bool) -> list[Value]:
    ctx, layout = direction.ctx, direction.ctx.attr("layout", 0)
    x, steps, batch = ctx.transpose(ctx.input(), [layout, 1 - layout, 2]), ctx.dim(layout), ctx.dim(1 - layout)
    projected = ctx.call("MatMul", x, ctx.transpose(direction.operand(1), [1, 0])) + direction.bias(0)
    cell = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}[ctx.node.op](direction)
    zeros = ctx.call("Expand", np.zeros([1, 1], x.dtype), ctx.vector([batch, direction.hidden]))
    positions = (5, 6) if ctx.node.op == "LSTM" else (5,)
    initial = [direction.operand(position, layout) if ctx.has(position) else zeros for position in positions]
    lengths = ctx.unsqueeze(ctx.cast(ctx.input(4), INT64), 1) if ctx.has(4) else None
    if lengths is not None:  # as in onnxruntime, an empty sequence ends in zeros, and not in its first state
        initial = [ctx.where(lengths > 0, state, zeros) for state in initial]

    def step(counter: Value, *state: Value) -> list[Value]:
        time = steps - 1 - counter if backwards else counter
        new = cell(ctx.call("Gather", projected, time), *state)
        if lengths is None:
            return [*new, new[0]]
        running = time < lengths
        return [*(ctx.where(running, a, b) for a, b in zip(new, state, strict=True)), ctx.where(running, new[0], 0)]

    *state, rows = ctx.loop(steps, initial, step)
    return [ctx.call("Gather", rows, steps - 1 - ctx.positions(steps)) if backwards else rows, *state]


def _from_state(direction: Direction) -> Callable[[Value], Value]:
    ctx, bias = direction.ctx, direction.bias(1)
    weights = ctx.transpose(direction.operand(2), [1, 0])
    return lambda h: ctx.call("MatMul", h, weights) + bias


def _rnn(direction: Direction) -> Cell:
    from_state = _from_state(direction)
    return lambda x, h: [direction.gate(0, x + from_state(h))]


def _gru(direction: Direction) -> Cell:
    from_state = _from_state(direction)

    def cell(x: Value, h: Value) -> list[Value]:
        given, recalled = direction.parts(x, 3, 1), direction.parts(from_state(h), 3, 1)
        update, reset = (direction.gate(0, given[gate] + recalled[gate]) for gate in (0, 1))
        if direction.ctx.attr("linear_before_reset"):
            memory = reset * recalled[2]
        else:
            memory = direction.parts(from_state(reset * h), 3, 1)[2]
        return [(1 - update) * direction.gate(1, given[2] + memory) + update * h]

    return cell


def _lstm(direction: Direction) -> Cell:
    ctx, from_state = direction.ctx, _from_state(direction)
    peepholes = direction.parts(direction.operand(7), 3, 0) if ctx.has(7) else []

    def cell(x: Value, h: Value, c: Value) -> list[Value]:
        sums = direction.parts(x + from_state(h), 4, 1)  # input, output, forget, candidate

        def gate(which: int, memory: Value) -> Value:
            return direction.gate(0, sums[which] + peepholes[which] * memory if peepholes else sums[which])

        admitted = gate(0, c)
        kept = 1 - admitted if ctx.attr("input_forget") else gate(2, c)
        c = kept * c + admitted * direction.gate(1, sums[3])
        return [gate(1, c) * ctx.call(direction.activations[2], c), c]

    return cell
