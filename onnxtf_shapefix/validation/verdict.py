"""From the objections that the checks raised to the verdict. Nothing else sets one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..results import ArtifactCheck, Objection

# The topic of doubts about the spread of sizes, which do not bear on a claim about one length.
SIZES = "sizes"


def fault(topic: str, reason: str, probe: int | None = None) -> Objection:
    return Objection("fault", topic, reason, probe)


def doubt(topic: str, reason: str, probe: int | None = None) -> Objection:
    return Objection("doubt", topic, reason, probe)


def has_fault(objections: Iterable[Objection]) -> bool:
    return any(objection.kind == "fault" for objection in objections)


def decide(check: ArtifactCheck, objections: Iterable[Objection]) -> ArtifactCheck:
    """The check with its verdict. It passes only if something was compared and nothing was objected."""
    found = sorted(objections, key=lambda objection: objection.kind != "fault")
    if not found and not any(probe.status in ("match", "raised") for probe in check.probes):
        found = [doubt("evidence", "nothing was compared.")]
    if not found:
        return replace(check, verdict="passed", reason="", objections=[])
    verdict = "failed" if has_fault(found) else "unverified"
    return replace(check, verdict=verdict, reason=found[0].reason, objections=found)  # type: ignore[arg-type]


def at_length(check: ArtifactCheck, length: int) -> ArtifactCheck:
    """The verdict on one of the requested lengths: objections to the others fall away, and all the rest stand."""
    kept = [index for index, probe in enumerate(check.probes) if probe.length in (length, None)]
    renumbered = {old: new for new, old in enumerate(kept)}
    objections = [
        objection if objection.probe is None else replace(objection, probe=renumbered[objection.probe])
        for objection in check.objections
        if objection.topic != SIZES and (objection.probe is None or objection.probe in renumbered)
    ]
    own = [probe for probe in check.probes if probe.length == length]
    if check.probes and not own:
        objections.append(doubt(SIZES, "the model has no dynamic length"))
    objections += [doubt(SIZES, probe.message) for probe in own if probe.status in ("refused", "skipped")]
    return decide(replace(check, probes=[check.probes[index] for index in kept]), objections)
