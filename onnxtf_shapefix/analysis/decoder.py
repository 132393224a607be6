"""What a decoder's inputs and outputs are for, as its graph shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from ..ir.decoder import DecoderPlan, Purpose, plan_decoder
from ..ir.operators import Trait, has
from .dataflow import Flow, carries_values
from .roles import Role
from .shapes import expr as ex
from .shapes.analysis import Analysis

_SAME_PURPOSE: dict[str, Purpose] = {"positions": "positions", "cache": "cache", "flag": "use_cache"}


def purposes_from_graph(analysis: Analysis, roles: Mapping[str, Role]) -> dict[str, Purpose]:
    """All are "other" unless the model maps token ids to logits over the same vocabulary."""
    shapes, logits = analysis.dims.shapes, analysis.info(analysis.model.graph.outputs[0]).shape or ()
    vocabulary = logits[-1] if len(logits) == 3 else None
    if len(logits) == 3 and not isinstance(vocabulary, int):  # the branches of a merged decoder may hide it
        vocabulary = (analysis.model.graph.outputs[0].shape or [None])[-1]
    tokens = [
        name
        for name, role in roles.items()
        if role.kind == "ids" and role.limit == vocabulary and len(shapes[name]) == 2 and ex.symbols(shapes[name][1])
    ]
    if not tokens:
        return dict.fromkeys(roles, "other")
    own = min(tokens, key=lambda name: shapes[name][1] != logits[1])
    dependent = analysis.dependent_dims()
    source_lengths = {
        shapes[name][-2] for name, role in roles.items() if role.kind == "reals" and len(shapes[name]) > 2
    }

    def purpose(name: str, role: Role) -> Purpose:
        if role.kind == "mask":
            length = ex.substitute(shapes[name][-1], dependent)
            is_source = any(length == ex.substitute(other, dependent) for other in source_lengths)
            return "encoder_mask" if is_source or "encoder" in name else "mask"
        if role.kind == "reals" and len(shapes[name]) > 2:
            return "encoder_states" if len(shapes[name]) == 3 else "encoder_cache"
        return "tokens" if name == own else _SAME_PURPOSE.get(role.kind, "other")

    return {name: purpose(name, role) for name, role in roles.items()}


def plan_from_graph(analysis: Analysis, roles: Mapping[str, Role]) -> DecoderPlan:
    """Raises BadInputError unless the model is a decoder."""
    outputs = [t.name for t in analysis.model.graph.outputs if len(analysis.info(t).shape or t.shape or ()) > 2]
    purposes = purposes_from_graph(analysis, roles)
    return plan_decoder(outputs, purposes, continuations_from_graph(analysis, purposes))


def continuations_from_graph(analysis: Analysis, purposes: Mapping[str, Purpose]) -> dict[str, str]:
    """From each cache to the nearest output that holds its values, unless another cache has that one too."""

    def copies(node: gs.Node, index: int) -> bool:
        return carries_values(node, index) and not has(node, Trait.CONTRACTS | Trait.ATTENDS | Trait.CONVOLVES)

    caches = [name for name, purpose in purposes.items() if purpose == "cache"]
    if not caches:
        return {}
    flow, found = Flow(analysis), dict[str, str]()
    outputs = {tensor.name for tensor in flow.graph.outputs[1:]}
    for cache in (tensor for tensor in flow.graph.inputs if tensor.name in caches):
        if nearest := next((name for name in flow.downstream([cache], copies) if name in outputs), None):
            found[cache.name] = nearest
    uses = Counter(found.values())
    return {cache: output for cache, output in found.items() if uses[output] == 1}
