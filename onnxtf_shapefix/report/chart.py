"""A chart of error against length, as inline SVG. Error is a fraction of the tolerance, so one line is the limit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from ..results import ArtifactCheck
from .summary import name_of

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6b4c9a", "#7f7f7f")
_FAILED = "#b42318"
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 460, 230, 58, 36
_LOWEST, _HIGHEST = -4, 3  # powers of ten; a point beyond them sits on the edge


@dataclass(frozen=True)
class _Point:
    artifact: int
    length: int
    ratio: float  # of the error to the tolerance
    failed: bool
    caption: str


def legend(artifacts: Sequence[ArtifactCheck]) -> str:
    keys = [(_colour(index), "&#9679;", name_of(artifact)) for index, artifact in enumerate(artifacts)]
    return " &nbsp; ".join(
        f'<span style="color:{colour}">{mark}</span>&nbsp;{escape(name)}'
        for colour, mark, name in [*keys, (_FAILED, "&#10005;", "failed")]
    )


def chart(title: str, artifacts: Sequence[ArtifactCheck], outputs: Sequence[str]) -> str:
    """The worst of these outputs at each probe. Both axes are logarithmic."""
    points = list(_points(artifacts, outputs))
    right = max([1.0, *(math.log2(point.length) for point in points)])
    top = max([1, *(math.ceil(_height(point.ratio)) for point in points)])

    def x(power: float) -> float:
        return round(_LEFT + 8 + power / right * (_WIDTH - _LEFT - 28), 1)

    def y(power: float) -> float:
        return round(10 + (top - power) / (top - _LOWEST) * (_HEIGHT - _BOTTOM - 14), 1)

    marks = [f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 2}" text-anchor="middle">length</text>']
    for power in range(_LOWEST, top + 1):
        line = f'stroke="{_FAILED}" stroke-dasharray="5 3"' if power == 0 else 'stroke="#e3e3e3"'
        label = "tolerance" if power == 0 else f"{10**power}x" if power > 0 else f"{100 * 10.0**power:g}%"
        marks.append(f'<path d="M{_LEFT} {y(power)}H{_WIDTH}" {line}/>')
        marks.append(f'<text x="{_LEFT - 4}" y="{y(power) + 4}" text-anchor="end">{label}</text>')
    for power in range(0, int(right) + 1, math.ceil(right / 8)):
        marks.append(f'<text x="{x(power)}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{2**power}</text>')
    marks += [_mark(point, x(math.log2(point.length)), y(_height(point.ratio))) for point in points]
    frame = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
    return f"<figure><figcaption>{escape(title)}</figcaption><svg {frame}>{''.join(marks)}</svg></figure>"


def _points(artifacts: Sequence[ArtifactCheck], outputs: Sequence[str]) -> Iterator[_Point]:
    for index, artifact in enumerate(artifacts):
        for probe in artifact.probes:
            checks = [check for check in probe.outputs if check.name in outputs]
            if not checks and probe.status != "crash":
                continue
            failed = not checks or any(check.problem for check in checks)
            ratio = max((check.share for check in checks), default=0.0)
            if not (failed or ratio or any(check.rtol or check.atol or not check.error for check in checks)):
                continue  # no tolerance applied to this error, so it is no fraction of one
            length = max([1, *(size for name, size in probe.sizes.items() if "batch" not in name.lower())])
            caption = f"{probe.sizes}: {probe.message or f'{ratio:.2%} of the tolerance'}"
            # A crash or a wrong shape has no error to measure, and is drawn above the line.
            yield _Point(index, length, 10.0 if failed and not ratio > 1 else ratio, failed, caption)


def _height(ratio: float) -> float:
    return math.log10(min(max(ratio, 10.0**_LOWEST), 10.0**_HIGHEST))


def _mark(point: _Point, x: float, y: float) -> str:
    tip = f"<title>{escape(point.caption)}</title>"
    if point.failed:
        return f'<path d="M{x - 4} {y - 4}l8 8m0 -8l-8 8" stroke="{_FAILED}" stroke-width="2">{tip}</path>'
    return f'<circle cx="{x}" cy="{y}" r="3" fill="{_colour(point.artifact)}" opacity=".75">{tip}</circle>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
