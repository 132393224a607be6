"""Where the float copies of a static file with integer weights are run, and which probes its own kernels repeat.

A copy is four times the file's size. On wasm a large one is several times slower than in native LiteRT, and may not
fit the heap at all. So it runs natively, and LiteRT.js repeats a few probes to check its float kernels and model.mjs.
"""

from __future__ import annotations

from dataclasses import replace

from ...formats import format_named
from ...formats.tflite_static.heap import HEAP_BYTES
from ...formats.tflite_static.manifest import MODEL_FILE, Manifest, read_manifest
from ...system.javascript import MODULE_FILE
from ..comparator import run_comparison
from ..comparison import Result
from ..context import Context
from ..probes.plan import Probe
from ..reference.expectations import Expectations
from .names import in_onnx_terms

_BROWSER, _NATIVE = "litertjs", "tflite_static"
_LARGE_FILE = 8 << 20
_USABLE_HEAP = 0.85 * HEAP_BYTES
_REPEATED = 3
_SHORTEST_CHUNK = 4  # drivers read fewer tokens by single steps
# Tokens times the file's bytes. It is a few seconds' work on wasm.
_MOST_WORK = 3e10


def for_float_copies(context: Context) -> Context:
    """A context whose artifact's format, and so its candidate, is the one that runs this artifact's float copies."""
    if context.format.name != _BROWSER or read_manifest(context.artifact.path).bytes < _LARGE_FILE:
        return context
    return replace(context, artifact=replace(context.artifact, format=_NATIVE))


def repeat_in_litertjs(context: Context) -> list[Result]:
    """If a float copy was run natively, run a few of its shortest probes in LiteRT.js too."""
    folder = context.artifact.path
    if context.format.name != _NATIVE or not (folder / MODULE_FILE).is_file():
        return []
    manifest = in_onnx_terms(context, read_manifest(folder))
    if (folder / MODEL_FILE).stat().st_size * (1 + len(manifest.signatures)) > _USABLE_HEAP:
        return [Result("under LiteRT.js (not run)", notes=["its float copy is too large for LiteRT.js"])]
    main = context.comparison
    usable = [probe for probe in main.expectations.probes if probe.expected and not probe.skipped]
    usable.sort(key=lambda probe: probe.volume)
    # For a decoder: a step after a cache, and a prompt that takes a chunk.
    steps = [probe for probe in usable if _new_tokens(manifest, probe) == 1][1:2]
    prompts = [probe for probe in usable if _new_tokens(manifest, probe) > _SHORTEST_CHUNK][:1]
    probes = [*steps, *prompts] or usable[:_REPEATED]
    browser = format_named(_BROWSER)
    comparison = replace(
        main,
        name="under LiteRT.js",
        candidate=replace(context.candidate, format=browser, runner=browser.runner),
        expectations=replace(main.expectations, probes=probes),
        exact=None,
    )
    result = run_comparison(comparison, context.say, "LiteRT.js")
    return [replace(result, notes=[], objections=[found for found in result.objections if found.kind == "fault"])]


def without_long_prompts(context: Context, expectations: Expectations) -> Expectations:
    """Leave out a large decoder's longest prompts.

    They show that chunks add up to what the original computes at once, which the float copy has been checked for
    tightly. The integer kernels are run on a chunk at each end of the cache.
    """
    if not context.format.has_fixed_shapes:
        return expectations
    manifest = in_onnx_terms(context, read_manifest(context.artifact.path))
    most = max(_MOST_WORK / max(manifest.bytes, 1), 2 * sum(manifest.chunks), 64)

    def is_kept(probe: Probe) -> bool:
        return probe.is_given or probe.length is not None or _new_tokens(manifest, probe) <= most

    return replace(expectations, probes=list(filter(is_kept, expectations.probes)))


def _new_tokens(manifest: Manifest, probe: Probe) -> int:
    """How many tokens a decoder's probe reads. 0 for another model's."""
    shapes = (
        (port.shape or [], probe.feed[name].shape) for name, port in manifest.inputs.items() if name in probe.feed
    )
    return next((given[shape.index("fresh")] for shape, given in shapes if manifest.decoder and "fresh" in shape), 0)
