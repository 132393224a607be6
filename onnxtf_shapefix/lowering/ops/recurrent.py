"""LSTM, GRU and RNN as loops. onnx2tf's Keras cells need a static batch, and LiteRT then needs Flex."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..op import Op, UnsupportedError, lowers
from ..scope import LazyTensor
from .activations import stable_softplus
from .control_flow import iterate
from .indexing import checked_up_to, reverse_in_time

Activation = Callable[[tf.Tensor], tf.Tensor]
_ACTIVATIONS = {
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "relu": tf.nn.relu,
    "softplus": stable_softplus,
}
_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_SWAP = (1, 0, 2)


@lowers("LSTM", "GRU", "RNN")
def recurrent(op: Op) -> Any:
    batch_first, direction = op.attr("layout", 0), op.attr("direction", "forward")
    x = op.scope.tensor(op.value().transposed(_SWAP) if batch_first else op.value())
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    passes = [_one_direction(op, x, index, back) for index, back in enumerate(backwards)]
    rows, *finals = zip(*passes, strict=True)
    stacked = [LazyTensor(tf.stack(rows, 1)), *(LazyTensor(tf.stack(states, 0)) for states in finals)]
    return (
        [stacked[0].transposed((2, 0, 1, 3)), *(v.transposed(_SWAP) for v in stacked[1:])] if batch_first else stacked
    )


def _activations(op: Op, index: int) -> list[Activation]:
    defaults, limit = _DEFAULTS[op.node.op], op.attr("clip")
    names = [name.lower() for name in op.attr("activations") or defaults * 2][index * len(defaults) :][: len(defaults)]
    if unknown := set(names) - set(_ACTIVATIONS):
        raise UnsupportedError(f"the activation {min(unknown)} is not implemented")

    def clipped(function: Activation) -> Activation:
        return lambda x: function(portable.clamp(x, -limit, limit))

    return [
        clipped(_ACTIVATIONS[name]) if limit and position < 2 else _ACTIVATIONS[name]
        for position, name in enumerate(names)
    ]


def _one_direction(op: Op, x: tf.Tensor, index: int, backwards: bool) -> list[tf.Tensor]:
    (steps, batch, width), (_, gates, hidden) = sizes.dims_of(x), op.dims(2)

    def own(operand: int) -> tf.Tensor:
        return tf.gather(op.input(operand), index)

    lengths = checked_up_to(op, op.input(4), steps) if op.has(4) else None
    reach = tf.fill([batch], steps) if lengths is None else lengths
    x = reverse_in_time(x, reach) if backwards else x
    input_bias, state_bias = tf.split(own(3), 2) if op.has(3) else [tf.zeros([gates], x.dtype)] * 2
    projected = tf.matmul(portable.reshape(x, [steps * batch, width]), own(1), transpose_b=True) + input_bias
    projected = portable.reshape(projected, [steps, batch, gates])
    cell = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}[op.node.op](op, _activations(op, index), own, state_bias)

    def step(counter: tf.Tensor, state: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        new = cell(tf.gather(projected, counter), *state)
        if lengths is None:
            return True, new, new[:1]
        running = tf.expand_dims(counter < lengths, 1)
        return (
            True,
            [tf.where(running, a, b) for a, b in zip(new, state, strict=True)],
            [tf.where(running, new[0], 0.0)],
        )

    zeros = tf.fill(sizes.vector([batch, hidden]), tf.zeros([], x.dtype))
    initial = [
        tf.gather(op.input(operand), index, axis=op.attr("layout", 0)) if op.has(operand) else zeros
        for operand in ((5, 6) if op.node.op == "LSTM" else (5,))
    ]
    if lengths is not None:  # as in onnxruntime, an empty sequence ends in zeros, and not in its first state
        initial = [tf.where(tf.expand_dims(lengths > 0, 1), state, zeros) for state in initial]
    shapes = [sizes.static_part([batch, hidden])] * len(initial)
    initial = [portable.reshape(state, [batch, hidden]) for state in initial]
    state, [rows] = iterate(op.target, step, steps, True, initial, shapes, [(x.dtype, [batch, hidden])])
    rows = portable.reshape(rows, [steps, batch, hidden])
    return [reverse_in_time(rows, reach) if backwards else rows, *state]


Cell = Callable[..., list[tf.Tensor]]


def _rnn(op: Op, activations: list[Activation], own: Callable[[int], tf.Tensor], bias: tf.Tensor) -> Cell:
    weights = own(2)
    return lambda x, h: [activations[0](x + tf.matmul(h, weights, transpose_b=True) + bias)]


def _gru(op: Op, activations: list[Activation], own: Callable[[int], tf.Tensor], bias: tf.Tensor) -> Cell:
    (f, g), weights, biases = activations, tf.split(own(2), 3), tf.split(bias, 3)

    def cell(x: tf.Tensor, h: tf.Tensor) -> list[tf.Tensor]:
        def from_state(gate: int, state: tf.Tensor) -> tf.Tensor:
            return tf.matmul(state, weights[gate], transpose_b=True) + biases[gate]

        update, reset, candidate = tf.split(x, 3, 1)
        update, reset = f(update + from_state(0, h)), f(reset + from_state(1, h))
        remembered = reset * from_state(2, h) if op.attr("linear_before_reset") else from_state(2, reset * h)
        return [(1 - update) * g(candidate + remembered) + update * h]

    return cell


def _lstm(op: Op, activations: list[Activation], own: Callable[[int], tf.Tensor], bias: tf.Tensor) -> Cell:
    (f, g, squash), weights, peepholes = activations, own(2), tf.split(own(7), 3) if op.has(7) else None

    def cell(x: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> list[tf.Tensor]:
        input_gate, output_gate, forget_gate, candidate = tf.split(
            x + tf.matmul(h, weights, transpose_b=True) + bias, 4, 1
        )
        input_gate = f(input_gate + peepholes[0] * c if peepholes else input_gate)
        forget_gate = (
            1 - input_gate
            if op.attr("input_forget")
            else f(forget_gate + peepholes[2] * c if peepholes else forget_gate)
        )
        c = forget_gate * c + input_gate * g(candidate)
        return [f(output_gate + peepholes[1] * c if peepholes else output_gate) * squash(c), c]

    return cell
