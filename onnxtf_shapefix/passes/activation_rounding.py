"""Take the rounding of activations out of a quantised model, for kernels that do their own.

before   x -> DynamicQuantizeLinear -> MatMulInteger(., w) -> Cast -> Mul(., x_scale * w_scale)
after    MatMul(x, w - w_zero) -> Mul(., w_scale)      or, for a writer,   MatMul(x, DequantizeLinear(w))

before   x -> QuantizeLinear -> DequantizeLinear
after    x -> Max(lowest) -> Min(highest)              the range often stands in for a Relu

The first form of the product is for the oracle. It leaves the scale where it was, so that the second is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import Analysis, analyse
from ..ir.builder import Builder
from ..ir.model import Model, all_nodes, detach, operand, producer
from ..ir.rewrite import rewrite_nodes
from .integer_operators import is_integer_operator, spell_out

_FLOAT_FORMS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_QUANTISERS = ("DynamicQuantizeLinear", "QuantizeLinear")


@dataclass(frozen=True)
class _Product:
    node: gs.Node
    quantiser: gs.Node | None
    codes: gs.Tensor
    scale: np.ndarray
    zero: np.ndarray

    def source(self, builder: Builder) -> gs.Tensor:
        """Return the left operand, in floats."""
        if self.quantiser:
            return self.quantiser.inputs[0]
        return builder.op("DequantizeLinear", self.node.inputs[0], np.float32(1), self.node.inputs[2])


def rounds_activations(model: Model) -> bool:
    return any(node.op in (*_QUANTISERS, *_FLOAT_FORMS) or is_integer_operator(node) for node in all_nodes(model.graph))


def drop_activation_rounding(model: Model, for_oracle: bool = False) -> int:
    """Remove the rounding, and return at how many places it was."""
    if not rounds_activations(model):
        return 0
    if any(map(is_integer_operator, all_nodes(model.graph))):
        spell_out(analyse(model))
    analysis = analyse(model)

    def drop(builder: Builder, node: gs.Node) -> bool | None:
        if product := _match_product(analysis, node):
            (_scale_after if for_oracle else _scale_within)(builder, product, _take_result(node))
        elif pair := _match_pair(analysis, node):
            source, (lowest, highest) = pair
            builder.op("Min", builder.op("Max", source, lowest), highest, out=_take_result(node))
        return True if builder.built else None

    count = len(rewrite_nodes(model, drop))
    model.graph.cleanup()
    return count


def _take_result(node: gs.Node) -> gs.Variable:
    result = node.outputs[0]
    detach(node)
    return result


def _constant(analysis: Analysis, tensor: gs.Tensor | None) -> np.ndarray | None:
    return analysis.info(tensor).constant if tensor is not None and tensor.name in analysis.infos else None


def _split(node: gs.Node | None, is_first: Callable[[gs.Tensor], object]) -> tuple[gs.Tensor, gs.Tensor] | None:
    """Return the two operands of a Mul, in the order asked for."""
    if node is None or node.op != "Mul":
        return None
    left, right = node.inputs
    return (left, right) if is_first(left) else (right, left) if is_first(right) else None


def _match_product(analysis: Analysis, last: gs.Node) -> _Product | None:
    if not (terms := _split(last, lambda tensor: producer(tensor, "Cast"))):
        return None
    cast = terms[0].inputs[0]
    node = producer(cast.inputs[0], *_FLOAT_FORMS)
    if node is None or cast.attrs["to"] != onnx.TensorProto.FLOAT:
        return None
    quantiser = producer(node.inputs[0], "DynamicQuantizeLinear")
    if quantiser and operand(node, 2) is quantiser.outputs[2]:
        own_scale = quantiser.outputs[1]
        scales = _split(producer(terms[1]), lambda tensor: tensor is own_scale)
        scale = _constant(analysis, scales[1] if scales else None)
    else:  # integers from a table, whose scale is a constant too
        origin = _constant(analysis, operand(node, 2))
        quantiser, scale = None, _constant(analysis, terms[1] if origin is not None and origin.size == 1 else None)
    codes = _constant(analysis, node.inputs[1])
    if codes is None or scale is None:
        return None
    zero = _constant(analysis, node.inputs[3]) if operand(node, 3) else np.zeros([], codes.dtype)
    is_matrix = node.op == "MatMulInteger"
    if zero is None or zero.ndim > 1 or (is_matrix and codes.ndim != 2):
        return None
    by_channel = (codes.shape[1],) if is_matrix else (codes.shape[0], *[1] * (codes.ndim - 2))
    if scale.shape not in ((), (1,), by_channel):
        return None
    return _Product(node, quantiser, node.inputs[1], scale, zero)


def _scale_after(builder: Builder, product: _Product, result: gs.Variable) -> None:
    node, zero = product.node, product.zero.astype(np.float32)
    if node.op == "ConvInteger":
        zero = zero.reshape(-1, *[1] * (len(product.codes.shape) - 1))
    weights = builder.op("Sub", builder.op("Cast", product.codes, to=onnx.TensorProto.FLOAT), zero)
    unscaled = builder.op(_FLOAT_FORMS[node.op], product.source(builder), weights, **node.attrs)
    builder.op("Mul", unscaled, product.scale, out=result)


def _scale_within(builder: Builder, product: _Product, result: gs.Variable) -> None:
    node = product.node
    scale, zero = (np.array(part) for part in np.broadcast_arrays(product.scale.squeeze(), product.zero.squeeze()))
    weights = builder.op("DequantizeLinear", product.codes, scale, zero, axis=int(node.op == "MatMulInteger"))
    builder.op(_FLOAT_FORMS[node.op], product.source(builder), weights, out=result, **node.attrs)


def _match_pair(analysis: Analysis, last: gs.Node) -> tuple[gs.Tensor, list[np.ndarray]] | None:
    """Return the tensor that is rounded and restored, and the ends of its range."""
    first = producer(last.inputs[0], "QuantizeLinear") if last.op == "DequantizeLinear" else None
    if first is None or first.outputs[0].name not in analysis.infos:
        return None
    source, dtype = first.inputs[0], analysis.info(first.outputs[0]).dtype
    if dtype not in (np.int8, np.uint8, np.int16, np.uint16) or analysis.info(source).constant is not None:
        return None
    parameters = set()
    for node in (first, last):
        scale = _constant(analysis, node.inputs[1])
        zero = _constant(analysis, node.inputs[2]) if operand(node, 2) else np.zeros([])
        if scale is None or zero is None or scale.size != 1 or scale.dtype != np.float32:
            return None
        parameters.add((scale.item(), zero.item()))
    if len(parameters) > 1:
        return None
    [(step, origin)], limits = parameters, np.iinfo(dtype)
    return source, sorted(np.array((end - origin) * step, np.float32) for end in (limits.min, limits.max))
