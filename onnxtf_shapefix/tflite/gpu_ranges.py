"""Learn on a CPU what float16 does to a .tflite model: measure each tensor's range, and simulate the rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .builder import GraphEditor, editors
from .flatbuffer import LiteModel
from .gpu_masks import LARGEST_SCORE, MOVES_VALUES, find_masks
from .graph import LiteOp, Operator, Type, operators_named, record

FLOAT16_MAX = float(np.finfo(np.float16).max)
_HAS_WEIGHTS = operators_named(
    "FULLY_CONNECTED BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV GATHER EMBEDDING_LOOKUP IF WHILE"
)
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


def write_float16_simulation(lite: LiteModel, path: Path) -> None:
    """Write a copy that rounds to float16 each result and each constant, but for the weights of matmuls and tables."""
    copy = lite.copy()
    for editor in editors(copy):
        for operator in editor.take_operators():
            for position, index in enumerate(operator.inputs if operator.kind not in _HAS_WEIGHTS else ()):
                if editor.type(index) == Type.FLOAT32 and editor.is_constant(index):
                    tensor = editor.graph.tensors[index]
                    with np.errstate(over="ignore"):
                        values = copy.contents(tensor, np.float32).astype(np.float16).reshape(tensor.dims)
                    operator.inputs[position] = editor.constant(values, np.float32)
                elif editor.type(index) == Type.FLOAT32 and index in editor.graph.inputs:
                    if operator.kind != Operator.DYNAMIC_UPDATE_SLICE:  # a cache was rounded as it was written
                        operator.inputs[position] = _rounded(editor, index, editor.like(index))
            editor.keep(operator)
            result = operator.outputs[0]
            if editor.type(result) == Type.FLOAT32 and operator.kind not in MOVES_VALUES | {Operator.DEQUANTIZE}:
                operator.outputs = [editor.like(result), *operator.outputs[1:]]
                _rounded(editor, operator.outputs[0], result)
    copy.write(path)


def _rounded(editor: GraphEditor, source: int, result: int) -> int:
    narrow = editor.op(Operator.CAST, [source], editor.tensor(editor.shape(source), Type.FLOAT16))
    return editor.op(Operator.CAST, [narrow], result)


def float16_problems(editor: GraphEditor, peaks: Mapping[int, float], limit: float) -> Iterator[tuple[LiteOp, str]]:
    """Yield each operator that float16 cannot run, with the reason. No computed tensor may exceed `limit`."""
    masks = find_masks(editor, peaks)
    scores = masks.scores(editor)
    # These come first. They keep the masks from being rewritten, whose constants would then take the blame.
    for operator in editor.graph.operators:
        if operator.outputs[0] in scores and (peak := peaks.get(operator.outputs[0], 0.0)) > LARGEST_SCORE:
            yield operator, f"gives attention scores of {peak:.3g}"
    for operator in editor.graph.operators:
        result = operator.outputs[0]
        peak = peaks.get(result, 0.0)
        constant = max(_largest_finite(editor, index) for index in operator.inputs)
        if constant > FLOAT16_MAX and not _is_bound(operator, result, peaks):
            yield operator, f"has a constant of {constant:.3g}"
        elif peak > limit and result not in masks.tensors and operator.kind not in MOVES_VALUES:
            yield operator, f"reaches {peak:.3g}"


def _is_bound(operator: LiteOp, result: int, peaks: Mapping[int, float]) -> bool:
    """Whether the operator clips at a constant that its values never reach, so that infinity does as well."""
    return operator.kind in (Operator.MINIMUM, Operator.MAXIMUM) and peaks.get(result, 0) < FLOAT16_MAX


def _largest_finite(editor: GraphEditor, index: int) -> float:
    if index < 0 or editor.type(index) != Type.FLOAT32 or not editor.is_constant(index):
        return 0.0
    values = editor.lite.contents(editor.graph.tensors[index], np.float32)
    largest = max(values.max(initial=0), -values.min(initial=0))
    return float(largest if np.isfinite(largest) else np.abs(values[np.isfinite(values)]).max(initial=0))
