"""The oracle's own form of MoE and QMoE, for what onnxruntime's CPU kernels lack or round.

A Loop runs every expert on every token, and keeps its result for the tokens that rank it among their first k.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import Builder, Value
from ...ir.model import operand
from .definitions import floats, replace_with_floats, unpack


class _Inputs(NamedTuple):
    """Where a layer's tensors are among the node's inputs."""

    weights: int
    bias: int
    scales: int | None = None
    zero_points: int | None = None


_LAYERS = {
    "MoE": {"fc1": _Inputs(2, 3), "fc2": _Inputs(4, 5), "fc3": _Inputs(6, 7)},
    "QMoE": {"fc1": _Inputs(2, 4, 3, 11), "fc2": _Inputs(5, 7, 6, 12), "fc3": _Inputs(8, 10, 9, 13)},
}
_ROUTER_WEIGHTS = 14


def has_third_layer(node: gs.Node) -> bool:
    return operand(node, _LAYERS[node.op]["fc3"].weights) is not None


def has_plain_nibbles(node: gs.Node) -> bool:
    """Whether a QMoE has only 4-bit weights and no zero points, the one form that every kernel computes exactly."""
    bits = {value for name, value in node.attrs.items() if name.endswith("expert_weight_bits")}
    return bits <= {4} and not any(operand(node, layer.zero_points or 0) for layer in _LAYERS["QMoE"].values())


def mixture_of_experts(b: Builder, node: gs.Node) -> None:
    [x] = floats(b, node, 0)
    tokens, mixing = b.call("Flatten", x, axis=-1), _mixing_weights(b, node)

    def step(expert: Value, total: Value) -> list[Value]:
        hidden = _linear(b, node, "fc1", expert, tokens)
        other = _linear(b, node, "fc3", expert, tokens) if has_third_layer(node) else None
        result = _linear(b, node, "fc2", expert, _activate(b, node.attrs, hidden, other))
        weight = b.unsqueeze(b.op("Gather", mixing, expert, axis=1), 1)
        return [total + b.where(weight > 1e-8, weight * result, 0.0)]

    [total] = b.loop(b.size(mixing, 1), [b.full(b.op("Shape", tokens), 0, np.float32)], step)
    replace_with_floats(b, node, b.call("Reshape", total, b.op("Shape", x), allowzero=1))


def _mixing_weights(b: Builder, node: gs.Node) -> Value:
    """Return [tokens, experts]. An expert's rank is how many beat it, and a later expert wins a tie."""
    scores, given = floats(b, node, 1, _ROUTER_WEIGHTS)
    own, others = b.unsqueeze(scores, 2), b.unsqueeze(scores, 1)
    is_later = b.positions(b.size(scores, 1)) > b.positions(b.size(scores, 1), trailing=1)
    beaten_by = (others > own) | (b.call("Equal", others, own) & is_later)
    is_chosen = b.reduce("ReduceSum", b.cast(beaten_by, np.int32), [2], keep=False) < node.attrs.get("k", 1)
    weights = b.where(is_chosen, given or b.call("Softmax", scores, axis=1), 0.0)
    # QMoE's kernel takes its softmax over the chosen experts alone.
    if node.attrs.get("normalize_routing_weights") or (node.op == "QMoE" and given is None):
        total = b.reduce("ReduceSum", weights, [1])
        return b.where(b.call("Abs", total) > 0, weights / total, 0.0)
    return weights


def _linear(b: Builder, node: gs.Node, layer: str, expert: Value, rows: Value) -> Value:
    def own(index: int | None) -> Value | None:
        tensor = None if index is None else operand(node, index)
        return None if tensor is None else b.call("Gather", tensor, expert)

    weights, bias, scales, zero_points = map(own, _LAYERS[node.op][layer])
    columns = b.size(rows, 1)
    if scales is None:
        matrix = b.cast(b.op("Reshape", weights, b.vector([-1, columns])), np.float32)
    else:
        bits = node.attrs.get(f"{layer}_expert_weight_bits") or node.attrs.get("expert_weight_bits", 4)
        integers = unpack(b, b.op("Reshape", weights, b.vector([-1, columns * bits // 8])), b.positions(columns), bits)
        scales = b.cast(b.op("Reshape", scales, b.vector([b.size(integers, 0), -1])), np.float32)
        blocks = b.positions(columns) * b.size(scales, 1) // columns
        zeros: Any = 2 ** (bits - 1)
        if zero_points is not None:
            # They are packed row by row, or all in one row where a row has a single scale.
            lines = b.op("Flatten", zero_points, axis=-1)
            unpacked = unpack(b, lines, b.positions(b.call("Size", scales) // b.size(lines, 0)), bits)
            zeros = b.call("Gather", b.op("Reshape", unpacked, b.op("Shape", scales)), blocks, axis=1)
        matrix = (integers - zeros) * b.call("Gather", scales, blocks, axis=1)
    product = b.call("Gemm", rows, matrix, transB=1)
    return product if bias is None else product + b.cast(bias, np.float32)


def _activate(b: Builder, attrs: dict[str, Any], x: Value, other: Value | None) -> Value:
    kind = attrs.get("activation_type", "relu")
    if kind in ("swiglu", "geglu") and other is None:
        places = b.positions(b.size(x, 1) // 2)
        is_halved = attrs.get("swiglu_fusion") == 2
        first, second = (places, places + b.size(places, 0)) if is_halved else (2 * places, 2 * places + 1)
        x, other = b.call("Gather", x, first, axis=1), b.call("Gather", x, second, axis=1)
    if kind == "swiglu" and other is not None:
        limit, is_after = attrs.get("swiglu_limit", np.inf), attrs.get("swiglu_limit_after_activation")
        x = x if is_after else b.where(x > limit, limit, x)
        x = x / (1 + b.call("Exp", x * -attrs.get("activation_alpha", 1.0)))
        x = b.where(x > limit, limit, x) if is_after else x
        other = b.maximum(b.minimum(other, limit), -limit) + attrs.get("activation_beta", 0.0)
    elif kind in ("gelu", "geglu"):
        x = 0.5 * x * (1 + b.call("Tanh", (2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
    elif kind == "silu":
        x = x / (1 + b.call("Exp", -x))
    elif kind in ("relu", "relu2"):
        x = b.where(x > 0, x if kind == "relu" else x * x, 0.0)
    return x if other is None else x * other
