"""Code to paste, which calls one artifact on inputs of shapes that it was seen to take."""

from __future__ import annotations

import math
from pathlib import Path
from string import Template

from ..formats import format_named
from ..formats.tflite_static.gpu_usage import GPU_USAGE, gpu_words
from ..inference.artifacts import find_pair
from ..ir.signature import Signature, keyword, to_channels_last
from ..results import ArtifactCheck, Inspection, ProbeCheck
from .text_usage import quoted, text_usage_of

_DECODER_STATE = ("mask", "positions", "cache", "state", "use_cache", "encoder_cache")


def usage_of(check: ArtifactCheck, inspection: Inspection, signature: Signature, staged: Path | None = None) -> str:
    """`staged` is where the artifact lies until it is published."""
    format = format_named(check.format)
    matched = [probe for probe in check.probes if probe.status == "match"]
    if staged and (code := text_usage_of(check, inspection, staged)):
        return code + _gpu_lines(check, staged)
    if format.usage is None or not matched:
        return ""
    if staged and find_pair(staged):  # without a tokenizer there is no short way to call the two together
        return ""
    # Every input is filled with ones, so a flag is on: those probes come last.
    shapes, lines = min(reversed(matched), key=_unsuitability).shapes, []
    keeps_state = format.usage.keeps_decoder_state and any(spec.purpose == "cache" for spec in inspection.inputs)
    for spec in (spec for spec in inspection.inputs if not (keeps_state and spec.purpose in _DECODER_STATE)):
        shape, name, dtype = shapes.get(spec.name, []), spec.name, spec.dtype
        if format.capabilities is not None:
            name = signature.inputs[name]
            if spec.name in signature.channels_last:
                shape = [shape[axis] for axis in to_channels_last(len(shape))]
        if format.narrows_types and dtype != "bool":
            dtype = "int32" if "int" in dtype else "float32"
        words = {"name": quoted(name), "keyword": quoted(keyword(name)), "shape": shape, "dtype": dtype}
        lines.append("    " + Template(format.usage.input_line).substitute(words))
    further = format.usage.fill(staged) if staged else {}
    return Template(format.usage.template).substitute(further, path=quoted(check.path), inputs="\n".join(lines))


def _gpu_lines(check: ArtifactCheck, staged: Path) -> str:
    """They are all comments, so they may follow Python or a shell command."""
    if check.format != "tflite_static" or find_pair(staged):
        return ""
    return Template(GPU_USAGE).substitute(gpu_words(staged), path=quoted(check.path))


def _unsuitability(probe: ProbeCheck) -> tuple[bool, int]:
    """Small, but with no size of 0 or 1, which would hide which axis is which."""
    return min(probe.sizes.values(), default=2) < 2, sum(map(math.prod, probe.shapes.values()))
