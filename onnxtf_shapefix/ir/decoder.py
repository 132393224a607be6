"""The description of a decoder: what each input is for, and which output is the next value of which state."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ..errors import BadInputError


class Purpose(StrEnum):
    """What a decoder's input is for. Reports and manifests store these values."""

    TOKENS = "tokens"
    EMBEDDINGS = "embeddings"  # [batch, length, width], in place of tokens, or beside them, where an id is -1
    MASK = "mask"
    POSITIONS = "positions"  # along the last axis; any other axis repeats them
    LOGITS_TO_KEEP = "logits_to_keep"  # how many of the last positions get logits; 0 means all
    CACHE = "cache"
    STATE = "state"
    USE_CACHE = "use_cache"  # a merged decoder's switch
    ENCODER_STATES = "encoder_states"
    ENCODER_MASK = "encoder_mask"
    ENCODER_CACHE = "encoder_cache"
    OTHER = "other"  # held constant


class StateKind(StrEnum):
    APPENDED = "appended"  # starts empty, and grows by one entry for each token
    REPLACED = "replaced"  # starts as zeros, and keeps its shape
    FROM_ENCODER = "from_encoder"  # computed by the first step, and then kept


STATE_KINDS: Mapping[Purpose, StateKind] = {
    Purpose.CACHE: StateKind.APPENDED,
    Purpose.STATE: StateKind.REPLACED,
    Purpose.ENCODER_CACHE: StateKind.FROM_ENCODER,
}


@dataclass(frozen=True)
class State:
    """An input whose next value is an output."""

    input: str
    output: str
    kind: StateKind


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder that takes only the later steps has encoder caches that no output gives. Those are not in `states`."""

    purposes: Mapping[str, Purpose]
    logits: str
    states: tuple[State, ...]

    @property
    def tokens(self) -> str:
        """The input that takes the new tokens, as ids or as embeddings."""
        return (self.names(Purpose.TOKENS) or self.names(Purpose.EMBEDDINGS))[0]

    @property
    def takes_embeddings(self) -> bool:
        return not self.names(Purpose.TOKENS)

    @property
    def has_state(self) -> bool:
        """Whether it remembers earlier tokens. If not, each step must read the whole sequence again."""
        return any(state.kind is not StateKind.FROM_ENCODER for state in self.states)

    def names(self, *purposes: str) -> list[str]:
        """The inputs that have any of these purposes."""
        return [name for name, own in self.purposes.items() if own in purposes]

    def pairs(self, *kinds: StateKind) -> dict[str, str]:
        """From each state of these kinds, or of any kind, to the output that is its next value."""
        return {state.input: state.output for state in self.states if state.kind in (kinds or StateKind)}

    def renamed(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> DecoderSpec:
        """The same decoder under other names. A name that is not given stays."""
        states = [State(inputs.get(s.input, s.input), outputs.get(s.output, s.output), s.kind) for s in self.states]
        purposes = {inputs.get(name, name): purpose for name, purpose in self.purposes.items()}
        return DecoderSpec(purposes, outputs.get(self.logits, self.logits), tuple(states))


def decoder_spec(outputs: Sequence[str], purposes: Mapping[str, str], pairs: Mapping[str, str]) -> DecoderSpec:
    """Build a spec, or raise BadInputError if these are not a decoder's inputs and outputs.

    The first output is the logits. `pairs` maps states to their next values; names pair those that it leaves out.
    """
    typed = {name: Purpose(purpose) for name, purpose in purposes.items()}
    found = list(typed.values())
    if not outputs or (found.count(Purpose.TOKENS) or found.count(Purpose.EMBEDDINGS)) != 1:
        raise BadInputError(
            "generating needs a decoder: token ids of dynamic length in, and [batch, length, vocabulary] logits as the "
            "first output. This model is not one."
        )
    unpaired = [name for name in outputs[1:] if name not in pairs.values()]
    states = []
    for name, purpose in typed.items():
        if purpose not in STATE_KINDS:
            continue
        if output := pairs.get(name) or output_named_like(name, unpaired):
            states.append(State(name, output, STATE_KINDS[purpose]))
        elif purpose is not Purpose.ENCODER_CACHE:
            raise BadInputError(
                f"no output is known to continue the cache {name!r}. Export the decoder with its new cache, "
                "and keep the report beside its artifact."
            )
    return DecoderSpec(typed, outputs[0], tuple(states))


def output_named_like(state: str, outputs: Iterable[str]) -> str | None:
    """The output whose name differs from the state's only in a word such as "past" or "present"."""
    return next((output for output in outputs if _distinctive_words(output) == _distinctive_words(state)), None)


def _distinctive_words(name: str) -> list[str]:
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(past|present)([._]key[._]values)?", "", name.lower()))
    return [word for word in words if word not in ("in", "out", "input", "output", "new", "next", "prev")]
