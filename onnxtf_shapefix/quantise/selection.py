"""Decide how many bits a weight gets, and round it. The planner simulates with the same rules that the writer uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.packed import PackedWeight
from .integers import INT4_BLOCK, IntegerWeight, from_floats, from_grid, from_packed, kept_block
from .outliers import InputTransform
from .precision import is_reducible

FEWEST_ELEMENTS = 1024
_LARGEST_KERNEL = 1 << 24
_SHORTEST_ROW = 32  # below it, a row's scale and zero point take up what its integers save
# A table under this fraction of all weights holds positions or the like: precise values, and little to save.
_SMALL_TABLE = 0.02
# Normally distributed weights are off by 9% in 4 bits, and by 0.7% in 8. Much more means outliers, which need room.
_WORST_ERROR = {4: 0.11, 8: 0.05}
_VOCABULARY = 1000  # a last layer with this many rows gives logits


@dataclass(frozen=True, eq=False)
class KernelWeight:
    """A weight whose every reader has an integer kernel."""

    values: Any  # an array or a PackedWeight, with the output channels first
    rows: int
    in_matmul: bool
    in_lookup: bool
    in_convolution: bool
    is_last: bool  # its product is an output

    @property
    def columns(self) -> int:
        return int(self.values.size // self.rows)


@dataclass(frozen=True)
class Quantiser:
    bits: int
    was_quantised: bool  # the model is
    total: int  # the elements of all its weights

    def takes(self, weight: KernelWeight) -> bool:
        """Whether integers are worth it."""
        if isinstance(weight.values, PackedWeight):
            return True
        is_table = not (weight.in_matmul or weight.in_convolution)
        if weight.columns < _SHORTEST_ROW or (is_table and weight.values.size < _SMALL_TABLE * self.total):
            return False
        return weight.values.size >= FEWEST_ELEMENTS and is_reducible(weight.values.reshape(weight.rows, -1))

    def keeps(self, weight: KernelWeight) -> bool:
        """Whether the model's own integers can be stored as they are."""
        if isinstance(weight.values, PackedWeight):
            return self._kept_layout(weight.values) is not None
        return self.own_integers(weight) is not None

    def own_integers(self, weight: KernelWeight) -> IntegerWeight | None:
        values = weight.values
        if isinstance(values, PackedWeight):
            layout = self._kept_layout(values)
            return from_packed(values, *layout) if layout else None
        # A kernel or a small matrix is in floats by now, since TensorFlow's converter had to see it.
        is_possible = self.was_quantised and values.size <= _LARGEST_KERNEL
        return from_grid(values.reshape(weight.rows, -1)) if is_possible else None

    def _kept_layout(self, weight: PackedWeight) -> tuple[int, int] | None:
        """Return the bits and the size of block that hold a packed weight's integers."""
        for bits in [4, 8] if self.bits == 4 and weight.bits <= 4 else [self.bits]:
            if self.was_quantised and (block := kept_block(weight, bits)):
                return bits, block
        return None

    def bits_for(self, weight: KernelWeight) -> int:
        """Return the fewest bits to try. What the model's own quantiser left in floats, it left for a reason."""
        was_left = self.was_quantised and not isinstance(weight.values, PackedWeight)
        # The layer that gives logits suffers most of all, since no later one averages its errors out.
        gives_logits = (weight.in_lookup and weight.in_matmul) or (weight.is_last and weight.rows >= _VOCABULARY)
        return 8 if was_left or gives_logits or weight.in_convolution or weight.columns % INT4_BLOCK else self.bits

    def round(self, weight: KernelWeight, transform: InputTransform | None) -> IntegerWeight | None:
        """Round a weight for inputs that are transformed so. None if its outliers cost too much even in 8 bits."""

        def read_floats() -> np.ndarray:
            matrix = np.asarray(weight.values).reshape(weight.rows, -1)
            return transform.of_weight(matrix) if transform else matrix

        attempts = (from_floats(read_floats, bits) for bits in sorted({self.bits_for(weight), 8}))
        return next((rounded for rounded in attempts if rounded.error <= _WORST_ERROR[rounded.bits]), None)
