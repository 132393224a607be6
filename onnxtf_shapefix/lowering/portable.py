"""Tensor operations in the forms that every runtime gets right. docs/runtimes.md lists the faults avoided here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from ..ir.capabilities import Can
from . import sizes
from .sizes import Size, dims_of, vector
from .target import Target

_STOP_TRANSPOSES = ("BatchMatMulV2", "ConcatV2", "GatherV2", "MatMul", "Placeholder", "Reshape", "Slice")


def reshape(x: tf.Tensor, dims: Sequence[Size]) -> tf.Tensor:
    if sizes.is_static(*dims) and x.shape.is_fully_defined() and x.shape.as_list() == list(dims):
        return x
    return tf.reshape(x, constant_target(dims) or vector(dims))


def constant_target(dims: Sequence[Any]) -> list[int] | None:
    """With one dynamic dim and no empty static one, -1 is never ambiguous, and XNNPACK can take the Reshape over."""
    static = [dim for dim in dims if isinstance(dim, int)]
    return (
        [dim if isinstance(dim, int) else -1 for dim in dims] if len(static) == len(dims) - 1 and all(static) else None
    )


def cast(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    if x.dtype == dtype:
        return x
    if x.dtype == tf.uint64:  # LiteRT's Cast does not know it
        return cast(tf.bitcast(x, tf.int64), dtype)
    if tf.as_dtype(dtype) == tf.uint64:
        return tf.bitcast(cast(x, tf.int64), tf.uint64)
    # TF.js's wasm Cast to bool leaves a 2 as a 2.
    return tf.not_equal(x, tf.zeros([], x.dtype)) if tf.as_dtype(dtype) == tf.bool else tf.cast(x, dtype)


def wrap(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    """Overflow as the narrow integer type would, though the value is held in a wider one."""
    if dtype is None or dtype.kind not in "iu" or dtype.itemsize >= x.dtype.size:
        return x
    low = int(np.iinfo(dtype).min)
    return tf.math.floormod(x - low, 1 << 8 * dtype.itemsize) + low


def via(dtype: Any, function: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
    """Compute in another type, for a kernel that lacks this one."""
    return cast(function(*(cast(x, dtype) for x in operands)), operands[0].dtype)


def at_least_one_slice(target: Target, x: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
    """Give each of these axes, by default all, one slice of zeros if it is empty."""
    missing = [1 - sizes.minimum(dim, 1) if axes is None or at in axes else 0 for at, dim in enumerate(dims_of(x))]
    padded = pad(target, x, [(0, count) for count in missing], tf.zeros([], x.dtype), may_be_empty=True)
    padded.set_shape([size or None for size in x.shape])
    return padded


def pad_empty_axes(target: Target, x: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
    """`at_least_one_slice`, if the node at hand needs it in this runtime. `unpad` takes the slices off again."""
    return at_least_one_slice(target, x, axes) if target.pads_empty_tensors else x


def unpad(target: Target, x: tf.Tensor, dims: Sequence[Size]) -> tf.Tensor:
    for axis, dim in enumerate(dims) if target.pads_empty_tensors else ():
        if not isinstance(dim, int) or dim != x.shape[axis]:
            x = slice_axis(target, x, axis, 0, dim)
    return x


def _after_padding(target: Target) -> Target:
    return replace(target, sees_empty_tensors=False)


def transpose(target: Target, x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    if list(order) == sorted(order):
        return x
    if target.pads_empty_tensors and x.shape.rank is not None:
        dims = dims_of(x)
        return unpad(
            target, transpose(_after_padding(target), pad_empty_axes(target, x), order), [dims[a] for a in order]
        )
    if target.in_subgraph and x.shape.rank and not x.shape.is_fully_defined() and x.op.type not in _STOP_TRANSPOSES:
        # LiteRT's converter would move the transpose past x's producer, and its permutation out of other users' reach.
        x = tf.reshape(x, vector(dims_of(x)))
    if len(order) <= 5 or target.can(Can.HIGH_RANKS):
        return tf.transpose(x, order)
    # Bring one axis at a time to its place, at rank 4.
    dims, current = dims_of(x), list(range(len(order)))
    for place, axis in enumerate(order):
        if (found := current.index(axis)) != place:
            groups = (current[:place], current[place:found], [axis], current[found + 1 :])
            x = tf.transpose(reshape(x, [sizes.product([dims[a] for a in group]) for group in groups]), [0, 2, 1, 3])
            current.insert(place, current.pop(found))
    return reshape(x, [dims[axis] for axis in order])


def along(target: Target, x: tf.Tensor, axis: int, function: Callable[[tf.Tensor, int], tf.Tensor]) -> tf.Tensor:
    """Apply a function that changes one axis, at rank 3 if the tensor has too many."""
    if x.shape.rank <= target.max_rank():
        return function(x, axis)
    dims = dims_of(x)
    result = function(reshape(x, [sizes.product(dims[:axis]), dims[axis], sizes.product(dims[axis + 1 :])]), 1)
    return reshape(result, [*dims[:axis], dims_of(result)[1], *dims[axis + 1 :]])


def slice_axis(target: Target, x: tf.Tensor, axis: int, start: Size, length: Size, step: int = 1) -> tf.Tensor:
    """StridedSlice is avoided: LiteRT reads an end of 0 as "all", and TF.js misreads strides."""
    if step != 1:
        return gather(target, x, tf.range(length) * step + start, axis)

    def take(x: tf.Tensor, axis: int) -> tf.Tensor:
        before, after = axis, x.shape.rank - axis - 1
        result = tf.slice(
            x, vector([*[0] * before, start, *[0] * after]), vector([*[-1] * before, length, *[-1] * after])
        )
        result.set_shape([*x.shape[:axis], *sizes.static_part([length]), *x.shape[axis + 1 :]])
        return result

    return along(target, x, axis, take)


def gather(target: Target, x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    result = tf.gather(x, indices, axis=axis)
    if not target.can(Can.CHECKED_GATHER):  # its wasm Gather gives an empty result the wrong shape
        dims = dims_of(x)
        return tf.reshape(result, vector([*dims[:axis], *dims_of(indices), *dims[axis + 1 :]]))
    return result


def concat(parts: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(list(parts), axis)


def broadcast_to(target: Target, x: tf.Tensor, dims: Sequence[Size], own: Sequence[Size] | None = None) -> tf.Tensor:
    """Passing x's `own` dims shows which of them are the very sizes wanted."""
    own = [*[1] * (len(dims) - x.shape.rank), *(dims_of(x) if own is None else own)]
    if target.can(Can.BROADCAST_TO) and len(dims) <= 5:
        return tf.broadcast_to(x, vector(dims))
    # Tile copes with empty tensors, which LiteRT's BroadcastTo does not.
    repeats = [
        new if sizes.equals(old, 1) else 1 if isinstance(old, int) or old is new else new // tf.maximum(old, 1)
        for old, new in zip(own, dims, strict=True)
    ]
    return tf.reshape(tile(target, reshape(x, own), repeats), vector(dims))


def tile(target: Target, x: tf.Tensor, repeats: Sequence[Size]) -> tf.Tensor:
    axes = [axis for axis, count in enumerate(repeats) if not sizes.equals(count, 1)]
    if axes and len(repeats) <= target.max_rank():
        return tf.tile(x, vector(repeats))
    for axis in axes:
        x = along(target, x, axis, lambda y, at, n=repeats[axis]: tf.tile(y, vector([1, n, 1])))  # type: ignore[misc]
    return x


def elementwise(target: Target, function: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
    """Broadcast by hand, and work on flat tensors, past the rank that the kernels broadcast at."""
    ranks = [x.shape.rank for x in operands]
    if None in ranks or max(ranks) <= target.max_rank():
        return function(*operands)
    dims = sizes.broadcast_dims(*map(dims_of, operands))
    flat = [tf.reshape(broadcast_to(target, x, dims), [-1]) if x.shape.rank else x for x in operands]
    return reshape(function(*flat), dims)


def select(target: Target, condition: tf.Tensor, chosen: Any, otherwise: Any) -> tf.Tensor:
    dtype = (chosen if tf.is_tensor(chosen) else otherwise).dtype
    operands = condition, tf.convert_to_tensor(chosen, dtype), tf.convert_to_tensor(otherwise, dtype)
    if dtype == tf.bool:  # SelectV2 on bools corrupts TF.js's wasm heap
        return elementwise(target, lambda c, a, b: (c & a) | (~c & b), *operands)
    return elementwise(target, tf.where, *operands)


def pad(
    target: Target, x: tf.Tensor, amounts: Sequence[tuple[Size, Size]], value: Any = 0, may_be_empty: bool = False
) -> tf.Tensor:
    """Constant padding; the amounts are not negative."""
    axes = [axis for axis, pair in enumerate(amounts) if not all(sizes.equals(amount, 0) for amount in pair)]
    flat = [amount for pair in amounts for amount in pair]
    plain = (
        sizes.is_static(*flat)
        and x.dtype.is_floating
        and len(amounts) <= 4
        and not tf.is_tensor(value)
        and not may_be_empty
    )
    if axes and (target.can(Can.DYNAMIC_PAD) and len(amounts) <= 6 or plain):
        return tf.pad(x, tf.reshape(vector(flat), [-1, 2]) if not plain else amounts, constant_values=value)
    for axis in axes:
        dims = dims_of(x)
        filler = tf.convert_to_tensor(value, x.dtype) if not tf.is_tensor(value) else value
        before, after = (
            [] if sizes.equals(n, 0) else [tf.fill(vector([*dims[:axis], n, *dims[axis + 1 :]]), filler)]
            for n in amounts[axis]
        )
        x = concat([*before, x, *after], axis)
    return x


def matmul(target: Target, a: tf.Tensor, b: tf.Tensor, flip_b: bool = False, aligned: bool = False) -> tf.Tensor:
    """`flip_b`: b's last two axes are swapped. `aligned`: the batch axes are known to be equal."""
    if target.pads_empty_tensors:
        left, right = dims_of(a), dims_of(b)
        product = matmul(_after_padding(target), pad_empty_axes(target, a), pad_empty_axes(target, b), flip_b, aligned)
        batch = sizes.broadcast_dims(left[:-2], right[:-2])
        return unpad(target, product, [*batch, left[-2], right[-2 if flip_b else -1]])
    rank = max(a.shape.rank, b.shape.rank)
    if not a.dtype.is_floating and not target.can(Can.INTEGER_MATMUL):  # float32 would round past 2**24
        terms = elementwise(target, tf.multiply, tf.expand_dims(a, -2 if flip_b else -1), tf.expand_dims(b, -3))
        inner = rank if flip_b else rank - 1
        return tf.squeeze(reduce(target, tf.reduce_sum, terms, [inner]), inner)
    if rank == 2 or (rank <= target.max_rank() and (aligned or target.can(Can.BROADCAST_MATMUL))):
        return tf.matmul(a, b, transpose_b=flip_b)
    # TF.js broadcasts batch axes wrongly, and silently.
    left, right = dims_of(a), dims_of(b)
    batch = sizes.broadcast_dims(left[:-2], right[:-2])
    a, b = (
        reshape(broadcast_to(target, x, [*batch, *dims[-2:]]), [sizes.product(batch), *dims[-2:]])
        for x, dims in ((a, left), (b, right))
    )
    return reshape(tf.matmul(a, b, transpose_b=flip_b), [*batch, left[-2], right[-2 if flip_b else -1]])


def reduce(target: Target, function: Callable[..., tf.Tensor], x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """A reduction that keeps its axes. An empty one among them counts as a single 0."""
    if target.pads_empty_tensors:
        dims = [1 if axis in axes else dim for axis, dim in enumerate(dims_of(x))]
        return unpad(target, reduce(_after_padding(target), function, pad_empty_axes(target, x), axes), dims)
    if x.shape.rank <= target.max_rank():
        return function(x, axis=list(axes), keepdims=True)
    for axis in axes:
        x = along(target, x, axis, lambda y, at: function(y, axis=at, keepdims=True))
    return x


def softmax(target: Target, x: tf.Tensor, axis: int) -> tf.Tensor:
    rank = x.shape.rank
    if target.pads_empty_tensors:
        return unpad(target, softmax(_after_padding(target), pad_empty_axes(target, x), axis), dims_of(x))
    if axis not in (-1, rank - 1):
        order = [*range(axis), rank - 1, *range(axis + 1, rank - 1), axis]
        return transpose(target, softmax(target, transpose(target, x, order), -1), order)
    if rank is None or rank <= target.max_rank():
        return tf.nn.softmax(x)
    dims = dims_of(x)
    return reshape(tf.nn.softmax(reshape(x, [sizes.product(dims[:-1]), dims[-1]])), dims)


def cumulative_sum(
    target: Target, x: tf.Tensor, axis: int, exclusive: bool = False, reverse: bool = False
) -> tf.Tensor:
    sums = along(target, pad_empty_axes(target, x), axis, lambda y, at: tf.cumsum(y, at, exclusive, reverse))
    return unpad(target, sums, dims_of(x))


def top_k(target: Target, x: tf.Tensor, count: Size) -> list[tf.Tensor]:
    """The largest values along the last axis, and their positions. LiteRT aborts when asked for none."""
    results = tf.math.top_k(pad_empty_axes(target, x), sizes.maximum(count, 1) if target.pads_empty_tensors else count)
    return [unpad(target, result, [*dims_of(x)[:-1], count]) for result in results]


def true_positions(x: tf.Tensor) -> tf.Tensor:
    return cast(tf.where(cast(x, tf.bool)), tf.int32)


def positions(length: Size, axis: int, rank: int) -> tf.Tensor:
    """0, 1, 2, ... along one axis of a tensor whose other axes are 1."""
    return reshape(tf.range(length), [*[1] * axis, length, *[1] * (rank - axis - 1)])


def checked_zero(target: Target, violations: tf.Tensor, rule: str) -> tf.Tensor:
    """Return an int32 zero whose computation fails unless `violations` is 0. Only TensorFlow can state the `rule`."""
    name = "input_is_out_of_bounds"
    if target.can(Can.CHECKED_GATHER) and not target.can(Can.ASSERT):  # in LiteRT, this has its shape before it runs
        return tf.gather([0], violations, name=name)
    # TF.js has no Assert, and XLA ignores it. A Reshape to the wrong size is the one failure that all report.
    with tf.control_dependencies([assertion(tf.equal(violations, 0), rule)] if target.can(Can.ASSERT) else []):
        return tf.reshape(tf.range(tf.minimum(violations, 1) + 1), [], name=name)


def assertion(condition: tf.Tensor, rule: str) -> tf.Operation:
    return tf.raw_ops.Assert(condition=condition, data=[f"the model requires that {rule}"])


def zero_unless_any(target: Target, faults: tf.Tensor, rule: str = "each index is in range") -> tf.Tensor:
    """`checked_zero` for a boolean tensor. A 0 is appended first: over nothing, LiteRT and TF.js sum to garbage."""
    count = tf.reduce_sum(tf.concat([tf.cast(tf.reshape(faults, [-1]), tf.int32), [0]], 0))
    return checked_zero(target, count, rule)


def clamp(x: Any, low: Any, high: Any) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, low), high)


def total(terms: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a + b, terms)
