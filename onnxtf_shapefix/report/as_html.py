"""One self-contained page: which artifact to ship, how to call it, and what that rests on.

It has no script, and everything from the model is escaped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from ..results import ArtifactCheck, Inspection, Outcome, ProbeCheck, Report
from .chart import chart, legend
from .details import CHECK_HEADINGS, check_rows, describe_error, describe_sizes, format_coverage, format_remarks
from .summary import HEADINGS, describe_checks, name_of, summary_row
from .text import EXIT_MEANINGS, format_facts, group_findings, group_tensors, warnings_of

_OPEN_CHARTS = 4
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1b1f23}
h1{font-size:1.5rem}h2{font-size:1.15rem;margin-top:2rem}h3{font-size:1rem;margin:1.4rem 0 .3rem}
h1,h2,h3,td,li,p{overflow-wrap:anywhere}article{border-top:2px solid #1b1f23;margin-top:3rem}
.scroll{overflow-x:auto}table{border-collapse:collapse;width:100%;min-width:34rem;font-size:14px}
td,th{text-align:left;padding:.3rem .6rem;border-bottom:1px solid #ddd;vertical-align:top}
pre{overflow-x:auto;background:#f6f8fa;padding:.7rem;font-size:13px}summary{cursor:pointer;color:#0550ae}
.badge{color:#fff;background:#9a6700;border-radius:4px;padding:.1rem .5rem;white-space:nowrap}
.passed,.ok{background:#1a7f37}.failed{background:#b42318}.aside{color:#57606a;font-size:13px}
.notice{background:#fff8c5;border-left:4px solid #d4a72c;padding:.5rem .8rem;white-space:pre-line}
figure{display:inline-block;margin:0 1rem 1rem 0;max-width:100%}figcaption{font-weight:600;overflow-wrap:anywhere}
svg{max-width:100%;height:auto}svg text{font-size:11px;fill:#555}
"""


class _Markup(str):
    """Text that is escaped already."""


def to_html(report: Report) -> str:
    return _page(Path(report.inspection.model).name, _model_section(report))


def folder_to_html(folder: Path, outcomes: Sequence[Outcome]) -> str:
    rows, sections = [], []
    for number, outcome in enumerate(outcomes):
        link = _Markup(f'<a href="#model{number}">{escape(outcome.model.name)}</a>')
        passed = [name_of(a) for a in outcome.report.artifacts if a.verdict == "passed"] if outcome.report else []
        result = _badge(outcome.report.verdict if outcome.report else EXIT_MEANINGS[outcome.exit_code])
        rows.append((link, result, ", ".join(passed)))
        refusal = f"<h1>{escape(outcome.model.name)} {result}</h1>{_notice(outcome.error)}"
        section = _model_section(outcome.report) if outcome.report else refusal
        sections.append(f'<article id="model{number}">{section}</article>')
    overview = f"<h1>{escape(str(folder))}</h1>" + _table(("model", "result", "artifacts that passed"), rows)
    return _page(str(folder), overview + "".join(sections))


def _page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"{body}</html>"
    )


def _model_section(report: Report) -> str:
    title = f"<h1>{escape(Path(report.inspection.model).name)} {_badge(report.verdict)}</h1>"
    parts = (_choice, _assumptions, _interface, _artifacts, _errors, _rewrites)
    return title + "".join(part(report) for part in parts)


def _choice(report: Report) -> str:
    rows = [(name, _badge(verdict), *rest) for name, verdict, *rest in map(summary_row, report.artifacts)]
    problems = [f"{name_of(artifact)}: {artifact.reason}" for artifact in report.artifacts if artifact.reason]
    return (
        _table(HEADINGS, rows)
        + f"<p>{escape(' '.join(describe_checks(report.artifacts)))}</p>"
        + '<p class="aside">Latency is rough: it is one run of one test input, and onnxruntime ran with its '
        "optimisations off. Loss is measured only where something is stored in fewer bits.</p>"
        + "".join(map(_notice, [*problems, *warnings_of(report)]))
    )


def _assumptions(report: Report) -> str:
    rows = [(a.statement, ", ".join(a.nodes), a.remedy) for a in report.assumptions]
    return "<h2>Freed sizes</h2>" + _table(("rest on this", "nodes", "next step"), rows) if rows else ""


def _interface(report: Report) -> str:
    renamed = _list(f"Renamed: {old!r} is {new!r}" for old, new in report.renamed.items())
    if report.encoder is None:
        return _ports("Inputs and outputs", report.inspection) + renamed
    return _ports("The encoder", report.encoder) + _ports("The decoder", report.inspection) + renamed


def _ports(title: str, inspection: Inspection) -> str:
    sides = (("input", inspection.inputs), ("output", inspection.outputs))
    rows = [(side, *group) for side, specs in sides for group in group_tensors(specs)]
    return f"<h2>{title}</h2>" + _table(("", "name", "type"), rows) + _list(format_facts(inspection))


def _artifacts(report: Report) -> str:
    return "<h2>Each artifact</h2>" + "".join(map(_artifact, report.artifacts))


def _artifact(artifact: ArtifactCheck) -> str:
    parts = [f"<h3>{escape(name_of(artifact))} {_badge(artifact.verdict)}</h3>"]
    if artifact.usage:
        parts.append(f"<pre><code>{escape(artifact.usage)}</code></pre>")
    parts.append(_list([*format_coverage(artifact), *format_remarks(artifact)]))
    if artifact.checks:
        rows = [(*row, check.reason) for row, check in zip(check_rows(artifact), artifact.checks, strict=True)]
        parts.append(_table((*CHECK_HEADINGS, "reason"), rows))
    if artifact.probes:
        parts.append(_folded(f"All {len(artifact.probes)} probes (test inputs)", _probe_table(artifact.probes)))
    parts += [
        _folded(f"Probes: {escape(check.name)}", _probe_table(check.probes))
        for check in artifact.checks
        if check.probes
    ]
    if covered := [(item.kind, item.name, item.case, item.reached) for item in artifact.coverage]:
        parts.append(_folded("What they reached", _table(("kind", "name", "case", "reached"), covered)))
    return "".join(parts)


def _probe_table(probes: Sequence[ProbeCheck]) -> str:
    rows = [(p.status, describe_sizes(p), *describe_error(p), p.label, p.evidence, p.message) for p in probes]
    return _table(("result", "sizes", "error", "limit", "kind", "compared with", "message"), rows)


def _errors(report: Report) -> str:
    if not any(artifact.probes for artifact in report.artifacts):
        return ""
    first, *others = [spec.name for spec in report.inspection.outputs]
    groups = [(name, [name]) for name in others] if len(others) < _OPEN_CHARTS else [("all other outputs", others)]
    charts = "".join(chart(title, report.artifacts, names) for title, names in [(first, [first]), *groups])
    return f"<h2>Error, as a fraction of the tolerance</h2><p>{legend(report.artifacts)}</p>{charts}"


def _rewrites(report: Report) -> str:
    inspection = report.inspection
    found = [(f.op, name, str(count), f.expression) for name, f, count in group_findings(inspection.findings)]
    frozen = [(node.op, node.node, node.frozen, " or ".join(node.readings)) for node in inspection.frozen]
    tables = [
        (f"{len(inspection.findings)} nodes that depend on a dim", ("operator", "node", "times", "expression"), found),
        (f"{len(frozen)} frozen sizes", ("operator", "node", "was", "is"), frozen),
    ]
    folded = "".join(_folded(title, _table(head, rows)) for title, head, rows in tables if rows)
    return f"<h2>Rewritten</h2>{folded}" if folded else ""


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _badge(verdict: str) -> _Markup:
    return _Markup(f'<span class="badge {escape(verdict)}">{escape(verdict)}</span>')


def _notice(text: str) -> str:
    return f'<p class="notice">{escape(text)}</p>'


def _list(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(item)}</li>" for item in items) + "</ul>"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        escaped = (cell if isinstance(cell, _Markup) else escape(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in escaped) + "</tr>"

    return f'<div class="scroll"><table>{row("th", head)}{"".join(row("td", cells) for cells in rows)}</table></div>'
