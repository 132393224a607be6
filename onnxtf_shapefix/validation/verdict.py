"""From the objections that the checks raised to the verdict. Nothing else sets one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..results import ArtifactCheck, Objection, Verdict

# The topic of objections about the spread of sizes, which do not bear on a claim about one length.
SIZES = "sizes"


def failure(topic: str, reason: str, probe: int | None = None) -> Objection:
    return Objection("fault", topic, reason, probe)


def inconclusive(topic: str, reason: str, probe: int | None = None) -> Objection:
    return Objection("doubt", topic, reason, probe)


def has_failure(objections: Iterable[Objection]) -> bool:
    return any(objection.kind == "fault" for objection in objections)


def verdict_of(objections: Sequence[Objection]) -> tuple[Verdict, str]:
    """The verdict that these objections lead to, and its reason."""
    failures = [objection for objection in objections if objection.kind == "fault"]
    if failures:
        return "failed", failures[0].reason
    return ("unverified", objections[0].reason) if objections else ("passed", "")


def decide(check: ArtifactCheck, objections: Iterable[Objection]) -> ArtifactCheck:
    """The check with its verdict. It passes only if something was compared and nothing was objected."""
    found = sorted(dict.fromkeys(objections), key=lambda objection: objection.kind != "fault")
    if not found and not any(probe.status in ("match", "raised") for probe in check.probes):
        found = [inconclusive("evidence", "nothing was compared.")]
    verdict, reason = verdict_of(found)
    return replace(check, verdict=verdict, reason=reason, objections=found)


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
        objections.append(inconclusive(SIZES, "the model has no dynamic length"))
    objections += [inconclusive(SIZES, probe.message) for probe in own if probe.status in ("refused", "skipped")]
    return decide(replace(check, probes=[check.probes[index] for index in kept]), objections)
