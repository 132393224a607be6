"""The model or artifact that a golden file is recorded from, or that is checked against one."""

from __future__ import annotations

import platform
from dataclasses import dataclass

import numpy as np

from ...formats.job import Precision
from ...formats.tflite_static.manifest import read_manifest
from ..comparator import needs_64_bits
from ..comparison import Candidate, StoredCandidate
from ..probes.plan import Probe
from ..quantised.rounding import read_precision
from .file import Weights

_MOST_ROWS = 5
_WEIGHTS = {Precision.EXACT: Weights.EXACT, Precision.ROUNDED_WEIGHTS: Weights.ROUNDED}


@dataclass(frozen=True)
class Guarded:
    candidate: Candidate
    format: str = "onnx"
    weights: Weights = Weights.EXACT
    has_fixed_shapes: bool = False  # so it takes only some sizes
    gives_last_position: bool = False  # of its logits

    def takes(self, probe: Probe) -> bool:
        """Whether the probe is worth running. A static artifact takes a batch row by row, which is slow."""
        rows = max((size for name, size in probe.sizes.items() if "batch" in name.lower()), default=1)
        return not (self.has_fixed_shapes and rows > _MOST_ROWS) and not (
            self.candidate.narrows_types and needs_64_bits(probe)
        )


def guarded_artifact(stored: StoredCandidate) -> Guarded:
    format = stored.format
    weights = _WEIGHTS.get(read_precision(format, stored.path), Weights.INTEGER)
    is_static_decoder = format.has_fixed_shapes and read_manifest(stored.path).decoder is not None
    gives_last_position = is_static_decoder or stored.options.last_token_logits
    return Guarded(stored, format.name, weights, format.has_fixed_shapes, gives_last_position)


def this_processor() -> str:
    """The instruction sets, by which runtimes choose their kernels."""
    return " ".join([platform.machine(), *np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())])
