"""What is known about one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import expr as ex
from .expr import Dim

Shape = tuple[Dim, ...]
# Only tensors this small are followed element by element.
MAX_SYMBOLIC_ELEMENTS = 128


@dataclass(frozen=True, eq=False)
class Info:
    """Any field may be None, for unknown."""

    dtype: np.dtype | None = None
    shape: Shape | None = None
    value: np.ndarray | None = None  # numbers, or `Dim` objects
    denominator: int = 1  # a symbolic float tensor is value / denominator
    span: tuple[Dim, Dim] | None = None  # the least and greatest element, both attained

    @property
    def constant(self) -> np.ndarray | None:
        return self.value if self.value is not None and self.value.dtype != object else None

    @property
    def is_symbolic(self) -> bool:
        return self.value is not None and self.value.dtype == object

    @property
    def holds_sizes(self) -> bool:
        """Whether it holds integers that vary, each known as an expression."""
        return self.dtype is not None and self.dtype.kind == "i" and self.is_symbolic

    @property
    def is_computable(self) -> bool:
        """Whether it holds sizes that follow from the input dims alone."""
        return self.holds_sizes and all(map(ex.is_known, self.elements() or []))

    @property
    def static_shape(self) -> list[int | None] | None:
        return None if self.shape is None else [dim if isinstance(dim, int) else None for dim in self.shape]

    def elements(self) -> list[Dim] | None:
        """The flat contents of a small integer, boolean or symbolic tensor."""
        if self.value is None or self.value.size > MAX_SYMBOLIC_ELEMENTS or self.value.dtype.kind not in "iubO":
            return None
        return [item if isinstance(item, ex.Expr) else int(item) for item in self.value.reshape(-1).tolist()]

    def extremes(self) -> tuple[Dim, Dim] | None:
        constant = self.constant
        if constant is not None and constant.dtype.kind in "iu" and constant.size:
            return int(constant.min()), int(constant.max())
        elements = self.elements()
        return (elements[0], elements[0]) if elements and len(elements) == 1 else self.span


def of_constant(values: np.ndarray) -> Info:
    return Info(values.dtype, values.shape, None if values.dtype.kind in "OUS" else values)


def of_elements(elements: Sequence[Any], shape: Sequence[int], dtype: Any, denominator: int = 1) -> Info:
    dtype = np.dtype(dtype)
    values = np.empty(len(elements), object)
    values[:] = elements
    if any(isinstance(element, ex.Expr) for element in elements):
        return Info(dtype, tuple(shape), values.reshape(shape), denominator)
    if dtype.kind in "iu":  # wrap around, as a cast does
        return of_constant(np.array([item % 2**64 for item in elements], np.uint64).astype(dtype).reshape(shape))
    return of_constant((values.astype(np.float64) / denominator).astype(dtype).reshape(shape))
