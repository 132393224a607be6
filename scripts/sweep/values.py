"""Generators of edge values. Each is a `Draw`."""

from __future__ import annotations

import numpy as np

from .expressions import Draw, Sizes

_MAGNITUDES = {
    "ties": [0, 0, 0.5, 1, 1, 1.5, 2, 2.5, 3, 6],  # repeats, halves, and the thresholds of activations
    "large": [9, 17, 20, 44.5, 87, 88, 89, 104, 255, 1e3, 1e4],  # around where exp overflows
    "huge": [2**23 + 1, 2**24, 2**31, 1e10, 1e20, 1e30],  # past the integers, and where squares overflow
    "tiny": [0.3, 0.1, 2e-2, 5e-3, 1e-3, 1e-4, 1e-6, 1e-9, 1e-15],
    "infinite": [0, 1, 2.5, np.inf],
    "nan": [0, 1, np.inf, np.nan],
}


def reals(random: np.random.Generator, shape: tuple[int, ...], flavour: str, sizes: Sizes) -> np.ndarray:
    if flavour in _MAGNITUDES:
        return random.choice(_MAGNITUDES[flavour], shape) * random.choice([-1, 1], shape)
    values = random.standard_normal(shape)
    if flavour == "masked":  # single elements, and whole rows
        return np.where((random.random(shape) < 0.3) | (random.random((*shape[:-1], 1)) < 0.3), -np.inf, values)
    return values


def integers(random: np.random.Generator, shape: tuple[int, ...], flavour: str, sizes: Sizes) -> np.ndarray:
    """Large ones are past float32's 24 bits, and huge ones are timestamps. Neighbours differ only in their low bits."""
    base = {"large": 2**26, "huge": 1_700_000_000_000}.get(flavour, 0)
    spread = 2 if flavour == "ties" else 9
    return random.integers(-spread, spread + 1, shape) + base * random.choice([-1, 1, 1], shape)


def divisors(random: np.random.Generator, shape: tuple[int, ...], flavour: str, sizes: Sizes) -> np.ndarray:
    return random.choice([1, 2, 3, 7, 60, 1000, 86_400_000], shape) * random.choice([-1, 1], shape)


def truths(random: np.random.Generator, shape: tuple[int, ...], flavour: str, sizes: Sizes) -> np.ndarray:
    """None in the flavour of ties, and all in the large one."""
    return random.random(shape) < {"ties": 0, "large": 1}.get(flavour, 0.5)


def among(*choices: float) -> Draw:
    return lambda random, shape, flavour, sizes: random.choice(choices, shape)


def between(low: int, high: int) -> Draw:
    """Whole numbers, both ends included."""
    return lambda random, shape, flavour, sizes: random.integers(low, high + 1, shape)


def positions_in(dim: str, negative: bool = True) -> Draw:
    """Indices that often repeat, some counted from the end."""

    def draw(random: np.random.Generator, shape: tuple[int, ...], flavour: str, sizes: Sizes) -> np.ndarray:
        return random.integers(-sizes[dim] * negative, max(sizes[dim], 1), shape)

    return draw


def lengths_up_to(dim: str) -> Draw:
    """Rows of no length and of full length are both common."""
    return lambda random, shape, flavour, sizes: random.choice([0, sizes[dim] // 2, sizes[dim]], shape)
