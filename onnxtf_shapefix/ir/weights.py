"""Tensors whose bytes stay in a file."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from .limits import WEIGHT_BYTES
from .model import numpy_type

_WORTH_RELEASING = 1 << 22
_live_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Nibbles:
    """Stands in for an array of 4-bit numbers, to which numpy would give a byte each. They are unpacked on each use."""

    pairs: np.ndarray  # the bytes of the file, low nibble first
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.is_transposed else self.stored_shape

    @property
    def ndim(self) -> int:
        return len(self.stored_shape)

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def nbytes(self) -> int:
        return self.pairs.nbytes

    @property
    def T(self) -> Nibbles:  # noqa: N802
        return replace(self, is_transposed=not self.is_transposed)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = split_bytes(self.pairs, 4)[: self.size].view(self.dtype).reshape(self.stored_shape)
        return np.asarray(values.T if self.is_transposed else values, dtype)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


class StoredConstant(gs.Constant):
    """A constant that knows where its bytes are, so another process can map them too."""

    def __init__(self, name: str, values: np.ndarray | Nibbles, file: Path, offset: int) -> None:
        super().__init__(name, np.empty(0))
        self._values, self.file, self.offset = values, file, offset


def split_bytes(packed: np.ndarray, bits: int) -> np.ndarray:
    """The numbers that are packed along the last axis, low bits first, a byte each."""
    count = 8 // bits
    numbers = np.empty((*packed.shape[:-1], packed.shape[-1] * count), np.uint8)
    for index in range(count):
        numbers[..., index::count] = packed >> index * bits & 2**bits - 1
    return numbers


def reshaped(source: gs.Constant, name: str, shape: tuple[int, ...]) -> gs.Constant:
    values = source.values.reshape(shape)
    if isinstance(source, StoredConstant) and not isinstance(source.values, Nibbles):
        return StoredConstant(name, values, source.file, source.offset)
    return gs.Constant(name, values)


def as_nibbles(source: gs.Constant, name: str, shape: tuple[int, ...]) -> gs.Constant:
    """The same bytes, read as uint4."""
    values = Nibbles(source.values.reshape(-1), numpy_type(onnx.TensorProto.UINT4), shape)
    if isinstance(source, StoredConstant):
        return StoredConstant(name, values, source.file, source.offset)
    constant = gs.Constant(name, np.empty(0))
    constant._values = values if values.nbytes >= WEIGHT_BYTES else np.asarray(values)
    return constant


def release_pages() -> None:
    """Drop mapped weights from this process's resident memory; they are reread on demand."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_live_maps):
            mapping.madvise(mmap.MADV_DONTNEED)


def release_pages_after(values: np.ndarray | memoryview) -> None:
    """For a loop over many arrays, of which only the large ones are worth it."""
    if values.nbytes >= _WORTH_RELEASING:
        release_pages()


def release_file(path: Path) -> None:
    """As `release_pages`, for a file that a runtime has mapped itself. Only Linux tells where that is."""
    maps, wanted = Path("/proc/self/maps"), os.fsencode(path.resolve())
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        addresses, permissions, *_, name = line.split(maxsplit=5)
        if name == wanted and permissions == b"r--s":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _live_maps.add(mapping)
    return mapping
