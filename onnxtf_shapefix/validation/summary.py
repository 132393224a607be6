"""Gather the results of an artifact's checks into its entry in the report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..results import ArtifactCheck, CheckResult, Objection
from .comparison import Result
from .verdict import decide, verdict_of


def summarise(format: str, path: Path, results: Sequence[Result]) -> ArtifactCheck:
    """The entry lists the main result's probes, then any other probe that an objection is about."""
    main = next((result for result in reversed(results) if result.is_main), None)
    check = ArtifactCheck(format, str(path), "failed", probes=list(main.probes) if main else [])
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


def _as_reported(result: Result, with_probes: bool) -> CheckResult:
    verdict, reason = verdict_of(result.objections)
    probes = list(result.probes) if with_probes else []
    return CheckResult(result.name, result.strategy, verdict, reason, result.is_superseded, probes)
