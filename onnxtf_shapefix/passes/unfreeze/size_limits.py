"""Make a model raise past a size. Slice takes at most `limit` positions, and Reshape fails unless those are all.

x[1, seq]   becomes   Reshape(Slice(x, 0, limit, axis=1), Shape(x))

The shape analysis reads that as the bound `seq <= limit`, so every format checks it and the report lists it.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...analysis.roles import find_roles
from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis, analyse
from ...ir.builder import Builder
from ...ir.interface_edits import find_input
from ...ir.model import replace_uses


def add_size_limits(analysis: Analysis, limits: Mapping[str, int]) -> Analysis:
    """Edit the analysed model in place, and return its new analysis. A bound that holds already adds no node."""
    model, roles = analysis.model, find_roles(analysis)
    for dim, limit in limits.items():
        # A cache has to reach its Concat unchanged to be recognised. The bound on the mask's length covers it.
        places = [(name, axis) for name, axis in analysis.dims.places[dim] if roles[name].kind != "cache"]
        if analysis.facts.at_least(limit, ex.symbol(dim)) or (not places and _is_in_a_sum(analysis, dim, limits)):
            continue
        name, axis = (places or analysis.dims.places[dim])[0]
        tensor, builder = find_input(model, name), Builder(model, f"{dim}_is_at_most_{limit}")
        checked = model.variable(f"{name}/checked")
        replace_uses(tensor, checked)
        head = builder.op("Slice", tensor, [0], [limit], [axis])
        builder.op("Reshape", head, builder.op("Shape", tensor), allowzero=1, out=checked)
        model.graph.nodes = [*builder.nodes, *model.graph.nodes]
        analysis = analyse(model)
    return analysis


def _is_in_a_sum(analysis: Analysis, dim: str, limits: Mapping[str, int]) -> bool:
    """Whether another limited dim includes this one, as `past + seq` does."""
    return any(name in limits and dim in ex.symbols(total) for name, total in analysis.dependent_dims().items())
