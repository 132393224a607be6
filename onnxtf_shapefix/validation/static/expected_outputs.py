"""Keep the outputs that the static artifact returns. Expect an error for shapes that no signature supports."""

from __future__ import annotations

from ...formats.tflite_static.manifest import Manifest, read_manifest
from ...ir.decoder import Purpose
from ..context import Context
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from .names import in_onnx_terms
from .probes import is_requested, is_supported


def restrict_expected_outputs(context: Context, expectations: Expectations) -> None:
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    for probe in expectations.probes:
        if probe.skipped or (probe.expected is None and probe.past_bound):
            continue
        if _fits_the_cache(manifest, probe) if manifest.decoder else is_supported(manifest, probe):
            if manifest.decoder and probe.expected:
                _keep_the_last_step(manifest, probe)
        elif is_requested(probe):
            probe.expected = None
            probe.skipped = "no signature takes this input; see --static-lengths and --cache-length"
        else:
            probe.expected, probe.past_bound = None, True
    # A dim that is taken at one size only cannot be tried at two.
    answered = [probe.sizes for probe in expectations.probes if probe.expected]
    varying = [dim for dim in expectations.dims if len({sizes.get(dim) for sizes in answered}) > 1]
    promised = [] if manifest.decoder else [*manifest.padded, manifest.batch]
    expectations.dims = [dim for dim in expectations.dims if dim in varying or dim in promised]


def _fits_the_cache(manifest: Manifest, probe: Probe) -> bool:
    assert manifest.decoder
    sizes: dict[str, int] = {"past": 0, "fresh": 1}
    for name, port in manifest.inputs.items():
        if port.purpose in (Purpose.TOKENS, Purpose.EMBEDDINGS, Purpose.CACHE):
            pairs = zip(port.shape or (), probe.feed[name].shape, strict=True)
            sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    return sizes["past"] + sizes["fresh"] <= manifest.decoder.cache_length


def _keep_the_last_step(manifest: Manifest, probe: Probe) -> None:
    """Expect the last token's row of each output that has one for each token, so that the prompt goes in chunks."""
    assert probe.expected
    shapes = {name: port.shape or [] for name, port in manifest.outputs.items()}
    probe.undefined = {}
    probe.last_positions = {name: shape.index("fresh") for name, shape in shapes.items() if "fresh" in shape}
    # A merged decoder's later branch gives empty tensors for the encoder's caches, which stand for "as before".
    probe.expected = probe.as_expected({n: v for n, v in probe.expected.items() if n in shapes and v.size})
