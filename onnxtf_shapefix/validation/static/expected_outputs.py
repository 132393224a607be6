"""Fit the original's answers to what a static artifact promises: no more, and an error outside its sizes."""

from __future__ import annotations

from ...formats.tflite_static.dispatch import read_sizes
from ...formats.tflite_static.manifest import Manifest, read_manifest
from ..context import Context
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from .names import in_onnx_terms, signature_in
from .probes import is_requested, is_served


def as_served(context: Context, expectations: Expectations) -> None:
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    for probe in expectations.probes:
        if probe.skipped or (probe.expected is None and probe.past_bound):
            continue
        if _is_within(manifest, probe):
            if manifest.decoder and probe.expected:
                _keep_the_last_step(context, manifest, probe)
        elif is_requested(probe):
            probe.expected, probe.skipped = (
                None,
                "no signature serves these sizes; see --static-lengths, --cache-length",
            )
        else:
            probe.expected, probe.past_bound = None, True
    # A dim that is served at one size only cannot be tried at two.
    answered = [probe.sizes for probe in expectations.probes if probe.expected]
    varying = [dim for dim in expectations.dims if len({sizes.get(dim) for sizes in answered}) > 1]
    promised = [] if manifest.decoder else [*manifest.padded, manifest.batch]
    expectations.dims = [dim for dim in expectations.dims if dim in varying or dim in promised]


def _is_within(manifest: Manifest, probe: Probe) -> bool:
    if manifest.decoder is None:
        return is_served(manifest, probe)
    counted = {name: probe.feed[name] for name, port in manifest.inputs.items() if port.purpose in ("tokens", "cache")}
    sizes = read_sizes(manifest, counted)
    return sizes["past"] + sizes.get("fresh", 1) <= manifest.decoder.cache_length


def _keep_the_last_step(context: Context, manifest: Manifest, probe: Probe) -> None:
    """A merged decoder's later branch gives empty tensors for the encoder's caches, which stand for "as before"."""
    assert manifest.decoder and probe.expected
    names = signature_in(context).outputs
    probe.undefined = {}
    probe.last_position = next((name for name in names if names[name] == manifest.decoder.logits), "")
    served = {name: values for name, values in probe.expected.items() if name in manifest.outputs and values.size}
    probe.expected = probe.as_expected(served)
