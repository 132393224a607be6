"""A manifest has the artifact's names and axis order, and probes have the ONNX model's."""

from __future__ import annotations

from dataclasses import replace

from ...errors import BadInputError
from ...formats.tflite_static.manifest import Manifest, ManifestPort
from ...ir.signature import Signature, signature_of
from ..context import Context


def signature_in(context: Context) -> Signature:
    return context.conversion.signature if context.conversion else signature_of(context.baseline.analysis.model)


def in_onnx_terms(context: Context, manifest: Manifest) -> Manifest:
    """The manifest with its inputs and outputs under the ONNX model's names and axis order. The rest is unchanged."""
    signature = signature_in(context)
    dims = {dim for sizes in manifest.signatures.values() for dim in sizes} if manifest.decoder is None else set()
    if set(manifest.inputs) != set(signature.inputs.values()) or dims - set(context.baseline.analysis.dims.places):
        raise BadInputError(
            f"{context.artifact.path} has other inputs or dims than this model. "
            "Give the model that it was made from, with the same -b, -ois and --dynamic."
        )

    def translated(names: dict[str, str], ports: dict[str, ManifestPort]) -> dict[str, ManifestPort]:
        found = {ours: ports[theirs] for ours, theirs in names.items() if theirs in ports}
        for name in signature.channels_last & set(found):
            first, *spatial, channels = found[name].shape or []
            found[name] = replace(found[name], shape=[first, channels, *spatial])
        return found

    inputs, outputs = translated(signature.inputs, manifest.inputs), translated(signature.outputs, manifest.outputs)
    return replace(manifest, inputs=inputs, outputs=outputs)
