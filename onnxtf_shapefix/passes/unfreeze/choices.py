"""The ledger of a repair: each number that the graph leaves open is asked about, or listed as assumed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import onnx_graphsurgeon as gs

from ...errors import BadInputError
from ...ir.model import describe

_Meaning = TypeVar("_Meaning")
_OTHERWISE = "it follows the length in some other way"


class UnrepairableError(Exception):
    """The message says which node, and why."""


@dataclass(frozen=True)
class Question:
    key: str  # what --reading calls it
    node: str
    op: str
    kind: str  # what sort of assumption its first reading is; empty if it must be answered
    frozen: str
    readings: tuple[str, ...]
    taken: int
    answered_by: Literal["", "flag", "answers"]

    @property
    def is_open(self) -> bool:
        return not self.kind and not self.answered_by

    @property
    def wording(self) -> tuple[object, ...]:
        """Equal for the same question in each layer."""
        return self.kind, self.op, self.frozen, self.readings


@dataclass(frozen=True)
class Guess:
    """Readings to try against true answers. With a guess, the less likely readings are offered too."""

    picks: Mapping[str, int] = field(default_factory=dict)
    reaches: Sequence[int] = ()  # distances beyond the traced length at which a window or a clamp may set in


def by_text(meanings: Iterable[_Meaning]) -> dict[str, _Meaning]:
    return {str(meaning): meaning for meaning in meanings}


class Choices:
    def __init__(self, flags: Mapping[str, int], guess: Guess | None = None) -> None:
        self.flags, self.guess, self.is_searching = flags, guess or Guess(), guess is not None
        self.questions: list[Question] = []
        self._unused_flags = set(flags)
        self._patterns = {name: ".*".join(map(re.escape, name.split("*"))) for name in flags if "*" in name}
        self._repeats = Counter[str]()

    def ask(self, node: gs.Node, frozen: str, readings: Mapping[str, _Meaning], kind: str = "") -> _Meaning:
        """With a `kind`, the first reading is assumed. Without, it is taken only so that other questions are found."""
        texts, meanings = list(readings), list(readings.values())
        if not kind and len(texts) == 1:
            texts.append(_OTHERWISE)
        name = f"{node.name}:{kind}" if kind else node.name
        self._repeats[name] += 1
        key = name if self._repeats[name] == 1 else f"{name}#{self._repeats[name]}"
        taken, answered_by = self._answer(key, texts)
        self.questions.append(Question(key, node.name, node.op, kind, frozen, tuple(texts), taken, answered_by))
        if taken == len(meanings):
            raise UnrepairableError(f"{describe(node)} has {frozen}, and {_OTHERWISE}")
        return meanings[taken]

    @property
    def stray_flags(self) -> list[str]:
        """An answer to a node's first question may do away with its second, so a flag for that one is not stray."""
        return sorted(name for name in self._unused_flags if name.rpartition("#")[0] not in self._repeats)

    def _answer(self, key: str, readings: list[str]) -> tuple[int, Literal["", "flag", "answers"]]:
        matching = [name for name, pattern in self._patterns.items() if re.fullmatch(pattern, key, re.DOTALL)]
        if flag := key if key in self.flags else next(iter(matching), None):
            self._unused_flags -= {flag, *matching}
            if not 1 <= self.flags[flag] <= len(readings):
                raise BadInputError(
                    f"--reading {key}={self.flags[flag]}: choose from 1 to {len(readings)} ({'; '.join(readings)})."
                )
            return self.flags[flag] - 1, "flag"
        if (pick := self.guess.picks.get(key)) is not None and pick < len(readings):
            return pick, "answers"
        return 0, ""
