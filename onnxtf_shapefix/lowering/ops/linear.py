"""Matrix products."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...analysis.shapes.rules.layers import einsum_labels
from ...ir.capabilities import Can
from .. import portable, sizes
from ..op import Op, lowers
from ..scope import LazyTensor, Scope
from ..sizes import Size, dims_of

_SWAP = (1, 0)


def project(scope: Scope, rows: tf.Tensor, weights: LazyTensor) -> tf.Tensor:
    """A matrix times a matrix, with a constant one stored the way that the runtime multiplies fastest."""
    embedding = weights.array is not None and any(node.op == "Gather" for node in weights.source.outputs)
    if embedding and scope.target.can(Can.FAST_LEFT_WEIGHTS) and weights.order == _SWAP:
        # A tied weight is stored once. Without oneDNN, transposing it as the right operand takes three times as long.
        return tf.transpose(tf.matmul(scope.tensor(LazyTensor(weights.source)), rows, transpose_b=True))
    flip = weights.order == _SWAP if weights.array is None else scope.target.can(Can.PACK_WEIGHTS)
    return portable.matmul(scope.target, rows, scope.tensor(weights.transposed(_SWAP) if flip else weights), flip)


def multiply(op: Op, left: tf.Tensor, right: LazyTensor) -> tf.Tensor:
    left_dims, right_dims = op.dims(), op.dims(1)
    if len(right_dims) == 2:
        rows = left if len(left_dims) == 2 else portable.reshape(left, [sizes.product(left_dims[:-1]), left_dims[-1]])
        product = project(op.scope, rows, right)
        return product if len(left_dims) == 2 else portable.reshape(product, [*left_dims[:-1], right_dims[1]])
    rank = len(right_dims)
    flip = right.order == (*range(rank - 2), rank - 1, rank - 2) and op.target.can(Can.FAST_TRANSPOSED_MATMUL)
    b = op.scope.tensor(LazyTensor(right.source) if flip else right)
    a, b = tf.expand_dims(left, 0) if len(left_dims) == 1 else left, tf.expand_dims(b, 1) if rank == 1 else b
    shapes = op.context.info().shape, op.context.info(1).shape
    aligned = shapes[0] is not None and shapes[1] is not None and shapes[0][:-2] == shapes[1][:-2]
    product = portable.matmul(op.target, a, b, flip, aligned)
    vector_axes = [-2] * (len(left_dims) == 1) + [-1] * (rank == 1)
    return tf.squeeze(product, [axis % product.shape.rank for axis in vector_axes]) if vector_axes else product


@lowers("MatMul")
def matmul(op: Op) -> Any:
    return multiply(op, op.input(), op.value(1))


@lowers("Gemm")
def gemm(op: Op) -> Any:
    left, right = (op.value(i).transposed(_SWAP) if op.attr(f"trans{n}") else op.value(i) for i, n in enumerate("AB"))

    def scaled(x: tf.Tensor, factor: float) -> tf.Tensor:
        return (
            x
            if factor == 1
            else x * factor
            if x.dtype.is_floating
            else portable.via(tf.float32, lambda y: y * factor, x)
        )

    result = scaled(project(op.scope, op.scope.tensor(left), right), op.attr("alpha", 1.0))
    if not op.has(2) or op.attr("beta", 1.0) == 0:
        return result
    return result + scaled(op.input(2), op.attr("beta", 1.0))


@lowers("Einsum")
def einsum(op: Op) -> Any:
    """Spelled out as transposes and products: only full TensorFlow has Einsum."""
    terms, wanted = einsum_labels(op.context)
    if any(len(set(term)) < len(term) for term in terms):
        return tf.einsum(f"{','.join(terms)}->{wanted}", *op.inputs())
    operands = list(zip(op.inputs(), terms, strict=True))
    x, labels = operands.pop(0)
    while operands:
        y, other = operands.pop(0)
        later = wanted + "".join(term for _, term in operands)
        x, labels = _contract(
            op, *_sum_out(op, x, labels, later + other), *_sum_out(op, y, other, later + labels), later
        )
    x, labels = _sum_out(op, x, labels, wanted)
    return LazyTensor(x).transposed([labels.index(letter) for letter in wanted])


def _sum_out(op: Op, x: tf.Tensor, labels: str, needed: str) -> tuple[tf.Tensor, str]:
    axes = [axis for axis, letter in enumerate(labels) if letter not in needed]
    kept = "".join(letter for letter in labels if letter in needed)
    return tf.squeeze(portable.reduce(op.target, tf.reduce_sum, x, axes), axes) if axes else x, kept


def _contract(op: Op, x: tf.Tensor, left: str, y: tf.Tensor, right: str, later: str) -> tuple[tf.Tensor, str]:
    shared = [letter for letter in left if letter in right]
    batch, summed = [c for c in shared if c in later], [c for c in shared if c not in later]
    rows, columns = [c for c in left if c not in shared], [c for c in right if c not in shared]
    size: dict[str, Size] = dict(zip(left, dims_of(x), strict=True))
    for letter, dim in zip(right, dims_of(y), strict=True):
        size[letter] = sizes.broadcast(size.get(letter, 1), dim)

    def arranged(tensor: tf.Tensor, labels: str, *groups: list[str]) -> tf.Tensor:
        full = portable.broadcast_to(op.target, tensor, [size[letter] for letter in labels])
        moved = portable.transpose(op.target, full, [labels.index(letter) for group in groups for letter in group])
        return portable.reshape(moved, [sizes.product([size[letter] for letter in group]) for group in groups])

    a, b = arranged(x, left, batch, rows, summed), arranged(y, right, batch, summed, columns)
    labels = "".join(batch + rows + columns)
    return portable.reshape(portable.matmul(op.target, a, b, aligned=True), [size[letter] for letter in labels]), labels
