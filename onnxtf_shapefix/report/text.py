"""What the commands print: what was written, whether it is right, and how to call it. -v adds details.py."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..results import ArtifactCheck, Assumption, Finding, FixResult, Inspection, Outcome, Report, TensorSpec
from .details import format_artifact, format_failures
from .summary import HEADINGS, describe_checks, name_of, slowness_warning, summary_row
from .terminal import aligned, as_text, counted, indented, wrapped
from .terminal import printable as printable

EXIT_MEANINGS = {0: "ok", 1: "wrong or unchecked", 2: "bad input", 3: "cannot be converted"}
_MOST_NAMED = 20
_WARNING = "warning: "  # marks a note that limits how an artifact may be used, and so is shown without -v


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
    lines = [f"Dynamic dims: {', '.join(inspection.dims) or 'none'}", *_bounds(inspection)]
    if inspection.relations:
        lines.append(f"Relations: {'; '.join(inspection.relations)}")
    if inspection.traced:
        lines.append(f"Frozen at: {', '.join(f'{name} = {size}' for name, size in inspection.traced.items())}")
    return lines + _notes(inspection)


def _bounds(inspection: Inspection) -> list[str]:
    return [f"Bounds: {'; '.join(inspection.bounds)}"] if inspection.bounds else []


def _notes(inspection: Inspection) -> list[str]:
    return [f"Note: {note}" for note in inspection.notes]


def format_assumptions(assumptions: Sequence[Assumption]) -> list[str]:
    lines = ["The frozen sizes were freed on these grounds:"] if assumptions else []
    for assumption in assumptions:
        where = f" ({_first_of(assumption.nodes)})" if assumption.nodes else ""
        lines += wrapped(f"  - {assumption.statement}{where}")
        lines += wrapped(f"    {assumption.remedy}") if assumption.remedy else []
    return lines


def _first_of(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def format_inspection(inspection: Inspection) -> str:
    lines = [f"{inspection.model}: {inspection.nodes} nodes", *_interface(inspection), *format_facts(inspection)]
    lines += ["", f"{len(inspection.findings)} Split, Reshape and Slice nodes depend on a dynamic dim:"]
    for name, finding, count in group_findings(inspection.findings):
        times = f" (x{count})" if count > 1 else ""
        lines += [f"  {finding.op:8}{name}{times}", f"          {finding.expression}"]
    if inspection.frozen:
        lines += ["", "Frozen sizes:"]
    for node in inspection.frozen:
        if len(node.readings) == 1:
            lines.append(f"  {node.op} {node.node}: {node.frozen} -> {node.readings[0]}")
            continue
        lines.append(f"  {node.op} {node.node}: {node.frozen} is undecided")
        for number, reading in enumerate(node.readings, 1):
            lines.append(f"      --reading {shlex.quote(f'{node.node}={number}')}    {reading}")
    if inspection.obstacles:
        lines += ["", "Cannot be converted:"]
    for obstacle in inspection.obstacles:
        lines.append(f"  {obstacle.operator}, to {', '.join(obstacle.formats)}")
        lines.append(f"      {_first_of(obstacle.nodes)}. {obstacle.advice}")
    return as_text([*lines, *format_assumptions(inspection.assumptions)])


def format_report(report: Report, verbose: bool = False) -> str:
    lines = _result(report, verbose)
    if usable := next((artifact for artifact in report.artifacts if artifact.usage), None):
        lines += ["", f"To call {name_of(usable)}:", *indented(usable.usage.rstrip().split("\n"))]
    if not verbose and any(artifact.probes for artifact in report.artifacts):
        lines += [
            "",
            "Add -v to see every check, or --html report.html for a page with those and each artifact's code.",
        ]
    return as_text(lines)


def _result(report: Report, verbose: bool) -> list[str]:
    lines = _describe_model(report.inspection, verbose)
    if report.encoder:
        lines = ["Encoder:", *indented(_describe_model(report.encoder, verbose)), "Decoder:", *indented(lines)]
    renamed = [f"{old!r} is {new!r}" for old, new in report.renamed.items()]
    if renamed:
        lines += wrapped(f"Renamed: {', '.join(renamed) if verbose else _first_of(renamed)}")
    if verbose or report.verdict != "unverified":  # the reason says the same in fewer words
        lines += format_assumptions(report.assumptions)
    for artifact in report.artifacts:
        if details := format_artifact(artifact) if verbose else format_failures(artifact):
            lines += ["", *details]
    lines += ["", *_summary_table(report.artifacts)]
    sentences = [*describe_checks(report.artifacts), *(f"Warning: {warning}" for warning in warnings_of(report))]
    lines += [line for sentence in sentences for line in wrapped(sentence)]
    return list(itertools.dropwhile(lambda line: not line, lines))


def _describe_model(inspection: Inspection, verbose: bool) -> list[str]:
    """By default a decoder's inputs and outputs are left out: the code that generates text makes them."""
    has_state = any(spec.continues for spec in inspection.outputs)
    interface = [] if has_state and not verbose else _interface(inspection)
    facts = format_facts(inspection) if verbose else [*_bounds(inspection), *_notes(inspection)]
    return [*interface, *(line for fact in facts for line in wrapped(fact))]


def _summary_table(artifacts: Sequence[ArtifactCheck]) -> list[str]:
    """One row for each artifact. A column that is empty for all of them is left out."""
    rows = [(artifact.verdict.upper(), artifact.path, *summary_row(artifact)[2:]) for artifact in artifacts]
    columns = [column for column in zip(("", HEADINGS[0], *HEADINGS[2:]), *rows, strict=True) if any(column[1:])]
    return aligned(list(zip(*columns, strict=True)))


def warnings_of(report: Report) -> list[str]:
    stale = [f"{path} is from an earlier run, and was not checked against this model." for path in report.stale]
    moved = [f"a file that this tool did not write was in the way, and is now {path}." for path in report.set_aside]
    marked = [
        f"{name_of(artifact)}: {note.replace(_WARNING, '', 1)}"
        for artifact in report.artifacts
        for note in artifact.notes
        if _WARNING in note
    ]
    return [*marked, *filter(None, map(slowness_warning, report.artifacts)), *stale, *moved]


def format_fix(fixed: FixResult, verbose: bool = False) -> str:
    lines = [
        *_result(fixed.report, verbose),
        f"Wrote {fixed.path}: {fixed.nodes} nodes, from {fixed.report.inspection.nodes}",
    ]
    if fixed.report.onnx2tf_arguments:
        command = shlex.join(["onnx2tf", "-i", fixed.path, "-o", "saved_model", *fixed.report.onnx2tf_arguments])
        lines += ["Convert it with this command, then check the result with `validate`:", f"  {command}"]
    return as_text(lines)


def format_outcomes(outcomes: Sequence[Outcome], output: Path, left_out: Sequence[Path]) -> str:
    converted = sum(outcome.exit_code == 0 for outcome in outcomes)
    lines = [f"{converted} of {counted(len(outcomes), 'model')} converted into {output}"]
    lines += [f"  {outcome.model.name!r}: {EXIT_MEANINGS[outcome.exit_code]}" for outcome in outcomes]
    return as_text([*lines, *format_left_out(left_out)])


def format_left_out(paths: Sequence[Path]) -> list[str]:
    if not paths:
        return []
    lines = [f"Not converted: {counted(len(paths), 'model')} in other sub-folders. Give -i the file or its folder."]
    lines += [f"  {path}" for path in paths[:_MOST_NAMED]]
    return lines + ([f"  and {len(paths) - _MOST_NAMED} more"] if len(paths) > _MOST_NAMED else [])


def format_failure(report: Report) -> str:
    """Each reason once, with the artifacts that it concerns."""
    groups: dict[tuple[str, str], list[str]] = {}
    for artifact in report.artifacts:
        if artifact.verdict in ("failed", "unverified"):
            groups.setdefault((artifact.verdict, artifact.reason), []).append(artifact.path)
    lines = []
    for (verdict, reason), paths in groups.items():
        first, *rest = reason.split("\n")
        verb = "failed" if verdict == "failed" else "is unverified" if len(paths) == 1 else "are unverified"
        lines += [f"{_first_of(paths)} {verb}: {first}", *(f"  {line}" for line in rest)]
    return as_text(lines)
