"""Results for a terminal."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..results import ArtifactCheck, Assumption, Finding, FixResult, Inspection, Outcome, ProbeCheck, Report, TensorSpec
from .summary import HEADINGS, slowness_warning, summary_row

_ROWS = 8
_COVERED = {
    "output": "outputs",
    "branch": "branches",
    "loop": "loop bodies",
    "comparison": "outcomes of comparisons",
    "size": "cases of data-dependent sizes",
}
EXIT_MEANINGS = {0: "ok", 1: "wrong or unchecked", 2: "bad input", 3: "cannot be converted"}


def printable(text: str, keep: str = "") -> str:
    """Names come from the model: a control character in one must not reach the terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def as_text(lines: Iterable[str]) -> str:
    """A newline within a line is shown as such, so that a name cannot forge a line."""
    return "\n".join(map(printable, lines))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _pattern(name: str) -> str:
    return re.sub(r"(?<=[._])\d+(?=[./])|(?<=_)\d+$", "*", name)


def group_findings(findings: Sequence[Finding]) -> list[tuple[str, Finding, int]]:
    """Nodes that differ only in a layer's number are one line: (name pattern, the first, how many)."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((_pattern(finding.node).removesuffix("_*"), finding.op, finding.expression), []).append(
            finding
        )
    return [
        (_pattern(group[-1].node) if len(group) > 1 else group[0].node, group[0], len(group))
        for group in groups.values()
    ]


def group_tensors(specs: Sequence[TensorSpec]) -> list[tuple[str, str]]:
    """(name, type and shape). Those that differ only in a layer's number are one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in specs:
        shape = "?" if spec.shape is None else f"[{', '.join(map(str, spec.shape))}]"
        groups.setdefault((_pattern(spec.name), f"{spec.dtype}{shape}"), []).append(spec.name)
    return [
        (f"{pattern} (x{len(names)})" if len(names) > 1 else names[0], kind)
        for (pattern, kind), names in groups.items()
    ]


def _interface(inspection: Inspection) -> list[str]:
    lines = []
    for title, specs in (("Inputs:", inspection.inputs), ("Outputs:", inspection.outputs)):
        lines += [title, *(f"  {name}: {kind}" for name, kind in group_tensors(specs))]
    return lines


def format_facts(inspection: Inspection) -> list[str]:
    lines = [f"Dynamic dims: {', '.join(inspection.dims) or 'none'}"]
    for title, items in (("Bounds", inspection.bounds), ("Relations", inspection.relations)):
        lines += [f"{title}: {'; '.join(items)}"] * bool(items)
    if inspection.traced:
        lines.append(f"Frozen at: {', '.join(f'{name} = {size}' for name, size in inspection.traced.items())}")
    return lines + [f"Note: {note}" for note in inspection.notes]


def format_assumptions(assumptions: Sequence[Assumption]) -> list[str]:
    lines = ["ASSUMED, as the file cannot show it:"] if assumptions else []
    for assumption in assumptions:
        nodes = assumption.nodes
        others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        lines.append(f"  - {assumption.statement}" + (f" ({nodes[0]}{others})" if nodes else ""))
        if assumption.remedy:
            lines.append(f"    {assumption.remedy}")
    return lines


def format_inspection(inspection: Inspection) -> str:
    lines = [f"{inspection.model}: {inspection.nodes} nodes", *_interface(inspection), *format_facts(inspection)]
    lines += ["", f"{len(inspection.findings)} Split, Reshape and Slice nodes depend on a dynamic dim:"]
    for name, finding, count in group_findings(inspection.findings):
        lines += [f"  {finding.op:8}{name}{f' (x{count})' * (count > 1)}", f"          {finding.expression}"]
    if inspection.frozen:
        lines += ["", "Frozen sizes:"]
    for node in inspection.frozen:
        outcome = f"-> {node.readings[0]}" if len(node.readings) == 1 else "is undecided"
        lines.append(f"  {node.op} {node.node}: {node.frozen} {outcome}")
        for number, reading in enumerate(node.readings if len(node.readings) > 1 else (), 1):
            lines.append(f"      --reading {shlex.quote(f'{node.node}={number}')}    {reading}")
    if inspection.obstacles:
        lines += ["", "Cannot be converted:"]
    for obstacle in inspection.obstacles:
        count = len(obstacle.nodes)
        lines.append(f"  {obstacle.operator}, to {', '.join(obstacle.formats)}")
        lines.append(f"      {obstacle.nodes[0]}{f' and {count - 1} more' * (count > 1)}. {obstacle.advice}")
    return as_text([*lines, *format_assumptions(inspection.assumptions)])


def worst_error(probes: Sequence[ProbeCheck]) -> float:
    return max((output.error for probe in probes for output in probe.outputs), default=0.0)


def _probe_table(artifact: ArtifactCheck) -> list[str]:
    """Every failure, and a spread of the rest."""
    probes = sorted(
        artifact.probes, key=lambda probe: (probe.status not in ("mismatch", "crash"), sum(probe.sizes.values()))
    )
    failed, matched = ([p for p in probes if p.status in statuses] for statuses in (("mismatch", "crash"), ("match",)))
    spread = (
        [matched[index] for index in sorted({step * (len(matched) - 1) // 4 for step in range(5)})] if matched else []
    )
    others = [probe for probe in probes if probe.status in ("raised", "refused", "skipped")]
    rows = [("sizes", "worst error", "atol", "result")]
    for probe in [*failed[:_ROWS], *(matched if len(matched) <= _ROWS else spread), *others[:4]]:
        worst = max(probe.outputs, key=lambda output: output.error, default=None)
        numbers = (f"{worst.error:.1e}", f"{worst.atol:.1e}" * bool(worst.atol)) if worst else ("", "")
        result = {"raised": "raises, as it must", "refused": "the original refuses it"}.get(probe.status, probe.status)
        detail = [
            probe.label,
            f"against the {probe.evidence}" * (probe.evidence != "original"),
            probe.message * (probe.status == "skipped"),
        ]
        sizes = " ".join(f"{name}={size}" for name, size in probe.sizes.items()) or "static"
        rows.append((sizes, *numbers, f"{result} ({', '.join(filter(None, detail))})" if any(detail) else result))
    return ["    " + line for line in _aligned(rows)]


def format_artifact(artifact: ArtifactCheck, table: bool = True) -> list[str]:
    matched = [probe for probe in artifact.probes if probe.status == "match"]
    summary = f", {len(matched)} probes matched" if artifact.probes else ""
    if outputs := [output for probe in matched for output in probe.outputs if output.rtol or output.atol]:
        share = max(output.share for output in outputs)
        summary += f", worst error {worst_error(matched):.1e}, at most {math.ceil(100 * share)}% of the tolerance"
    lines = [f"{artifact.verdict.upper()} {artifact.path} ({artifact.format}){summary}"]
    lines += _probe_table(artifact) if artifact.probes and (table or artifact.verdict != "passed") else []
    remarks = [*(format_coverage(artifact) if table else ()), *format_remarks(artifact)]
    return lines + [f"    {remark}" for remark in remarks]


def format_coverage(artifact: ArtifactCheck) -> list[str]:
    totals = Counter(item.kind for item in artifact.coverage)
    reached = Counter(item.kind for item in artifact.coverage if item.reached != "no")
    counts = [f"{reached[kind]} of {total} {_COVERED.get(kind, kind)}" for kind, total in totals.items()]
    lines = [f"reached: {', '.join(counts)}"] if counts else []
    matched = [probe for probe in artifact.probes if probe.status == "match" and probe.outputs]
    if undefined := sum(max(output.undefined_positions for output in probe.outputs) for probe in matched):
        lines.append(f"{undefined} fully masked positions were only required to be finite")
    return lines


def format_remarks(artifact: ArtifactCheck) -> list[str]:
    remarks = list(artifact.notes)
    if artifact.quality:
        remarks.append(str(artifact.quality))
    if generation := artifact.generation:
        detail = f" ({generation.message})" if generation.message else ""
        remarks.append(f"greedy decoding of {generation.steps} tokens: {generation.outcome}{detail}")
    if artifact.reason:
        remarks += artifact.reason.split("\n")
    if fault := artifact.fault:
        remarks += [
            f"The first node that goes wrong is {fault.op} {fault.node!r}, at {fault.sizes}: {fault.problem}",
            f"Its shape is {fault.expected_shape} in onnxruntime and {fault.actual_shape or 'unknown'} here.",
            f"{fault.reproducer} holds that node alone, with its inputs beside it: attach both to a bug report.",
        ]
    return remarks


def format_report(report: Report) -> str:
    lines = [*_interface(report.inspection), *format_facts(report.inspection)]
    lines += [f"Renamed: {old!r} is {new!r}" for old, new in report.renamed.items()]
    for index, artifact in enumerate(report.artifacts):
        lines += format_artifact(artifact, table=index == 0)
    if len(report.artifacts) > 1:
        lines += ["", *_aligned([HEADINGS, *map(summary_row, report.artifacts)])]
    return as_text(
        [*lines, *format_assumptions(report.assumptions), *(f"Warning: {warning}" for warning in warnings_of(report))]
    )


def warnings_of(report: Report) -> list[str]:
    stale = [f"{path} is from an earlier run, and was not checked against this model." for path in report.stale]
    moved = [f"a file that this tool did not write was in the way, and is now {path}." for path in report.set_aside]
    return [*filter(None, map(slowness_warning, report.artifacts)), *stale, *moved]


def format_fix(fixed: FixResult) -> str:
    wrote = f"Wrote {fixed.path}: {fixed.nodes} nodes, from {fixed.report.inspection.nodes}"
    command = shlex.join(["onnx2tf", "-i", fixed.path, "-o", "saved_model", *fixed.report.onnx2tf_arguments])
    next_steps = ["Convert it with this command, then check the result with `validate`:", f"  {command}"]
    lines = [wrote, *(next_steps if fixed.report.onnx2tf_arguments else ())]
    return f"{format_report(fixed.report)}\n{as_text(lines)}"


def format_outcomes(outcomes: Sequence[Outcome], output: Path) -> str:
    converted = sum(outcome.exit_code == 0 for outcome in outcomes)
    lines = [f"  {outcome.model.name!r}: {EXIT_MEANINGS[outcome.exit_code]}" for outcome in outcomes]
    return as_text([f"{converted} of {len(outcomes)} models converted into {output}", *lines])


def format_failure(report: Report) -> str:
    bad = [artifact for artifact in report.artifacts if artifact.verdict in ("failed", "unverified")]
    lines = []
    for artifact in bad:
        first, *rest = artifact.reason.split("\n")
        lines.append(f"{artifact.path} {'failed' if artifact.verdict == 'failed' else 'is unverified'}: {first}")
        lines += [f"  {line}" for line in rest]
    return as_text(lines)
