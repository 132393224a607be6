"""If, Loop and Scan. Only the branch that is taken runs, and a loop's state may change shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_graphsurgeon as gs
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ...analysis.shapes.context import UnknownError
from ...analysis.shapes.info import Info
from ...ir.capabilities import Can
from ...ir.limits import MAX_UNROLLED_STEPS
from .. import portable, sizes
from ..dispatch import lower_graph
from ..op import Op, lowers
from ..scope import LazyTensor, Scope
from ..sizes import Size, dims_of
from ..target import Target

# (counter, state) -> (whether to go on, new state, one row for each stack)
Step = Callable[[tf.Tensor, list[tf.Tensor]], tuple[Any, list[tf.Tensor], list[tf.Tensor]]]


def _run(op: Op, graph: gs.Graph, inputs: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
    scope = Scope(op.scope.analysis, op.target, op.scope)
    return [scope.tensor(value) for value in lower_graph(scope, graph, [LazyTensor(x) for x in inputs])]


@lowers("If")
def branch(op: Op) -> Any:
    def side(name: str) -> Callable[[], list[tf.Tensor]]:
        return lambda: _run(op, op.attr(name))

    if (constant := op.context.info().constant) is not None:
        return side("then_branch" if constant.item() else "else_branch")()
    results = tf.cond(tf.reshape(op.input(), []), side("then_branch"), side("else_branch"))
    return results if isinstance(results, list) else [results]


def iterate(
    target: Target,
    step: Step,
    count: Size,
    going: Any,
    state: list[tf.Tensor],
    shapes: list[Any],
    rows: list[tuple[Any, list[Size]]],
    may_unroll: bool = True,
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Run up to `count` steps, and return the last state and the stacks of rows.

    `going` is the first condition, or True if no step stops early. `shapes` is what is static about the state, and
    `rows` has each stack's dtype and row dims. A step that may be large is not to be unrolled.
    """
    if rows and going is True and isinstance(count, int) and count > 0 and not target.can(Can.LATE_SIZES):
        if may_unroll and count <= MAX_UNROLLED_STEPS:
            return _unrolled(step, count, state)
        if all(isinstance(dim, int) and dim > 0 for _, dims in rows for dim in dims):
            return _with_fixed_stacks(step, count, state, shapes, rows)
    # Stacks grow as flat tensors, since LiteRT's tensor lists need static shapes.
    row_shapes = [sizes.vector([*dims, 0]) for _, dims in rows]  # the 0 keeps a scalar row's shape from being empty
    stacks = [
        tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None])
        if target.can(Can.TENSOR_LISTS) else tf.zeros([1], dtype)
        for dtype, _ in rows
    ]  # fmt: skip
    if target.can(Can.TENSOR_LISTS):
        stacks = [stack.write(0, tf.zeros([1], stack.dtype)) for stack in stacks]

    def body(
        counter: tf.Tensor, _: Any, state: list[tf.Tensor], stacks: list[Any], row_shapes: list[tf.Tensor]
    ) -> tuple:
        going, state, made = step(counter, list(state))
        flat = [tf.reshape(row, [-1]) for row in made]
        grown = [
            s.write(counter + 1, r) if target.can(Can.TENSOR_LISTS) else tf.concat([s, r], 0)
            for s, r in zip(stacks, flat, strict=True)
        ]
        return counter + 1, tf.reshape(going, []), state, grown, [sizes.vector([*dims_of(row), 0]) for row in made]

    scalar, growing = tf.TensorShape([]), tf.TensorShape(None if target.can(Can.TENSOR_LISTS) else [None])
    steps, _, state, stacks, row_shapes = tf.while_loop(
        lambda counter, going, *_: going & (counter < count),
        body,
        (tf.constant(0), tf.reshape(going, []), state, stacks, row_shapes),
        (
            scalar,
            scalar,
            [tf.TensorShape(shape) for shape in shapes],
            [growing] * len(rows),
            [s.shape for s in row_shapes],
        ),
    )
    results = []
    for stack, shape, (_, dims) in zip(stacks, row_shapes, rows, strict=True):
        flat = stack.concat() if target.can(Can.TENSOR_LISTS) else stack
        results.append(
            portable.reshape(tf.slice(flat, [1], [-1]), [steps, *(shape[axis] for axis in range(len(dims)))])
        )
    return list(state), results


def _unrolled(step: Step, count: int, state: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    rows = []
    for counter in range(count):
        _, state, made = step(tf.constant(counter), state)
        rows.append(made)
    return state, [tf.stack(column) for column in zip(*rows, strict=True)]


def _with_fixed_stacks(
    step: Step, count: int, state: list[tf.Tensor], shapes: list[Any], rows: list[tuple[Any, list[Size]]]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Write each row into a flat stack of the final size, so that LiteRT knows every shape in advance."""

    def body(counter: tf.Tensor, state: list[tf.Tensor], stacks: list[tf.Tensor]) -> tuple:
        _, state, made = step(counter, list(state))
        start = tf.stack([counter, 0])
        written = (
            xla.dynamic_update_slice(stack, tf.reshape(row, [1, stack.shape[1]]), start)
            for stack, row in zip(stacks, made, strict=True)
        )
        return counter + 1, state, [tf.reshape(new, old.shape) for new, old in zip(written, stacks, strict=True)]

    stacks = [tf.zeros([count, sizes.product(dims)], dtype) for dtype, dims in rows]
    invariants = (tf.TensorShape([]), [tf.TensorShape(shape) for shape in shapes], [stack.shape for stack in stacks])
    _, state, stacks = tf.while_loop(
        lambda counter, *_: counter < count, body, (tf.constant(0), state, stacks), invariants
    )
    return list(state), [tf.reshape(stack, [count, *dims]) for stack, (_, dims) in zip(stacks, rows, strict=True)]


def _rows(op: Op, outputs: Sequence[gs.Tensor]) -> list[tuple[Any, list[Size]]]:
    infos: list[Info] = [op.scope.analysis.info(tensor) for tensor in outputs]
    if any(info.shape is None or info.dtype is None for info in infos):
        raise UnknownError
    return [
        (
            op.target.working_dtype(info.dtype),
            [op.scope.dim(dim) if op.scope.knows(dim) else 0 for dim in info.shape or ()],
        )
        for info in infos
    ]


def _invariants(op: Op, inputs: Sequence[gs.Tensor]) -> list[Any]:
    return [op.scope.analysis.info(tensor).static_shape for tensor in inputs]


@lowers("Loop")
def loop(op: Op) -> Any:
    body, carried = op.attr("body"), len(op.node.inputs) - 2

    def step(counter: tf.Tensor, state: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        going, *results = _run(
            op, body, [portable.cast(counter, op.target.working_dtype("int64")), tf.constant(True), *state]
        )
        return going if op.has(1) else True, results[:carried], results[carried:]

    # The analysis gives a stack a static length only if the loop cannot stop early.
    lengths = [(op.scope.analysis.info(tensor).shape or [None])[0] for tensor in op.node.outputs[carried:]]
    may_stop = op.has(1) and not any(isinstance(length, int) for length in lengths)
    state, stacks = iterate(
        op.target, step, op.ints(0)[0] if op.has(0) else 2**30, op.input(1) if may_stop else True,
        [op.input(index + 2) for index in range(carried)], _invariants(op, body.inputs[2:]),
        _rows(op, body.outputs[1 + carried :]), may_unroll=False,
    )  # fmt: skip
    return state + stacks


@lowers("Scan")
def scan(op: Op) -> Any:
    body, scanned = op.attr("body"), op.attr("num_scan_inputs")
    carried = len(op.node.inputs) - scanned
    axes = [axis % op.rank(carried + i) for i, axis in enumerate(op.attr("scan_input_axes") or [0] * scanned)]
    count, sources = op.dims(carried)[axes[0]], [op.input(carried + index) for index in range(scanned)]
    backwards = op.attr("scan_input_directions") or [0] * scanned

    def step(counter: tf.Tensor, state: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        rows = [
            portable.gather(op.target, x, count - 1 - counter if back else counter, axis)
            for x, axis, back in zip(sources, axes, backwards, strict=True)
        ]
        results = _run(op, body, [*state, *rows])
        return True, results[:carried], results[carried:]

    initial = [op.input(index) for index in range(carried)]
    shapes, rows = _invariants(op, body.inputs[:carried]), _rows(op, body.outputs[carried:])
    state, stacks = iterate(op.target, step, count, True, initial, shapes, rows, may_unroll=False)
    results: list[Any] = list(state)
    for index, stack in enumerate(stacks):
        if (op.attr("scan_output_directions") or [0] * len(stacks))[index]:
            stack = portable.slice_axis(op.target, stack, 0, count - 1, count, -1)
        order = list(range(1, stack.shape.rank))
        order.insert((op.attr("scan_output_axes") or [0] * len(stacks))[index] % stack.shape.rank, 0)
        results.append(LazyTensor(stack).transposed(order))
    return results
