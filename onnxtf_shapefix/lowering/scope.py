"""The TensorFlow values of one ONNX graph, made when first asked for."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import tensorflow as tf

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..analysis.shapes.expr import Atom, AtomKind, Dim
from ..analysis.shapes.info import Info
from ..errors import ConversionError
from ..ir.limits import WEIGHT_BYTES
from ..ir.model import all_nodes
from ..ir.packed import PackedWeight
from . import portable, sizes
from .sizes import Size
from .target import Target

Order = tuple[int, ...]
_LARGE_FACTOR = 256  # a smaller one overflows only with a dim of over 8 million


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor or a constant, with a transpose pending on it. Pending transposes compose, and so cancel."""

    source: Any  # tf.Tensor or gs.Constant
    order: Order | None = None

    def transposed(self, order: Sequence[int]) -> LazyTensor:
        combined = tuple(self.order[axis] for axis in order) if self.order else tuple(order)
        return LazyTensor(self.source, None if list(combined) == sorted(combined) else combined)

    @property
    def array(self) -> Any:
        """A constant's array or PackedWeight; None for a tensor."""
        if not isinstance(self.source, gs.Constant):
            return None
        return self.source.values.transpose(self.order) if self.order else self.source.values


def inverse(order: Sequence[int]) -> Order:
    return tuple(int(axis) for axis in np.argsort(order))


@dataclass(frozen=True)
class Precautions:
    """What was decided from the whole model, before any node is lowered."""

    rounded_casts: Collection[str] = ()  # by the names of their results
    checked_for_overflow: Collection[str] = ()  # by the names of the nodes
    nonempty_dims: Collection[str] = ()  # input dims that no convolution or pooling sees at 0


class Scope:
    def __init__(self, analysis: Analysis, target: Target, outer: Scope | None = None) -> None:
        self.analysis = analysis
        self.target = replace(target, in_subgraph=True) if outer else target
        self.precautions: Precautions = outer.precautions if outer else Precautions()
        self.values: ChainMap[str, LazyTensor] = outer.values.new_child() if outer else ChainMap()
        self.dims: ChainMap[Dim, Size] = outer.dims.new_child() if outer else ChainMap()
        # Lengths that depend on the data, each with the tensor and the axis to read it from.
        self._data_dependent: ChainMap[Dim, tuple[tf.Tensor, int]] = (
            outer._data_dependent.new_child() if outer else ChainMap()
        )
        self.guarded: set[str] = set(outer.guarded) if outer else set()
        self._cache: ChainMap[Hashable, tuple[Any, Any]] = outer._cache.new_child() if outer else ChainMap()
        self._numbers: dict[str, int] = (
            outer._numbers if outer else {node.name: i for i, node in enumerate(all_nodes(analysis.model.graph))}
        )

    def number(self, node: gs.Node) -> int:
        return self._numbers[node.name]

    def define(self, tensor: gs.Tensor, value: LazyTensor) -> None:
        self.values[tensor.name] = value
        if value.array is None:
            self.record_lengths(value, self.analysis.info(tensor).shape or ())

    def record_lengths(self, value: LazyTensor, shape: Sequence[Dim]) -> None:
        """The first tensor to have a length that depends on the data tells that length to all that follow."""
        for axis, dim in enumerate(shape):
            if not self.knows(dim):
                self._data_dependent[dim] = value.source, value.order[axis] if value.order else axis

    def knows(self, *dims: Dim) -> bool:
        """Whether `dim` can give these, from the inputs and the tensors defined so far."""
        return all(
            ex.is_known(dim) or dim in self._data_dependent or all(map(self._knows_atom, ex.outer_atoms(dim)))
            for dim in dims
        )

    def _knows_atom(self, atom: Atom) -> bool:
        if atom.expr in self._data_dependent:
            return True
        return ex.is_known(atom.expr) if atom.kind == AtomKind.SYMBOL else self.knows(*atom.args)

    def computes(self, info: Info) -> bool:
        """Whether a tensor is shape arithmetic that can be made from dims, without its node."""
        return info.holds_sizes and self.knows(*info.elements() or [])

    def value(self, tensor: gs.Tensor) -> LazyTensor:
        if tensor.name not in self.values:
            info = self.analysis.info(tensor)
            if self.computes(info) and info.value is not None:
                flat = self._checked_vector(info.elements() or [])
                result = portable.cast(portable.reshape(flat, info.value.shape), self.target.working_dtype(info.dtype))
                self.values[tensor.name] = LazyTensor(result)
            else:
                constant = tensor if isinstance(tensor, gs.Constant) else gs.Constant(tensor.name, info.constant)
                self.values[tensor.name] = LazyTensor(constant)
        return self.values[tensor.name]

    def tensor(self, value: LazyTensor, inline: bool = False) -> tf.Tensor:
        """`inline` keeps even a large constant in the graph, where LiteRT's converter must see it."""
        key = (id(value.source), value.order, inline)
        if key not in self._cache:
            self._cache[key] = value.source, self._make(value, inline)
        return self._cache[key][1]

    def _make(self, value: LazyTensor, inline: bool) -> tf.Tensor:
        array = value.array
        if array is None:
            return portable.transpose(self.target, value.source, value.order) if value.order else value.source
        if isinstance(array, PackedWeight):
            if self.target.bind_weight and not inline:
                return self.target.bind_weight(f"{value.source.name}{value.order or ''}", array)
            array = np.asarray(array)
        dtype = self.target.working_dtype(array.dtype)
        if array.dtype.kind in "iu" and array.size and array.dtype.itemsize > dtype.itemsize:
            limits = np.iinfo(dtype)
            if array.min() < limits.min or array.max() > limits.max:
                raise ConversionError(f"the constant {value.source.name!r} does not fit this runtime's 32-bit integers")
        if self.target.bind_weight is None or inline or array.nbytes < WEIGHT_BYTES or array.dtype.kind in "OUS":
            return tf.constant(array.astype(dtype))
        if array.dtype == np.uint8 or array.dtype == np.int8:  # quantised weights stay small on disk
            return portable.cast(self.target.bind_weight(f"{value.source.name}{value.order or ''}", array), dtype)
        return self.target.bind_weight(f"{value.source.name}{value.order or ''}", array.astype(dtype, copy=False))

    def dim(self, dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim
        if dim in self._data_dependent and dim not in self.dims:
            source, axis = self._data_dependent[dim]
            self.dims[dim] = tf.shape(source)[axis]
        if dim not in self.dims:
            terms = [
                sizes.product([*map(self._atom, monomial), coefficient])
                for monomial, coefficient in ex.ordered_terms(dim)
            ]
            self.dims[dim] = portable.total(terms)
        return self.dims[dim]

    def vector(self, dims: Sequence[Dim]) -> tf.Tensor:
        key = tuple(dims)
        if key not in self._cache:
            self._cache[key] = None, sizes.vector([self.dim(dim) for dim in dims])
        return self._cache[key][1]

    def _checked_vector(self, dims: Sequence[Dim]) -> tf.Tensor:
        """Compute formulas of dims that are used as data. No tensor's size limits those, so they may overflow."""
        formulas = dict.fromkeys([*dims, *(arg for dim in dims for atom in sorted(ex.atoms(dim)) for arg in atom.args)])
        risky = [
            (monomial, coefficient)
            for formula in formulas
            for monomial, coefficient in ex.ordered_terms(formula)
            if len(monomial) > 2 or (monomial and abs(coefficient) >= _LARGE_FACTOR)
        ]
        if not risky:
            return self.vector(dims)
        terms = [
            sizes.product([tf.cast(self._atom(atom), tf.float32) for atom in monomial]) * float(coefficient)
            for monomial, coefficient in risky
        ]
        overflows = tf.abs(tf.stack(terms)) >= 2.0**31
        return self.vector(dims) + portable.zero_unless_any(self.target, overflows, "formulas of sizes fit 32 bits")

    def forget_dims(self, symbols: dict[Dim, Size]) -> None:
        """Start again from new values for the input dims."""
        self.dims = ChainMap(symbols)
        self._cache = ChainMap({key: made for key, made in self._cache.items() if made[0] is not None})

    def _atom(self, atom: Atom) -> Size:
        if atom.expr in self._data_dependent:
            return self.dim(atom.expr)
        if atom.expr not in self.dims:
            args = [self.dim(arg) for arg in atom.args]
            if atom.kind == AtomKind.DIV:
                safe = sizes.maximum(args[1], 1) if self.analysis.facts.at_least(atom.args[1]) else args[1]
                self.dims[atom.expr] = args[0] // safe
            else:
                self.dims[atom.expr] = reduce(sizes.minimum if atom.kind == AtomKind.MIN else sizes.broadcast, args)
        return self.dims[atom.expr]
