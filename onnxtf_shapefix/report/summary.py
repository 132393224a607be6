"""What people choose an artifact by: its verdict, size, loss of quality and speed, in one row."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from ..results import ArtifactCheck

HEADINGS = ("artifact", "verdict", "size", "loss of quality", "rough latency")
_MUCH_SLOWER = 3.0
_NOTICEABLE_SECONDS = 0.02  # below this a call's fixed costs decide, not the model


@dataclass(frozen=True)
class Latency:
    """Of the probe with the median ratio. Each probe ran once, so it is rough."""

    seconds: float
    reference_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.reference_seconds

    def __str__(self) -> str:
        return f"{_milliseconds(self.seconds)} (onnxruntime {_milliseconds(self.reference_seconds)})"


def name_of(artifact: ArtifactCheck) -> str:
    return Path(artifact.path).name if Path(artifact.path).is_file() else artifact.format


def latency_of(artifact: ArtifactCheck) -> Latency | None:
    """A runtime grows its buffers for the largest input so far, so such a call counts only if there is no other."""
    growing, settled, largest = list[Latency](), list[Latency](), -1
    for probe in artifact.probes:
        if probe.status == "match" and probe.seconds and probe.reference_seconds and not probe.runner:
            size = sum(map(math.prod, probe.shapes.values()))
            (growing if size > largest else settled).append(Latency(probe.seconds, probe.reference_seconds))
            largest = max(largest, size)
    if not (timed := settled or growing):
        return None
    median = statistics.median_low(latency.ratio for latency in timed)
    return next(latency for latency in timed if latency.ratio == median)


def summary_row(artifact: ArtifactCheck) -> tuple[str, ...]:
    size = "" if artifact.size is None else _megabytes(artifact.size)
    return name_of(artifact), artifact.verdict, size, describe_loss(artifact), str(latency_of(artifact) or "")


def describe_loss(artifact: ArtifactCheck) -> str:
    """The one figure that suits the model best."""
    quality = artifact.quality
    if quality is None:
        return "-"
    if quality.perplexity and quality.reference_perplexity:
        return f"perplexity {quality.perplexity / quality.reference_perplexity - 1:+.1%}"
    if quality.cosine_similarity is not None:
        return f"cosine similarity {quality.cosine_similarity:.4f}"
    if quality.top1_agreement == 1:  # as it is for any output of one column
        return f"largest error {quality.max_error:.1e}"
    return f"top-1 agreement {quality.top1_agreement:.1%}"


def slowness_warning(artifact: ArtifactCheck) -> str | None:
    latency = latency_of(artifact)
    if latency is None or latency.ratio < _MUCH_SLOWER or latency.seconds < _NOTICEABLE_SECONDS:
        return None
    return (
        f"{name_of(artifact)} took about {latency.ratio:.0f} times as long as onnxruntime. Time it before you ship it."
    )


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{max(size / 1e3, 1):.0f} kB"
