"""What people choose an artifact by: its verdict, size, loss of quality and speed, in one row."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..formats import format_named
from ..results import ArtifactCheck
from .terminal import counted

HEADINGS = ("artifact", "verdict", "size", "loss of quality", "rough latency")
_MUCH_SLOWER = 3.0
_NOTICEABLE_SECONDS = 0.02  # below this a call's fixed costs decide, not the model


@dataclass(frozen=True)
class Latency:
    """The time of one probe. Each ran once, so it is rough."""

    seconds: float
    reference_seconds: float | None  # None for a JavaScript runtime: beside native code it would only look slow

    @property
    def ratio(self) -> float:
        return self.seconds / (self.reference_seconds or self.seconds)

    def __str__(self) -> str:
        if self.reference_seconds is None:
            return f"from {_milliseconds(self.seconds)} in JavaScript"
        return f"{_milliseconds(self.seconds)} (onnxruntime {_milliseconds(self.reference_seconds)})"


def name_of(artifact: ArtifactCheck) -> str:
    return Path(artifact.path).name if Path(artifact.path).is_file() else artifact.format


def latency_of(artifact: ArtifactCheck) -> Latency | None:
    """That of the probe with the median ratio to onnxruntime; in JavaScript, that of the quickest.

    A runtime grows its buffers for the largest input so far, so such a call counts only if there is no other.
    """
    growing, settled, largest = list[Latency](), list[Latency](), -1
    for probe in artifact.probes:
        if probe.status == "match" and probe.seconds and probe.reference_seconds and not probe.runner:
            size = sum(map(math.prod, probe.shapes.values()))
            (growing if size > largest else settled).append(Latency(probe.seconds, probe.reference_seconds))
            largest = max(largest, size)
    if not (timed := settled or growing):
        return None
    if (usage := format_named(artifact.format).usage) and usage.language == "javascript":
        return Latency(min(latency.seconds for latency in (*settled, *growing)), None)
    median = statistics.median_low(latency.ratio for latency in timed)
    return next(latency for latency in timed if latency.ratio == median)


def summary_row(artifact: ArtifactCheck) -> tuple[str, ...]:
    size = "" if artifact.size is None else _megabytes(artifact.size)
    return name_of(artifact), artifact.verdict, size, describe_loss(artifact), str(latency_of(artifact) or "")


def describe_loss(artifact: ArtifactCheck) -> str:
    """The one figure that suits the output, with its limit. Empty where nothing is stored in fewer bits."""
    if (quality := artifact.quality) is None:
        return ""
    if quality.perplexity and quality.reference_perplexity:
        return f"{quality.figure}, perplexity {quality.perplexity / quality.reference_perplexity - 1:+.1%}"
    return quality.figure


def describe_checks(artifacts: Sequence[ArtifactCheck]) -> list[str]:
    """Sentences on what the artifacts that passed were compared on, and what their loss was measured on."""
    groups: dict[str, list[ArtifactCheck]] = {}
    for artifact in artifacts:
        if artifact.verdict == "passed":
            groups.setdefault(_size_ranges(artifact), []).append(artifact)
    sentences = []
    for ranges, group in groups.items():
        subject = _subject(group, artifacts)
        counts = {sum(probe.status == "match" for probe in artifact.probes) for artifact in group}
        inputs = f"{'at least ' if len(counts) > 1 else ''}{counted(min(counts), 'input')}"
        but = ", but for the loss shown," if any(artifact.quality for artifact in group) else ""
        sentences.append(f"{subject} matched onnxruntime{but} on {inputs}{f', with {ranges}' if ranges else ''}.")
    if sources := dict.fromkeys(artifact.quality.measured_on for artifact in artifacts if artifact.quality):
        sentences.append(f"The loss was measured against the exact original, on {' and '.join(sources)}.")
    return sentences


def _subject(group: Sequence[ArtifactCheck], artifacts: Sequence[ArtifactCheck]) -> str:
    """The shortest way to name these among all the artifacts."""
    if len(group) == len(artifacts):
        return "Each" if len(group) > 1 else "It"
    split_formats = {artifact.format for artifact in artifacts if not any(artifact is member for member in group)}
    return ", ".join(dict.fromkeys(name_of(a) if a.format in split_formats else a.format for a in group))


def _size_ranges(artifact: ArtifactCheck) -> str:
    sizes: dict[str, list[int]] = {}
    for probe in artifact.probes:
        if probe.status == "match":
            for name, size in probe.sizes.items():
                sizes.setdefault(name, []).append(size)
    return ", ".join(f"{name} {min(seen)} to {max(seen)}" for name, seen in sizes.items() if min(seen) < max(seen))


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
