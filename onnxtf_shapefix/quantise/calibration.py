"""Samples for integer quantisation, from the files that -cind names."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import numpy as np

from ..analysis.shapes.analysis import Analysis
from ..errors import BadInputError, brief
from ..ir.interface_edits import find_input
from ..ir.signature import Signature, to_channels_last
from ..onnx_io.feed_files import cast_safely


def read_samples(
    analysis: Analysis, entries: Sequence[Sequence[str]], complete: bool = True
) -> list[dict[str, np.ndarray]]:
    """Read the samples as feeds in the ONNX axis order.

    As in onnx2tf, a file stacks samples on its first axis, and images are NHWC.
    Calibration needs them `complete`, with every input. Probes can make up the rest.
    """
    columns = {}
    for name, path, *normalisation in entries:
        tensor = find_input(analysis.model, name)
        shape = analysis.info(tensor).static_shape or []
        try:
            data = np.load(path)
            if normalisation:
                mean, deviation = (np.asarray(ast.literal_eval(text)) for text in normalisation)
                if not (np.isfinite(mean).all() and np.isfinite(deviation).all() and deviation.all()):
                    raise ValueError("MEAN and STD must be finite, and STD cannot be 0, as the data is divided by it")
                data = (data - mean) / deviation
            data = cast_safely(np.asarray(data), tensor.dtype, f"-cind {name} {path}")
        except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
            raise BadInputError(f"-cind {name} {path}: {brief(error)}. Give INPUT FILE.npy [MEAN STD].") from None
        rows = shape[0] or 1 if shape else 1
        fitting = [
            d
            for d in _layouts(data)
            if d.ndim == len(shape) > 0 and all(a in (None, b) for a, b in zip(shape[1:], d.shape[1:], strict=True))
        ]
        if not fitting or len(data) < rows:
            raise BadInputError(
                f"-cind {name}: {path} holds {list(data.shape)}, which is not a stack of inputs of shape {shape}."
            )
        columns[name] = [
            np.ascontiguousarray(fitting[0][start : start + rows]) for start in range(0, len(data) - rows + 1, rows)
        ]
    missing = [tensor.name for tensor in analysis.model.graph.inputs if tensor.name not in columns]
    if missing and complete:
        raise BadInputError(f"-oiqt has no data for the input {missing[0]!r}. Add one -cind for each input.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]


def _layouts(data: np.ndarray) -> list[np.ndarray]:
    """List the ways to read a stack, the likeliest first."""
    if data.ndim < 3:
        return [data]
    moved = np.moveaxis(data, -1, 1)
    return [data, moved] if data.ndim == 3 else [moved, data]


def for_artifact(feed: dict[str, np.ndarray], signature: Signature) -> dict[str, np.ndarray]:
    return {
        signature.inputs[name]: np.ascontiguousarray(values.transpose(to_channels_last(values.ndim)))
        if name in signature.channels_last
        else values
        for name, values in feed.items()
    }
