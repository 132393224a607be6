"""Infer a decoder's description, and a streaming model's state, from the graph."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import onnx_graphsurgeon as gs

from ..errors import BadInputError
from ..ir.decoder import DecoderSpec, Purpose, decoder_spec, output_named_like
from ..ir.operators import Trait, has, operator_of
from .dataflow import Flow, carries_values
from .roles import Role, find_roles
from .shapes import expr as ex
from .shapes.analysis import Analysis

_PURPOSES = {"positions": Purpose.POSITIONS, "cache": Purpose.CACHE, "flag": Purpose.USE_CACHE}


def find_decoder(analysis: Analysis, roles: Mapping[str, Role] | None = None) -> DecoderSpec | None:
    """The model's description as a decoder, or None if it is not one."""
    try:
        return require_decoder(analysis, roles)
    except BadInputError:
        return None


def require_decoder(analysis: Analysis, roles: Mapping[str, Role] | None = None) -> DecoderSpec:
    """The model's description as a decoder. Raises BadInputError, which says why, if it is not one."""
    roles = roles or find_roles(analysis)
    graph = analysis.model.graph
    outputs = [tensor.name for tensor in graph.outputs if len(analysis.info(tensor).shape or tensor.shape or ()) > 2]
    tokens = _token_input(analysis, roles)
    if tokens is None:
        return decoder_spec([], {}, {})
    flow = Flow(analysis)
    replaced = _replaced_states(flow, roles, [tensor for tensor in graph.inputs if tensor.name == tokens])
    purposes = _purposes(analysis, roles, tokens, replaced)
    appended = _nearest_copies(flow, [tensor for tensor in graph.inputs if purposes[tensor.name] is Purpose.CACHE])
    spec = decoder_spec(outputs, purposes, appended | replaced)
    # Without a state, a model that maps floats to floats is far more likely an encoder.
    return spec if spec.has_state or not spec.takes_embeddings else decoder_spec([], {}, {})


def find_streaming_states(analysis: Analysis) -> dict[str, str]:
    """From each input that a caller carries between calls, such as an LSTM's state, to its next value.

    A denoiser's signal also comes back changed in the same shape. So a state has to be named as one, or to be the
    initial state of a recurrent layer.
    """
    flow, outputs = Flow(analysis), [tensor.name for tensor in analysis.model.graph.outputs]

    def is_state(tensor: gs.Tensor) -> bool:
        is_named = output_named_like(tensor.name, outputs) or re.search("state|cache", tensor.name.lower())
        return bool(is_named) or any(index in operator_of(node).state_operands for node, index in flow.uses(tensor))

    signals = [tensor for tensor in flow.graph.inputs if not is_state(tensor)]
    return _replaced_states(flow, find_roles(analysis), signals or flow.graph.inputs[:1])


def _token_input(analysis: Analysis, roles: Mapping[str, Role]) -> str | None:
    """The ids that have the vocabulary of the first output, or else the embeddings that stand for them."""
    first = analysis.model.graph.outputs[0]
    shapes, logits = analysis.dims.shapes, analysis.info(first).shape or first.shape or ()
    if len(logits) != 3:
        return None
    # The branches of a merged decoder may hide the vocabulary from the analysis.
    vocabulary = logits[-1] if isinstance(logits[-1], int) else (first.shape or [None])[-1]
    sequences = [name for name in roles if len(shapes[name]) > 1 and ex.symbols(shapes[name][1])]
    ids = [name for name in sequences if roles[name].kind == "ids" and len(shapes[name]) == 2]
    if ids := [name for name in ids if roles[name].limit == vocabulary]:
        return min(ids, key=lambda name: shapes[name][1] != logits[1])
    floats = [name for name in sequences if roles[name].kind == "reals" and len(shapes[name]) == 3]
    return next((name for name in floats if "embed" in name.lower()), None)


def _purposes(
    analysis: Analysis, roles: Mapping[str, Role], tokens: str, replaced: Mapping[str, str]
) -> dict[str, Purpose]:
    shapes = {name: _shape(analysis, name) for name in roles}
    floats = [name for name, role in roles.items() if role.kind == "reals" and name != tokens and name not in replaced]
    of_encoder = [name for name in floats if len(shapes[name]) > 2]
    # Further embeddings of the same tokens, such as Gemma's for each layer, are not an encoder's.
    own = [name for name in of_encoder if roles[tokens].kind == "reals" or "embed" in name.lower()]
    of_encoder = [name for name in of_encoder if name not in own or shapes[name][:2] != shapes[tokens][:2]]
    source_lengths = {shapes[name][-2] for name in of_encoder}

    def purpose(name: str, role: Role) -> Purpose:
        if name == tokens:
            return Purpose.TOKENS if role.kind == "ids" else Purpose.EMBEDDINGS
        if name in floats and "embed" in name.lower() and shapes[name][:-1] == shapes[tokens]:
            return Purpose.EMBEDDINGS  # a caller's own, beside the ids
        if name in replaced:
            return Purpose.STATE
        if name in of_encoder:
            return Purpose.ENCODER_STATES if len(shapes[name]) == 3 else Purpose.ENCODER_CACHE
        if role.kind == "mask":
            return Purpose.ENCODER_MASK if shapes[name][-1] in source_lengths or "encoder" in name else Purpose.MASK
        if role.kind == "count" and "logits" in name.lower():
            return Purpose.LOGITS_TO_KEEP
        return _PURPOSES.get(role.kind, Purpose.OTHER)

    return {name: purpose(name, role) for name, role in roles.items()}


def _nearest_copies(flow: Flow, caches: Iterable[gs.Tensor]) -> dict[str, str]:
    """From each cache to the nearest output that holds its values."""

    def copies(node: gs.Node, index: int) -> bool:
        return carries_values(node, index) and not has(node, Trait.CONTRACTS | Trait.ATTENDS | Trait.CONVOLVES)

    outputs = {tensor.name for tensor in flow.graph.outputs[1:]}
    reached = {cache.name: [name for name in flow.downstream([cache], copies) if name in outputs] for cache in caches}
    return _unshared({name: found[0] for name, found in reached.items() if found})


def _replaced_states(flow: Flow, roles: Mapping[str, Role], signals: Sequence[gs.Tensor]) -> dict[str, str]:
    """From each float input to an output of the same shape that the signals update.

    Layers have states of equal shapes, and an LSTM's two states reach each other, so a like name comes before nearness.
    """
    analysis, updated = flow.analysis, flow.downstream(signals)
    given = {tensor.name for tensor in signals}
    outputs = [tensor for tensor in flow.graph.outputs[1:] if tensor.name in updated]
    pairs = {}
    for state in flow.graph.inputs:
        if roles[state.name].kind != "reals" or state.name in given:
            continue
        alike = [tensor.name for tensor in outputs if _can_replace(analysis, tensor, state)]
        reached = (name for name in flow.downstream([state]) if name in alike)
        if alike and (output := output_named_like(state.name, alike) or next(reached, None)):
            pairs[state.name] = output
    return _unshared(pairs)


def _can_replace(analysis: Analysis, output: gs.Tensor, state: gs.Tensor) -> bool:
    """Whether the output has the state's shape, in which at most the batch is dynamic."""
    wanted, info = _shape(analysis, state.name), analysis.info(output)
    if info.shape is None or len(info.shape) != len(wanted) or info.dtype != state.dtype:
        return False
    shape = [ex.substitute(dim, analysis.dependent_dims()) for dim in info.shape]
    is_same = all(own == dim or not ex.is_known(own) for own, dim in zip(shape, wanted, strict=True))
    return is_same and sum(not isinstance(dim, int) for dim in wanted) <= 1


def _shape(analysis: Analysis, name: str) -> list[ex.Dim]:
    dependent = analysis.dependent_dims()
    return [ex.substitute(dim, dependent) for dim in analysis.dims.shapes[name]]


def _unshared(pairs: Mapping[str, str]) -> dict[str, str]:
    """Drop the pairs whose output is claimed by several states."""
    claims = Counter(pairs.values())
    return {state: output for state, output in pairs.items() if claims[output] == 1}
