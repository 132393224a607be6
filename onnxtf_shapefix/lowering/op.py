"""One node as a lowering sees it, and the table of lowerings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_graphsurgeon as gs
import tensorflow as tf

from ..analysis.shapes import expr as ex
from ..analysis.shapes.context import NodeContext, UnknownError
from ..analysis.shapes.facts import Facts
from ..analysis.shapes.info import Info
from . import portable, sizes
from .scope import LazyTensor, Order, Scope, inverse
from .sizes import Size

# A lowering gives a tensor or a LazyTensor for each output.
LOWERINGS: dict[tuple[str, str], Callable[[Op], Any]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnsupportedError(Exception):
    """This form of the operator cannot be converted; the message says which form."""


def lowers(*ops: str, domain: str = "") -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        LOWERINGS.update({(domain, op): function for op in ops})
        return function

    return decorate


class Op:
    """With a `layout`, operands are handed over before that transpose, and it is still pending on the result."""

    def __init__(self, node: gs.Node, scope: Scope, layout: Order | None = None) -> None:
        self.node, self.scope, self.layout, self.target = node, scope, layout, scope.target
        self.context = scope.analysis.context(node)
        self.attr, self.has = self.context.attr, self.context.has

    @property
    def result(self) -> Info:
        return self.scope.analysis.info(self.node.outputs[0])

    @property
    def dtype(self) -> np.dtype:
        """The type in which the first output is computed."""
        return self.target.working_dtype(self.result.dtype)

    def value(self, index: int = 0) -> LazyTensor:
        return self.scope.value(self.node.inputs[index])

    def input(self, index: int = 0) -> tf.Tensor:
        value = self.value(index)
        if self.layout is None or (ex.product(self.context.shape(index)) == 1 and not value.order):
            return self.scope.tensor(value)
        if (array := value.array) is not None:
            value = LazyTensor(
                gs.Constant(value.source.name, np.expand_dims(array, tuple(range(len(self.layout) - array.ndim))))
            )
        return self.scope.tensor(value.transposed(inverse(self.layout)), inline=array is not None)

    def inputs(self) -> list[tf.Tensor]:
        return [self.input(index) for index in range(len(self.node.inputs)) if self.has(index)]

    def axis(self, default: int = 0) -> int:
        axis = self.attr("axis", default) % self.rank()
        return int(self.layout[axis] if self.layout else axis)

    def rank(self, index: int = 0) -> int:
        shape = self.context.info(index).shape
        if (rank := self.input(index).shape.rank if shape is None else len(shape)) is None:
            raise UnknownError
        return int(rank)

    def dims(self, index: int = 0) -> list[Size]:
        """An operand's dims: from the analysis where it knows them, else read at run time."""
        shape = self.context.info(index).shape
        if shape is not None and self.scope.knows(*shape):
            return [self.scope.dim(dim) for dim in shape]
        self.rank(index)
        return sizes.dims_of(self.scope.tensor(self.value(index)))

    def run_time_context(self) -> NodeContext:
        """A context in which any formula of the first operand's dims can be computed, even if the data decide them."""
        context = self.context
        shape = tuple(
            dim if ex.is_known(dim) else ex.symbol(f"{ex.UNKNOWN}:{self.node.name}:axis{axis}")
            for axis, dim in enumerate(context.shape())
        )
        self.scope.record_lengths(self.value(), shape)
        inputs = [replace(context.info(), shape=shape), *context.inputs[1:]]
        return NodeContext(self.node, inputs, Facts(context.facts.order, context.facts), context.opset)

    def result_dims(self) -> list[Size] | None:
        shape = self.result.shape
        return [self.scope.dim(dim) for dim in shape] if shape is not None and self.scope.knows(*shape) else None

    def ints(self, index: int) -> list[Size]:
        """The elements of a short integer operand, clamped to where webgl's floats still behave."""
        limit, elements = 2**30, self.context.info(index).elements()
        if elements is not None and self.scope.knows(*elements):
            return [max(-limit, min(e, limit)) if isinstance(e, int) else self.scope.dim(e) for e in elements]
        count = self.input(index).shape.num_elements()
        if count is None:
            raise UnknownError
        flat = portable.cast(tf.maximum(tf.minimum(tf.reshape(self.input(index), [-1]), limit), -limit), tf.int32)
        return [flat[position] for position in range(count)]

    def wants(self, index: int) -> bool:
        return index < len(self.node.outputs) and bool(self.node.outputs[index].name)
