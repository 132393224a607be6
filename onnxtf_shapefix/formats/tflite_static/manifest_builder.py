"""The manifest of an encoder and of a decoder, under the artifact's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...analysis.shapes import expr as ex
from ...ir.decoder import Purpose
from ...ir.padding import Padding
from ...ir.signature import Signature, to_channels_last
from ...lowering.target import Target
from ...passes.specialise.decoder import PADDING_POSITION, FixedCacheDecoder
from ...passes.specialise.encoder import Encoder, Sizes
from ...passes.specialise.fixed_shapes import refusal
from ...passes.specialise.step import BATCH, CONTEXT, FRESH, PAST
from . import CAPABILITIES
from .manifest import Decoding, Manifest, ManifestPort, Requirement, to_size


def _port(dtype: Any, shape: Sequence[ex.Dim] | None, is_moved: bool = False) -> ManifestPort:
    if shape is not None and is_moved:
        shape = [shape[axis] for axis in to_channels_last(len(shape))]
    carried = Target(CAPABILITIES).interface_dtype(dtype or np.float32)
    return ManifestPort(carried.name, None if shape is None else [to_size(dim) for dim in shape])


def describe_encoder(encoder: Encoder, sizes: dict[str, Sizes], padding: Padding, signature: Signature) -> Manifest:
    inputs, outputs = {}, {}
    for tensor in encoder.model.graph.inputs:
        name = tensor.name
        port = inputs[signature.inputs[name]] = _port(
            tensor.dtype, encoder.shapes[name], name in signature.channels_last
        )
        port.padding, port.limit = padding.values.get(name, 0), encoder.limits[name]
        port.usual, port.hiding = padding.required.get(name), padding.hiding.get(name)
    for tensor in encoder.model.graph.outputs:
        dtype, shape = encoder.analysis.info(tensor).dtype, encoder.output_shapes[tensor.name]
        outputs[signature.outputs[tensor.name]] = _port(dtype, shape, tensor.name in signature.channels_last)
    requires = [Requirement(to_size(rule.excess), rule.equality, str(rule)) for rule in encoder.rules]
    states = _renamed(encoder.states, signature)
    return Manifest(inputs, outputs, sizes, padding.batch, list(padding.dims), requires, states=states)


def describe_decoder(decoder: FixedCacheDecoder, signature: Signature, last_token_only: bool) -> Manifest:
    step, spec = decoder.step, decoder.step.spec
    inputs = {}
    for name, purpose in spec.purposes.items():
        port = inputs[signature.inputs[name]] = _port(step.dtypes[name], step.shapes[name])
        port.purpose = purpose
        if name in step.implied or (purpose is Purpose.EMBEDDINGS and name != decoder.embeddings):
            port.usual = step.implied_value(name)
    tensors = {tensor.name: tensor for tensor in step.model.graph.outputs}
    logits = step.shape(tensors[spec.logits])
    if len(logits) != 3 or not isinstance(logits[2], int):
        raise refusal(f"its logits are {logits}, not [batch, length, vocabulary]")
    rows, fresh = step.shapes[spec.tokens][:2]
    shapes: dict[str, list[ex.Dim] | None] = {spec.logits: [rows, 1 if last_token_only else fresh, logits[2]]}
    for name, output in (step.caches | step.states | step.encoder_caches).items():
        shapes[output] = [ex.substitute(dim, {str(PAST): PAST + fresh}) for dim in step.shapes[name]]
    outputs = {
        signature.outputs[name]: _port(step.analysis.info(tensors[name]).dtype, shape)
        for name, shape in (shapes | decoder.other_outputs).items()
    }
    decoding = Decoding(
        tokens=None if spec.takes_embeddings else signature.inputs[spec.tokens],
        positions=decoder.positions,
        logits=signature.outputs[spec.logits],
        vocabulary=logits[2],
        cache_length=decoder.cache_length,
        caches=_renamed(step.caches, signature),
        encoder_caches=_renamed(step.encoder_caches, signature),
        last_token_only=last_token_only,
        states=_renamed(step.states, signature),
        embeddings=decoder.embeddings and signature.inputs[decoder.embeddings],
        padding_position=PADDING_POSITION,
        cache_axes={signature.inputs[name]: axis for name, axis in decoder.cache_axes.items()},
        pads_chunks=decoder.pads_chunks,
        other_outputs=[signature.outputs[name] for name in decoder.other_outputs],
    )
    room = {str(CONTEXT): step.context_length} if any(CONTEXT in shape for shape in step.shapes.values()) else {}
    signatures = {key: {str(FRESH): chunk} | room for key, chunk in ({"decode": 1} | decoder.chunks).items()}
    batch = str(BATCH) if rows == BATCH else None
    return Manifest(inputs, outputs, signatures | ({"start": room} if step.start else {}), batch, [*room], [], decoding)


def _renamed(pairs: Mapping[str, str], signature: Signature) -> dict[str, str]:
    return {signature.inputs[name]: signature.outputs[output] for name, output in pairs.items()}
