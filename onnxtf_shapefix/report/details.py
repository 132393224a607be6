"""What one artifact's verdict rests on: its checks, probes and coverage. Shown under -v, and after a failure."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..results import ArtifactCheck, CheckResult, Coverage, OutputCheck, ProbeCheck
from .terminal import aligned, counted, indented

_MOST_ROWS = 8
_MOST_UNCOMPARED_ROWS = 4
_SPREAD_ROWS = 5
_FAILED = ("mismatch", "crash")
_STATUS_WORDS = {"raised": "raises, as it must", "refused": "the original refuses it"}
_COVERAGE_NOUNS = {
    "branch": ("branch", "branches"),
    "loop": ("loop body", "loop bodies"),
    "comparison": ("outcome of a comparison", "outcomes of comparisons"),
    "size": ("case of a data-dependent size", "cases of data-dependent sizes"),
}
_GENERATION_WORDS = {"same": "the same tokens", "near tie": "the same up to a near tie", "fault": "wrong"}
CHECK_HEADINGS = ("check", "strategy", "result")


def format_artifact(artifact: ArtifactCheck) -> list[str]:
    matched = [probe for probe in artifact.probes if probe.status == "match"]
    headline = f"{artifact.verdict.upper()} {artifact.path} ({artifact.format})"
    if artifact.probes:
        headline += f", {counted(len(matched), 'probe')} matched"
    if outputs := [output for probe in matched for output in probe.outputs if _has_limit(output)]:
        headline += f", errors at most {math.ceil(100 * max(output.share for output in outputs))}% of the tolerance"
    checks = aligned([CHECK_HEADINGS, *check_rows(artifact)]) if artifact.checks else []
    return [
        headline,
        *indented([*_probe_table(artifact.probes), *checks, *format_coverage(artifact), *format_remarks(artifact)]),
    ]


def format_failures(artifact: ArtifactCheck) -> list[str]:
    """Only the probes that failed, and the node to blame."""
    lines = [*_probe_table([probe for probe in artifact.probes if probe.status in _FAILED]), *_fault_lines(artifact)]
    return [f"{artifact.path}:", *indented(lines)] if lines else []


def check_rows(artifact: ArtifactCheck) -> list[tuple[str, ...]]:
    return [(check.name, check.strategy, _describe_check(check)) for check in artifact.checks]


def _describe_check(check: CheckResult) -> str:
    result = "values differ, so the next strategy decides" if check.superseded else str(check.verdict)
    if compared := [probe for probe in check.probes if probe.status in ("match", *_FAILED)]:
        return f"{result}: {sum(probe.status == 'match' for probe in compared)} of {len(compared)} probes matched"
    return result


def _has_limit(output: OutputCheck) -> bool:
    return bool(output.rtol or output.atol or output.share)


def describe_error(probe: ProbeCheck) -> tuple[str, str]:
    """The error of the output that is nearest to its limit, and that limit."""
    worst = max(probe.outputs, key=lambda output: (output.share, output.error), default=None)
    if worst is None:
        return "", ""
    if worst.relative_error is not None and worst.relative_limit is not None:
        return f"{worst.relative_error:.2%} RMS", f"{worst.relative_limit:.1%} RMS"
    return f"{worst.error:.1e}", f"atol {worst.atol:.1e}" if worst.atol else ""


def describe_sizes(probe: ProbeCheck) -> str:
    return " ".join(f"{name}={size}" for name, size in probe.sizes.items()) or "static"


def _probe_table(probes: Sequence[ProbeCheck]) -> list[str]:
    """The failures, a spread of the matches from small to large, and some that were not compared."""
    ordered = sorted(probes, key=lambda probe: sum(probe.sizes.values()))
    failed = [probe for probe in ordered if probe.status in _FAILED]
    matched = [probe for probe in ordered if probe.status == "match"]
    others = [probe for probe in ordered if probe.status in ("raised", "refused", "skipped")]
    if len(matched) > _MOST_ROWS:
        matched = [matched[step * (len(matched) - 1) // (_SPREAD_ROWS - 1)] for step in range(_SPREAD_ROWS)]
    shown = [*failed[:_MOST_ROWS], *matched, *others[:_MOST_UNCOMPARED_ROWS]]
    rows = [(describe_sizes(probe), *describe_error(probe), _describe_result(probe)) for probe in shown]
    return aligned([("sizes", "error", "limit", "result"), *rows]) if rows else []


def _describe_result(probe: ProbeCheck) -> str:
    details = [probe.label] if probe.label else []
    if probe.evidence != "original":
        details.append(f"against the {probe.evidence}")
    if probe.status == "skipped":
        details.append(probe.message)
    result = _STATUS_WORDS.get(probe.status, probe.status)
    return f"{result} ({', '.join(details)})" if details else result


def format_coverage(artifact: ArtifactCheck) -> list[str]:
    kinds = dict.fromkeys(goal.kind for goal in artifact.coverage)
    counts = [_describe_coverage(kind, [goal for goal in artifact.coverage if goal.kind == kind]) for kind in kinds]
    lines = [f"compared {', '.join(counts)}"] if counts else []
    matched = [probe for probe in artifact.probes if probe.status == "match" and probe.outputs]
    if undefined := sum(max(output.undefined_positions for output in probe.outputs) for probe in matched):
        lines.append(f"{counted(undefined, 'fully masked position')} had only to be finite")
    return lines


def _describe_coverage(kind: str, goals: Sequence[Coverage]) -> str:
    missed = [goal for goal in goals if goal.reached == "no"]
    if kind == "output":  # one output has several goals, such as finite values and varying ones
        total, missing = (len({goal.name for goal in part}) for part in (goals, missed))
    else:
        total, missing = len(goals), len(missed)
    whole = counted(total, *_COVERAGE_NOUNS.get(kind, (kind,)))
    return f"{total - missing} of {whole}" if missing else whole if total == 1 else f"all {whole}"


def format_remarks(artifact: ArtifactCheck) -> list[str]:
    remarks = list(artifact.notes)
    if artifact.quality:
        remarks.append(str(artifact.quality))
    if generation := artifact.generation:
        detail = f" ({generation.message})" if generation.message else ""
        remarks.append(f"greedy decoding of {generation.steps} tokens: {_GENERATION_WORDS[generation.outcome]}{detail}")
    if artifact.reason:
        remarks += artifact.reason.split("\n")
    return remarks + _fault_lines(artifact)


def _fault_lines(artifact: ArtifactCheck) -> list[str]:
    if not (fault := artifact.fault):
        return []
    return [
        f"The first node that goes wrong is {fault.op} {fault.node!r}, at {fault.sizes}: {fault.problem}",
        f"Its shape is {fault.expected_shape} in onnxruntime and {fault.actual_shape or 'unknown'} here.",
        f"{fault.reproducer} holds that node alone, with its inputs beside it: attach both to a bug report.",
    ]
