"""The kinds of value that an option takes: how each is checked, and how it is read from a command line."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Kind:
    wanted: str  # completes "lengths takes ..."
    accept: Callable[[Any], Any]  # gives the value in its plain form, or raises TypeError
    parse: Callable[[Any], Any] = lambda text: text  # from what argparse stored, or raises ValueError
    argument: Mapping[str, Any] = field(default_factory=dict)  # for argparse


def _instance(kinds: Any, plain: Callable[[Any], Any] = lambda value: value) -> Callable[[Any], Any]:
    def accept(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError
        return plain(value)

    return accept


def _truth(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def list_of(item: Kind, wanted: str, separator: str | None = None) -> Kind:
    """With a separator, one flag holds the whole list; without, the flag is repeated. One text is a list of one."""

    def accept(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and separator:
            value = [part.strip() for part in value.split(separator)]
        elif isinstance(value, str | os.PathLike):
            value = [value]
        return tuple(map(item.accept, _instance(Iterable)(value)))

    def parse(given: Any) -> list[Any]:
        return [item.parse(text) for text in (given.split(separator) if separator else given)]

    return Kind(wanted, accept, parse, {} if separator else {"action": "append"})


def by_name(item: Kind, separator: str) -> Kind:
    def accept(value: Any) -> dict[str, Any]:
        return {TEXT.accept(name): item.accept(entry) for name, entry in _instance(Mapping)(value).items()}

    def parse(given: list[str]) -> dict[str, Any]:
        pairs = (text.rsplit(separator, 1) for text in given)  # a name may hold the separator
        return {name: item.parse(text) for name, text in pairs}

    return Kind(f"a dict from names to {item.wanted}", accept, parse, {"action": "append"})


ANYTHING = Kind("anything", lambda value: value)
SWITCH = Kind("True or False", _truth, argument={"action": "store_true"})
OFF_SWITCH = Kind(SWITCH.wanted, _truth, lambda given: not given, SWITCH.argument)
INTEGER = Kind("a whole number", _instance(numbers.Integral, int), int)
NUMBER = Kind("a number", _instance(numbers.Real, float), float)
TEXT = Kind("text", _instance(str), str.strip)
PATH = Kind("a path", _instance(str | os.PathLike))
FUNCTION = Kind("a function", _instance(Callable))
NAMES = list_of(Kind(TEXT.wanted, TEXT.accept), "a list of names")
WORDS = list_of(TEXT, "a list of words", ",")
PATHS = list_of(PATH, "a list of paths")
INTEGERS = list_of(INTEGER, "a list of whole numbers", ",")
