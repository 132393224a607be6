"""Make a GraphDef fit TF.js's executor: its operators, its 32-bit integers, its flat namespace."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...errors import ConversionError
from ...ir.model import Model, all_nodes, describe
from ...lowering.dispatch import node_number

# What the executor has, less the operators that it gets wrong (MatrixBandPart, OneHot, Einsum).
_SUPPORTED = frozenset(
    """Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh AvgPool BatchMatMul
    BatchMatMulV2 BiasAdd BatchToSpaceND BroadcastTo Cast Ceil ClipByValue ConcatV2 Const Conv2D
    Conv2DBackpropInput Conv3D Cos Cosh CropAndResize Cumprod Cumsum DepthToSpace DepthwiseConv2dNative Elu
    Equal Erf Exp ExpandDims Expm1 Fill Floor FloorDiv FloorMod GatherNd GatherV2 Greater GreaterEqual
    Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMul Max MaxPool Maximum Mean Min Minimum MirrorPad Mul Neg NonMaxSuppressionV3
    NonMaxSuppressionV4 NonMaxSuppressionV5 NotEqual OnesLike Pack Pad PadV2 Placeholder Pow Prod Range Rank
    RandomStandardNormal RandomUniform
    RealDiv Reciprocal Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt
    ScatterNd Select SelectV2 Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus SpaceToBatchND
    Split SplitV Sqrt Square SquaredDifference Squeeze StatelessIf StatelessWhile StridedSlice Sub Sum Tan
    Tanh Tile TopKV2 Transpose Unpack Where ZerosLike""".split()
)
# In a function, a result is named by its argument; the executor wants its position.
_LATER_RESULTS = {"indices": 1, "valid_outputs": 1, "selected_scores": 1}
_NARROWED = {
    tf.int64.as_datatype_enum: tf.int32.as_datatype_enum,
    tf.float64.as_datatype_enum: tf.float32.as_datatype_enum,
}


def legalise(graph: Any, model: Model, keep: Sequence[str]) -> dict[str, np.ndarray]:
    """Edit the GraphDef in place. Returns the values of all constants, which leave the graph."""
    constants: dict[str, np.ndarray] = {}
    _simplify(graph.node, keep, "", constants)
    functions = {function.signature.name: function for function in graph.library.function}
    used, pending = list[Any](), _called(graph.node)
    while pending:
        function = functions[pending.pop()]
        # Weights share one namespace, so each function's nodes get a prefix.
        prefix, arguments = f"f{len(used)}/", {argument.name for argument in function.signature.input_arg}
        for node in function.node_def:
            node.name = prefix + node.name
            node.input[:] = [_flat(name, prefix, arguments) for name in node.input if not name.startswith("^")]
        for key, name in list(function.ret.items()):
            function.ret[key] = _flat(name, prefix, arguments)
        _simplify(function.node_def, [name.split(":")[0] for name in function.ret.values()], prefix, constants)
        for key, name in list(function.ret.items()):
            if ":" in name:  # the executor returns only one result of each node
                function.ret[key] = function.node_def.add(
                    name=f"{prefix}result_{key}", op="Identity", input=[name]
                ).name
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = _NARROWED.get(argument.type, argument.type)
        for unread in ("attr", "arg_attr", "control_ret"):
            function.ClearField(unread)
        used.append(function)
        pending |= _called(function.node_def) - {f.signature.name for f in used}
    _require_support(model, [*graph.node, *(node for function in used for node in function.node_def)])
    for index in reversed(range(len(functions))):
        if graph.library.function[index].signature.name not in {function.signature.name for function in used}:
            del graph.library.function[index]
    return constants


def _called(nodes: Iterable[Any]) -> set[str]:
    return {value.func.name for node in nodes for value in node.attr.values() if value.HasField("func")}


def _flat(name: str, prefix: str, arguments: set[str]) -> str:
    if name in arguments:
        return name
    node, result, index = name.split(":")
    position = _LATER_RESULTS.get(result, 0) + int(index)
    return f"{prefix}{node}:{position}" if position else prefix + node


def _simplify(nodes: Any, keep: Sequence[str], prefix: str, constants: dict[str, np.ndarray]) -> None:
    """Merge equal constants and repeated shape arithmetic, and drop what is unused: each node costs a dispatch."""
    same: dict[str, str] = {}
    seen: dict[Any, str] = {}
    for node in nodes:
        node.input[:] = [same.get(name, name) for name in node.input if not name.startswith("^")]
        node.op = {"If": "StatelessIf", "While": "StatelessWhile"}.get(node.op, node.op)
        for key in list(node.attr):
            if key.startswith("_") or key == "output_shapes":
                del node.attr[key]
            elif node.attr[key].WhichOneof("value") == "type":
                node.attr[key].type = _NARROWED.get(node.attr[key].type, node.attr[key].type)
        if node.name in keep or node.op == "Placeholder":
            continue
        if node.op == "Identity":
            same[node.name] = node.input[0]
        elif node.op in ("Const", "Shape", "StridedSlice", "Pack", "Mul", "AddV2", "Range"):
            attrs = tuple((key, node.attr[key].SerializeToString(deterministic=True)) for key in sorted(node.attr))
            same[node.name] = seen.setdefault((node.op, tuple(node.input), attrs), node.name)
    by_name = {node.name: node for node in nodes}
    live, pending = set(), list(keep)
    while pending:
        if (name := pending.pop()) in by_name and name not in live:
            live.add(name)
            pending += [operand.split(":")[0] for operand in by_name[name].input]
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if node.name not in live:
            del nodes[index]
        elif node.op == "Const":
            constants[node.name] = _narrow(tf.make_ndarray(node.attr["value"].tensor))
            del node.attr["value"]


def _narrow(values: np.ndarray) -> np.ndarray:
    """The 64-bit integers that onnx2tf's handlers make are axes and bounds, for which this is large enough."""
    if values.dtype == np.int64:
        return np.asarray(np.clip(values, -(2**30), 2**30), np.int32)
    return values.astype(np.float32) if values.dtype == np.float64 else values


def _require_support(model: Model, nodes: list[Any]) -> None:
    sources = list(all_nodes(model.graph))
    missing = {
        f"{node.op} (for {describe(sources[number])})" if (number := node_number(node.name)) is not None else node.op
        for node in nodes
        if node.op not in _SUPPORTED
    }
    if missing:
        raise ConversionError(
            f"TF.js lacks these operators: {'; '.join(sorted(missing)[:8])}. "
            "Use another format, or export the model without those nodes."
        )
