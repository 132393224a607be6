"""Input values that suit their roles."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from ...analysis.roles import Role
from ...analysis.shapes.analysis import Analysis
from ...errors import BadInputError
from ...onnx_io.feed_files import FeedFile, read_feed_file
from ...runtime.runner import Tensors
from .sizes import Sizes

Padding = Literal["none", "right", "left"]


def input_shapes(analysis: Analysis, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(dim if isinstance(dim, int) else sizes[str(dim)] for dim in shape)
        for name, shape in analysis.dims.shapes.items()
    }


def make_feed(
    analysis: Analysis,
    roles: Mapping[str, Role],
    sizes: Sizes,
    past: int,
    padding: Padding,
    random: np.random.Generator,
) -> Tensors:
    """`past` is the length of the cache, at which positions start."""
    shapes = input_shapes(analysis, sizes)
    varying = [sizes[name] for name, places in analysis.dims.places.items() if any(axis for _, axis in places)]
    feed = {}
    for tensor in analysis.model.graph.inputs:
        role, shape = roles[tensor.name], shapes[tensor.name]
        values: np.ndarray
        if role.kind in ("ids", "integers"):
            values = random.integers(0, role.limit, shape)
            values.flat[1:2] = role.limit - 1  # the table's last row
        elif role.kind == "count":
            values = random.integers(1, max(min(varying, default=4), 1) + 1, shape)
            values.flat[:1] = max(min(varying, default=int(values.max(initial=1))), 1) if shape else values
        elif role.kind == "positions":
            # Each row starts as far back as it is padded on the left.
            padded = _padding_counts(shape, past + shape[-1]) if padding == "left" else 0
            values = np.broadcast_to(
                np.clip(past + np.arange(shape[-1] if shape else 1) - padded, 0, role.limit - 1), shape or 1
            )
        elif role.kind in ("mask", "bias"):
            kept = _kept(shape, padding)
            values = np.where(kept, 0.0, -1e4) if role.kind == "bias" else kept != role.inverted
        else:
            values = random.standard_normal(shape, np.float32)
        feed[tensor.name] = np.array(values, tensor.dtype, order="C").reshape(shape)
    return feed


def _padding_counts(shape: tuple[int, ...], length: int) -> np.ndarray:
    """For each row: about half of the first is padding, less of the second, none of the third."""
    rows = np.arange(shape[0] if len(shape) > 1 else 1)
    return (length // 2 * (2 - rows % 3) // 2).reshape(-1, *[1] * (len(shape) - 1))


def _kept(shape: tuple[int, ...], padding: Padding) -> np.ndarray:
    if padding == "none" or not shape:
        return np.ones(shape, bool)
    positions = np.arange(shape[-1])[:: -1 if padding == "right" else 1]
    return np.broadcast_to(positions >= _padding_counts(shape, shape[-1]), shape)


def read_feed(path: Path, analysis: Analysis) -> FeedFile:
    given = read_feed_file(path, analysis.model)
    for name, values in given.inputs.items():
        shape = analysis.dims.shapes[name]
        if len(shape) != values.ndim or any(
            isinstance(dim, int) and dim != size for dim, size in zip(shape, values.shape, strict=True)
        ):
            raise BadInputError(
                f"in the feed {path}, {name!r} is {values.dtype}{list(values.shape)}; the model takes {list(shape)}."
            )
    return given


def sizes_of(analysis: Analysis, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
    return {
        name: shapes[tensor][axis]
        for name, places in analysis.dims.places.items()
        for tensor, axis in reversed(places)
        if tensor in shapes
    }
