"""What onnx itself can say about a node: result types, shapes where we have no rule, and constant values."""

from __future__ import annotations

import warnings

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...errors import brief
from ...ir.model import numpy_type, onnx_type, subgraphs
from ...ir.operators import Trait, has
from ...ir.schemas import dtype_source, schema_of
from ...onnx_io.exporter import node_to_proto
from .context import NodeContext
from .info import MAX_SYMBOLIC_ELEMENTS, Info

# onnx's reference Div and Mod round integers differently from the runtimes.
_FLOAT_ONLY = {"Div", "Mod"}
_REJECTIONS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def result_dtype(context: NodeContext, index: int) -> np.dtype | None:
    source = dtype_source(context.node.op, context.node.domain, context.opset, index)
    if isinstance(source, int):
        return context.info(source).dtype if context.has(source) else None
    return source


def _onnx_inference(context: NodeContext) -> dict[str, onnx.TypeProto]:
    """Run onnx's inference on one node, with our expressions as dim names. It raises if the node is malformed."""
    node = context.node
    schema = schema_of(node.op, node.domain, context.opset)
    present = [(tensor.name, info) for tensor, info in zip(node.inputs, context.inputs, strict=False) if info]
    if schema is None or subgraphs(node) or any(info.dtype is None for _, info in present):
        return {}
    types, data = {}, {}
    for name, info in present:
        dims = None if info.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in info.shape]
        types[name] = onnx.helper.make_tensor_type_proto(onnx_type(info.dtype), dims)
        if info.constant is not None and info.constant.size <= MAX_SYMBOLIC_ELEMENTS:
            data[name] = onnx.numpy_helper.from_array(info.constant, name)
    opsets = [onnx.helper.make_opsetid("", context.opset)]
    proto = node_to_proto(node, context.opset)
    return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)


def rejection_by_onnx(context: NodeContext) -> str | None:
    """Return onnx's reason for rejecting the node with these operands, if it does."""
    try:
        _onnx_inference(context)
    except _REJECTIONS as error:
        return brief(error).removeprefix("[ShapeInferenceError] ").rstrip(".")
    return None


def infer_with_onnx(context: NodeContext) -> list[Info]:
    """The rule of an operator that has none of ours."""
    try:
        inferred = _onnx_inference(context)
    except (*_REJECTIONS, KeyError):
        inferred = {}
    named = {str(dim): dim for info in context.inputs if info for dim in info.shape or ()}

    def read(tensor: gs.Tensor) -> Info:
        found = inferred.get(tensor.name, onnx.TypeProto()).tensor_type
        dims = [
            d.dim_value if d.HasField("dim_value") else named.get(d.dim_param) or context.unknown()
            for d in found.shape.dim
        ]
        return Info(
            numpy_type(found.elem_type) if found.elem_type else None, tuple(dims) if found.HasField("shape") else None
        )

    return [read(tensor) for tensor in context.node.outputs]


def fold(context: NodeContext, result: Info) -> np.ndarray | None:
    """The value of a single-output node whose operands are all constants."""
    node = context.node
    if not has(node, Trait.FOLDS) or result.shape is None or result.dtype is None:
        return None
    if any(info and info.constant is None for info in context.inputs) or not context.may_fold(
        result.shape, result.dtype
    ):
        return None
    if result.dtype.kind not in ("f" if node.op in _FLOAT_ONLY else "fiub"):
        return None
    from onnx.reference import ReferenceEvaluator  # slow to import, and most graphs never need it

    feed = {tensor.name: info.constant for tensor, info in zip(node.inputs, context.inputs, strict=True) if info}
    infos = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [node_to_proto(node, context.opset)], "fold", [infos(name) for name in feed], [infos(node.outputs[0].name)]
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            [values] = ReferenceEvaluator(graph, opsets={"": context.opset}).run(None, feed)
    except Exception:  # whatever the reference cannot do is left for run time
        return None
    return np.asarray(values, result.dtype) if np.shape(values) == result.shape else None
