"""Operators that draw random numbers."""

from __future__ import annotations

import onnx

from ....ir.model import numpy_type
from ..context import NodeContext, Result, rule
from ..info import Info


@rule("RandomNormal", "RandomUniform")
def of_given_shape(context: NodeContext) -> Result:
    return Info(numpy_type(context.attr("dtype", onnx.TensorProto.FLOAT)), tuple(context.attr("shape")))


@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli")
def like_operand(context: NodeContext) -> Result:
    source = context.info()
    return Info(numpy_type(context.attr("dtype")) if context.attr("dtype") else source.dtype, source.shape)


@rule("Multinomial")
def multinomial(context: NodeContext) -> Result:
    dtype = numpy_type(context.attr("dtype", onnx.TensorProto.INT32))
    return Info(dtype, (context.shape()[0], context.attr("sample_size", 1)))
