"""What each input of a decoder is for, and which output continues which cache."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import BadInputError
from ..formats.running import Port

# use_cache: a merged decoder's switch.  encoder_cache: made at the first step and then kept.  other: held constant.
Purpose = Literal[
    "tokens", "mask", "positions", "cache", "use_cache", "encoder_states", "encoder_mask", "encoder_cache", "other"
]
CACHES = ("cache", "encoder_cache")


@dataclass(frozen=True)
class Layout:
    inputs: Mapping[str, Port]
    purposes: Mapping[str, Purpose]
    logits: str
    continuations: Mapping[str, str]  # from a cache to the output that is its next value

    def names(self, purpose: Purpose) -> list[str]:
        return [name for name, own in self.purposes.items() if own == purpose]


def lay_out(inputs: Mapping[str, Port], outputs: Sequence[str], purposes: Mapping[str, Purpose]) -> Layout:
    """The first of the outputs is the logits."""
    if list(purposes.values()).count("tokens") != 1:
        raise BadInputError(
            "generating needs a decoder: token ids of dynamic length in, and [batch, length, vocabulary] logits as the "
            "first output. This model is not one."
        )
    spare, continuations = list(outputs[1:]), {}
    for name in (name for name in inputs if purposes[name] in CACHES):
        named = [output for output in spare if _place(output) == _place(name)]
        if named or (spare and purposes[name] == "cache"):
            continuations[name] = (named or spare)[0]
            spare.remove(continuations[name])
        elif purposes[name] == "cache":
            raise BadInputError(f"no output continues the cache {name!r}. Export the decoder with its new cache.")
    return Layout(inputs, purposes, outputs[0], continuations)


def _place(name: str) -> list[str]:
    """A cache and its continuation differ only in a word such as "past" or "present"."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(past|present)([._]key[._]values)?", "", name.lower()))
    return [word for word in words if word not in ("in", "out", "new")]


def purposes_from_names(inputs: Mapping[str, Port]) -> dict[str, Purpose]:
    """For an artifact without its report, where the graph's word is not to be had: Hugging Face's conventions."""

    def purpose(name: str, port: Port) -> Purpose:
        of_encoder = "encoder" in name
        if "mask" in name:
            return "encoder_mask" if of_encoder else "mask"
        if port.dtype == "bool":
            return "use_cache"
        if "position" in name:
            return "positions"
        if "past" in name or "cache" in name:
            return "encoder_cache" if of_encoder else "cache"
        if port.dtype.startswith("float"):
            return "encoder_states"
        return "other" if "type" in name else "tokens"

    return {name: purpose(name.lower(), port) for name, port in inputs.items()}
