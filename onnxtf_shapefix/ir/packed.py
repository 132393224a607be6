"""A weight held as blocks of small integers. It stays so until a writer stores it in its own way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A float32 matrix: `(codes[row, column] - zero_points[row, b]) * scales[row, b]`, where b is `column // block`.

    It has the part of an array's interface that needs no values. `numpy.asarray` unpacks it.
    """

    read_codes: Callable[[], np.ndarray]  # integers [rows, columns], made only when asked for
    rows: int
    columns: int
    bits: int
    block: int  # the last block of a row may be short
    scales: np.ndarray  # [rows, blocks], of either sign
    zero_points: np.ndarray  # broadcasts against the scales
    is_transposed: bool = False  # it is used as [columns, rows]
    code_book: np.ndarray | None = None  # if there is one, `code_book[codes]` takes the place of the codes

    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        """Once unpacked."""
        return self.size * self.dtype.itemsize

    def transpose(self, order: Sequence[int]) -> PackedWeight:
        return replace(self, is_transposed=self.is_transposed != (tuple(order) == (1, 0)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        codes = self.read_codes()
        values = codes.astype(np.float32, order="C") if self.code_book is None else self.code_book[codes]
        del codes
        if unused := -self.columns % self.block:
            values = np.pad(values, [(0, 0), (0, unused)])
        blocks = values.reshape(self.rows, -1, self.block)
        blocks -= self.zero_points[..., None]
        blocks *= self.scales[..., None]
        values = blocks.reshape(self.rows, -1)[:, : self.columns]
        return np.asarray(values.T if self.is_transposed else values, dtype)


class PackedConstant(gs.Constant):
    """A constant whose `values` are a PackedWeight."""

    def __init__(self, name: str, weight: PackedWeight, readers: Sequence[gs.Node] = ()) -> None:
        """`readers` are those of the tensor that it stands for. They show whether a weight is tied."""
        super().__init__(name, np.empty(0, np.float32))
        self._values = weight
        self.__dict__["outputs"] = list(readers)  # a plain list, which does not make it an input of those nodes
