"""Resolve a frozen model's ambiguities by the expected outputs that --feed gives.

One ambiguity changes at a time, in every layer at once, and the search goes on from whichever repair came nearest.
A candidate is taken only if no other fits the outputs as well and yet differs at some other size.
"""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..errors import WorkerError
from ..ir.model import Model
from ..onnx_io.exporter import clone, weight_bytes
from ..onnx_io.feed_files import FeedFile, read_feed_file
from ..options import Options
from ..passes.unfreeze.ambiguities import Ambiguity, Assumed, ChosenBy, Selection
from ..passes.unfreeze.assumptions import listed
from ..passes.unfreeze.repair import Repair, repair_frozen
from ..runtime.runner import Tensors
from ..runtime.worker import Worker
from ..validation.metrics import FLOAT16, FLOAT32, compare
from ..validation.probes.feeds import sizes_of
from ..validation.reference.oracle import start_session

Picks = Mapping[str, int]
# Each attempt repairs the model and loads it, so a large one gets fewer.
_ATTEMPTS, _LARGE_MODEL_ATTEMPTS, _LARGE_BYTES = 300, 60, 64 << 20
_STARTS = 6
_FEW_NODES = 3
# Undecided ambiguities first, then the assumptions that most often fail.
_ORDER = {None: 0, Assumed.ROTARY: 1, Assumed.TABLE: 2, Assumed.SIZE: 3, Assumed.WINDOW: 4}
# What an output counts that has the wrong shape or cannot be computed. One of the right shape counts less than 1.
_MISSED = 2.0


@dataclass(frozen=True)
class Attempt:
    picks: Picks
    ambiguities: Sequence[Ambiguity]
    error: float  # 0 if every expected output is met
    first_wrong: int | None = None  # the first position of a freed axis at which an output is wrong


def repair_with_search(
    model: Model, freed: Mapping[tuple[str, int], str], options: Options
) -> tuple[Model, Analysis, Repair]:
    """As `repair_frozen`, but it gives the repaired model, which need not be the one passed."""
    free = partial(repair_frozen, freed=freed, traced=options.traced, readings=options.readings)
    files = [file for path in options.feeds if (file := read_feed_file(Path(path), model)).answers]
    if not files:
        return model, *free(model)

    def repair_with(selection: Selection | None) -> tuple[Analysis, Repair]:
        return free(clone(model), selection=selection)

    analysis, repair = repair_with(Selection())
    if repair.traced and (repair.ambiguities or not repair.problem) and all(_fits(file, analysis) for file in files):
        with tempfile.TemporaryDirectory() as scratch:
            search = _CandidateSearch(repair_with, analysis, repair.traced, files, options, Worker(Path(scratch)))
            try:
                analysis, repair = search.conclude()
            finally:
                search.worker.stop()
    return analysis.model, analysis, repair


def _fits(file: FeedFile, analysis: Analysis) -> bool:
    """Whether the feed has the inputs' ranks. If not, the validator says what is wrong with it."""
    return all(file.inputs[name].ndim == len(shape) for name, shape in analysis.dims.shapes.items())


class _CandidateSearch:
    def __init__(
        self,
        repair_with: Callable[[Selection | None], tuple[Analysis, Repair]],
        analysis: Analysis,
        traced: Mapping[str, int],
        files: Sequence[FeedFile],
        options: Options,
        worker: Worker,
    ) -> None:
        self.repair_with, self.traced, self.files, self.options, self.worker = (
            repair_with,
            traced,
            files,
            options,
            worker,
        )
        self.shapes = analysis.dims.shapes
        self.sizes = [sizes_of(analysis, {name: v.shape for name, v in file.inputs.items()}) for file in files]
        self.budget = _ATTEMPTS if weight_bytes(analysis.model) < _LARGE_BYTES else _LARGE_MODEL_ATTEMPTS
        is_half = any(info.dtype == np.float16 and info.constant is None for info in analysis.infos.values())
        self.tolerance = FLOAT16 if is_half else FLOAT32
        self.window_sizes: list[int] = []
        self.attempts: dict[frozenset[tuple[str, int]], Attempt] = {}

    def conclude(self) -> tuple[Analysis, Repair]:
        best = self._search()
        if best.error:
            analysis, repair = self.repair_with(None)
            repair.notes.append(f"none of {len(self.attempts)} candidates tried gives the expected outputs of --feed")
            repair.advice = "No candidate gives the expected outputs of --feed. Export it with dynamic axes."
            repair.is_contradicted = True
            return analysis, repair
        unresolved = {key: sizes for keys, sizes in self._unresolved(best) for key in keys}
        picks = {a.key: a.chosen for a in best.ambiguities if a.chosen or not a.assumed}
        analysis, repair = self.repair_with(Selection(picks, self.window_sizes))
        repair.reopen(unresolved)
        if unresolved:
            distinguishing = listed(next(iter(unresolved.values())))
            repair.advice = (
                f"Several candidates give the outputs of --feed. Add a file with {distinguishing}, where they differ."
            )
        frozen_sizes = ({name: sizes[name] for name in self.traced if name in sizes} for sizes in self.sizes)
        repair.confirmed = [sizes for sizes in frozen_sizes if sizes.items() - self.traced.items()]
        return analysis, repair

    def _search(self) -> Attempt:
        literal = self._try({})
        if not literal.error:
            return literal
        moving = self._try({ambiguity.key: 1 for ambiguity in literal.ambiguities if ambiguity.is_undecided})
        starts, used = sorted((literal, moving), key=_error), list[Picks]()
        while len(used) < _STARTS and len(self.attempts) < self.budget and self._best().error:
            # After those two, from the nearest miss: it may be a step in the wrong direction away from the solution.
            untried = [
                attempt
                for attempt in (*starts, *sorted(self.attempts.values(), key=_error))
                if attempt.picks not in used
            ]
            if not untried:
                break
            used.append(untried[0].picks)
            self._descend(untried[0])
        return self._best()

    def _best(self) -> Attempt:
        return min(self.attempts.values(), key=_error)

    def _descend(self, base: Attempt) -> None:
        """Try each ambiguity's candidates, and keep the best before going on to the next."""
        done: set[tuple[str, ...]] = set()
        while base.error:
            if more := [size for size in self._likely_window_sizes(base) if size not in self.window_sizes]:
                self.window_sizes += more  # at the end, so that the other candidates keep their numbers
                base = replace(
                    base, ambiguities=self.repair_with(Selection(base.picks, self.window_sizes))[1].ambiguities
                )
            group = next((group for group in _groups(base.ambiguities) if _keys(group) not in done), None)
            if group is None:
                return
            done.add(_keys(group))
            for picks in list(_variations(base, group)):
                if base.error and len(self.attempts) < self.budget:
                    base = min(base, self._try(picks), key=_error)

    def _likely_window_sizes(self, nearest: Attempt) -> list[int]:
        """Under a causal mask, a window shows at the first wrong position. Others tend to be powers of two."""
        shortest = max(self.traced.values())
        longest = max(sizes.get(name, 0) for sizes in self.sizes for name in self.traced)
        seen = [] if nearest.first_wrong is None else [nearest.first_wrong, nearest.first_wrong - 1]
        powers = [2**power + extra for power in range(longest.bit_length()) for extra in (0, 1)]
        return [size for size in dict.fromkeys([*seen, *powers]) if shortest - 1 <= size < longest]

    def _unresolved(self, best: Attempt) -> Iterator[tuple[tuple[str, ...], dict[str, int]]]:
        """The ambiguities that the expected outputs leave open, each with sizes that would settle it."""
        feeds = list(self._other_feeds())
        own: list[Tensors | None] = []
        for group in _groups(
            [ambiguity for ambiguity in best.ambiguities if ambiguity.chosen or not ambiguity.assumed]
        ):
            for picks in _variations(best, group):
                if self._try(picks).error:
                    continue
                own = own or self._run(best.picks, [feed for _, feed in feeds])[1]
                rivals = self._run(picks, [feed for _, feed in feeds])[1]
                pairs = zip(feeds, own, rivals, strict=True)
                if distinguishing := [sizes for (sizes, _), a, b in pairs if a and b and self._distance(a, b)]:
                    yield _keys(group), distinguishing[0]
                    break

    def _other_feeds(self) -> Iterator[tuple[dict[str, int], Tensors]]:
        """The user's longest feed, cut or repeated to other sizes."""
        file, given = max(zip(self.files, self.sizes, strict=True), key=lambda pair: sum(pair[1].values()))
        for times, more in ((1, -1), (1, 1), (1, 2), (2, 0), (2, 3)):
            sizes = {name: max(size * times + more, 1) for name, size in self.traced.items()}
            feed = dict(file.inputs)
            for name, shape in self.shapes.items():
                for axis, dim in enumerate(shape):
                    if isinstance(size := ex.substitute(dim, given | sizes), int) and feed[name].shape[axis]:
                        feed[name] = feed[name].take(np.arange(size), axis, mode="wrap")
            yield sizes, feed

    def _try(self, picks: Picks) -> Attempt:
        key = frozenset((name, pick) for name, pick in picks.items() if pick)
        if key not in self.attempts:
            self.options.say(f"trying candidate {len(self.attempts) + 1} against the outputs of --feed")
            repair, results = self._run(picks, [file.inputs for file in self.files])
            error, wrong = 0.0, list[int]()
            for file, sizes, outputs in zip(self.files, self.sizes, results, strict=True):
                error += self._distance(outputs or {}, file.answers)
                wrong += self._wrong_positions(outputs or {}, file.answers, sizes)
            self.attempts[key] = Attempt(picks, repair.ambiguities, error, min(wrong, default=None))
        return self.attempts[key]

    def _run(self, picks: Picks, feeds: Sequence[Tensors]) -> tuple[Repair, list[Tensors | None]]:
        analysis, repair = self.repair_with(Selection(picks, self.window_sizes))
        results: list[Tensors | None] = [None] * len(feeds)
        if repair.problem:
            return repair, results
        # A candidate may give a graph that does not load, or one that cannot take some size.
        with contextlib.suppress(WorkerError):
            session = start_session(self.worker, analysis.model, self.options)
            for index, feed in enumerate(feeds):
                with contextlib.suppress(WorkerError):
                    results[index] = session.run({name: feed[name] for name in session.interface.inputs})
        for folder in filter(Path.is_dir, self.worker.scratch.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        return repair, results

    def _distance(self, outputs: Tensors, answers: Tensors) -> float:
        total = 0.0
        for name, expected in answers.items():
            actual = self._as_given(name, outputs, expected)
            if actual is None:
                total += _MISSED
            elif compare(name, actual, expected, self.tolerance).problem:
                with np.errstate(all="ignore"):
                    gap = float(
                        np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))
                    )
                total += gap / (1 + gap) if math.isfinite(gap) else 1.0
        return total

    def _as_given(self, name: str, outputs: Tensors, expected: np.ndarray) -> np.ndarray | None:
        actual = outputs.get(name)
        if actual is not None and self.options.last_token_logits and actual.ndim > 1 and expected.shape[1:2] == (1,):
            actual = actual[:, -1:]
        return actual if actual is not None and actual.shape == expected.shape else None

    def _wrong_positions(self, outputs: Tensors, answers: Tensors, sizes: Mapping[str, int]) -> Iterator[int]:
        lengths = {sizes.get(name) for name in self.traced}
        for name, expected in answers.items():
            if (actual := self._as_given(name, outputs, expected)) is None:
                continue
            check = compare(name, actual, expected, self.tolerance)
            wrong = np.nonzero(~np.isclose(actual, expected, check.rtol, check.atol)) if expected.ndim else ()
            yield from (
                int(at.min()) for at, size in zip(wrong, expected.shape, strict=True) if size in lengths and at.size
            )


def _error(attempt: Attempt) -> float:
    return attempt.error


def _keys(group: Sequence[Ambiguity]) -> tuple[str, ...]:
    return tuple(ambiguity.key for ambiguity in group)


def _groups(ambiguities: Sequence[Ambiguity]) -> list[list[Ambiguity]]:
    """Group each ambiguity with its like in the other layers. The members of a small group are also tried alone."""
    groups: dict[object, list[Ambiguity]] = {}
    for ambiguity in sorted(ambiguities, key=lambda ambiguity: _ORDER.get(ambiguity.assumed, len(_ORDER))):
        if ambiguity.chosen_by is not ChosenBy.FLAG:
            groups.setdefault(ambiguity.signature, []).append(ambiguity)
    apart = [[ambiguity] for group in groups.values() if 1 < len(group) <= _FEW_NODES for ambiguity in group]
    return [*groups.values(), *apart]


def _variations(base: Attempt, group: Sequence[Ambiguity]) -> Iterator[Picks]:
    for candidate in range(len(group[0].candidates)):
        if any(base.picks.get(ambiguity.key, 0) != candidate for ambiguity in group):
            yield {**base.picks, **{ambiguity.key: candidate for ambiguity in group}}
