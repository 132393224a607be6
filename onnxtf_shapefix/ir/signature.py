"""The names and the axis order that an artifact shows to its users."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from keyword import iskeyword

from .model import Model, Names

_ACCEPTED = re.compile(r"[A-Za-z][A-Za-z0-9_.]*")


@dataclass(frozen=True)
class Signature:
    """From ONNX names to the artifact's."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    channels_last: frozenset[str] = frozenset()

    @property
    def renamed(self) -> dict[str, str]:
        return {old: new for names in (self.inputs, self.outputs) for old, new in names.items() if old != new}


def to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def signature_of(model: Model, channels_last: frozenset[str] = frozenset(), as_parameters: bool = True) -> Signature:
    """`as_parameters`: the inputs become a Python function's, so none can be called "class" or "in"."""
    inputs, outputs = ([tensor.name for tensor in side] for side in (model.graph.inputs, model.graph.outputs))
    return Signature(artifact_names(inputs, as_parameters), artifact_names(outputs), channels_last)


def keyword(name: str) -> str:
    """TensorFlow turns a signature's input names into Python keywords: "a.0" is passed as a_0."""
    return re.sub(r"\W", "_", name)


def artifact_names(names: Iterable[str], as_parameters: bool = False) -> dict[str, str]:
    """Names that every runtime accepts stay. Any two that differ only in case or punctuation are set apart."""
    names, taken, mapped = list(names), Names(), {}
    for name in sorted(names, key=lambda name: (not _ACCEPTED.fullmatch(name), keyword(name) != name)):
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        wanted = name if _ACCEPTED.fullmatch(name) else re.sub(r"[^A-Za-z0-9_.]+", "_", plain).strip("_.")
        wanted = wanted if _ACCEPTED.fullmatch(wanted) and wanted != "self" else f"tensor_{wanted}".rstrip("_")
        wanted += "_" if as_parameters and iskeyword(wanted) else ""
        key = keyword(wanted).lower()
        mapped[name] = wanted + taken.claim(key)[len(key) :]
    return {name: mapped[name] for name in names}
