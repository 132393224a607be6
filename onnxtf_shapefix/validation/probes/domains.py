"""The values that a real input may take, where N(0, 1) would be outside them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...analysis.shapes import expr as ex
from ...ir.operators import Trait, has

# Each moves the values that are outside a domain into it.
Domain = Callable[[np.ndarray], np.ndarray]
_MOST_SETTINGS = 8
_AVERAGES = {"ReduceSum", "ReduceMean", "CumSum", "AveragePool", "GlobalAveragePool", "Concat", "Split", "Gather"}


def positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 0.05 - values)


def above_one(values: np.ndarray) -> np.ndarray:
    return np.where(values > 1.05, values, 1.05 + np.abs(values))


def within_one(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 0.95, values, 0.95 * np.sin(values))


def probability(values: np.ndarray) -> np.ndarray:
    return np.where((values > 0.01) & (values < 0.95), values, 0.48 + 0.47 * np.sin(3 * values))


def near_one(values: np.ndarray) -> np.ndarray:
    return 0.9 + 0.3 * np.sin(values)


# Tried in turn where the original answers NaN, and the graph does not say why.
GUESSES: tuple[Domain, ...] = (positive, probability, above_one)
_NEEDS = {
    "Log": positive, "Sqrt": positive, "ReduceLogSum": positive, "Acosh": above_one,
    "Asin": within_one, "Acos": within_one, "Atanh": within_one, "Bernoulli": probability,
}  # fmt: skip


def find_domains(flow: Flow, names: list[str]) -> dict[str, Domain]:
    domains: dict[str, Domain] = {}
    for tensor in (tensor for tensor in flow.graph.inputs if tensor.name in names):
        needs = {_need(flow, node) for node, index in flow.uses(tensor, _keeps_signs(flow)) if index == 0}
        count = ex.product(flow.analysis.dims.shapes[tensor.name])
        is_small = isinstance(count, int) and count <= _MOST_SETTINGS
        if is_small and tensor.name in flow.sets_sizes:  # a speed or a temperature
            domains[tensor.name] = near_one
        elif {positive, within_one} <= needs or probability in needs:
            domains[tensor.name] = probability
        elif need := next((domain for domain in (above_one, within_one, positive) if domain in needs), None):
            domains[tensor.name] = need
    return domains


def _need(flow: Flow, node: gs.Node) -> Domain | None:
    if node.op == "Pow":
        exponent = flow.analysis.info(node.inputs[1]).constant
        return positive if exponent is None or (exponent % 1).any() else None
    return _NEEDS.get(node.op)


def _keeps_signs(flow: Flow) -> Callable[[gs.Node, int], bool]:
    def passes(node: gs.Node, index: int) -> bool:
        if node.op in ("Add", "Mul") or (node.op, index) == ("Div", 0):
            other = flow.analysis.info(node.inputs[1 - index]).constant
            return other is not None and bool((other >= 0).all())
        return (index == 0 or node.op == "Concat") and (has(node, Trait.REARRANGES) or node.op in _AVERAGES)

    return passes
