"""Sizes that are Python ints where they are static, and int32 scalars where they are not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Size: TypeAlias = Any  # int | tf.Tensor


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def equals(size: Size, number: int) -> bool:
    return isinstance(size, int) and size == number


def dims_of(tensor: tf.Tensor) -> list[Size]:
    static = tensor.shape.as_list()
    if None not in static:
        return list(static)
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(static)]


def product(sizes: Sequence[Size]) -> Size:
    result: Size = 1
    for size in sorted(sizes, key=lambda size: not isinstance(size, int)):
        result = size if equals(result, 1) else result * size
    return result


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if is_static(a, b) else tf.minimum(a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if is_static(a, b) else tf.maximum(a, b)


def broadcast(a: Size, b: Size) -> Size:
    if equals(a, 1) or a is b:
        return b
    if isinstance(a, int) or equals(b, 1):
        return a
    return b if isinstance(b, int) else tf.maximum(a, b) * tf.minimum(tf.minimum(a, b), 1)


def broadcast_dims(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = broadcast(result[axis], size)
    return result


def vector(sizes: Sequence[Size]) -> tf.Tensor:
    return tf.constant(list(sizes), tf.int32) if is_static(*sizes) else tf.stack(list(sizes))


def static_part(sizes: Sequence[Size]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in sizes]
