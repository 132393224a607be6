"""What an option's one declaration holds. The parser, the checks, the cache's key and the manual all read it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .kinds import Kind

EVERY_COMMAND = ("convert", "fix", "validate", "inspect")
CHECKING_COMMANDS = ("convert", "fix", "validate")


@dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    text: str  # completes "--timeout ..."


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    flags: tuple[str, ...]  # those with one dash are onnx2tf's
    form: str  # how the flag's value is written
    help: str
    group: str  # of --help
    commands: tuple[str, ...]
    changes_output: bool  # if so, it is part of the key under which `testing` caches artifacts
    rule: Rule | None
    files: Callable[[Any], list[Any]] | None  # the files that its value names, whose contents change the output


def group(title: str, usual_commands: tuple[str, ...], changes_output: bool) -> Callable[..., Any]:
    """Gives the function that declares the options of one group. `usage` is "--flag -alias FORM"."""

    def declare(
        default: Any,
        kind: Kind,
        usage: str,
        help: str,
        rule: Rule | None = None,
        commands: tuple[str, ...] = usual_commands,
        files: Callable[[Any], list[Any]] | None = None,
    ) -> Any:
        flags = tuple(word for word in usage.split() if word.startswith("-"))
        form = " ".join(usage.split()[len(flags) :])
        declaration = Declaration(kind, flags, form, help, title, commands, changes_output, rule, files)
        return field(default_factory=lambda: copy.copy(default), metadata={"declaration": declaration})

    return declare


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"is {', '.join(choices[:-1])} or {choices[-1]}")
