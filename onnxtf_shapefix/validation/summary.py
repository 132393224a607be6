"""Gather the results of an artifact's checks into its entry in the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..formats.job import Artifact
from ..results import ArtifactCheck, CheckResult, Objection
from .comparison import Result
from .verdict import decide, verdict_of


def summarise(artifact: Artifact, results: Sequence[Result]) -> ArtifactCheck:
    """The entry lists the main result's probes, then any other probe that an objection is about."""
    main = next((result for result in reversed(results) if result.is_main), None)
    check = ArtifactCheck(artifact.format, str(artifact.path), "failed", notes=list(artifact.notes))
    check.probes = list(main.probes) if main else []
    check.checks = [_as_reported(result, with_probes=result is not main) for result in results]
    objections: list[Objection] = []
    for result in (result for result in results if not result.is_superseded):
        for objection in result.objections:
            if objection.probe is not None and result is not main:
                check.probes.append(result.probes[objection.probe])
                objection = replace(objection, probe=len(check.probes) - 1)
            objections.append(objection)
        check.notes += [note for note in result.notes if note not in check.notes]
        check.quality = result.quality or check.quality
        check.generation = check.generation or result.generation
        check.fault = result.fault or check.fault
        check.coverage += result.coverage
    return decide(check, objections)


def combine(
    artifact: Artifact, parts: Mapping[str, Sequence[ArtifactCheck]], together: Sequence[Result]
) -> ArtifactCheck:
    """One entry for a model of several graphs, from theirs and from the checks of all together."""
    whole = summarise(artifact, together)
    objections = list(whole.objections) if any(result.objections for result in together) else []
    for part, checks in parts.items():
        for check in checks:
            name, first = f"{part} {Path(check.path).name}" if len(checks) > 1 else part, len(whole.probes)
            for found in check.objections:
                probe = None if found.probe is None else first + found.probe
                objections.append(replace(found, reason=f"in the {name}, {found.reason}", probe=probe))
            whole.probes += [replace(p, label=", ".join(filter(None, [name, p.label]))) for p in check.probes]
            whole.checks += [replace(result, name=f"{name}: {result.name}") for result in check.checks]
            whole.notes += [f"{name}: {note}" for note in check.notes]
            whole.coverage += check.coverage
            whole.quality, whole.fault = check.quality or whole.quality, whole.fault or check.fault
    if all(check.verdict == "not validated" for checks in parts.values() for check in checks):
        return replace(whole, verdict="not validated", reason="", objections=[])
    return decide(whole, objections)


def _as_reported(result: Result, with_probes: bool) -> CheckResult:
    verdict, reason = verdict_of(result.objections)
    probes = list(result.probes) if with_probes else []
    return CheckResult(result.name, result.strategy, verdict, reason, result.is_superseded, probes)
