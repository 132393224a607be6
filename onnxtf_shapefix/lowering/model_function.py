"""A whole model as a function from named TensorFlow tensors to named TensorFlow tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_graphsurgeon as gs
import tensorflow as tf

from ..analysis.empty_inputs import nonempty_dims
from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import analyse
from ..ir.capabilities import Can
from ..ir.model import Model
from ..ir.signature import Signature, to_channels_last
from ..passes.masks import soften_masks
from . import ops, overflow, portable, sizes  # noqa: F401  (importing the lowerings registers them)
from .dispatch import lower_graph
from .functions import expand_functions
from .narrowing import casts_that_round, overflowing_nodes
from .scope import LazyTensor, Precautions, Scope, inverse
from .support import require_support
from .target import Target


class GraphBuilder:
    """Build a model's TensorFlow graph. It takes over the model, which must have been through `fix_model`."""

    def __init__(self, model: Model, signature: Signature, target: Target) -> None:
        if not target.can(Can.LOWEST_FLOAT_MASKS):
            soften_masks(model)
        self.analysis = analyse(model)
        while expand_functions(self.analysis):
            require_support(model)
            self.analysis = analyse(model)
        self.signature = signature
        self.target = self._inner_target = target
        overflowing = set() if target.can(Can.INT64) else overflowing_nodes(self.analysis)
        if overflowing and target.can(Can.INT64_INSIDE):
            self._inner_target = replace(target, capabilities=target.capabilities | Can.INT64)
            overflowing = set()
        self._precautions = Precautions(
            casts_that_round(self.analysis), overflowing, nonempty_dims(self.analysis, target.capabilities)
        )

    def input_specs(self) -> dict[str, tf.TensorSpec]:
        specs = {}
        for tensor in self.analysis.model.graph.inputs:
            name, shape = self.signature.inputs[tensor.name], self.analysis.info(tensor).static_shape or []
            if tensor.name in self.signature.channels_last:
                shape = [shape[axis] for axis in to_channels_last(len(shape))]
            specs[name] = tf.TensorSpec(shape, self.target.interface_dtype(tensor.dtype), name)
        return specs

    def nonempty_axes(self) -> list[tuple[int, int]]:
        """List the axes on which a runtime without late sizes has to refuse a 0, as (position of an input, axis)."""
        names = [tensor.name for tensor in self.analysis.model.graph.inputs]
        places = (place for dim in self._precautions.nonempty_dims for place in self.analysis.dims.places[dim])
        return [(names.index(name), self._artifact_axis(name, axis)) for name, axis in places]

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        graph = self.analysis.model.graph
        sources = {tensor.name: feed[self.signature.inputs[tensor.name]] for tensor in graph.inputs}
        given = scope = self._scope(sources)
        if self._precautions.nonempty_dims and self.target.can(Can.LATE_SIZES):
            axes = self.nonempty_axes()
            for position, name in enumerate(sources):
                own = [axis for at, axis in axes if at == position]
                sources[name] = portable.at_least_one_slice(self.target, sources[name], own)
            scope = self._scope(sources)
        results = lower_graph(scope, graph, [self._input(tensor, sources[tensor.name]) for tensor in graph.inputs])
        outputs = {}
        for tensor, value in zip(graph.outputs, results, strict=True):
            value = value if scope is given else self._unpadded(given, tensor, scope.tensor(value))
            outputs[self.signature.outputs[tensor.name]] = self._output(scope, tensor, value)
        return outputs

    def _artifact_axis(self, name: str, axis: int) -> int:
        rank = len(self.analysis.dims.shapes[name])
        return inverse(to_channels_last(rank))[axis] if name in self.signature.channels_last else axis

    def _scope(self, sources: Mapping[str, tf.Tensor]) -> Scope:
        """Start a scope whose dims are read from these inputs."""
        scope = Scope(self.analysis, self._inner_target)
        scope.precautions = self._precautions
        for symbol, [(name, axis), *_] in self.analysis.dims.places.items():
            scope.dims[ex.symbol(symbol)] = sizes.dims_of(sources[name])[self._artifact_axis(name, axis)]
        return scope

    def _input(self, tensor: gs.Tensor, source: tf.Tensor) -> LazyTensor:
        source = portable.cast(source, self._inner_target.working_dtype(tensor.dtype))
        is_moved = tensor.name in self.signature.channels_last
        return LazyTensor(source, inverse(to_channels_last(source.shape.rank)) if is_moved else None)

    def _unpadded(self, given: Scope, tensor: gs.Tensor, result: tf.Tensor) -> LazyTensor:
        """Cut an output back to the size that it has for the inputs as they were given."""
        for axis, dim in enumerate(self.analysis.info(tensor).shape or ()):
            if ex.is_known(dim) and ex.symbols(dim).intersection(self._precautions.nonempty_dims):
                result = portable.slice_axis(self.target, result, axis, 0, given.dim(dim))
        return LazyTensor(result)

    def _output(self, scope: Scope, tensor: gs.Tensor, value: LazyTensor) -> tf.Tensor:
        info = self.analysis.info(tensor)
        if tensor.name in self.signature.channels_last:
            value = value.transposed(to_channels_last(len(info.shape or ())))
        result = scope.tensor(value)
        if result.dtype == tf.int64 and self._inner_target is not self.target:
            return overflow.narrowed_to_int32(self.target, result)
        return result if info.dtype is None else portable.cast(result, self.target.interface_dtype(info.dtype))
