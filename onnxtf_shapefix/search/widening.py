"""Find the weights to keep in more bits, so that a loss stays within its limit."""

from __future__ import annotations

import bisect
import shutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np
import onnx_graphsurgeon as gs

from ..ir.model import Model
from ..onnx_io.exporter import save
from ..runtime.runner import RemoteRunner, Tensors
from ..runtime.worker import Worker
from ..system.deferred import Deferred
from ..validation.baseline import Baseline
from ..validation.noise.fixed_noise import fix_noise

Weight = TypeVar("Weight", bound=Hashable)
_RUNNER = Deferred("runtime.onnxruntime.runner:OnnxRunner")
_READABLE_IR_VERSION = 10
# Ranking loads the model once for each group of weights. It may load about this many elements in all.
_RANKING_ELEMENTS = 1 << 29
_FEWEST_GROUPS, _MOST_GROUPS = 6, 48


class Sessions:
    """Runs variants of a model, one after another, in one worker."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self._worker = Worker(baseline.scratch)
        self._folder = baseline.scratch / "precision"

    def open(
        self, model: Model, values: Callable[[gs.Constant], np.ndarray] | None = None
    ) -> Callable[[Tensors], Tensors]:
        """Load a model, which may be changed, in place of the last. `values` gives its constants other contents."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        fix_noise(model)
        model.header.ir_version = min(model.header.ir_version, _READABLE_IR_VERSION)
        path = save(model, self._folder / "model.onnx", external=True, values=values)[-1]
        runner = RemoteRunner(self._worker, _RUNNER, path, self.baseline.options)
        return lambda feed: runner.run({name: feed[name] for name in runner.interface.inputs})

    def close(self) -> None:
        self._worker.stop()
        shutil.rmtree(self._folder, ignore_errors=True)


def widen(
    estimates: Mapping[Weight, float],
    elements: int,
    loss_of: Callable[[frozenset[Weight]], float],
    limit: float,
    rank_by: Callable[[frozenset[Weight]], float] | None = None,
) -> list[Weight]:
    """Return the worst weights, as few as will bring the loss of the others within the limit; or else all of them.

    `loss_of` measures the model, of so many `elements`, with the given weights narrowed. Each weight is measured alone
    if that is cheap. If not, neighbours are measured together, and share their loss as their `estimates` say.
    `rank_by` is a cheaper measure, for that ranking alone.
    """
    loss_of, weights = cache(loss_of), list(estimates)
    if loss_of(frozenset(weights)) <= limit:
        return []
    if loss_of(frozenset()) > limit:  # no choice can hold it
        return weights
    count = min(len(weights), max(_FEWEST_GROUPS, min(_RANKING_ELEMENTS // elements, _MOST_GROUPS)))
    harm: dict[Weight, float] = {}
    for number in range(count):
        group = weights[len(weights) * number // count : len(weights) * (number + 1) // count]
        total = sum(estimates[weight] for weight in group) + 1e-60
        loss = min((rank_by or loss_of)(frozenset(group)), 1e30)
        harm |= {weight: loss * estimates[weight] / total for weight in group}
    ranked: Sequence[Weight] = sorted(weights, key=lambda weight: -harm[weight])
    enough = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda n: loss_of(frozenset(ranked[n:])) <= limit)
    return list(ranked[:enough])
