"""Record what the matching probes reached, and doubt an artifact in which something was never compared."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...results import Coverage, Objection, ProbeCheck
from ..probes.plan import Case
from ..reference.expectations import Expectations
from ..verdict import SIZES, doubt
from .outputs import reached_outputs

_NAMED = 3


def missing_cases(known: Expectations, results: Sequence[ProbeCheck]) -> set[Case]:
    compared = [
        (probe, {output.name: output for output in result.outputs})
        for probe, result in zip(known.probes, results, strict=False)
        if result.status == "match"
    ]
    reached = {case for probe, _ in compared for case in probe.reaches if not probe.noisy}
    return set(known.cases) - reached - reached_outputs(known.cases, compared, known.saturating)


def as_coverage(cases: Sequence[Case], missing: Collection[Case], in_twin: Collection[Case] = ()) -> list[Coverage]:
    def how(case: Case) -> str:
        return "by probes" if case not in missing else "cut out" if case in in_twin else "no"

    return [Coverage(*case, how(case)) for case in cases]  # type: ignore[arg-type]


def coverage_doubts(coverage: Sequence[Coverage], has_twin: bool, sizes_were_chosen: bool = False) -> list[Objection]:
    if not (missing := [Case(entry.kind, entry.name, entry.case) for entry in coverage if entry.reached == "no"]):
        return []
    named = "; ".join(map(str, missing[:_NAMED])) + f"; and {len(missing) - _NAMED} more" * (len(missing) > _NAMED)
    advice = "Give inputs that get there, with --feed"
    advice += "." if has_twin else ", or convert it with this tool, which checks such places on a twin."
    # Another length may take the other branch, and that has no bearing on a claim about this one.
    topic = SIZES if sizes_were_chosen and all(case.kind in ("branch", "loop") for case in missing) else "coverage"
    return [doubt(topic, f"nothing compared {named}. {advice}")]
