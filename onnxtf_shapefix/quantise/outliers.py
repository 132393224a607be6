"""Keep a few large activation channels from costing all the others their precision.

An integer kernel rounds each row of its input to 8 bits with one scale. Each of these rewrites of `x @ w.T` gives the
same product in exact arithmetic, and leaves the kernel an input without outliers:

smoothing   (x / s) @ (w * s).T                        SmoothQuant, arXiv 2211.10438
rotation    (x / s @ H) @ (w * s @ H).T                H is a block-diagonal Hadamard matrix; QuaRot, arXiv 2404.00456
splitting   (x * mask) @ w.T + x[:, i] @ w[:, i].T     the second matmul is in floats; LLM.int8(), arXiv 2208.07339

Only splitting leaves the weight as it is. It is for a weight that keeps its integers, or that is also a table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

_HADAMARD_BLOCKS = (64, 32, 16)
_SPLIT_CHANNELS = (4, 8, 16, 32)
# Added to each channel's mean square, as a fraction of the average: one that was quiet in the samples may not stay so.
_DAMPING = 0.1
_SMOOTHING_RANGE = (1 / 4, 64.0)  # so that the smoothed input fits float16 about as well as the input
# The squared relative error that a rewrite must remove to be worth its time and size. Without outliers, rounding both
# operands to 8 bits gives 1e-4.
_PRICE_OF_SMOOTHING = 0.3e-4
_PRICE_OF_ROTATION = 0.8e-4
_PRICE_OF_SPLITTING = 0.5e-4
_PRICE_OF_SPLITTING_ALL = 20e-4  # a split costs its fraction of this too
_LEAST_GAIN = 0.1  # of the error, so that chance does not decide where 4-bit weights make it large


@dataclass(frozen=True, eq=False)
class InputTransform:
    multipliers: np.ndarray  # float32, one for each input channel; 0 for one that is split off
    hadamard_block: int = 0

    @property
    def split_channels(self) -> np.ndarray:
        return np.flatnonzero(self.multipliers == 0)

    @property
    def changes_weight(self) -> bool:
        return bool(self.multipliers.all())

    @property
    def kind(self) -> str:
        if not self.changes_weight:
            return "split"
        return "rotated" if self.hadamard_block else "smoothed"

    def of_input(self, rows: np.ndarray) -> np.ndarray:
        """Return what the integer kernel is given."""
        return self._rotated(rows * self.multipliers)

    def of_weight(self, rows: np.ndarray) -> np.ndarray:
        """Return what is rounded to integers."""
        return self._rotated(rows / self.multipliers) if self.changes_weight else rows

    def _rotated(self, rows: np.ndarray) -> np.ndarray:
        if not self.hadamard_block:
            return rows
        return np.asarray(rows.reshape(-1, self.hadamard_block) @ hadamard(self.hadamard_block)).reshape(rows.shape)


@dataclass(frozen=True)
class WeightSample:
    rows: np.ndarray  # some of the weight's output channels
    round: Callable[[np.ndarray], np.ndarray]  # as the file will store them


@cache
def hadamard(size: int) -> np.ndarray:
    """Return Sylvester's matrix, scaled so that it is its own inverse."""
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def choose_transform(
    inputs: np.ndarray, weights: Sequence[WeightSample], may_change_weights: bool
) -> tuple[InputTransform | None, float]:
    """Measure each rewrite on these rows of an input, and return the best for its price, with the error that is left.

    All the `weights` multiply that input, and share the rewrite.
    """
    energies = _channel_energies(inputs)
    candidates = _smoothings(energies, weights) if may_change_weights else _splits(energies)
    best, best_error = None, matmul_error(inputs, weights, None)
    best_cost = best_error * (1 - _LEAST_GAIN)
    for transform, price in candidates:
        if price < best_cost and (error := matmul_error(inputs, weights, transform)) + price < best_cost:
            best, best_error, best_cost = transform, error, error + price
    return best, best_error


def matmul_error(inputs: np.ndarray, weights: Sequence[WeightSample], transform: InputTransform | None) -> float:
    """Return the squared error of an integer matmul, relative to how much its result varies. It is a mean over rows."""
    errors = []
    rounded = round_rows(transform.of_input(inputs) if transform else inputs)
    for weight in weights:
        exact = inputs @ weight.rows.T
        actual = rounded @ weight.round(transform.of_weight(weight.rows) if transform else weight.rows).T
        if transform and not transform.changes_weight:
            actual += inputs[:, transform.split_channels] @ weight.rows[:, transform.split_channels].T
        # What all rows have in common carries no information, and may be most of the result.
        signal = _mean_squares(exact - np.median(exact, axis=0) if len(exact) > 2 else exact)
        errors.append(np.mean(_mean_squares(actual - exact) / np.maximum(signal, np.median(signal) + 1e-60)))
    return float(np.mean(errors))


def round_rows(rows: np.ndarray) -> np.ndarray:
    """Round as the kernels do: to 255 steps over each row's range, which includes zero."""
    steps = (rows.max(1, keepdims=True, initial=0) - rows.min(1, keepdims=True, initial=0)) / np.float32(255)
    steps = np.maximum(steps, np.float32(1e-30))
    return np.asarray(np.rint(rows / steps) * steps)


def _mean_squares(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(rows, dtype=np.float64).mean(1))


def _channel_energies(rows: np.ndarray) -> np.ndarray:
    """Return each channel's mean square. Every row counts alike, since each has a scale of its own."""
    squares = np.square(rows, dtype=np.float64)
    return np.asarray((squares / (squares.mean(1, keepdims=True) + 1e-60)).mean(0))


def _smoothings(energies: np.ndarray, weights: Sequence[WeightSample]) -> Iterator[tuple[InputTransform, float]]:
    """Noise grows with the product of both operands' norms, which is least where they share each channel equally."""
    columns = np.mean([_channel_energies(weight.rows) for weight in weights], axis=0)
    scales = ((energies + _DAMPING) / (columns + _DAMPING)) ** 0.25
    multipliers = (1 / np.clip(scales / np.median(scales), *_SMOOTHING_RANGE)).astype(np.float32)
    yield InputTransform(multipliers), _PRICE_OF_SMOOTHING
    if block := next((size for size in _HADAMARD_BLOCKS if len(energies) % size == 0), None):
        # Without random signs, a block of positive activations would add up to one large channel.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(energies))
        yield InputTransform(multipliers * signs, block), _PRICE_OF_ROTATION


def _splits(energies: np.ndarray) -> Iterator[tuple[InputTransform, float]]:
    ranked = np.argsort(-energies, kind="stable")
    for count in _SPLIT_CHANNELS:
        if 4 * count <= len(energies):
            mask = np.ones(len(energies), np.float32)
            mask[ranked[:count]] = 0
            yield InputTransform(mask), _PRICE_OF_SPLITTING + _PRICE_OF_SPLITTING_ALL * count / len(energies)
