"""LSTM, GRU and RNN as loops. onnx2tf's Keras cells need a static batch and length.

before   LSTM(x, W, R, B)
after    projected = MatMul(x, W);  Loop(length) { gates = projected[t] + MatMul(h, R); ... }
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .control_flow import build_loop
from .rule import INT64, Rules, Site, Term

RULES = Rules("recurrent layers")
_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_WITHOUT_PARAMETERS = ("Sigmoid", "Tanh", "Relu", "Softplus", "Softsign")
Cell = Callable[..., list[Term]]


class Direction:
    """The operands of one of a node's one or two passes over the sequence."""

    def __init__(self, site: Site, index: int) -> None:
        self.site, self.index, self.hidden = site, index, site.dim(2, 2)
        usual = _USUAL_ACTIVATIONS[site.node.op]
        names = [name.capitalize() for name in site.attr("activations") or usual * 2]
        self.activations = names[index * len(usual) :][: len(usual)]
        if unknown := set(self.activations) - set(_WITHOUT_PARAMETERS):
            raise site.refusal(f"it has the activation {min(unknown)}")

    def operand(self, position: int, axis: int = 0) -> Term:
        return self.site.op("Gather", self.site.input(position), self.index, axis=axis)

    def parts(self, x: Term, count: int, axis: int) -> list[Term]:
        return [self.site.cut(x, axis, self.hidden * part, self.hidden * (part + 1)) for part in range(count)]

    def bias(self, half: int) -> Any:
        """Of the input, or of the state."""
        site, gates = self.site, self.site.dim(1, 2)
        return site.cut(self.operand(3), 0, gates * half, gates * (half + 1)) if site.has(3) else 0

    def gate(self, activation: int, x: Term) -> Term:
        limit = self.site.attr("clip")
        bounded = self.site.combine("Clip", x, -limit, limit) if limit else x
        return self.site.op(self.activations[activation], bounded)


@RULES.on("LSTM", "GRU", "RNN")
def recurrent(site: Site) -> Any:
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    passes = [_run(Direction(site, i), back) for i, back in enumerate(backwards[site.attr("direction", "forward")])]
    rows, *finals = zip(*passes, strict=True)
    results = [
        site.op("Concat", *(site.unsqueeze(part, axis) for part in parts), axis=axis)
        for parts, axis in [(rows, 1), *((states, site.attr("layout", 0)) for states in finals)]
    ]
    return [site.transpose(results[0], [2, 0, 1, 3]), *results[1:]] if site.attr("layout") else results


def _run(direction: Direction, backwards: bool) -> list[Term]:
    site, layout = direction.site, direction.site.attr("layout", 0)
    x, steps, batch = site.transpose(site.input(), [layout, 1 - layout, 2]), site.dim(layout), site.dim(1 - layout)
    projected = site.op("MatMul", x, site.transpose(direction.operand(1), [1, 0])) + direction.bias(0)
    cell = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}[site.node.op](direction)
    zeros = site.op("Expand", np.zeros([1, 1], x.dtype), site.vector([batch, direction.hidden]))
    positions = (5, 6) if site.node.op == "LSTM" else (5,)
    initial = [direction.operand(position, layout) if site.has(position) else zeros for position in positions]
    lengths = site.unsqueeze(site.cast(site.input(4), INT64), 1) if site.has(4) else None

    def step(counter: Term, *state: Term) -> list[Term]:
        time = steps - 1 - counter if backwards else counter
        new = cell(site.op("Gather", projected, time), *state)
        if lengths is None:
            return [*new, new[0]]
        running = time < lengths
        return [*(site.where(running, a, b) for a, b in zip(new, state, strict=True)), site.where(running, new[0], 0)]

    *state, rows = build_loop(site, steps, initial, step)
    return [site.op("Gather", rows, steps - 1 - site.positions(steps)) if backwards else rows, *state]


def _from_state(direction: Direction) -> Callable[[Term], Term]:
    site, bias = direction.site, direction.bias(1)
    weights = site.transpose(direction.operand(2), [1, 0])
    return lambda h: site.op("MatMul", h, weights) + bias


def _rnn(direction: Direction) -> Cell:
    from_state = _from_state(direction)
    return lambda x, h: [direction.gate(0, x + from_state(h))]


def _gru(direction: Direction) -> Cell:
    from_state = _from_state(direction)

    def cell(x: Term, h: Term) -> list[Term]:
        given, recalled = direction.parts(x, 3, 1), direction.parts(from_state(h), 3, 1)
        update, reset = (direction.gate(0, given[gate] + recalled[gate]) for gate in (0, 1))
        if direction.site.attr("linear_before_reset"):
            memory = reset * recalled[2]
        else:
            memory = direction.parts(from_state(reset * h), 3, 1)[2]
        return [(1 - update) * direction.gate(1, given[2] + memory) + update * h]

    return cell


def _lstm(direction: Direction) -> Cell:
    site, from_state = direction.site, _from_state(direction)
    peepholes = direction.parts(direction.operand(7), 3, 0) if site.has(7) else []

    def cell(x: Term, h: Term, c: Term) -> list[Term]:
        sums = direction.parts(x + from_state(h), 4, 1)  # input, output, forget, candidate

        def gate(which: int, memory: Term) -> Term:
            return direction.gate(0, sums[which] + peepholes[which] * memory if peepholes else sums[which])

        admitted = gate(0, c)
        kept = 1 - admitted if site.attr("input_forget") else gate(2, c)
        c = kept * c + admitted * direction.gate(1, sums[3])
        return [gate(1, c) * site.op(direction.activations[2], c), c]

    return cell
