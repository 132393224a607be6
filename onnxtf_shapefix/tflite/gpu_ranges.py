"""Measure the largest magnitude of each tensor of a .tflite model, and say what float16 cannot hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor
from .flatbuffer import LiteModel
from .gpu_masks import LARGEST_SCORE, MOVES_VALUES, find_masks
from .graph import Op, Operator, Type, record

FLOAT16_MAX = float(np.finfo(np.float16).max)
_FLOAT16_TINY = float(np.finfo(np.float16).tiny)
_LARGEST_WHOLE = 2048  # up to here float16 holds every integer
_LARGEST_ANGLE = 64  # float16 rounds a larger one by more than 0.016
Peaks = dict[int, float]  # by tensor


class InstrumentedModel:
    """A copy of a model, in which each signature has one more output: the peaks of the tensors that it computes."""

    OUTPUT = "shapefix/peaks"

    def __init__(self, lite: LiteModel, path: Path) -> None:
        self.measured: dict[str, list[int]] = {}
        copy = lite.copy()
        copy.model.signatureDefs = [record(type(given), **vars(given)) for given in lite.model.signatureDefs]
        for signature in copy.model.signatureDefs:
            editor = GraphEditor(copy, copy.subgraphs[signature.subgraphIndex])
            self.measured[signature.signatureKey.decode()] = _instrument(editor)
            output = record(schema.TensorMapT, name=self.OUTPUT, tensorIndex=editor.graph.outputs[-1])
            signature.outputs = [*signature.outputs, output]
        copy.write(path)

    def peaks(self, key: str, editor: GraphEditor, outputs: Sequence[np.ndarray]) -> Peaks:
        """The peaks over several runs of a signature. A tensor that only moves values gets those of its operands."""
        largest = np.fmax.reduce([np.zeros(len(self.measured[key]) + 1), *outputs])
        peaks = dict(zip(self.measured[key], largest.tolist(), strict=False))
        for operator in editor.graph.operators:
            if operator.outputs[0] not in peaks and (known := [peaks[i] for i in operator.inputs if i in peaks]):
                moved = [index for index in operator.outputs if editor.type(index) == Type.FLOAT32]
                peaks |= dict.fromkeys(moved, max(known))
        return peaks


def _instrument(editor: GraphEditor) -> list[int]:
    """Reduce each tensor as soon as it is made, so that the copy needs no more memory than the model."""
    peaks: dict[int, int] = {}

    def measure(index: int) -> None:
        shape = editor.shape(index)
        if editor.type(index) == Type.FLOAT32 and math.prod(shape):
            magnitudes = editor.elementwise(Operator.ABS, index)
            peaks[index] = editor.reduce(Operator.REDUCE_MAX, magnitudes, range(len(shape)), keep=False)

    for operator in editor.take_operators():
        editor.keep(operator)
        is_copy = operator.kind in MOVES_VALUES and any(index in peaks for index in operator.inputs)
        if not is_copy and operator.kind not in (Operator.DEQUANTIZE, Operator.DYNAMIC_UPDATE_SLICE, Operator.RESHAPE):
            for index in operator.outputs:
                measure(index)
    parts = [*peaks.values(), editor.constant(0, np.float32)]
    options = record(schema.PackOptionsT, valuesCount=len(parts))
    editor.graph.outputs.append(editor.op(Operator.PACK, parts, editor.tensor([len(parts)]), options))
    return list(peaks)


def float16_problems(editor: GraphEditor, peaks: Mapping[int, float], limit: float) -> Iterator[tuple[Op, str]]:
    """Yield each operator that float16 cannot run, with the reason. No computed tensor may exceed `limit`."""
    masks = find_masks(editor, peaks)
    scores = masks.scores(editor)
    for operator in editor.graph.operators:
        result = operator.outputs[0]
        peak = peaks.get(result, 0.0)
        constant = max(_largest_finite(editor, index) for index in operator.inputs)
        if result in scores and peak > LARGEST_SCORE:
            yield operator, f"gives attention scores of {peak:.3g}"
        elif constant > FLOAT16_MAX and not _is_bound(operator, result, peaks):
            yield operator, f"has a constant of {constant:.3g}"
        elif result in masks.tensors or operator.kind in MOVES_VALUES:
            continue
        elif peak > limit:
            yield operator, f"reaches {peak:.3g}"
        elif 0 < peak < _FLOAT16_TINY and result in editor.graph.outputs:
            yield operator, f"stays under {peak:.3g}"
        elif operator.kind == Operator.CAST and editor.type(operator.inputs[0]) == Type.INT32 and peak > _LARGEST_WHOLE:
            yield operator, f"turns integers of up to {peak:.0f} into floats"
        elif operator.kind in (Operator.SIN, Operator.COS) and peaks.get(operator.inputs[0], 0) > _LARGEST_ANGLE:
            yield operator, f"takes angles of {peaks[operator.inputs[0]]:.3g}"


def _is_bound(operator: Op, result: int, peaks: Mapping[int, float]) -> bool:
    """Whether the operator clips at a constant that its values never reach, so that infinity does as well."""
    return operator.kind in (Operator.MINIMUM, Operator.MAXIMUM) and peaks.get(result, 0) < FLOAT16_MAX


def _largest_finite(editor: GraphEditor, index: int) -> float:
    if index < 0 or editor.type(index) != Type.FLOAT32 or not editor.is_constant(index):
        return 0.0
    values = editor.lite.contents(editor.graph.tensors[index], np.float32)
    largest = max(values.max(initial=0), -values.min(initial=0))
    return float(largest if np.isfinite(largest) else np.abs(values[np.isfinite(values)]).max(initial=0))
