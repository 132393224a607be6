"""One self-contained page. It has no script, and everything from the model is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from ..results import ArtifactCheck, Report
from .text import format_artifact, format_assumptions, format_facts, group_findings

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6b4c9a", "#7f7f7f")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 440, 220, 46, 36
_FAILED = "#b42318"
_FLOOR = 1e-9
_OPEN_CHARTS = 4
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1b1f23}
h1{font-size:1.5rem;overflow-wrap:anywhere}h2{font-size:1.15rem;margin-top:2rem}
table{border-collapse:collapse;width:100%;font-size:13px}td{overflow-wrap:anywhere}
td,th{text-align:left;padding:.25rem .6rem;border-bottom:1px solid #ddd;vertical-align:top}
td:first-child{white-space:nowrap}
pre{white-space:pre-wrap;overflow-wrap:anywhere;background:#f6f8fa;padding:.7rem;font-size:12px}
.badge{color:#fff;background:#b42318;border-radius:4px;padding:.1rem .5rem}.passed{background:#1a7f37}
figure{display:inline-block;margin:0 1rem 1rem 0;max-width:100%}figcaption{font-weight:600;overflow-wrap:anywhere}
svg{max-width:100%;height:auto}svg text{font-size:11px;fill:#555}
"""


def to_html(report: Report) -> str:
    inspection = report.inspection
    title = escape(Path(inspection.model).name)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title} {_badge(report.verdict)}</h1>",
        "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in format_facts(inspection)) + "</ul>",
        *(f"<p>{escape(line)}</p>" for line in format_assumptions(report.assumptions)),
        *map(_artifact_section, report.artifacts),
    ]
    if any(artifact.probes for artifact in report.artifacts):
        parts.append(_chart_section(report))
    found = [(f.op, name, str(count), f.expression) for name, f, count in group_findings(inspection.findings)]
    parts.append("<h2>Rewritten nodes</h2>" + _table(("operator", "node", "times", "expression"), found))
    if inspection.frozen:
        frozen = [(node.op, node.node, node.frozen, " or ".join(node.readings)) for node in inspection.frozen]
        parts.append("<h2>Frozen sizes</h2>" + _table(("operator", "node", "was", "is"), frozen))
    return "".join(parts) + "</html>"


def _artifact_section(artifact: ArtifactCheck) -> str:
    summary = "\n".join(format_artifact(artifact, table=False))
    rows = [
        (probe.status, " ".join(f"{k}={v}" for k, v in probe.sizes.items()), probe.label, probe.evidence, probe.message)
        for probe in artifact.probes
    ]
    probes = _folded(f"All {len(rows)} probes", _table(("result", "sizes", "kind", "evidence", "message"), rows))
    return f"<h2>{escape(_name(artifact))} {_badge(artifact.verdict)}</h2><pre>{escape(summary)}</pre>{probes}"


def _chart_section(report: Report) -> str:
    keys = [(_colour(index), "&#9679;", _name(artifact)) for index, artifact in enumerate(report.artifacts)]
    legend = " &nbsp; ".join(
        f'<span style="color:{colour}">{mark}</span> {escape(name)}'
        for colour, mark, name in [*keys, (_FAILED, "&#10005;", "failed")]
    )
    charts = [_chart(report, spec.name) for spec in report.inspection.outputs]
    shown, rest = charts[:_OPEN_CHARTS], charts[_OPEN_CHARTS:]
    more = _folded(f"More outputs ({len(rest)})", "".join(rest)) if rest else ""
    return f"<h2>Error against length</h2><p>{legend}</p>{''.join(shown)}{more}"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _name(artifact: ArtifactCheck) -> str:
    return Path(artifact.path).name if Path(artifact.path).suffix else artifact.format


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _badge(verdict: str) -> str:
    return f'<span class="badge {escape(verdict)}">{escape(verdict)}</span>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{cell}</th>' for cell in head)}</tr>{body}</table>"


def _chart(report: Report, output: str) -> str:
    """Both axes are logarithmic. A probe's length is its largest dim other than the batch."""
    points = []
    for index, artifact in enumerate(report.artifacts):
        for probe in artifact.probes:
            length = max([1, *(size for name, size in probe.sizes.items() if "batch" not in name.lower())])
            found = next((check for check in probe.outputs if check.name == output), None)
            if found or probe.status == "crash":
                failed = found is None or found.problem is not None
                error = min(found.error, 1e30) if found and (found.error or not failed) else 1.0
                points.append((index, math.log2(length), math.log10(max(error, _FLOOR)), failed, probe))
    right = max([1.0, *(point[1] for point in points)])
    low, high = math.floor(min([-6.0, *(p[2] for p in points)])), math.ceil(max([-3.0, *(p[2] for p in points)]))

    def x(value: float) -> float:
        return round(_LEFT + 8 + value / right * (_WIDTH - _LEFT - 28), 1)

    def y(value: float) -> float:
        return round(10 + (high - value) / (high - low) * (_HEIGHT - _BOTTOM - 10), 1)

    marks = [f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 2}" text-anchor="middle">length</text>']
    for power in range(low, high + 1, math.ceil((high - low) / 6)):
        marks.append(f'<path d="M{_LEFT} {y(power)}H{_WIDTH}" stroke="#e3e3e3"/>')
        marks.append(f'<text x="{_LEFT - 4}" y="{y(power) + 4}" text-anchor="end">1e{power}</text>')
    for power in range(0, int(right) + 1, math.ceil(right / 8)):
        marks.append(f'<text x="{x(power)}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{2**power}</text>')
    for index, across, up, failed, probe in points:
        tip = f"<title>{escape(str(probe.sizes))}: {escape(probe.message or f'{10**up:.1e}')}</title>"
        cross = f'<path d="M{x(across) - 4} {y(up) - 4}l8 8m0 -8l-8 8" stroke="{_FAILED}" stroke-width="2">{tip}</path>'
        dot = f'<circle cx="{x(across)}" cy="{y(up)}" r="3" fill="{_colour(index)}" opacity=".75">{tip}</circle>'
        marks.append(cross if failed else dot)
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
    return f"<figure><figcaption>{escape(output)}</figcaption><svg {frame}>{''.join(marks)}</svg></figure>"
