"""Helpers for text that goes to a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

_WIDTH = 120


def printable(text: str, keep: str = "") -> str:
    """Escape control characters. Names come from the model, and must not drive the terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def as_text(lines: Iterable[str]) -> str:
    """Join lines. A newline within one is escaped, so that a name cannot forge a line."""
    return "\n".join(map(printable, lines))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def wrapped(sentence: str) -> list[str]:
    """Break a long sentence at spaces. Its later lines are indented."""
    indent = " " * (len(sentence) - len(sentence.lstrip(" ")) + 2)
    return textwrap.wrap(
        printable(sentence), _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
