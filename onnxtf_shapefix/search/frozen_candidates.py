"""Choose among the readings of a frozen model by the true answers that --feed gives.

One question changes at a time, in every layer at once, and the search goes on from whichever repair came nearest.
A reading is taken only if no other fits the answers as well and yet differs at some other size.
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
from ..passes.unfreeze.assumptions import listed
from ..passes.unfreeze.choices import Guess, Question
from ..passes.unfreeze.repair import Repair, repair_frozen
from ..runtime.runner import Tensors
from ..runtime.worker import Worker
from ..validation.metrics import FLOAT16, FLOAT32, compare
from ..validation.probes.feeds import sizes_of
from ..validation.reference.oracle import start_session

Picks = Mapping[str, int]
# Each trial repairs the model and loads it, so a large one gets fewer.
_TRIALS, _LARGE_MODEL_TRIALS, _LARGE_BYTES = 300, 60, 64 << 20
_STARTS = 6
_FEW_NODES = 3
# Open questions first, then the assumptions that most often fail.
_ORDER = {kind: rank for rank, kind in enumerate(["", "rotary", "table", "size", "window"])}
# What an output counts that has the wrong shape or cannot be computed. One of the right shape counts less than 1.
_MISSED = 2.0


@dataclass(frozen=True)
class Trial:
    picks: Picks
    questions: Sequence[Question]
    error: float  # 0 if every answer is met
    first_wrong: int | None = None  # the first position of a freed axis at which an output is wrong


def repair_by_answers(
    model: Model, freed: Mapping[tuple[str, int], str], options: Options
) -> tuple[Model, Analysis, Repair]:
    """As `repair_frozen`, but it gives the repaired model, which need not be the one passed."""
    repair_with = partial(repair_frozen, freed=freed, traced=options.traced, readings=options.readings)
    files = [file for path in options.feeds if (file := read_feed_file(Path(path), model)).answers]
    if not files:
        return model, *repair_with(model)

    def attempt(guess: Guess | None) -> tuple[Analysis, Repair]:
        return repair_with(clone(model), guess=guess)

    analysis, repair = attempt(Guess())
    if repair.traced and (repair.questions or not repair.problem) and all(_fits(file, analysis) for file in files):
        with tempfile.TemporaryDirectory() as scratch:
            search = _Search(attempt, analysis, repair.traced, files, options, Worker(Path(scratch)))
            try:
                analysis, repair = search.conclude()
            finally:
                search.worker.stop()
    return analysis.model, analysis, repair


def _fits(file: FeedFile, analysis: Analysis) -> bool:
    """The validator says what is wrong with a feed that does not."""
    return all(file.inputs[name].ndim == len(shape) for name, shape in analysis.dims.shapes.items())


class _Search:
    def __init__(
        self,
        attempt: Callable[[Guess | None], tuple[Analysis, Repair]],
        analysis: Analysis,
        traced: Mapping[str, int],
        files: Sequence[FeedFile],
        options: Options,
        worker: Worker,
    ) -> None:
        self.attempt, self.traced, self.files, self.options, self.worker = attempt, traced, files, options, worker
        self.shapes = analysis.dims.shapes
        self.sizes = [sizes_of(analysis, {name: v.shape for name, v in file.inputs.items()}) for file in files]
        self.budget = _TRIALS if weight_bytes(analysis.model) < _LARGE_BYTES else _LARGE_MODEL_TRIALS
        is_half = any(info.dtype == np.float16 and info.constant is None for info in analysis.infos.values())
        self.tolerance = FLOAT16 if is_half else FLOAT32
        self.reaches: list[int] = []
        self.trials: dict[frozenset[tuple[str, int]], Trial] = {}

    def conclude(self) -> tuple[Analysis, Repair]:
        best = self._search()
        if best.error:
            analysis, repair = self.attempt(None)
            repair.notes.append(f"none of {len(self.trials)} readings tried gives the true answers of --feed")
            repair.advice = "No reading that was tried gives the true answers of --feed. Export it with dynamic axes."
            return analysis, repair
        doubts = {key: sizes for keys, sizes in self._doubts(best) for key in keys}
        picks = {q.key: q.taken for q in best.questions if q.taken or not q.kind}
        analysis, repair = self.attempt(Guess(picks, self.reaches))
        repair.reopen(doubts)
        if doubts:
            telling = listed(next(iter(doubts.values())))
            repair.advice = (
                f"Several readings give the true answers of --feed. Add a file with {telling}, where they differ."
            )
        frozen_sizes = ({name: sizes[name] for name in self.traced if name in sizes} for sizes in self.sizes)
        repair.confirmed = [sizes for sizes in frozen_sizes if sizes.items() - self.traced.items()]
        return analysis, repair

    def _search(self) -> Trial:
        literal = self._try({})
        if not literal.error:
            return literal
        moving = self._try({question.key: 1 for question in literal.questions if question.is_open})
        starts, used = sorted((literal, moving), key=_error), list[Picks]()
        while len(used) < _STARTS and len(self.trials) < self.budget and self._best().error:
            # After those two, from the nearest miss: it may be a step in the wrong direction away from the answer.
            fresh = [trial for trial in (*starts, *sorted(self.trials.values(), key=_error)) if trial.picks not in used]
            if not fresh:
                break
            used.append(fresh[0].picks)
            self._descend(fresh[0])
        return self._best()

    def _best(self) -> Trial:
        return min(self.trials.values(), key=_error)

    def _descend(self, base: Trial) -> None:
        """Try each question's readings, and keep the best before going on to the next."""
        done: set[tuple[str, ...]] = set()
        while base.error:
            if more := [reach for reach in self._likely_reaches(base) if reach not in self.reaches]:
                self.reaches += more  # at the end, so that the other readings keep their numbers
                base = replace(base, questions=self.attempt(Guess(base.picks, self.reaches))[1].questions)
            group = next((group for group in _groups(base.questions) if _keys(group) not in done), None)
            if group is None:
                return
            done.add(_keys(group))
            for picks in list(_variations(base, group)):
                if base.error and len(self.trials) < self.budget:
                    base = min(base, self._try(picks), key=_error)

    def _likely_reaches(self, nearest: Trial) -> list[int]:
        """Under a causal mask, a window shows at the first wrong position. Others tend to be powers of two."""
        shortest = max(self.traced.values())
        longest = max(sizes.get(name, 0) for sizes in self.sizes for name in self.traced)
        seen = [] if nearest.first_wrong is None else [nearest.first_wrong, nearest.first_wrong - 1]
        powers = [2**power + extra for power in range(longest.bit_length()) for extra in (0, 1)]
        return [reach for reach in dict.fromkeys([*seen, *powers]) if shortest - 1 <= reach < longest]

    def _doubts(self, best: Trial) -> Iterator[tuple[tuple[str, ...], dict[str, int]]]:
        """The questions that the answers leave open, each with sizes that would settle it."""
        feeds = list(self._other_feeds())
        own: list[Tensors | None] = []
        for group in _groups([question for question in best.questions if question.taken or not question.kind]):
            for picks in _variations(best, group):
                if self._try(picks).error:
                    continue
                own = own or self._run(best.picks, [feed for _, feed in feeds])[1]
                rivals = self._run(picks, [feed for _, feed in feeds])[1]
                pairs = zip(feeds, own, rivals, strict=True)
                if telling := [sizes for (sizes, _), a, b in pairs if a and b and self._distance(a, b)]:
                    yield _keys(group), telling[0]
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

    def _try(self, picks: Picks) -> Trial:
        key = frozenset((name, pick) for name, pick in picks.items() if pick)
        if key not in self.trials:
            self.options.say(f"Trying reading {len(self.trials) + 1} against the true answers")
            repair, results = self._run(picks, [file.inputs for file in self.files])
            error, wrong = 0.0, list[int]()
            for file, sizes, outputs in zip(self.files, self.sizes, results, strict=True):
                error += self._distance(outputs or {}, file.answers)
                wrong += self._wrong_positions(outputs or {}, file.answers, sizes)
            self.trials[key] = Trial(picks, repair.questions, error, min(wrong, default=None))
        return self.trials[key]

    def _run(self, picks: Picks, feeds: Sequence[Tensors]) -> tuple[Repair, list[Tensors | None]]:
        analysis, repair = self.attempt(Guess(picks, self.reaches))
        results: list[Tensors | None] = [None] * len(feeds)
        if repair.problem:
            return repair, results
        # A reading may give a graph that does not load, or one that cannot take some size.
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


def _error(trial: Trial) -> float:
    return trial.error


def _keys(group: Sequence[Question]) -> tuple[str, ...]:
    return tuple(question.key for question in group)


def _groups(questions: Sequence[Question]) -> list[list[Question]]:
    """The same question in every layer is one. A few such are tried apart too."""
    groups: dict[object, list[Question]] = {}
    for question in sorted(questions, key=lambda question: _ORDER.get(question.kind, len(_ORDER))):
        if question.answered_by != "flag":
            groups.setdefault(question.wording, []).append(question)
    apart = [[question] for group in groups.values() if 1 < len(group) <= _FEW_NODES for question in group]
    return [*groups.values(), *apart]


def _variations(base: Trial, group: Sequence[Question]) -> Iterator[Picks]:
    for reading in range(len(group[0].readings)):
        if any(base.picks.get(question.key, 0) != reading for question in group):
            yield {**base.picks, **{question.key: reading for question in group}}
