"""Inputs like those that a model is for: the user's text or feeds, or else a text that a decoder writes itself.

Each source is divided in two, so that the loss is never measured on what quantisation was planned from.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...errors import BadInputError, WorkerError, brief
from ...generation.session import GrowingSession
from ...generation.text import TextTokenizer
from ...options import Options
from ...runtime.runner import Tensors
from ...system.deferred import Deferred
from ..baseline import Baseline
from ..generation import ProbedDecoder
from ..probes.feeds import read_feed, sizes_of
from ..probes.plan import Scenario
from ..probes.sizes import Choice
from ..reference.oracle import NoOracleError, Oracle

T = TypeVar("T")
_WINDOW = 128  # tokens
_MEASURED_WINDOWS, _CALIBRATION_WINDOWS = 16, 3
_MEASURED_LINES, _CALIBRATION_LINES = 64, 24
_MOST_CHARACTERS = 1 << 18
_MEASURED_TEXTS, _CALIBRATION_TEXTS, _WRITTEN_TOKENS = 3, 4, 40
_TEMPERATURE = 0.9
_PREFIX_STEP = 8  # where a run gives the last token's logits only
_RANDOM_FEEDS, _RANDOM_LENGTH, _RANDOM_BATCHES, _RANDOM_BYTES = 3, 32, (32, 8, 2, 1), 16 << 20
_UNUSED_REPEAT = 1000  # seeds other values than any probe of the validator has


class SampleUse(Enum):
    CALIBRATION = auto()
    MEASUREMENT = auto()


@dataclass(frozen=True)
class Sample:
    feed: Tensors
    next_tokens: Sequence[int] = ()  # in the user's text, the one after each position


@dataclass(frozen=True)
class Samples:
    source: str = ""  # completes "measured on ..."
    items: list[Sample] = field(default_factory=list)


def gives_logits(baseline: Baseline) -> bool:
    """Whether the first output is a decoder's logits."""
    try:
        ProbedDecoder(baseline.scenarios)
    except BadInputError:
        return False
    return True


def choose_samples(baseline: Baseline, use: SampleUse, may_write: bool = True) -> Samples:
    """Return the best real inputs at hand, if there are any. Unless it `may_write`, a decoder writes no text."""
    cases, options = baseline.scenarios, baseline.options
    if options.text:
        return Samples(Path(options.text).name, text_samples(cases, options, use))
    if feeds := [read_feed(Path(path), baseline.analysis).inputs for path in options.feeds]:
        return _given_samples(cases[0], feeds, use)
    if may_write and (decoder := _decoder(cases)):
        if _own_texts not in baseline.shared:
            baseline.shared[_own_texts] = _own_texts(baseline, decoder)
        texts = baseline.shared[_own_texts]
        texts = texts[_MEASURED_TEXTS:] if use is SampleUse.CALIBRATION else texts[:_MEASURED_TEXTS]
        feeds = [item.feed for text in texts for item in _prefixes(decoder, text, ())]
        items = list(map(Sample, _in_batches(cases[0], feeds)))
        return Samples(f"{sum(map(len, texts))} tokens of its own text", items)
    return Samples()


def calibration_feeds(baseline: Baseline) -> list[Tensors]:
    """Return the feeds to plan quantisation from. They are random if there are no real ones."""
    scenario = baseline.scenarios[0]
    feeds = [item.feed for item in choose_samples(baseline, SampleUse.CALIBRATION).items]
    feeds = feeds or [feed for feed in baseline.samples if len(feed) == len(scenario.roles)][:_CALIBRATION_LINES]
    if not feeds:
        return _random_feeds(scenario)
    return _in_batches(scenario, feeds) if baseline.options.text else feeds


def _in_batches(scenario: Scenario, feeds: list[Tensors]) -> list[Tensors]:
    """Stack the feeds that have the same shapes, since a large model's run is mostly the reading of its weights."""
    if not (batched := _batched_inputs(scenario)):
        return feeds
    alike: dict[str, list[Tensors]] = {}
    for feed in feeds:
        alike.setdefault(repr([values.shape for values in feed.values()]), []).append(feed)
    return [
        group[0] | {name: np.concatenate([feed[name] for feed in group]) for name in batched}
        for group in alike.values()
    ]


def text_samples(cases: list[Scenario], options: Options, use: SampleUse = SampleUse.MEASUREMENT) -> list[Sample]:
    """Read --text: a decoder in windows, and any other model line by line. Raises BadInputError if it cannot."""
    assert options.text
    if not options.tokenizer:
        raise BadInputError("--text needs the model's tokenizer: add --tokenizer tokenizer.json.")
    tokenizer, scenario = TextTokenizer(Path(options.tokenizer)), cases[0]
    try:
        with Path(options.text).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except (OSError, ValueError) as error:
        raise BadInputError(f"--text {options.text} cannot be read: {brief(error)}. Give a UTF-8 text file.") from None
    tokens, longest = _token_input(scenario), _longest(scenario)
    if decoder := _decoder(cases):
        ids = _part(tokenizer.encode(text), use, longest * _MEASURED_WINDOWS + 1, longest * _CALIBRATION_WINDOWS + 1)
        windows = [ids[start : start + longest + 1] for start in range(0, len(ids) - 1, longest)]
        samples = [item for window in windows for item in _prefixes(decoder, window[:-1], window[1:])]
    else:
        paragraphs = [line for line in text.splitlines() if line.strip()]
        chosen = _part(paragraphs, use, _MEASURED_LINES, _CALIBRATION_LINES)
        lines = [tokenizer.encode(line)[:longest] for line in chosen]
        ids = [token for line in lines for token in line]
        samples = [Sample(_line_feed(scenario, tokens, line)) for line in lines if line]
    if not samples and use is SampleUse.MEASUREMENT:
        raise BadInputError(f"--text {options.text} holds too little text. Give a few paragraphs.")
    if max(ids, default=0) >= scenario.roles[tokens].limit:
        raise BadInputError(f"{options.tokenizer} has more tokens than this model. Give the model's own tokenizer.")
    return samples


def _part(items: Sequence[T], use: SampleUse, measured: int, calibrated: int) -> Sequence[T]:
    """Return the items for one use. The first are measured, and the next calibrate: a third, if there are few."""
    boundary = min(measured, len(items) - min(len(items) // 3, calibrated))
    return items[:boundary] if use is SampleUse.MEASUREMENT else items[boundary : boundary + calibrated]


def _given_samples(scenario: Scenario, feeds: list[Tensors], use: SampleUse) -> Samples:
    """Every other feed calibrates. Of a single feed, every other row of the batch does."""
    first, batched = int(use is SampleUse.CALIBRATION), _batched_inputs(scenario)
    if len(feeds) > 1:
        return Samples("the given feeds", list(map(Sample, feeds[first::2])))
    [feed] = feeds
    if batched and len(feed[batched[0]]) > 1:
        rows = {name: np.ascontiguousarray(feed[name][first::2]) for name in batched}
        return Samples("the given feed", [Sample(feed | rows)])
    return Samples("the given feed, which also calibrated it", [Sample(feed)])


def _batched_inputs(scenario: Scenario) -> list[str]:
    """Return the inputs that have the batch as their first axis. There are none unless any size of batch is taken."""
    planner = scenario.planner
    if len(planner.batches) != 1 or not planner.allowed(planner.smallest() | {planner.batches[0]: _RANDOM_BATCHES[0]}):
        return []
    places = scenario.analysis.dims.places[planner.batches[0]]
    return [] if any(axis for _, axis in places) else [name for name, _ in places]


def _random_feeds(scenario: Scenario) -> list[Tensors]:
    planner = scenario.planner
    wanted = planner.with_companions(**{name: _RANDOM_LENGTH for name in planner.lengths if name not in planner.caches})
    for batch in _RANDOM_BATCHES:
        sizes = planner.nearest(wanted | dict.fromkeys(planner.batches, batch)) or planner.smallest()
        if planner.memory_needed(sizes) <= _RANDOM_BYTES:
            break
    probes = (scenario.probe(Choice(sizes, ""), repeat=_UNUSED_REPEAT + turn) for turn in range(_RANDOM_FEEDS))
    return [probe.feed for probe in probes if probe.feed]


def _decoder(cases: list[Scenario]) -> ProbedDecoder | None:
    """Return the model as a decoder, if it is one that needs nothing but tokens."""
    try:
        decoder = ProbedDecoder(cases)
    except BadInputError:
        return None
    needs_more = decoder.plan.takes_embeddings or decoder.plan.names("encoder_states", "encoder_cache")
    return None if needs_more else decoder


def _token_input(scenario: Scenario) -> str:
    shapes = scenario.analysis.dims.shapes
    limits = {name: role.limit for name, role in scenario.roles.items() if role.kind == "ids" and shapes[name]}
    if not limits or any(role.kind == "reals" for role in scenario.roles.values()):
        raise BadInputError("--text is for models that take token ids alone. Give this one's inputs with --feed.")
    return max(limits, key=limits.__getitem__)


def _sizes(scenario: Scenario, length: int) -> dict[str, int]:
    """Return the sizes of one row of that length, with nothing cached."""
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


def _prefixes(decoder: ProbedDecoder, ids: Sequence[int], following: Sequence[int]) -> list[Sample]:
    """Return feeds that give the logits after each of these tokens, or after some."""
    step = _PREFIX_STEP if decoder.first.options.last_token_logits else len(ids)
    ends = range(len(ids), 0, -step)
    return [Sample(_first_feed(decoder, ids[:end]), following[:end]) for end in ends]


def _first_feed(decoder: ProbedDecoder, ids: Sequence[int]) -> Tensors:
    return GrowingSession(decoder.plan, decoder.ports, lambda feed: feed, {}).feed(ids)


def _own_texts(baseline: Baseline, decoder: ProbedDecoder) -> list[list[int]]:
    """Let the original write. Any plausible text will do, so onnxruntime may use its fast, inexact kernels."""
    fast = baseline.oracle()
    fast.runner = Deferred("runtime.onnxruntime.runner:OptimisingRunner")
    count = _MEASURED_TEXTS + _CALIBRATION_TEXTS
    for oracle, rows in ((fast, count if _batched_inputs(decoder.first) else 1), (baseline.oracle(), 1)):
        random = np.random.default_rng(baseline.options.seed)
        with contextlib.closing(oracle), contextlib.suppress(WorkerError, NoOracleError, BadInputError):
            return [text for _ in range(count // rows) for text in _write(decoder, oracle, rows, random)]
    return []


def _write(decoder: ProbedDecoder, oracle: Oracle, rows: int, random: np.random.Generator) -> list[list[int]]:
    """Write several texts in one batch. They are sampled, since greedy text repeats itself and is easy to predict."""
    scenario, tokens = decoder.first, _token_input(decoder.first)
    texts = [[int(first)] for first in random.integers(scenario.roles[tokens].limit, size=rows)]

    def run_all_rows(feed: Tensors) -> Tensors:
        """The session follows the first text. The others have the same length, mask and positions."""
        if rows > 1:
            feed = feed | {n: feed[n].repeat(rows, 0) for n in _batched_inputs(scenario) if len(feed[n]) == 1}
            feed[tokens] = np.array(texts, feed[tokens].dtype)[:, -feed[tokens].shape[-1] :].copy()
        outputs = oracle.answer(feed, sizes_of(scenario.analysis, {n: values.shape for n, values in feed.items()}))
        for text, logits in zip(texts, outputs[decoder.plan.logits], strict=False):
            scores = logits[-1] if logits.ndim > 1 else logits
            text.append(int(np.argmax(scores + _TEMPERATURE * random.gumbel(size=len(scores)))))  # samples the softmax
        return outputs

    session = GrowingSession(decoder.plan, decoder.ports, run_all_rows, {})
    for _ in range(min(_WRITTEN_TOKENS, _longest(scenario)) - 1):
        session.read(texts[0][-1:])
    return texts
