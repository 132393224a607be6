"""The routers of a mixture of experts: each TopK that picks, for every token, the layers that compute it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow, carries_values
from ...ir.model import producer
from ...ir.operators import Trait, has

# Past these it is a search of a vocabulary, of boxes or of neighbours.
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 32
_PICKS_BY_INDEX = {"Equal", "OneHot", "ScatterElements", "Gather"}


@dataclass(frozen=True)
class Router:
    node: gs.Node
    chosen: int  # TopK's k
    experts: tuple[int, ...]  # the expert that each of its indices stands for
    branches: tuple[gs.Node, ...]  # the Ifs that skip an expert which no token chose
    is_last: bool  # false if it only prepares the scores of another router


def find_routers(flow: Flow) -> list[Router]:
    found = (_as_router(flow, node) for node in flow.nodes if node.op == "TopK" and len(node.outputs) == 2)
    return [router for router in found if router]


def _as_router(flow: Flow, node: gs.Node) -> Router | None:
    scores, indices = node.inputs[0], node.outputs[1]
    shape, k = flow.analysis.info(scores).shape or (), flow.analysis.info(node.inputs[1]).constant
    if k is None or not shape or node.attrs.get("axis", -1) not in (-1, len(shape) - 1):
        return None
    count = shape[-1]
    if not isinstance(count, int) or count > _MOST_EXPERTS or not 0 < k.item() <= min(count, _MOST_CHOSEN):
        return None
    picks = flow.uses(indices, lambda reader, index: index == 0 and has(reader, Trait.REARRANGES))
    if not node.attrs.get("largest", 1) or not any(reader.op in _PICKS_BY_INDEX for reader, _ in picks):
        return None
    nearby = {id(reader): reader for reader, _ in flow.uses(indices, _within_a_router)}.values()
    branches = tuple(reader for reader in nearby if reader.op == "If" and _else_does_nothing(reader))
    # A classifier's choice is only returned.
    is_computed_with = any(reader.op == "TopK" or _is_layer_or_scales_one(reader) for reader in nearby)
    if not branches and not (is_computed_with and _comes_from_a_linear_layer(flow, scores)):
        return None
    is_last = not any(reader.op == "TopK" for reader in nearby)
    return Router(node, int(k.item()), _experts_by_index(scores, count), branches, is_last)


def _within_a_router(node: gs.Node, index: int) -> bool:
    """Whether a walk from the choice goes on: through routing weights, until they meet an expert or its result."""
    return carries_values(node, index) and node.op not in ("If", "TopK") and not _is_layer_or_scales_one(node)


def _is_layer_or_scales_one(node: gs.Node) -> bool:
    return _multiplies(node) or (node.op == "Mul" and any(_multiplies(producer(tensor)) for tensor in node.inputs))


def _multiplies(node: gs.Node | None) -> bool:
    return node is not None and has(node, Trait.CONTRACTS)


def _else_does_nothing(node: gs.Node) -> bool:
    return all(inner.op == "Identity" for inner in node.attrs["else_branch"].nodes)


def _comes_from_a_linear_layer(flow: Flow, scores: gs.Tensor) -> bool:
    before = flow.upstream([scores], lambda node, index: carries_values(node, index) and not _multiplies(node))
    layers = [node for tensor in before.values() for node in tensor.inputs if _multiplies(node)]
    return bool(layers) and all(node.inputs[1].name not in flow.measured for node in layers)


def _experts_by_index(scores: gs.Tensor, count: int) -> tuple[int, ...]:
    """The expansion of MoE reverses the scores with a Gather."""
    order = node.inputs[1] if (node := producer(scores, "Gather")) else None
    experts = order.values.ravel().tolist() if isinstance(order, gs.Constant) else []
    return tuple(experts if sorted(experts) == list(range(count)) else range(count))
