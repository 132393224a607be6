"""Record what the matching probes reached. An artifact in which something was never compared is unverified."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...results import Coverage, Objection, ProbeCheck
from ..comparison import Result
from ..context import Context
from ..probes.plan import CoverageGoal
from ..reference.expectations import Expectations
from ..verdict import SIZES, inconclusive
from .instrumented import InstrumentedResult, check_instrumented
from .outputs import reached_outputs

_NAMED = 3


def check_coverage(context: Context) -> list[Result]:
    known, instrumented = context.comparison.expectations, InstrumentedResult()
    missing = missing_goals(known, context.main.probes)
    if context.conversion:
        key = check_instrumented, context.format.name, frozenset(missing)  # the files of one format share the result
        if key not in context.baseline.shared:
            context.baseline.shared[key] = check_instrumented(context, missing)
        instrumented = context.baseline.shared[key]
    goals = [goal for goal in known.cases if goal not in instrumented.impossible]
    coverage = as_coverage(goals, missing, instrumented.reached)
    sizes_were_chosen = bool(context.options.lengths or context.options.dims)
    objections = coverage_objections(coverage, bool(context.conversion), sizes_were_chosen)
    return [*instrumented.results, Result("coverage", objections, coverage=coverage)]


def missing_goals(known: Expectations, results: Sequence[ProbeCheck]) -> set[CoverageGoal]:
    compared = [
        (probe, {output.name: output for output in result.outputs})
        for probe, result in zip(known.probes, results, strict=False)
        if result.status == "match"
    ]
    reached = {goal for probe, _ in compared for goal in probe.reaches if not probe.noisy}
    return set(known.cases) - reached - reached_outputs(known.cases, compared, known.saturating)


def as_coverage(
    goals: Sequence[CoverageGoal], missing: Collection[CoverageGoal], instrumented: Collection[CoverageGoal] = ()
) -> list[Coverage]:
    def how(goal: CoverageGoal) -> str:
        return "by probes" if goal not in missing else "cut out" if goal in instrumented else "no"

    return [Coverage(*goal, how(goal)) for goal in goals]  # type: ignore[arg-type]


def coverage_objections(
    coverage: Sequence[Coverage], can_instrument: bool, sizes_were_chosen: bool = False
) -> list[Objection]:
    if not (
        missing := [CoverageGoal(entry.kind, entry.name, entry.case) for entry in coverage if entry.reached == "no"]
    ):
        return []
    named = "; ".join(map(str, missing[:_NAMED]))
    if len(missing) > _NAMED:
        named += f"; and {len(missing) - _NAMED} more"
    advice = "Give inputs that get there, with --feed"
    advice += (
        "." if can_instrument else ", or convert it with this tool, which checks such places on an instrumented copy."
    )
    # Another length may take the other branch, and that has no bearing on a claim about this one.
    topic = SIZES if sizes_were_chosen and all(goal.kind in ("branch", "loop") for goal in missing) else "coverage"
    return [inconclusive(topic, f"nothing compared {named}. {advice}")]
