"""Mixtures of experts. Each expert is an ordinary feed-forward layer, which runs only if some token chose it.

    before   MoE(x, scores, weights of [experts, out, in], ...)
    after    mixing = what TopK and Softmax make of the scores: [tokens, experts], 0 where a token chose another
             for each expert:  total = If(any(mixing[:, i])) { total + mixing[:, i] * expert(x) } else { total }

No shape depends on the data, and each weight is a matrix of its own, on the same bytes of the file.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from ...ir.builder import TO_THE_END, Builder, Value
from ...ir.model import Model, producer
from ...ir.rewrite import rewrite_nodes
from ...ir.weights import StoredConstant
from .activations import swish
from .expansion import OPSET, Expansion, RefusedError, expands, keywords_for, refuse_any
from .weights import dequantise_matrix, shaped, stored

# onnxruntime's kernels leave out an expert whose weight for a token is no more than this.
_NEGLIGIBLE_WEIGHT = 1e-8
# Gives one expert's matrix, from its index and the matrix's rows and columns.
Matrices = Callable[[int, int, int], Value]


@dataclass(frozen=True)
class _Layer:
    """One of the experts' three linear layers."""

    matrices: Matrices
    elements: int  # of all experts' matrices together
    bias: Value | None


@expands("MoE")
def mixture_of_experts(
    e: Expansion,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None,
    fc3_weights: Value | None,
    fc3_bias: Value | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **settings: Any,
) -> Value:
    count = e.static_dim(fc1_weights, 0)

    def layer(weights: Value, bias: Value | None) -> _Layer:
        def matrix(index: int, rows: int, columns: int) -> Value:
            return e.value(shaped(e, _part(e, weights, "weights", index, count), "weights", (rows, columns)))

        return _Layer(matrix, stored(e, weights, "weights").values.size, bias)

    scores = e.float32(router_probs)
    chosen, top = _choose(e, scores, k, count)
    if normalize_routing_weights:
        mixing = _by_expert(e, chosen, e.call("Softmax", top, axis=-1))
    else:
        mixing = e.call("Softmax", scores, axis=-1) * _by_expert(e, chosen)
    first, second = layer(fc1_weights, fc1_bias), layer(fc2_weights, fc2_bias)
    third = layer(fc3_weights, fc3_bias) if fc3_weights else None
    return _mix(e, x, mixing, count, first, second, third, **keywords_for(_mix, settings))


@expands("QMoE")
def quantised_mixture_of_experts(
    e: Expansion,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value | None,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value | None,
    fc2_bias: Value | None,
    fc3_weights: Value | None,
    fc3_scales: Value | None,
    fc3_bias: Value | None,
    fc1_zero_points: Value | None,
    fc2_zero_points: Value | None,
    fc3_zero_points: Value | None,
    router_weights: Value | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    weights_prepacked: int = -1,  # on a CPU the default is the plain layout
    accuracy_level: int = 0,  # it allows a runtime to round the activations; the exact product is always right
    **settings: Any,
) -> Value:
    if quant_type != "int":
        raise RefusedError(f"with {quant_type} weights")
    refuse_any(weights_prepacked=weights_prepacked == 1)
    count = e.static_dim(fc1_weights, 0)

    def layer(weights: Value, scales: Value | None, zeros: Value | None, bias: Value | None, bits: int) -> _Layer:
        bits = bits or expert_weight_bits
        e.require(scales and bits > 0, "it lacks the scales or the bits of a weight")
        assert scales

        def matrix(index: int, rows: int, columns: int) -> Value:
            own_weights, own_scales = (
                _part(e, weights, "weights", index, count),
                _part(e, scales, "scales", index, count),
            )
            own_zeros = zeros and _part(e, zeros, "zero points", index, count)
            block = block_size if e.rank(scales) == 3 and block_size > 0 else columns
            in_one_row = bool(zeros and e.rank(zeros) == 2)
            return dequantise_matrix(e, own_weights, own_scales, own_zeros, (rows, columns), bits, block, in_one_row)

        return _Layer(matrix, stored(e, weights, "weights").values.size * 8 // bits, bias)

    chosen, top = _choose(e, e.float32(router_probs), k, count)
    if router_weights is None:
        mixing = _by_expert(e, chosen, e.call("Softmax", top, axis=-1))
        if not normalize_routing_weights:
            e.notes.append("QMoE's routing weights add up to 1, as on onnxruntime's CPU, whatever its attribute says")
    else:
        mixing = e.float32(router_weights) * _by_expert(e, chosen)
        if normalize_routing_weights:
            total = e.reduce("ReduceSum", mixing, [1])
            mixing = e.where(e.call("Equal", total, 0.0), 0.0, mixing / total)
        mixing = e.where(mixing > _NEGLIGIBLE_WEIGHT, mixing, 0.0)
    first = layer(fc1_weights, fc1_scales, fc1_zero_points, fc1_bias, fc1_expert_weight_bits)
    second = layer(fc2_weights, fc2_scales, fc2_zero_points, fc2_bias, fc2_expert_weight_bits)
    third = layer(fc3_weights, fc3_scales, fc3_zero_points, fc3_bias, fc3_expert_weight_bits) if fc3_weights else None
    return _mix(e, x, mixing, count, first, second, third, **keywords_for(_mix, settings))


def _part(e: Expansion, stacked: Value, role: str, index: int, count: int) -> Value:
    """Return one expert's part of a constant, flattened."""
    source = stored(e, stacked, role)
    e.require(source.values.size % count == 0, f"its {role} do not fit its {count} experts")
    values = source.values.reshape(count, -1)[index]
    name = e.model.tensor_names.claim(f"{source.name}/{index}")
    if isinstance(source, StoredConstant):
        return e.value(StoredConstant(name, values, source.file, source.offset + index * values.nbytes))
    return e.value(gs.Constant(name, values))


def _choose(e: Expansion, scores: Value, k: int, count: int) -> tuple[Value, Value]:
    """Return the chosen experts, one-hot as [tokens, k, experts], and their scores.

    Of equal scores the kernels take the last and TopK takes the first, so it sees them in reverse.
    """
    e.require(0 < k <= count, f"it cannot choose {k} of {count} experts")
    backwards = np.arange(count)[::-1].copy()
    top, places = e.results("TopK", 2, e.call("Gather", scores, backwards, axis=1), [k], axis=-1)
    return e.cast(e.call("Equal", e.unsqueeze(places, 2), backwards), np.float32), top


def guard_empty_routers(model: Model) -> None:
    """Give each such TopK one more row, for onnxruntime: in 1.26, a TopK of no rows ends the process."""

    def add_a_row(builder: Builder, node: gs.Node) -> None:
        gather = producer(node.inputs[0], "Gather") if node.op == "TopK" and node.attrs.get("axis") == -1 else None
        order = gather.inputs[1] if gather and gather.attrs.get("axis") == 1 else None
        if isinstance(order, gs.Constant) and np.array_equal(order.values, np.arange(order.values.size)[::-1]):
            padded = builder.op("Pad", node.inputs[0], [0, 1], None, [0])
            results = builder.results("TopK", 2, padded, node.inputs[1], **node.attrs)
            builder.replace(node, [builder.slice(result, 0, 0, -1) for result in results])

    if model.opset >= OPSET:
        rewrite_nodes(model, add_a_row)


def _by_expert(e: Expansion, chosen: Value, weights: Value | None = None) -> Value:
    """Spread weights of [tokens, k], or ones, to [tokens, experts]."""
    return e.reduce("ReduceSum", chosen if weights is None else chosen * e.unsqueeze(weights, 2), [1], keep=False)


def _mix(
    e: Expansion,
    x: Value,
    mixing: Value,
    count: int,
    first: _Layer,
    second: _Layer,
    third: _Layer | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,  # the CPU kernels ignore it, and so give other answers than the model's makers meant
) -> Value:
    """Add up the experts' results, weighted by `mixing`."""
    refuse_any(use_sparse_mixer=use_sparse_mixer)
    width = e.static_dim(x)
    inner, rest = divmod(second.elements, count * width)
    e.require(inner and not rest, "its weights do not fit its input")
    is_fused = activation_type in ("swiglu", "geglu") and third is None

    def project(layer: _Layer, index: int, rows: Value, columns: int, outputs: int) -> Value:
        matrix = layer.matrices(index, outputs, columns)
        product = e.float32(e.call("MatMul", e.cast(rows, matrix.dtype), e.transpose(matrix, [1, 0])))
        return e.sum(product, layer.bias and e.float32(_part(e, layer.bias, "biases", index, count)))

    def activate(gate: Value, up: Value | None) -> Value:
        if activation_type != "swiglu" or up is None:
            activated = _activate(e, gate, activation_type)
            return activated if up is None else activated * up
        if swiglu_limit >= np.finfo(np.float32).max:
            return swish(e, gate, activation_alpha) * (up + activation_beta)
        up = e.call("Clip", up, -float(swiglu_limit), float(swiglu_limit)) + activation_beta
        if swiglu_limit_after_activation:
            return e.minimum(swish(e, gate, activation_alpha), swiglu_limit) * up
        return swish(e, e.minimum(gate, swiglu_limit), activation_alpha) * up

    def add_expert(index: int, total: Value) -> list[Value]:
        gate = project(first, index, tokens, width, 2 * inner if is_fused else inner)
        up = project(third, index, tokens, width, inner) if third else None
        if is_fused and swiglu_fusion == 2:
            gate, up = e.split(gate, 1, [inner, inner])
        elif is_fused:
            gate, up = (e.slice(gate, 1, start, TO_THE_END, 2) for start in (0, 1))
        result = project(second, index, activate(gate, up), inner, width)
        return [total + result * e.slice(mixing, 1, index, index + 1)]

    tokens = e.call("Reshape", e.float32(x), [-1, width])
    is_used = e.reduce("ReduceSum", mixing, [0], keep=False) > 0
    total = e.full(e.op("Shape", tokens), 0, np.float32)
    for index in range(count):
        e.prefix = f"{e.node.name}/expert_{index}"
        [total] = e.branch(e.op("Gather", is_used, index), partial(add_expert, index, total), partial(list, [total]))
    e.prefix = e.node.name
    return e.cast(e.call("Reshape", total, e.op("Shape", x), allowzero=1), x.dtype)


def _activate(e: Expansion, x: Value, activation: str) -> Value:
    match activation:
        case "identity":
            return x
        case "relu":
            return e.call("Relu", x)
        case "relu2":
            return e.call("Relu", x) * x
        case "silu":
            return swish(e, x)
        case "gelu" | "geglu":
            return e.call("Gelu", x, approximate="tanh")
    raise RefusedError(f"with the activation {activation}")
