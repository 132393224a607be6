"""What keeps a model out of which formats, as far as that can be known without converting it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_graphsurgeon as gs

from ..analysis.empty_inputs import nonempty_dims
from ..analysis.shapes.analysis import Analysis
from ..errors import ConversionError
from ..ir.capabilities import Can
from ..ir.model import Model, all_nodes
from ..lowering.forms import refused_form
from ..lowering.narrowing import overflowing_nodes
from ..lowering.support import advice_for, full_name, is_supported
from ..results import Obstacle
from . import format_named, selectable_names


def find_obstacles(analysis: Analysis, unexpanded: Mapping[str, str]) -> list[Obstacle]:
    """`unexpanded` has the form of each fused node that was refused, by the node's name. No format takes those."""
    everywhere = selectable_names()
    runtimes = {name: can for name in everywhere if (can := format_named(name).capabilities) is not None}
    found: dict[tuple[str, tuple[str, ...], str], list[str]] = defaultdict(list)
    for node in all_nodes(analysis.model.graph):
        if node.name in unexpanded:
            found[unexpanded[node.name], tuple(everywhere), "Use a file that was made without it."].append(node.name)
        elif not _is_run(analysis, node):
            continue
        elif not is_supported(node, analysis.model.opset):
            found[full_name(node), tuple(runtimes), advice_for(node)].append(node.name)
        else:
            forms = {name: form for name, can in runtimes.items() if (form := refused_form(analysis, node, can))}
            for form in set(forms.values()):
                formats = tuple(name for name in forms if forms[name] == form)
                found[form, formats, "Export the model without it."].append(node.name)
    return [Obstacle(form, nodes, list(formats), advice) for (form, formats, advice), nodes in found.items()]


def runtime_limits(analysis: Analysis, formats: Collection[str]) -> list[str]:
    """Say on which inputs these formats raise, though the original answers."""
    notes = []
    for name in formats:
        format = format_named(name)
        if (can := format.capabilities) is None:
            continue
        if Can.LATE_SIZES not in can and not format.has_fixed_shapes and (dims := nonempty_dims(analysis, can)):
            bounds = " and ".join(f"{dim} >= 1" for dim in dims)
            notes.append(f"{name} raises unless {bounds}: its convolutions and poolings take no empty tensor")
        if Can.INT64 not in can and (nodes := overflowing_nodes(analysis)):
            where = "an output" if Can.INT64_INSIDE in can else f"the result of node {min(nodes)!r} or the like"
            notes.append(f"{name} has 32-bit integers, and raises where {where} does not fit them")
    return notes


def _is_run(analysis: Analysis, node: gs.Node) -> bool:
    """False for a node in a branch that is never taken, and for one whose results are known already."""
    infos = [analysis.info(tensor) for tensor in node.outputs]
    return node.name in analysis.node_facts and not all(i.is_computable or i.constant is not None for i in infos)


def require_no_obstacle(obstacles: Sequence[Obstacle], formats: Collection[str], fixed: Model) -> None:
    """Only the nodes that the rewrite has left count."""
    nodes = {node.name for node in all_nodes(fixed.graph)}
    left = [obstacle for obstacle in obstacles if any(name in nodes for name in obstacle.nodes)]
    if not (met := [obstacle for obstacle in left if set(obstacle.formats) & set(formats)]):
        return
    barred = {name for obstacle in left for name in obstacle.formats}
    others = [name for name in selectable_names() if name not in barred and format_named(name).capabilities is not None]
    listing = ", ".join(f"{o.operator} ({len(o.nodes)} node{'s' * (len(o.nodes) > 1)})" for o in met)
    where = f" to {' or '.join(name for name in formats if name in barred)}" if others else ""
    advice = f"Nothing is known to stand in the way of --to {','.join(others)}." if others else met[0].advice
    raise ConversionError(
        f"these operators cannot be converted{where}: {listing}. The first is node {met[0].nodes[0]!r}. {advice}"
    )
