"""A whole model as a function from named TensorFlow tensors to named TensorFlow tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import analyse
from ..ir.capabilities import Can
from ..ir.model import Model
from ..ir.signature import Signature, to_channels_last
from ..passes.masks import soften_masks
from . import ops, portable  # noqa: F401  (importing the lowerings registers them)
from .dispatch import lower_graph
from .functions import expand_functions
from .scope import LazyTensor, Scope, inverse
from .support import require_support
from .target import Target


class GraphBuilder:
    """Takes over the model, which must have been through `fix_model`."""

    def __init__(self, model: Model, signature: Signature, target: Target) -> None:
        if not target.can(Can.LOWEST_FLOAT_MASKS):
            soften_masks(model)
        self.analysis, self.signature, self.target = analyse(model), signature, target
        while expand_functions(self.analysis):
            require_support(model)
            self.analysis = analyse(model)

    def input_specs(self) -> dict[str, tf.TensorSpec]:
        specs = {}
        for tensor in self.analysis.model.graph.inputs:
            name, shape = self.signature.inputs[tensor.name], self.analysis.info(tensor).static_shape or []
            if tensor.name in self.signature.channels_last:
                shape = [shape[axis] for axis in to_channels_last(len(shape))]
            specs[name] = tf.TensorSpec(shape, self.target.interface_dtype(tensor.dtype), name)
        return specs

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        graph, scope = self.analysis.model.graph, Scope(self.analysis, self.target)
        inputs = {}
        for tensor in graph.inputs:
            source = portable.cast(feed[self.signature.inputs[tensor.name]], self.target.working_dtype(tensor.dtype))
            moved = tensor.name in self.signature.channels_last
            inputs[tensor.name] = LazyTensor(source, inverse(to_channels_last(source.shape.rank)) if moved else None)
        for symbol, [(name, axis), *_] in self.analysis.dims.places.items():
            source, axis = feed[self.signature.inputs[name]], order[axis] if (order := inputs[name].order) else axis
            scope.dims[ex.symbol(symbol)] = tf.shape(source)[axis] if source.shape[axis] is None else source.shape[axis]
        outputs = {}
        for tensor, value in zip(graph.outputs, lower_graph(scope, graph, list(inputs.values())), strict=True):
            info = self.analysis.info(tensor)
            if tensor.name in self.signature.channels_last:
                value = value.transposed(to_channels_last(len(info.shape or ())))
            result = scope.tensor(value)
            if info.dtype is not None:
                result = portable.cast(result, self.target.interface_dtype(info.dtype))
            outputs[self.signature.outputs[tensor.name]] = result
        return outputs
