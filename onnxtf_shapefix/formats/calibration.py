"""Samples for integer quantisation, from the files that -cind names."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import numpy as np

from ..errors import BadInputError, brief
from ..ir.editing import find_input
from ..ir.signature import Signature, to_channels_last
from ..shapes.analysis import Analysis


def read_samples(analysis: Analysis, entries: Sequence[Sequence[str]]) -> list[dict[str, np.ndarray]]:
    """Feeds in the ONNX axis order. As in onnx2tf, a file stacks samples on its first axis, and images are NHWC."""
    columns = {}
    for name, path, *normalisation in entries:
        tensor = find_input(analysis.model, name)
        shape = analysis.info(tensor).static_shape or []
        try:
            data = np.load(path)
            if normalisation:
                mean, deviation = (np.asarray(ast.literal_eval(text)) for text in normalisation)
                data = (data - mean) / deviation
            data = np.asarray(data, tensor.dtype)
        except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
            raise BadInputError(f"-cind {name} {path}: {brief(error)}. Give INPUT FILE.npy [MEAN STD].") from None
        rows = shape[0] or 1 if shape else 1
        layouts = (
            [np.moveaxis(data, -1, 1), data]
            if data.ndim > 3
            else [data, np.moveaxis(data, -1, 1)]
            if data.ndim == 3
            else [data]
        )
        fitting = [
            d
            for d in layouts
            if d.ndim == len(shape) > 0 and all(a in (None, b) for a, b in zip(shape[1:], d.shape[1:], strict=True))
        ]
        if not fitting or len(data) < rows:
            raise BadInputError(
                f"-cind {name}: {path} holds {list(data.shape)}, which is not a stack of inputs of shape {shape}."
            )
        columns[name] = [
            np.ascontiguousarray(fitting[0][start : start + rows]) for start in range(0, len(data) - rows + 1, rows)
        ]
    if missing := [tensor.name for tensor in analysis.model.graph.inputs if tensor.name not in columns]:
        raise BadInputError(f"-cind gives no data for the input {missing[0]!r}. Add one -cind for each input.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]


def for_artifact(feed: dict[str, np.ndarray], signature: Signature) -> dict[str, np.ndarray]:
    return {
        signature.inputs[name]: np.ascontiguousarray(values.transpose(to_channels_last(values.ndim)))
        if name in signature.channels_last
        else values
        for name, values in feed.items()
    }
