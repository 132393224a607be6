"""Judge an artifact's own noise: run it and the original many times on one input, and compare what comes out.

The test assumes no distribution. It objects only if every run of the artifact lies to one side of every run of the
original, which chance does once in 300 million times.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import WorkerError, brief
from ...results import Objection
from ..comparison import Result, Runnable
from ..context import Context
from ..probes.plan import Probe
from ..reference.oracle import NoOracleError, Oracle
from ..verdict import failure, inconclusive
from .fixed_noise import correct_bernoulli

_RUNS = 16
_USUAL_SLACK = 0.02
_LARGEST_ANSWER = 1 << 15


def check_noise(context: Context) -> list[Result]:
    probes = [probe for probe, result in context.main.compared() if probe.noisy and result.status == "match"]
    if not probes:
        return []
    context.say("comparing its noise with the original's")
    runner, slack = context.candidate.open(context.expectations), context.comparison.tolerance.rms or _USUAL_SLACK
    note = "it draws random numbers: what they reach was judged by its statistics over many runs"
    return [Result("statistics of its noise", _compare_statistics(runner, probes, context.oracle(), slack), [note])]


def _compare_statistics(runner: Runnable, probes: Sequence[Probe], oracle: Oracle, slack: float) -> list[Objection]:
    """`slack` is the fraction by which the two may differ for other reasons than noise."""
    if not (probe := _telling_probe(probes)):
        return []
    drawing = oracle.variant(oracle.rounding, correct_bernoulli)
    drawing.keeps_noise = True
    try:
        theirs = [drawing.answer(probe.feed, probe.sizes) for _ in range(_RUNS + 1)]
    except (WorkerError, NoOracleError) as error:
        return [inconclusive("noise", f"its noise could not be compared with the original's: {brief(error)}")]
    finally:
        drawing.close()
    try:
        ours = [runner.run(probe.feed) for _ in theirs]
    except WorkerError as error:
        return [failure("noise", f"it fails on some draws of its noise: {brief(error, 600)}")]
    assert probe.expected
    for name in probe.noisy:
        have, want = (_summaries([run[name] for run in runs], probe.expected[name]) for runs in (ours, theirs))
        for statistic in (statistic for statistic in want if statistic in have):
            if _lie_apart(have[statistic], want[statistic], slack):
                medians = f"{np.median(have[statistic]):.3g}, and {np.median(want[statistic]):.3g} in the original"
                return [failure("noise", f"its noise differs: over {_RUNS} runs, {statistic} of {name} is {medians}")]
    return []


def _telling_probe(probes: Sequence[Probe]) -> Probe | None:
    def size(probe: Probe) -> int:
        return sum(values.size for name, values in (probe.expected or {}).items() if name in probe.noisy)

    usable = [probe for probe in probes if size(probe) and not (probe.partial or probe.edge_inputs)]
    small = [probe for probe in usable if size(probe) <= _LARGEST_ANSWER]
    return max(small, key=size) if small else min(usable, key=size, default=None)


def _summaries(runs: Sequence[np.ndarray], reference: np.ndarray) -> dict[str, list[float]]:
    """Each statistic that every run has, with its value in each."""
    finite = [np.nan_to_num(run.astype(np.float64), posinf=0, neginf=0) for run in (reference, *runs)]
    rows = [dict(_statistics(finite[turn], finite[turn - 1], finite[0])) for turn in range(2, len(finite))]
    return {name: [row[name] for row in rows] for name in rows[0] if all(name in row for row in rows)}


def _statistics(run: np.ndarray, previous: np.ndarray, reference: np.ndarray) -> Iterator[tuple[str, float]]:
    yield "the size", run.size
    if not run.size:
        return
    yield "the mean", run.mean()
    yield "the spread", run.std()
    if run.shape == reference.shape:
        yield "the distance from one answer of the original", _rms(run - reference)
    change = run - previous if run.shape == previous.shape else np.ones(1)
    yield "the share that repeats from run to run", float(np.mean(change == 0))
    if run.shape == previous.shape and change.any():
        yield "the change from run to run", _rms(change)
        yield "the kurtosis of that change", _rms(change**2) ** 2 / _rms(change) ** 4
        for axis in range(run.ndim):  # noise that is shared along an axis does not average out
            yield f"the change in the mean over axis {axis}", _rms(change.mean(axis))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _lie_apart(have: list[float], want: list[float], slack: float) -> bool:
    gap = max(min(have) - max(want), min(want) - max(have))
    return gap > slack * max(map(abs, want)) + 1e-6
