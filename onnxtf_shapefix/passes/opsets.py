"""Raise an old model to opset 14, the first in which Reshape can target an empty dim.

    before   Squeeze<axes=[1]>(x)    Upsample(x, scales)      Softmax<axis=1>(x), at opset 11
    after    Squeeze(x, [1])         Resize(x, , scales)      Flatten -> Softmax<axis=-1> -> Reshape

Later stages then know one form of each operator. onnx's version converter is not used:
it wants the weights in memory and relies on the shapes that the file declares.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import analyse
from ..errors import ConversionError
from ..ir.builder import Builder
from ..ir.model import Model, all_nodes, operand, set_operands
from ..ir.operators import Trait, has
from ..ir.rewrite import rewrite_nodes

BASE_OPSET = 14
OLDEST_OPSET = 7
# operator: the opset in which these attributes became inputs
_MOVED_ATTRIBUTES = {
    "Slice": (10, ["starts", "ends", "axes"]),
    "TopK": (10, ["k"]),
    "Pad": (11, ["pads", "value"]),
    "Clip": (11, ["min", "max"]),
    "Dropout": (12, ["ratio"]),
    "Upsample": (9, ["scales"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "Unsqueeze": (13, ["axes"]),
    "ReduceSum": (13, ["axes"]),
}


def upgrade(model: Model) -> None:
    if model.opset >= BASE_OPSET:
        return
    for node in all_nodes(model.graph):
        oldest = 9 if node.op == "Scan" else OLDEST_OPSET
        if model.opset < oldest and not node.domain and onnx.defs.has(node.op, oldest):
            if onnx.defs.get_schema(node.op, oldest).since_version > model.opset:
                raise ConversionError(
                    f"the form of {node.op} before opset {oldest} is not supported. "
                    "Raise the opset with onnx.version_converter."
                )
    rewrite_nodes(model, _upgrade_node)
    had_float_attributes = [n for n in all_nodes(model.graph) if n.op in ("Clip", "Pad") and model.opset < 11]
    model.opset = BASE_OPSET
    if had_float_attributes:
        _retype_moved_floats(model, had_float_attributes)


def _upgrade_node(builder: Builder, node: gs.Node) -> None:
    if node.domain:
        return
    model = builder.model
    since, names = _MOVED_ATTRIBUTES.get(node.op, (0, []))
    if model.opset < since:
        for index, name in enumerate(names, 1):
            if name in node.attrs:
                value = np.array([node.attrs.pop(name)] if name == "k" else node.attrs.pop(name))
                floating = name in ("value", "min", "max", "ratio", "scales")
                set_operands(node, index, [builder.tensor(value.astype(np.float32 if floating else np.int64))])
    if node.op == "Upsample" or (node.op == "Resize" and model.opset < 11):
        _upgrade_resize(builder, node)
    elif node.op == "Scatter":
        node.op = "ScatterElements"
    elif node.op == "BatchNormalization":
        node.attrs.pop("spatial", None)
    elif node.op in ("Softmax", "LogSoftmax", "Hardmax") and model.opset < 13 and node.attrs.get("axis") != -1:
        over_flattened_axes(builder, node.op, node.inputs[0], node.attrs.get("axis", 1), node.outputs[0])


def over_flattened_axes(
    builder: Builder, op: str, source: gs.Tensor, axis: int, out: gs.Variable | None = None
) -> gs.Variable:
    """Apply Softmax, LogSoftmax or Hardmax to all axes from `axis` on, as they worked before opset 13."""
    rows = builder.op(op, builder.op("Flatten", source, axis=axis), axis=-1)
    return builder.op("Reshape", rows, builder.op("Shape", source), out=out, allowzero=1)


def _upgrade_resize(builder: Builder, node: gs.Node) -> None:
    """Keep the old rounding of "nearest", up on an axis that shrinks and down on any other, with a Resize for each."""
    scales = node.inputs[1]
    known = scales.values if isinstance(scales, gs.Constant) else None
    may_shrink = node.op == "Resize" and (known is None or (known < 1).any())
    node.op = "Resize"
    node.attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if may_shrink and node.attrs.get("mode", "nearest") == "nearest":
        down, scales = (builder.op(limit, scales, np.float32(1)) for limit in ("Min", "Max"))
        attrs: dict[str, Any] = node.attrs | {"nearest_mode": "ceil"}
        node.inputs[0] = builder.op("Resize", node.inputs[0], None, down, **attrs)
    set_operands(node, 1, [gs.Variable.empty(), scales])


def _retype_moved_floats(model: Model, nodes: list[gs.Node]) -> None:
    """Give each new operand the data's type. As an attribute it was always a float32."""
    analysis = analyse(model)
    for node in nodes:
        dtype = analysis.info(node.inputs[0]).dtype
        for moved in node.inputs[1:]:
            if dtype is not None and isinstance(moved, gs.Constant) and moved.values.dtype == np.float32:
                with np.errstate(over="ignore"):
                    moved.values = moved.values.astype(dtype)


def raise_opset(model: Model, opset: int) -> None:
    """Raise a model from opset 14 or later to one up to 21, to use an operator or a type that is new in it."""
    if model.opset >= opset:
        return
    rewrite_nodes(model, lambda builder, node: _raise_node(builder, node, range(model.opset + 1, opset + 1)))
    model.opset = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.header.ir_version = max(model.header.ir_version, needed)


def _raise_node(builder: Builder, node: gs.Node, crossed: range) -> None:
    if node.domain:
        return
    if node.op == "RoiAlign" and 16 in crossed:
        node.attrs["coordinate_transformation_mode"] = "output_half_pixel"
    elif has(node, Trait.REDUCES) and 18 in crossed and "axes" in node.attrs:
        set_operands(node, 1, [builder.tensor(node.attrs.pop("axes"))])
    elif node.op == "Split" and 18 in crossed and operand(node, 1) is None:
        node.attrs["num_outputs"] = len(node.outputs)
    elif node.op == "DFT" and 20 in crossed:
        set_operands(node, 2, [builder.tensor(node.attrs.pop("axis", 1))])
    elif node.op == "GridSample" and 20 in crossed:
        node.attrs["mode"] = node.attrs.get("mode", "bilinear").removeprefix("bi")
    elif node.op == "GroupNormalization" and 21 in crossed:
        # The scale and the bias had a value for each group, and now have one for each channel.
        channels = builder.op("Gather", builder.op("Shape", node.inputs[0]), 1)
        members = builder.op("Div", channels, node.attrs["num_groups"])
        groups = builder.op("Div", builder.op("Range", 0, channels, 1), members)
        set_operands(node, 1, [builder.op("Gather", tensor, groups) for tensor in node.inputs[1:]])
