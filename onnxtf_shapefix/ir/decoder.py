"""What each input of a decoder is for, and which output continues which cache."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import BadInputError

# use_cache: a merged decoder's switch.  encoder_cache: made at the first step and then kept.  other: held constant.
Purpose = Literal[
    "tokens", "mask", "positions", "cache", "use_cache", "encoder_states", "encoder_mask", "encoder_cache", "other"
]
CACHES = ("cache", "encoder_cache")


@dataclass(frozen=True)
class DecoderPlan:
    purposes: Mapping[str, Purpose]
    logits: str
    continuations: Mapping[str, str]  # from a cache to the output that is its next value

    def names(self, purpose: Purpose) -> list[str]:
        return [name for name, own in self.purposes.items() if own == purpose]


def plan_decoder(outputs: Sequence[str], purposes: Mapping[str, Purpose], known: Mapping[str, str]) -> DecoderPlan:
    """The first output is the logits. `known` has the continuations that the graph shows; names give the rest."""
    if list(purposes.values()).count("tokens") != 1:
        raise BadInputError(
            "generating needs a decoder: token ids of dynamic length in, and [batch, length, vocabulary] logits as the "
            "first output. This model is not one."
        )
    spare, continuations = [name for name in outputs[1:] if name not in known.values()], {}
    for name in (name for name in purposes if purposes[name] in CACHES):
        if found := known.get(name) or next((output for output in spare if _place(output) == _place(name)), None):
            continuations[name] = found
        elif purposes[name] == "cache":
            raise BadInputError(
                f"no output is known to continue the cache {name!r}. Export the decoder with its new cache, "
                "and keep the report beside its artifact."
            )
    return DecoderPlan(purposes, outputs[0], continuations)


def _place(name: str) -> list[str]:
    """A cache and its continuation differ only in a word such as "past" or "present"."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(past|present)([._]key[._]values)?", "", name.lower()))
    return [word for word in words if word not in ("in", "out", "new")]
