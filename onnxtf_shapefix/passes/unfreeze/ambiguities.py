"""Record each number whose meaning the graph leaves open, with its candidates and the one that was chosen."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import TypeVar

import onnx_graphsurgeon as gs

from ...errors import BadInputError
from ...ir.model import describe

_Value = TypeVar("_Value")
_OTHERWISE = "it follows the length in some other way"


class UnrepairableError(Exception):
    """The model cannot be freed. The message says at which node, and why."""


class Assumed(StrEnum):
    """What an ambiguity is about, if its first candidate is likely enough to be assumed. The least safe come first."""

    ROTARY = auto()
    TABLE = auto()
    SIZE = auto()
    WINDOW = auto()
    FORMULA = auto()
    NUMBER = auto()


class ChosenBy(Enum):
    FLAG = auto()
    EXPECTED_OUTPUTS = auto()


@dataclass(frozen=True)
class Ambiguity:
    key: str  # what --reading calls it
    node: str
    op: str
    assumed: Assumed | None  # None if no candidate is likely enough
    frozen: str
    candidates: tuple[str, ...]
    chosen: int
    chosen_by: ChosenBy | None

    @property
    def is_undecided(self) -> bool:
        return not self.assumed and not self.chosen_by

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for the same ambiguity in each layer."""
        return self.assumed, self.op, self.frozen, self.candidates


@dataclass(frozen=True)
class Selection:
    """The candidates to try against expected outputs. With a selection, the less likely ones are offered too."""

    picks: Mapping[str, int] = field(default_factory=dict)
    window_sizes: Sequence[int] = ()  # distances beyond the traced length at which a window or a clamp may set in


def by_text(values: Iterable[_Value]) -> dict[str, _Value]:
    return {str(value): value for value in values}


class Resolver:
    """Chooses a candidate for each ambiguity: by a --reading flag, else by the search's selection, else the first."""

    def __init__(self, flags: Mapping[str, int], selection: Selection | None = None) -> None:
        self.flags = flags
        self.selection = selection or Selection()
        self.is_searching = selection is not None
        self.ambiguities: list[Ambiguity] = []
        self._unused_flags = set(flags)
        self._patterns = {name: ".*".join(map(re.escape, name.split("*"))) for name in flags if "*" in name}
        self._repeats = Counter[str]()

    def choose(
        self, node: gs.Node, frozen: str, candidates: Mapping[str, _Value], assumed: Assumed | None = None
    ) -> _Value:
        """Record an ambiguity, and return the chosen candidate's value.

        An undecided one gets its first candidate, only so that the pass can go on and find the others.
        """
        texts, values = list(candidates), list(candidates.values())
        if not assumed and len(texts) == 1:
            texts.append(_OTHERWISE)
        name = f"{node.name}:{assumed}" if assumed else node.name
        self._repeats[name] += 1
        key = name if self._repeats[name] == 1 else f"{name}#{self._repeats[name]}"
        chosen, chosen_by = self._pick(key, texts)
        self.ambiguities.append(Ambiguity(key, node.name, node.op, assumed, frozen, tuple(texts), chosen, chosen_by))
        if chosen == len(values):
            raise UnrepairableError(f"{describe(node)} has {frozen}, and {_OTHERWISE}")
        return values[chosen]

    @property
    def unused_flags(self) -> list[str]:
        """The flags that name no ambiguity. Resolving a node's first may remove its second, whose flag is excused."""
        return sorted(name for name in self._unused_flags if name.rpartition("#")[0] not in self._repeats)

    def _pick(self, key: str, candidates: list[str]) -> tuple[int, ChosenBy | None]:
        matching = [name for name, pattern in self._patterns.items() if re.fullmatch(pattern, key, re.DOTALL)]
        if flag := key if key in self.flags else next(iter(matching), None):
            self._unused_flags -= {flag, *matching}
            if not 1 <= self.flags[flag] <= len(candidates):
                offered = "; ".join(candidates)
                raise BadInputError(
                    f"--reading {key}={self.flags[flag]}: choose from 1 to {len(candidates)} ({offered})."
                )
            return self.flags[flag] - 1, ChosenBy.FLAG
        if (pick := self.selection.picks.get(key)) is not None and pick < len(candidates):
            return pick, ChosenBy.EXPECTED_OUTPUTS
        return 0, None
