"""Inputs like those that a model is for: the user's text or feeds, or else a text that a decoder writes itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...errors import BadInputError, brief
from ...generation.sampling import sample
from ...generation.session import GrowingSession
from ...generation.text import load_tokenizer
from ...options import Options
from ...runtime.runner import Tensors
from ..context import Context
from ..generation import Decoder
from ..probes.plan import Scenario
from ..probes.sizes import Choice

Run = Callable[[Tensors], Tensors]
_WINDOW = 128  # tokens
_MOST_WINDOWS = 16
_MOST_LINES = 64
_MOST_CHARACTERS = 1 << 18
_WRITTEN_TOKENS = 96
_PREFIX_STEP = 8  # where a run gives the last token's logits only


@dataclass(frozen=True)
class Sample:
    feed: Tensors
    next_tokens: Sequence[int] = ()  # in the user's text, the one after each position


@dataclass(frozen=True)
class Samples:
    source: str = ""  # completes "measured on ..."
    items: list[Sample] = field(default_factory=list)
    gives_logits: bool = False


def choose_samples(context: Context, original: Run | None) -> Samples:
    """With the original to run, a decoder writes its own text where the user gave nothing."""
    cases, options = context.baseline.scenarios, context.options
    decoder = _decoder(cases)
    if options.text:
        return Samples(Path(options.text).name, text_samples(cases, options), bool(decoder))
    if feeds := [Sample(probe.feed) for probe in context.expectations.probes if probe.is_given and probe.expected]:
        return Samples("the given feeds", feeds, bool(decoder))
    if decoder and original:
        ids = _write(decoder, original, np.random.default_rng(options.seed))
        return Samples(f"{len(ids)} tokens of its own text", _readings(decoder, ids, ()), True)
    return Samples()


def text_samples(cases: list[Scenario], options: Options) -> list[Sample]:
    """A decoder reads the text in windows; any other model, line by line. Raises BadInputError if it cannot."""
    assert options.text
    if not options.tokenizer:
        raise BadInputError("--text needs the model's tokenizer: add --tokenizer tokenizer.json.")
    tokenizer, scenario = load_tokenizer(Path(options.tokenizer)), cases[0]
    try:
        with Path(options.text).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except (OSError, ValueError) as error:
        raise BadInputError(f"--text {options.text} cannot be read: {brief(error)}. Give a UTF-8 text file.") from None
    tokens, longest = _token_input(scenario), _longest(scenario)
    if decoder := _decoder(cases):
        ids = list(tokenizer.encode(text).ids)[: longest * _MOST_WINDOWS + 1]
        starts = range(0, len(ids) - 1, longest)
        windows = [ids[start : start + longest + 1] for start in starts]
        samples = [sample for window in windows for sample in _readings(decoder, window[:-1], window[1:])]
    else:
        encodings = map(tokenizer.encode, [line for line in text.splitlines() if line.strip()][:_MOST_LINES])
        lines = [[i for i, kept in zip(e.ids, e.attention_mask, strict=True) if kept][:longest] for e in encodings]
        ids = [token for line in lines for token in line]
        samples = [Sample(_line_feed(scenario, tokens, line)) for line in lines if line]
    if not samples:
        raise BadInputError(f"--text {options.text} holds too little text. Give a few paragraphs.")
    if max(ids) >= scenario.roles[tokens].limit:
        raise BadInputError(f"{options.tokenizer} has more tokens than this model. Give the model's own tokenizer.")
    return samples


def _decoder(cases: list[Scenario]) -> Decoder | None:
    """One that needs nothing but text."""
    try:
        decoder = Decoder(cases)
    except BadInputError:
        return None
    return None if decoder.plan.names("encoder_states") or decoder.plan.names("encoder_cache") else decoder


def _token_input(scenario: Scenario) -> str:
    shapes = scenario.analysis.dims.shapes
    limits = {name: role.limit for name, role in scenario.roles.items() if role.kind == "ids" and shapes[name]}
    if not limits or any(role.kind == "reals" for role in scenario.roles.values()):
        raise BadInputError("--text is for models that take token ids alone. Give this one's inputs with --feed.")
    return max(limits, key=limits.__getitem__)


def _sizes(scenario: Scenario, length: int) -> dict[str, int]:
    """One row of that length, with nothing cached."""
    planner = scenario.planner
    return {name: 0 if name in planner.caches else length if name in planner.lengths else 1 for name in planner.free}


def _longest(scenario: Scenario) -> int:
    fixed = scenario.analysis.dims.shapes[_token_input(scenario)][-1]
    if isinstance(fixed, int):
        return fixed
    bounds = [rule for rule in scenario.planner.rules if rule.is_upper_bound]
    for length in range(_WINDOW, 1, -1):
        if all(rule.holds(scenario.planner.complete(_sizes(scenario, length))) for rule in bounds):
            return length
    return 1


def _line_feed(scenario: Scenario, tokens: str, ids: list[int]) -> Tensors:
    feed = dict(scenario.probe(Choice(_sizes(scenario, len(ids)), "")).feed)
    for name, role in scenario.roles.items():
        if role.kind in ("ids", "integers"):
            feed[name] = np.zeros_like(feed[name])
    feed[tokens][...] = np.resize(ids, feed[tokens].shape[-1])  # a fixed length is filled by repeating the line
    return feed


def _readings(decoder: Decoder, ids: Sequence[int], following: Sequence[int]) -> list[Sample]:
    """Feeds that give the logits after each of these tokens, or after some."""
    step = _PREFIX_STEP if decoder.first.options.last_token_logits else len(ids)
    ends = range(len(ids), 0, -step)
    return [Sample(_first_feed(decoder, ids[:end]), following[:end]) for end in ends]


def _first_feed(decoder: Decoder, ids: Sequence[int]) -> Tensors:
    return GrowingSession(decoder.plan, decoder.ports, lambda feed: feed, {}).feed(ids)


def _write(decoder: Decoder, original: Run, random: np.random.Generator) -> list[int]:
    """Sampled, since greedy text soon repeats itself, and is then too easy to predict."""
    session = GrowingSession(decoder.plan, decoder.ports, original, {})
    ids = [int(random.integers(decoder.first.roles[_token_input(decoder.first)].limit))]
    for _ in range(min(_WRITTEN_TOKENS, _longest(decoder.first)) - 1):
        ids.append(sample(session.read(ids[-1:]), 1.0, 0.95, random))
    return ids
